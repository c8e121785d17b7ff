"""A graph builder that converts between the source framework's tensor layout and the graph's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS, Node, Weight
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Shape,
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    get_compute_dtype,
    get_layout,
    pad_shape,
)
from bigquant_spark.ops import OPERATORS, DataMovement, GraphBuilder
from bigquant_spark.ops.analysis import is_data_movement
from bigquant_spark.passes.verifier import MAX_NODES, check_type

FLOAT32_MAX = np.finfo(np.float32).max.item()
_MAX_UNOPTIMIZED_NODES = 4 * MAX_NODES  # the passes remove the majority


class LayoutBuilder(GraphBuilder):
    """Builds a graph from tensors that have the source's shapes, such as NCHW with a batch of one.

    A graph value has no batch axis, and an operator works along its last axes. So the builder wraps each node
    in the reshapes and transposes that it needs, and the passes cancel those between neighboring nodes.

    Args:
        max_tokens: The maximum sequence length, or 0 if the model has no token axis.
        keeps_float64: Whether float64 inputs and constants keep their type instead of becoming float32.

    Attributes:
        source_name: The name of the source node or layer that is being converted. New nodes are named after it.
        sampled_lengths: The token counts at which a `LengthDependentConstant` is evaluated.
        validity_checks: Tensors that are false or NaN in an invalid row. See `mask_invalid_rows`.
    """

    def __init__(self, max_tokens: int = 0, keeps_float64: bool = False) -> None:
        super().__init__()
        self.max_tokens = max_tokens
        self.keeps_float64 = keeps_float64
        self.source_name = "input"
        self.sampled_lengths = tuple(sorted({2, min(11, max_tokens), max_tokens})) if max_tokens else (1,)
        self.validity_checks: list[Tensor] = []
        self._producers: dict[str, Node] = {}

    def add_multi_output_node(
        self,
        op: str,
        inputs: tuple[str, ...],
        output_count: int,
        name: str = "",
        weights: Mapping[str, Weight | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        """Adds a node, by default named after `source_name`, and checks the size limits."""
        operator = OPERATORS[op]
        if not name:
            # A layout change must not take the name that belongs to the node it serves.
            is_layout_change = operator.data_movement is DataMovement.PERMUTE
            name = f"{self.source_name}/{op}" if is_layout_change else self.source_name
        outputs = super().add_multi_output_node(op, inputs, output_count, name, weights, attrs)
        node = self._nodes[-1]
        if operator.is_elementwise_math and any(self.types[value].dtype == "float64" for value in inputs):
            for key, weight in (weights or {}).items():  # `GraphBuilder` has rounded them to float32
                node.weights[key] = np.asarray(weight, order="C")
        for value in outputs:
            check_type(value, self.types[value], self.max_tokens)
            self._producers[value] = node
        if len(self._nodes) > _MAX_UNOPTIMIZED_NODES:
            raise UnsupportedError(f"the model needs more than {MAX_NODES:,} layers")
        return outputs

    def get_dtype(self, source_dtype: Any) -> np.dtype:
        """Returns the dtype that stores an input or a constant of `source_dtype`."""
        dtype = np.dtype(source_dtype)
        return dtype if self.keeps_float64 and dtype == np.float64 else get_compute_dtype(dtype)

    def find_producer(self, x: Tensor) -> Node | None:
        """Returns the node that computes `x`, skipping reshapes, or None for a graph input."""
        node = self._producers.get(x.value)
        while node and node.op == "reshape":
            node = self._producers.get(node.inputs[0])
        return node

    def find_source_inputs(self, x: Value) -> set[str]:
        """Returns the graph inputs that `x` is copied or cast from, or an empty set if it involves arithmetic."""
        source_inputs: set[str] = set()
        pending = {x.value} if isinstance(x, Tensor) else set()
        while pending:
            source_inputs |= pending & self._inputs.keys()
            nodes = [self._producers[value] for value in pending if value in self._producers]
            if not all(is_data_movement(node, DataMovement.COPY | DataMovement.CAST) for node in nodes):
                return set()
            pending = {value for node in nodes for value in node.inputs}
        return source_inputs

    def reshape_value(self, value: str, shape: Sequence[int]) -> str:
        """Reshapes a graph value, unless it has `shape` already."""
        if self.types[value].shape == tuple(shape):
            return value
        return self.add_node("reshape", value, shape=shape)

    def to_graph_value(self, x: Value, axes: Sequence[int], rank: int = 0) -> str:
        """Returns a graph value with the elements of `x`.

        Args:
            x: A tensor or a constant.
            axes: The axes of `x` that the graph value has, in order. The others must have size 1.
            rank: If greater than the rank of `x`, `axes` refers to its shape padded with leading 1s.

        Raises:
            UnsupportedError: The token axis would not be the first axis, or there are two.
        """
        x = self.materialize_tensor(x)
        shape = pad_shape(x.shape, rank)
        if not x.value:
            raise UnsupportedError(
                f"shape {format_shape(shape)} has two token axes, outside a recognized self-attention"
            )
        if any(shape[axis] == TOKENS for axis in axes[1:]):
            raise UnsupportedError(f"it operates along the token axis of shape {format_shape(shape)}")
        non_unit_axes = [axis for axis in axes if shape[axis] != 1]
        value = self._reorder_axes(x.value, shape, get_layout(shape), non_unit_axes)
        return self.reshape_value(value, [shape[axis] for axis in axes])

    def from_graph_value(self, value: str, axes: Sequence[int], rank: int) -> Tensor:
        """The inverse of `to_graph_value`. The tensor's axes that are not in `axes` have size 1."""
        sizes = dict(zip(axes, self.types[value].shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(rank))
        non_unit_axes = [axis for axis in axes if shape[axis] != 1]
        value = self._reorder_axes(value, shape, non_unit_axes, get_layout(shape))
        return Tensor(value, shape, np.dtype(self.types[value].dtype))

    def apply_op(self, op: str, x: Value, axes: Sequence[int] | None = None, /, **arguments: Any) -> Tensor:
        """Applies a unary operator that preserves the rank.

        Args:
            op: The operator's name.
            x: Its input.
            axes: The axes of `x` that the operator sees, in order. Defaults to the stored layout.
            **arguments: The name, weights and attributes for `add_node`.
        """
        axes = get_layout(x.shape) if axes is None else axes
        output = self.add_node(op, self.to_graph_value(x, axes), **arguments)
        return self.from_graph_value(output, axes, len(x.shape))

    def resolve_length_dependence(self, x: Value) -> Tensor | np.ndarray:
        """Converts a `LengthDependentConstant` to an array or a tensor, and returns other values unchanged.

        If it is the same for every token, the result is an array that broadcasts over the token axis.
        Otherwise it must depend only on the token's position, and becomes a table lookup.
        """
        if not isinstance(x, LengthDependentConstant):
            return x
        shape = x.shape
        longest = x.samples[-1]
        first_token = longest[tuple(slice(1 if size == TOKENS else None) for size in shape)]
        if all((sample == first_token).all() for sample in x.samples):
            return np.asarray(first_token)
        is_positional = all(
            np.array_equal(sample, longest[tuple(map(slice, sample.shape))]) for sample in x.samples
        )
        if shape.count(TOKENS) != 1 or not is_positional:
            raise UnsupportedError(
                f"a constant of shape {format_shape(shape)} depends on the token count, not only on the position"
            )
        table = np.moveaxis(longest, shape.index(TOKENS), 0).reshape(self.max_tokens, -1)
        positions = self.add_node("positions", self._select_input(prefer_ragged=True), name="positions")
        if table.dtype == np.float32:
            value = self.add_node("embedding", positions, weights={"weight": table})
        else:
            weights = {"keys": np.arange(len(table)), "values": np.concatenate([table, table[:1]])}
            value = self.add_node("translate", positions, weights=weights)
        return Tensor(value, shape, table.dtype)

    def materialize_tensor(self, x: Value) -> Tensor:
        """Returns `x` as a tensor, adding a node that produces it if it is a constant."""
        resolved = self.resolve_length_dependence(x)
        if isinstance(resolved, Tensor):
            return resolved
        if x.shape.count(TOKENS) > 1:
            raise UnsupportedError(f"a constant of shape {format_shape(x.shape)} has two token axes")
        # A `constant` node is repeated for each item of its input: for each token, or for each row.
        is_ragged = TOKENS in x.shape
        anchor = self._select_input(prefer_ragged=is_ragged)
        if self.types[anchor].is_ragged and not is_ragged:
            ones = self.add_node("constant", anchor, weights={"value": np.ones(1)})
            anchor = self.add_node("global_pool", ones, kind="max")
        value = self.add_node("constant", anchor, weights={"value": clip_infinities(resolved).squeeze()})
        if x.dtype == np.float64:
            value = self.add_node("cast", value, dtype="float64")
        return Tensor(value, x.shape, x.dtype)

    def _reorder_axes(self, value: str, shape: Shape, stored_axes: list[int], target_axes: list[int]) -> str:
        if stored_axes == target_axes:
            return value
        value = self.reshape_value(value, [shape[axis] for axis in stored_axes])
        return self.add_node("transpose", value, axes=[stored_axes.index(axis) for axis in target_axes])

    def _select_input(self, prefer_ragged: bool) -> str:
        return min(self._inputs, key=lambda name: self.types[name].is_ragged != prefer_ragged)


def clip_infinities(array: np.ndarray) -> np.ndarray:
    """Replaces infinities, which masks and open bounds use, because weights must be finite."""
    return np.asarray(np.clip(array, -FLOAT32_MAX, FLOAT32_MAX)) if array.dtype.kind == "f" else array
