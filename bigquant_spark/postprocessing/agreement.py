"""The contract of a postprocessor whose predictions have their own accuracy metric."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from bigquant_spark.postprocessing.base import Postprocessor
from bigquant_spark.preprocessing.lazy_arrow import pa


class AgreementCounts(NamedTuple):
    """How a model's predictions for some rows agree with the float model's. Counts of several batches add up.

    Attributes:
        item_count: The number of items that were compared, such as entities, answers or boxes.
        matched_count: How many of those items both models predict.
        score_error: The sum, over the matched items, of the absolute difference between their two scores.
    """

    item_count: int = 0
    matched_count: int = 0
    score_error: float = 0.0

    def merge(self, other: AgreementCounts) -> AgreementCounts:
        return AgreementCounts(
            self.item_count + other.item_count,
            self.matched_count + other.matched_count,
            self.score_error + other.score_error,
        )

    @property
    def agreement(self) -> float | None:
        """The fraction of the items that match, or None if there are no items."""
        return self.matched_count / self.item_count if self.item_count else None


class TaskPostprocessor(Postprocessor):
    """A postprocessor by whose predictions `quantize` and `compare` judge a model, instead of by its tensors.

    Attributes:
        agreement_name: The metric's name in reports, such as "entity_f1".
        min_agreement: The lowest acceptable agreement at the default tolerance, such as 0.98.
        max_score_error: The largest acceptable mean score error of the matched items, at the default tolerance.
            That error is proportional to the rate at which items change, and far fewer rows estimate it. So this
            should be its value in a model that just reaches `min_agreement`.
        max_synthetic_error: If set, quantizing without calibration rows moves layers to int16 until the outputs'
            relative error on synthetic rows is at most this.
    """

    agreement_name: ClassVar[str]
    min_agreement: ClassVar[float]
    max_score_error: ClassVar[float] = 0.02
    max_synthetic_error: ClassVar[float | None] = None

    @property
    def has_arbitrary_synthetic_outputs(self) -> bool:
        """Whether the outputs are unstable on synthetic rows, whose error then far overstates that of real rows."""
        return False

    @abstractmethod
    def count_agreement(self, expected: pa.Array, actual: pa.Array) -> AgreementCounts:
        """Compares two results of `build_predictions` for the same rows. `expected` is the float model's.

        The arrays have no nulls, and may be empty or sliced.
        """
