"""The most probable classes of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import TensorType
from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.preprocessing import arrow, register_processor
from bigquant_spark.preprocessing.lazy_arrow import pa

# The output that holds the predicted class's index, in a classifier that does not take the argmax of its scores.
LABEL_INDEX = "label_index"
_LABEL_INDEX_TYPES = (TensorType("int64", ()), TensorType("int64", (1,)))


@register_processor("TopK", keys=("k",))
@dataclass(frozen=True)
class TopK(Postprocessor):
    """Gives up to `k` structs of `label`, `index` and `probability` for each row, best first.

    It ranks by the model's own scores, which still differ where probabilities have rounded to 0 or 1. Of equal
    scores, the lower index comes first. The class in a `label_index` output comes before all others.
    """

    k: int

    def __post_init__(self) -> None:
        if not isinstance(self.k, Integral) or isinstance(self.k, bool) or self.k < 1:
            raise InputError(f"top_k must be a positive integer, not {self.k!r}.")

    def inherit_settings(self, previous: Postprocessor) -> Postprocessor:
        # As with `top_k=k`, a zero-shot model keeps its candidate labels. A subclass has its own predictions.
        return previous.select_top_k(self.k) if type(self) is TopK else self

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        _select_class_output(signature)
        return pa.list_(
            pa.struct([("label", pa.string()), ("index", pa.int32()), ("probability", pa.float32())])
        )

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        name = _select_class_output(signature)
        class_count = signature.types[name].item_size
        scores = outputs.arrays[name].reshape(-1, class_count)
        probabilities = signature.compute_probabilities(scores)
        if signature.types.get(LABEL_INDEX) in _LABEL_INDEX_TYPES:
            is_predicted = outputs.arrays[LABEL_INDEX].reshape(-1, 1) == np.arange(class_count)
            scores = np.where(is_predicted, np.float32(np.inf), scores)
        k = min(self.k, class_count)
        indices = _find_top_indices(scores, k)
        index_array = arrow.build_number_array(indices)
        fields = {
            "label": signature.get_label_array(class_count).take(index_array),
            "index": index_array,
            "probability": arrow.build_number_array(np.take_along_axis(probabilities, indices, axis=1)),
        }
        return arrow.build_list_array(np.full(len(indices), k), arrow.build_struct_array(fields))


def find_class_outputs(outputs: Mapping[str, TensorType], labels: Sequence[str] | None) -> list[str]:
    """The names of the outputs that could hold a score for each class."""
    return [
        name
        for name, output_type in outputs.items()
        if output_type.dtype == "float32"
        and not output_type.is_ragged
        and output_type.item_size == max(output_type.shape, default=1)
        and (labels is None or output_type.item_size == len(labels))
    ]


def _select_class_output(signature: OutputSignature) -> str:
    if signature.score_kind == "values":
        raise InputError(
            "top_k needs class scores, but the model gives numeric values, as a regressor does. Leave top_k out."
        )
    names = find_class_outputs(signature.types, signature.labels)
    if len(names) != 1:
        actual = ", ".join(f"{name!r} ({output_type})" for name, output_type in signature.types.items())
        raise InputError(f"top_k needs one output with a score for each class; the model has {actual}.")
    (name,) = names
    if signature.labels is None and name == "embedding":
        raise InputError("top_k needs classes, but the model gives an embedding. Leave top_k out.")
    if signature.types[name].item_size == 1 and signature.score_kind == "logits":
        raise InputError("top_k needs several classes, but the model gives one number. Leave top_k out.")
    return name


def _find_top_indices(scores: np.ndarray, k: int) -> np.ndarray:
    if k == 1:
        return scores.argmax(axis=1, keepdims=True).astype(np.int32)
    # An int64 key has the negated score's order in its high half and the index in its low half. No two keys are
    # equal, so an unstable partition and sort give a unique result. Subtracting from 0 also maps -0.0 to 0.0.
    bits = (np.float32(0) - scores).view(np.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered_bits.astype(np.int64) << 32) | np.arange(scores.shape[1])
    keys.partition(k - 1, axis=1)
    return np.sort(keys[:, :k], axis=1).astype(np.int32)
