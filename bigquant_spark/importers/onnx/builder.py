"""The state that the converters of ONNX operators share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigquant_spark.graph import Weight
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_elementwise
from bigquant_spark.importers.common.tensor_ops.shapes import unsqueeze_axes
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Shape,
    Tensor,
    Value,
    bind_token_count,
    get_sample,
    merge_samples,
    merge_shapes,
)
from bigquant_spark.ops.math_functions import MATH_FUNCTIONS

GRAPH_OUTPUT = ""  # stands for the graph's outputs among a value's consumers


@dataclass(frozen=True)
class OnnxNode:
    """An ONNX node, with its inputs and attributes resolved.

    Attributes:
        op: The operator, prefixed with its domain unless that is the default one.
        opset: The model's opset version for the default domain.
        inputs: The value of each input, or None for an omitted one.
        attrs: The attributes, with tensors as arrays and category strings as vocabulary ids.
        output_count: The number of declared outputs.
        used_output_count: The number of outputs up to the last one that has a consumer.
        consumer_ops: The operators that consume its outputs, and `GRAPH_OUTPUT` if the graph returns one.
        produces_strings: Whether its result is a string tensor.
    """

    op: str
    opset: int = 0
    inputs: list[Any] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    output_count: int = 1
    used_output_count: int = 1
    consumer_ops: frozenset[str] = frozenset()
    produces_strings: bool = False


class OnnxBuilder(LayoutBuilder):
    """A `LayoutBuilder` that also tracks the ONNX graph.

    Args:
        max_tokens: See `LayoutBuilder`.
        keeps_float64: See `LayoutBuilder`, and the `precision` module.
        static_batch_size: The batch size that the file's shapes and constants contain, which becomes 1.

    Attributes:
        node: The node that is being converted.
        source_nodes: The ONNX node that produced each tensor, for pattern matching.
        has_guessed_batch_axis: Whether a converter had to guess which axis of a constant or of a target shape
            is the batch. The result must then be verified.
        vocabulary: The id of each string. String tensors are converted as int32 ids.
    """

    def __init__(self, max_tokens: int, keeps_float64: bool, static_batch_size: int) -> None:
        super().__init__(max_tokens, keeps_float64)
        self.static_batch_size = static_batch_size
        self.node = OnnxNode("")
        self.source_nodes: dict[Tensor, OnnxNode] = {}
        self.has_guessed_batch_axis = False
        self.vocabulary: dict[str, int] = {}
        self._embedding_dependents: set[str] = set()  # float values in which an unknown id leaves NaN

    def add_multi_output_node(
        self,
        op: str,
        inputs: tuple[str, ...],
        output_count: int,
        name: str = "",
        weights: Mapping[str, Weight | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        outputs = super().add_multi_output_node(op, inputs, output_count, name, weights, attrs)
        if op == "embedding" or not self._embedding_dependents.isdisjoint(inputs):
            self._embedding_dependents.update(
                value for value in outputs if self.types[value].dtype == "float32"
            )
        return outputs

    def add_unknown_id_checks(self, *values: Value) -> None:
        """Keeps an unknown id upstream of `values` a row error. Call it before an operation that drops NaN."""
        self.validity_checks += [
            x for x in values if isinstance(x, Tensor) and x.value in self._embedding_dependents
        ]

    def get_source_node(self, x: Value) -> OnnxNode | None:
        return self.source_nodes.get(x) if isinstance(x, Tensor) else None

    def get_samples(self, constant: Any) -> list[Any]:
        """Returns a constant's value at each of `sampled_lengths`."""
        return [get_sample(constant, index) for index in range(len(self.sampled_lengths))]

    def map_constants(self, function: Callable[..., Any], *constants: Value) -> Value:
        """Applies a NumPy function to `constants` at each of `sampled_lengths`."""
        arguments = zip(*map(self.get_samples, constants), strict=True)
        return merge_samples([np.asarray(function(*samples)) for samples in arguments], self.sampled_lengths)

    def apply_function(self, function: str, *operands: Value) -> Value:
        """Like `apply_elementwise`, but it also folds constants that depend on the token count."""
        if any(isinstance(x, Tensor) for x in operands):
            return apply_elementwise(self, function, *operands)
        return self.map_constants(MATH_FUNCTIONS[function], *operands)

    def insert_axis(self, x: Value, axis: int) -> Value:
        """Inserts an axis of size 1 into a tensor or a constant."""
        if isinstance(x, Tensor):
            return unsqueeze_axes(self, x, axis)
        return self.map_constants(lambda sample: np.expand_dims(sample, axis), x)

    def enumerate_positions(self, length: int) -> Value:
        """Returns the constant [[0, 1, ..., length - 1]], where `length` may be `TOKENS`."""
        return self.map_constants(
            lambda ones: ones.cumsum(axis=1) - 1, self.fill_constant((1, length), 1, np.int64)
        )

    def fill_constant(self, shape: Shape, fill_value: Any, dtype: Any = None) -> LengthDependentConstant:
        """Like `np.full`, for a shape with a token axis."""
        samples = (
            np.full(bind_token_count(shape, length), fill_value, dtype) for length in self.sampled_lengths
        )
        return LengthDependentConstant(tuple(samples), self.sampled_lengths)

    def infer_shape(self, shape_rule: Callable[..., Sequence[int]], x: Value, *constants: Any) -> Shape:
        """Evaluates `shape_rule(x.shape, *constants)` at each sampled length, and merges the results."""
        shapes = [
            shape_rule(
                bind_token_count(x.shape, length), *(get_sample(constant, index) for constant in constants)
            )
            for index, length in enumerate(self.sampled_lengths)
        ]
        return merge_shapes(shapes, self.sampled_lengths)

    def encode_strings(self, strings: Any) -> np.ndarray:
        """Returns the vocabulary id of each string, adding those that are new."""
        strings = np.asarray(strings, object)
        decoded = (string.decode() if isinstance(string, bytes) else string for string in strings.ravel())
        ids = [self.vocabulary.setdefault(string, len(self.vocabulary)) for string in decoded]
        return np.array(ids, np.int32).reshape(strings.shape)
