"""What a postprocessor knows about a model's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import TensorType
from bigquant_spark.native import MemoryOwner
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.runtime import Batch, Session

# "values" are not class scores: they are the outputs of a regressor or a feature transformer.
ScoreKind = Literal["logits", "probabilities", "sigmoid", "values"]


class OutputSignature:
    """The types and the meaning of a model's outputs. The model creates it.

    Attributes:
        types: The dtype and the shape of one row of each output, by name.
        labels: The class names, or None.
        score_kind: How class scores become probabilities: "logits" by softmax, "sigmoid" by the logistic
            function, and "probabilities" as they are. "values" are not class scores.
        max_tokens: The maximum length of a token axis, or 0.
        input_types: As `types`, for the graph's inputs.
    """

    def __init__(
        self,
        types: Mapping[str, TensorType],
        labels: Sequence[str] | None,
        score_kind: ScoreKind,
        max_tokens: int,
        input_types: Mapping[str, TensorType] | None = None,
    ) -> None:
        if score_kind not in get_args(ScoreKind):
            raise ModelError(f"scores must be one of {get_args(ScoreKind)}, not {score_kind!r}.")
        self.input_types = input_types or {}
        shapes = [output_type.shape for output_type in types.values()]
        # A detector's output holds coordinates beside its scores, so `Detections` checks the labels.
        takes_pixels = any(input_type.dtype == "uint8" for input_type in self.input_types.values())
        may_be_detector = takes_pixels and any(len(shape) > 1 for shape in shapes)
        if labels is not None and not may_be_detector and all(len(labels) not in shape for shape in shapes):
            raise ModelError(f"There are {len(labels)} labels, but no output has that many scores.")
        self.types = types
        self.labels = labels
        self.score_kind = score_kind
        self.max_tokens = max_tokens
        self._owner = MemoryOwner()
        # Threads that race each make a value, and either is correct.
        self._sessions: dict[tuple[str, int], Session] = {}  # by operator and width
        self._label_arrays: dict[int, pa.Array] = {}

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Converts float32 [rows, classes] as `score_kind` says, to the same bits on every CPU."""
        if self.score_kind == "logits":
            return self._apply_operator(scores, "softmax")
        if self.score_kind == "sigmoid":
            return self._apply_operator(scores, "activation", activation=("sigmoid",))
        return scores

    def normalize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """L2-normalizes float32 [rows, dimensions], to the same bits on every CPU."""
        return self._apply_operator(vectors, "unit_length")

    def get_label_array(self, class_count: int) -> pa.Array:
        """The labels as an Arrow array. A model without labels uses the class indices."""
        if class_count not in self._label_arrays:
            labels = self.labels or map(str, range(class_count))
            self._label_arrays[class_count] = arrow.build_string_array(dict(enumerate(labels)), class_count)
        return self._label_arrays[class_count]

    def release(self) -> None:
        self._owner.release()

    def _apply_operator(self, rows: np.ndarray, op: str, **attrs: Any) -> np.ndarray:
        # NumPy's exp and its order of summation differ between CPUs; the native operators do not.
        if not len(rows):
            return rows
        key = op, rows.shape[1]
        if key not in self._sessions:
            builder = GraphBuilder()
            result = builder.add_node(op, builder.add_input("x", "float32", rows.shape[1:]), **attrs)
            self._sessions[key] = self._owner.own(Session(builder.build_graph({"y": result})))
        return self._sessions[key].run(Batch({"x": rows}), 1)["y"]
