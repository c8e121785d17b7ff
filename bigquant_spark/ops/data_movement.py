"""Operators that copy elements without changing them. None of them can change a token axis."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import StaticQuantParams, TensorBuffer
from bigquant_spark.ops.base import REQUIRED, DataMovement, Operator, register_operator
from bigquant_spark.ops.gather_copy import GatherSource, emit_gather
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.ops.strided_copy import build_copy_step, can_copy, view_items
from bigquant_spark.ops.validation import require_array, require_condition, require_negative_axis

# A transpose within these limits, such as a channel shuffle, runs as a gather, which can be fused with the copies
# around it. Any other is faster on its own, in square tiles.
_MAX_SHUFFLE_SIZE = 4096
_MAX_SHUFFLE_GROUPS = 8


def _require_per_axis_attr(node: Node, key: str, x: TensorType, token_entry: Any) -> tuple[Any, ...]:
    """Requires an entry for each axis, and `token_entry` for a token axis. Returns the other entries."""
    entries = node.attrs[key]
    require_condition(
        len(entries) == len(x.shape), node, f"{key} must have an entry for each axis of {x}, not {entries}"
    )
    if not x.is_ragged:
        return entries
    require_condition(
        entries[0] == token_entry,
        node,
        f"it cannot change the token axis, so {key}[0] must be {token_entry}, not {entries[0]}",
    )
    return entries[1:]


def _view_unquantized(plan: Lowering, value: str) -> np.ndarray:
    return view_items(plan, value, TensorBuffer(plan.read_floats(value)))


def _allocate_view(plan: Lowering, value: str, qparams: StaticQuantParams | None = None) -> np.ndarray:
    return view_items(plan, value, TensorBuffer(plan.allocate_buffer(value, qparams), qparams))


@register_operator("reshape")
class Reshape(Operator):
    """The same elements, in the same order, with another `shape`. It shares its input's buffer."""

    attrs: ClassVar[dict[str, Any]] = {"shape": REQUIRED}
    data_movement = DataMovement.PERMUTE
    aliases_input = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        output = TensorType(x.dtype, node.attrs["shape"])
        require_condition(
            output.is_ragged == x.is_ragged and output.item_size == x.item_size,
            node,
            f"shape must keep the size and any token axis of the input {x}, but gives {output}",
        )
        return output

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        return x.reshape(len(x), *TensorType(x.dtype.name, node.attrs["shape"]).item_shape)

    def lower(self, node: Node, plan: Lowering) -> None:
        plan.alias_value(node.output, node.inputs[0])


class ViewOperator(Operator):
    """An operator whose output is a NumPy view of its input, so that it lowers to one strided copy."""

    @abstractmethod
    def create_view(self, node: Node, x: np.ndarray) -> np.ndarray:
        """The output of `node` as a view of its input `x`, which is [items, ...]."""

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return self.create_view(node, inputs[0])

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        if not can_copy(output):
            plan.emit_numpy_step(node)
            return
        buffer = plan.read_value(node.inputs[0])
        source = self.create_view(node, view_items(plan, node.inputs[0], buffer))
        plan.emit_step(build_copy_step(output, source, _allocate_view(plan, node.output, buffer.qparams)))


@register_operator("transpose")
class Transpose(ViewOperator):
    """Output axis i is input axis `axes[i]`."""

    attrs: ClassVar[dict[str, Any]] = {"axes": REQUIRED}
    data_movement = DataMovement.PERMUTE

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        axes = node.attrs["axes"]
        _require_per_axis_attr(node, "axes", x, token_entry=0)
        require_condition(
            sorted(axes) == list(range(len(axes))), node, f"axes must be a permutation, not {axes}"
        )
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))

    def create_view(self, node: Node, x: np.ndarray) -> np.ndarray:
        axes = node.attrs["axes"]
        is_ragged = len(axes) == x.ndim
        return x.transpose(axes if is_ragged else (0, *(axis + 1 for axis in axes)))

    def scatters_elements(self, node: Node, input_type: TensorType) -> bool:
        moved_axes = _list_moved_axes(node, input_type)
        moves_last_axis = bool(moved_axes) and moved_axes[-1] != max(moved_axes)
        return moves_last_axis and not _is_shuffle(moved_axes, input_type)

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        moved_axes = _list_moved_axes(node, x)
        if not _is_shuffle(moved_axes, x):
            super().lower(node, plan)
            return
        period_axes = sorted(moved_axes)
        period_shape = [x.shape[axis] for axis in period_axes]
        indices = np.arange(math.prod(period_shape)).reshape(period_shape)
        indices = indices.transpose([period_axes.index(axis) for axis in moved_axes]).ravel()
        memory, qparams = plan.read_value(node.inputs[0])
        emit_gather(
            plan,
            get_item_extent(x, x.item_size // indices.size),
            [GatherSource(memory, indices.size)],
            indices,
            plan.allocate_buffer(node.output, qparams),
            element_bytes=1 if qparams else np.dtype(x.dtype).itemsize,
        )


def _list_moved_axes(node: Node, x: TensorType) -> list[int]:
    """A transpose's `axes` from the first that moves, without those of length 1."""
    axes = [axis for axis in node.attrs["axes"] if x.shape[axis] > 1]
    while axes and axes[0] == min(axes):
        del axes[0]
    return axes


def _is_shuffle(moved_axes: list[int], x: TensorType) -> bool:
    """Whether a transpose interleaves or separates a few groups of nearby elements."""
    if not moved_axes or moved_axes[-1] == max(moved_axes):
        return False
    group_count = min(x.shape[moved_axes[-1]], x.shape[max(moved_axes)])
    period_size = math.prod(x.shape[axis] for axis in moved_axes)
    return period_size <= _MAX_SHUFFLE_SIZE and group_count <= _MAX_SHUFFLE_GROUPS


def _create_slice(bounds: tuple[int | None, ...] | None) -> slice:
    return slice(*bounds) if bounds else slice(None)


@register_operator("slice")
class Slice(ViewOperator):
    """`ranges` has, for each axis, None or a (start, stop, step) as for Python's `slice`."""

    attrs: ClassVar[dict[str, Any]] = {"ranges": REQUIRED}
    data_movement = DataMovement.SLICE

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        slices = map(_create_slice, _require_per_axis_attr(node, "ranges", x, token_entry=None))
        lengths = (len(range(length)[index]) for length, index in zip(x.item_shape, slices, strict=True))
        return x.replace_item_shape(tuple(lengths))

    def create_view(self, node: Node, x: np.ndarray) -> np.ndarray:
        index: tuple[Any, ...] = (..., *map(_create_slice, node.attrs["ranges"]))
        return x[index]


@register_operator("expand")
class Expand(ViewOperator):
    """Broadcasts each item to `shape`.

    It has no `data_movement` trait: the importers and the quantizer treat its output as a computed value.
    """

    attrs: ClassVar[dict[str, Any]] = {"shape": REQUIRED}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        shape = node.attrs["shape"]
        can_broadcast = len(shape) == len(x.item_shape) and all(
            length in (1, target) for length, target in zip(x.item_shape, shape, strict=True)
        )
        require_condition(can_broadcast, node, f"the input {x} does not broadcast to shape {shape}")
        return x.replace_item_shape(shape)

    def create_view(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, (len(x), *node.attrs["shape"]))


@register_operator("concat")
class Concat(Operator):
    """Concatenates its inputs along `axis`, which is negative."""

    attrs: ClassVar[dict[str, Any]] = {"axis": REQUIRED}
    max_inputs = math.inf
    data_movement = DataMovement.JOIN

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        first, axis = inputs[0], node.attrs["axis"]
        require_negative_axis(node, first)
        are_compatible = all(
            x.dtype == first.dtype
            and len(x.shape) == len(first.shape)
            and np.array_equal(np.delete(x.shape, axis), np.delete(first.shape, axis))
            for x in inputs
        )
        require_condition(
            are_compatible, node, f"the inputs {', '.join(map(str, inputs))} may differ only on axis {axis}"
        )
        shape = list(first.shape)
        shape[axis] = sum(x.shape[axis] for x in inputs)
        return TensorType(first.dtype, tuple(shape))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, node.attrs["axis"])

    def lower(self, node: Node, plan: Lowering) -> None:
        output, axis = plan.get_type(node.output), node.attrs["axis"]
        if not can_copy(output):
            plan.emit_numpy_step(node)
            return
        # The output stays u8 only if all inputs have the same quantization parameters.
        input_qparams = {plan.read_value(value).qparams for value in node.inputs}
        qparams = input_qparams.pop() if len(input_qparams) == 1 else None
        if qparams:
            sources = [view_items(plan, value, plan.read_value(value)) for value in node.inputs]
        else:
            sources = [_view_unquantized(plan, value) for value in node.inputs]
        offsets = np.cumsum([source.shape[axis] for source in sources[:-1]], dtype=int)
        targets = np.split(_allocate_view(plan, node.output, qparams), offsets, axis)
        for source, target in zip(sources, targets, strict=True):
            plan.emit_step(build_copy_step(output, source, target))


@register_operator("pad")
class Pad(Operator):
    """Pads with the constant `value`. `widths` has a (before, after) for each axis."""

    attrs: ClassVar[dict[str, Any]] = {"widths": REQUIRED, "value": 0.0}
    data_movement = DataMovement.PAD

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        widths = _require_per_axis_attr(node, "widths", x, token_entry=(0, 0))
        require_condition(
            all(before >= 0 and after >= 0 for before, after in widths),
            node,
            f"widths must not be negative, but are {widths}",
        )
        lengths = (length + sum(pair) for length, pair in zip(x.item_shape, widths, strict=True))
        return x.replace_item_shape(tuple(lengths))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        widths = ((0, 0), *node.attrs["widths"])[-x.ndim :]  # a ragged input's token axis is its item axis
        return np.pad(x, widths, constant_values=node.attrs["value"])

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        if not can_copy(output):
            plan.emit_numpy_step(node)
            return
        source = _view_unquantized(plan, node.inputs[0])
        target = _allocate_view(plan, node.output)
        fill = plan.add_constant(np.full(target.shape[-1], node.attrs["value"], output.dtype))
        plan.emit_step(
            build_copy_step(output, np.broadcast_to(fill.get_view(output.dtype), target.shape), target)
        )
        widths = node.attrs["widths"][1:] if output.is_ragged else node.attrs["widths"]
        interior = [
            slice(before, before + length)
            for (before, _), length in zip(widths, source.shape[1:], strict=True)
        ]
        plan.emit_step(build_copy_step(output, source, target[:, *interior]))


@register_operator("constant")
class Constant(Operator):
    """The weight `value` for each item of the input, whose elements it ignores."""

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        value = require_array(node, "value")
        return TensorType(value.dtype.name, x.replace_item_shape(value.shape).shape)

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return np.repeat(node.get_array("value")[None], len(inputs[0]), axis=0)

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        item = plan.add_constant(node.get_array("value").ravel()).get_view(output.dtype)[: output.item_size]
        target = _allocate_view(plan, node.output).reshape(-1, output.item_size)
        plan.emit_step(build_copy_step(output, np.broadcast_to(item, target.shape), target))
