"""The `Postprocessor` contract."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.preprocessing import Preprocessor
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.options import HasOptions


class OutputBatch(NamedTuple):
    """The graph's outputs for one or more valid rows. Every value is finite.

    Attributes:
        arrays: By output name, [rows, ...], or [tokens, ...] for an output with a token axis.
        token_offsets: The index of each row's first token, then the total. None without a token axis.
        metadata: The preprocessor's value for each input row, or None.
        segment_counts: If the preprocessor split rows, the number of consecutive rows of `arrays` that belong
            to each input row.
    """

    arrays: Mapping[str, np.ndarray]
    token_offsets: np.ndarray | None = None
    metadata: Sequence[Any] | np.ndarray | None = None
    segment_counts: np.ndarray | None = None


class Postprocessor(HasOptions, ABC):
    """Converts a graph's outputs to one Arrow value for each input row.

    Several threads call one instance at once. To be saved or sent to Spark, it needs `register_processor`.

    Attributes:
        merges_segments: Whether `build_predictions` handles `OutputBatch.segment_counts`.
    """

    merges_segments: ClassVar[bool] = False

    @abstractmethod
    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        """The Arrow type of a prediction. Raises InputError if it does not apply to outputs of `signature`."""

    @abstractmethod
    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        """Returns an array of the prediction type, with one element for each input row of `outputs`."""

    def estimate_row_bytes(self, signature: OutputSignature) -> int:
        """An upper estimate of one prediction's size. It limits the rows in one of Spark's batches."""
        return sum(
            output_type.get_max_row_bytes(signature.max_tokens) for output_type in signature.types.values()
        )

    def inherit_settings(self, previous: Postprocessor) -> Postprocessor:
        """Returns a copy whose unset settings are those of `previous`, the postprocessor that it replaces."""
        return self

    def adapt_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        """Returns the preprocessor to score with, such as a variant of the model's that adds metadata.

        The result is never saved, so it needs no registration. Raises InputError if there is no such variant.
        """
        return preprocessor

    def adapt_graph(self, graph: Graph, signature: OutputSignature) -> Graph:
        """Returns the graph for `Model.with_options` to use. One that is not `graph` has no class scores."""
        return graph

    def resolve_defaults(self, signature: OutputSignature, outputs: Iterable[OutputBatch]) -> Self:
        """Returns a copy with the settings that depend on the model.

        `outputs` are those of synthetic rows, and are computed only if they are read.
        """
        return self

    def calibrate(self, signature: OutputSignature, outputs: Iterable[OutputBatch]) -> Self:
        """As `resolve_defaults`, with the outputs for the calibration rows of `quantize`."""
        return self

    def select_top_k(self, k: int) -> Postprocessor:
        """Returns the postprocessor that the argument `top_k=k` puts in place of this one."""
        from bigquant_spark.postprocessing.top_k import TopK

        return TopK(k)
