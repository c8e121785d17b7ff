"""Slices, concatenations, and gathers and scatters by constant indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.arithmetic import cast_tensor
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import (
    Shape,
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    get_layout,
    get_sample,
    normalize_axis,
    require_constant,
    require_ints,
)

_MAX_STRIDED_COPIES = 8  # up to this many native copies keep a feature map in u8, which a gather does not


def _replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if index == axis else old_size for index, old_size in enumerate(shape))


def slice_axis(builder: LayoutBuilder, x: Value, axis: int, indices: range) -> Any:
    """Selects `indices` along a static axis. `axis` and `indices` are non-negative."""
    if not indices:
        return np.empty(_replace_size(x.shape, axis, 0), x.dtype)
    if isinstance(x, np.ndarray):
        return x.take(indices, axis)
    if indices == range(x.shape[axis]):
        return x
    stop = indices[-1] + indices.step
    bounds = (indices[0], None if stop < 0 else stop, indices.step)
    ranges = [bounds if stored_axis == axis else None for stored_axis in get_layout(x.shape)]
    return builder.apply_op("slice", x, ranges=ranges)


def select_token(builder: LayoutBuilder, x: Value, axis: int, indices: Sequence[Sequence[int]]) -> Tensor:
    """Selects the first or the last token. `indices` holds the selected indices at each sampled length."""
    selected = [list(sample) for sample in indices]
    if x.dtype != np.float32:
        raise UnsupportedError(f"it selects tokens of dtype {x.dtype}; only float32 is supported")
    if selected == [[0]] * len(selected):
        kind = "first"
    elif selected == [[length - 1] for length in builder.sampled_lengths]:
        kind = "last"
    else:
        raise UnsupportedError(
            f"it selects indices {selected[-1][:8]} of {builder.sampled_lengths[-1]} tokens; "
            "only the first or the last token is supported"
        )
    shape = _replace_size(x.shape, axis, 1)
    tokens = builder.reshape_value(builder.to_graph_value(x, get_layout(x.shape)), (TOKENS, math.prod(shape)))
    return Tensor(builder.add_node("global_pool", tokens, kind=kind), shape, x.dtype)


def _normalize_indices(indices: Any, size: int) -> list[int]:
    """Returns the flattened indices, with negative ones counted from the end."""
    flat_indices = require_ints(indices)
    for index in flat_indices:
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for an axis of size {size}")
    return [index % size for index in flat_indices]


def _split_into_ranges(indices: Sequence[int]) -> list[range]:
    """Greedily splits `indices` into arithmetic progressions."""
    ranges: list[range] = []
    for index in indices:
        if ranges:
            previous = ranges[-1]
            step = previous.step if len(previous) > 1 else index - previous[0]
            if step and index == previous[-1] + step:
                ranges[-1] = range(previous[0], index + step, step)
                continue
        ranges.append(range(index, index + 1))
    return ranges


def take_indices(builder: LayoutBuilder, x: Value, axis: int, indices: Any) -> Any:
    """Gathers constant `indices` along the non-negative `axis`, like `np.take`."""
    shape = (*x.shape[:axis], *np.shape(get_sample(indices, 0)), *x.shape[axis + 1 :])
    if x.shape[axis] == TOKENS:
        token_indices = [
            _normalize_indices(get_sample(indices, sample_index), length)
            for sample_index, length in enumerate(builder.sampled_lengths)
        ]
        return reshape_tensor(select_token(builder, x, axis, token_indices), shape)
    flat_indices = _normalize_indices(indices, x.shape[axis])
    ranges = _split_into_ranges(flat_indices)
    if len(ranges) <= _MAX_STRIDED_COPIES:
        slices = [slice_axis(builder, x, axis, index_range) for index_range in ranges]
        return reshape_tensor(concat_tensors(builder, *slices, axis=axis), shape)
    axes = get_layout(x.shape, axis)
    weights = {"indices": np.array(flat_indices)}
    gathered = builder.apply_op("take", x, axes, weights=weights, axis=axes.index(axis) - len(axes))
    return reshape_tensor(gathered, shape)


def _find_axis_indices(positions: np.ndarray, shape: Shape) -> list[np.ndarray] | None:
    """Returns indices for each axis of `shape` whose outer product is the flat indices `positions`, if any."""
    if positions.ndim != len(shape) or not positions.size:
        return None
    axis_indices = []
    for axis, coordinates in enumerate(np.unravel_index(positions, shape)):
        lines = np.moveaxis(coordinates, axis, -1).reshape(-1, positions.shape[axis])
        if (lines != lines[0]).any():
            return None
        axis_indices.append(lines[0])
    return axis_indices


def gather_elements(builder: LayoutBuilder, x: Value, positions: np.ndarray) -> Any:
    """Returns the elements of `x`, which has no token axis, at the flat indices `positions`.

    If each axis is indexed independently, the result keeps the axes, and so the passes can keep its layout.
    """
    axis_indices = _find_axis_indices(positions, x.shape) if x.shape else None
    if axis_indices is None:
        return take_indices(builder, reshape_tensor(x, (math.prod(x.shape),)), 0, positions)
    for axis, indices in enumerate(axis_indices):
        x = take_indices(builder, x, axis, indices)
    return x


def scatter_elements(builder: LayoutBuilder, x: Value, positions: np.ndarray, updates: Value) -> Any:
    """Returns `x` with `updates` at the flat indices `positions`, of the same shape. The last repeat wins."""
    coordinates = np.unravel_index(positions.ravel(), x.shape)
    block_shape = tuple(len(np.unique(axis_coordinates)) for axis_coordinates in coordinates)
    if math.prod(block_shape) == positions.size:
        axis_indices = _find_axis_indices(positions.reshape(block_shape), x.shape)
        if axis_indices is not None:
            return _assign_block(builder, x, axis_indices, reshape_tensor(updates, block_shape))
    flat = reshape_tensor(x, (math.prod(x.shape),))
    flat_updates = reshape_tensor(updates, (positions.size,))
    return reshape_tensor(_assign_along_axis(builder, flat, 0, positions.ravel(), flat_updates), x.shape)


def _assign_block(
    builder: LayoutBuilder, x: Value, axis_indices: Sequence[np.ndarray], updates: Value
) -> Any:
    """Computes `x[np.ix_(*axis_indices)] = updates`, one axis at a time."""
    blocks = [x]
    for axis, indices in enumerate(axis_indices[:-1]):
        blocks.append(take_indices(builder, blocks[-1], axis, indices))
    for axis in reversed(range(len(axis_indices))):
        updates = _assign_along_axis(builder, blocks[axis], axis, axis_indices[axis], updates)
    return updates


def _assign_along_axis(
    builder: LayoutBuilder, x: Value, axis: int, indices: np.ndarray, updates: Value
) -> Any:
    size = x.shape[axis]
    selection = np.arange(size)  # into the concatenation of `x` and `updates`
    selection[indices] = size + np.arange(len(indices))
    runs = np.split(selection, np.flatnonzero((np.diff(selection) != 1) | (selection[1:] == size)) + 1)
    if len(runs) > _MAX_STRIDED_COPIES:
        return take_indices(builder, concat_tensors(builder, x, updates, axis=axis), axis, selection)
    parts = []
    for run in runs:
        source, start = (x, int(run[0])) if run[0] < size else (updates, int(run[0]) - size)
        parts.append(slice_axis(builder, source, axis, range(start, start + len(run))))
    return concat_tensors(builder, *parts, axis=axis)


def concat_tensors(builder: LayoutBuilder, *inputs: Value, axis: int) -> Any:
    """Concatenates `inputs` along a static axis."""
    if all(isinstance(x, np.ndarray) for x in inputs):
        return np.concatenate([require_constant(x) for x in inputs], axis)
    parts = [x for x in inputs if 0 not in x.shape]
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    axis = normalize_axis(parts[0], axis)
    if shape[axis] == TOKENS:
        raise UnsupportedError(f"axis={axis} is the token axis of shape {format_shape(shape)}")
    if len({x.dtype for x in parts}) > 1:  # token ids are stored as int32, whatever the source declares
        dtype = np.result_type(*(x.dtype for x in parts))
        parts = [cast_tensor(builder, x, dtype, allow_widening=True) for x in parts]
    axes = get_layout(shape, axis)
    values = [builder.to_graph_value(x, axes) for x in parts]
    output = builder.add_node("concat", *values, axis=axes.index(axis) - len(axes))
    return builder.from_graph_value(output, axes, len(shape))
