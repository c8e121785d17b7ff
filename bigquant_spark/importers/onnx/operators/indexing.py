"""Operators that select, join or pad parts of tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import clip_infinities
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_binary, apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.indexing import (
    concat_tensors,
    gather_elements,
    scatter_elements,
    select_token,
    slice_axis,
    take_indices,
)
from bigquant_spark.importers.common.tensor_ops.shapes import (
    reshape_tensor,
    transpose_tensor,
)
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    bind_token_count,
    format_shape,
    get_layout,
    normalize_axis,
    require_constant,
    require_ints,
    require_scalar,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.tokens import (
    gather_token_coordinates,
    gather_token_elements,
    gather_tokens,
    shift_tokens,
)
from bigquant_spark.importers.onnx.registry import register_converter
from bigquant_spark.passes.verifier import MAX_PADDING


def apply_lookup_table(
    builder: OnnxBuilder, x: Value, keys: np.ndarray, values: np.ndarray, default: Any
) -> Tensor:
    """Maps each element of `x` to the value of the first key that equals it, or else to `default`."""
    keys, first_indices = np.unique(keys, return_index=True)
    table = np.concatenate([values[first_indices], np.full((1, *values.shape[1:]), default, values.dtype)])
    weights = {"keys": keys, "values": table}
    value = builder.add_node("translate", builder.to_graph_value(x, get_layout(x.shape)), weights=weights)
    return Tensor(value, (*x.shape, *values.shape[1:]), values.dtype)


def gather_table_rows(builder: OnnxBuilder, table: np.ndarray, ids: Value) -> Tensor:
    """Gathers rows of a constant table. An id that is negative or too large makes its row invalid."""
    if table.dtype == np.float32 or builder.node.consumer_ops == {"DequantizeLinear"}:
        if ids.dtype not in (np.int32, np.int64):
            ids = cast_tensor(builder, ids, np.int64)
        weights = {"weight": table.reshape(len(table), -1).astype(np.float32, copy=False)}
        value = builder.add_node(
            "embedding", builder.to_graph_value(ids, get_layout(ids.shape)), weights=weights
        )
        return Tensor(value, (*ids.shape, *table.shape[1:]), np.dtype(np.float32))
    producer = builder.find_producer(builder.materialize_tensor(ids))
    is_always_in_range = (
        producer is not None
        and producer.op == "reduce"
        and producer.attrs["kind"] == "argmax"
        and builder.types[producer.inputs[0]].shape[-1] <= len(table)
    )
    if not is_always_in_range:
        ids = cast_tensor(builder, ids, np.int64)
        builder.validity_checks.append(apply_elementwise(builder, "greater_equal", ids, 0))
        builder.validity_checks.append(apply_elementwise(builder, "less", ids, len(table)))
    return apply_lookup_table(builder, ids, np.arange(len(table)), table, 0)


def look_up_rows(builder: OnnxBuilder, table: Value, ids: Value) -> Value:
    """Like `gather_table_rows`, but constant `ids` give a constant."""
    rows = require_constant(table)
    if isinstance(ids, Tensor):
        return gather_table_rows(builder, rows, ids)
    for sample in builder.get_samples(ids):
        if sample.min() < 0 or sample.max() >= len(rows):
            raise UnsupportedError(
                f"it looks up ids from {sample.min()} to {sample.max()} in a table of {len(rows)} rows; "
                "is max_length too large?"
            )
    return builder.map_constants(rows.__getitem__, ids)


@register_converter("Gather")
def convert_gather(builder: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(x, axis)
    if not isinstance(indices, Tensor):
        return take_indices(builder, x, axis, indices)
    if x.shape[axis] == TOKENS:
        return gather_tokens(builder, x, axis, indices)
    gathered = gather_table_rows(builder, np.moveaxis(require_constant(x), axis, 0), indices)
    index_axes = range(len(indices.shape))
    table_axes = range(len(indices.shape), len(gathered.shape))
    return transpose_tensor(builder, gathered, [*table_axes[:axis], *index_axes, *table_axes[axis:]])


def _enumerate_elements(x: Value, rank: int | None = None) -> np.ndarray:
    """Returns the flat index of each element of `x`, or of each entry of its first `rank` axes."""
    if TOKENS in x.shape:
        raise UnsupportedError(f"its data of shape {format_shape(x.shape)} has a token axis")
    return np.arange(math.prod(x.shape[:rank])).reshape(x.shape[:rank])


def _locate_along_axis(x: Value, indices: np.ndarray, axis: int) -> np.ndarray:
    """Returns the flat indices into `x` that the `indices` of GatherElements or ScatterElements refer to."""
    if indices.ndim != len(x.shape):
        raise ValueError(f"indices of shape {indices.shape} must have the rank of {format_shape(x.shape)}")
    coordinates: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    coordinates[normalize_axis(x, axis)] = indices
    return _enumerate_elements(x)[*coordinates]


@register_converter("GatherElements")
def convert_gather_elements(builder: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    """Handles constant indices, and the forms with a token axis, which the fallback cannot take."""
    if isinstance(x, Tensor) and indices.shape[-2:] == (TOKENS, TOKENS):
        return Tensor("", indices.shape, x.dtype)  # a position term, which a later `match_attention` consumes
    if isinstance(x, Tensor) and x.shape[axis] == TOKENS:
        return gather_token_elements(builder, x, normalize_axis(x, axis), indices)
    if isinstance(x, Tensor) and TOKENS not in x.shape:
        return gather_elements(builder, x, _locate_along_axis(x, require_constant(indices), axis))
    if not isinstance(x, np.ndarray) or x.size != x.shape[axis] or TOKENS not in indices.shape:
        raise UnsupportedError(
            f"its data of shape {format_shape(x.shape)} is not a constant indexed per token"
        )
    if (x == x.flat[0]).all():
        return builder.fill_constant(indices.shape, x.flat[0])
    return gather_table_rows(builder, x.ravel(), indices)


@register_converter("GatherND")
def convert_gather_nd(builder: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if TOKENS in x.shape:
        return gather_token_coordinates(builder, x, indices, batch_dims)
    indices = require_constant(indices)
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise UnsupportedError(
            f"indices of shape {indices.shape} do not have the batch_dims={batch_dims} of {format_shape(x.shape)}"
        )
    entries = _enumerate_elements(x, batch_dims + indices.shape[-1])
    batch_coordinates = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    flat_indices = entries[*batch_coordinates, *np.moveaxis(indices, -1, 0)]
    return take_indices(builder, reshape_tensor(x, (entries.size, *x.shape[entries.ndim :])), 0, flat_indices)


def _apply_scatter(
    builder: OnnxBuilder, x: Value, positions: np.ndarray, updates: Value, reduction: str
) -> Value:
    """Writes `updates` to the flat indices `positions` of `x`, or combines them with its elements."""
    if positions.shape != updates.shape:
        raise UnsupportedError(
            f"updates must have shape {positions.shape}, not {format_shape(updates.shape)}"
        )
    if not positions.size:
        return x
    if reduction != "none":
        if reduction not in ("add", "mul", "max", "min") or x.dtype == bool:
            raise UnsupportedError(f"reduction={reduction!r} is not supported for {x.dtype}")
        if np.bincount(positions.ravel()).max() > 1:
            raise UnsupportedError(f"reduction={reduction!r} has repeated indices")
        updates = apply_binary(builder, reduction, gather_elements(builder, x, positions), updates)
    return scatter_elements(builder, x, positions, updates)


@register_converter("ScatterND")
def convert_scatter_nd(
    builder: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    positions = np.asarray(_enumerate_elements(x)[*np.moveaxis(require_constant(indices), -1, 0)])
    return _apply_scatter(builder, x, positions, updates, reduction)


@register_converter("ScatterElements")
def convert_scatter_elements(
    builder: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    positions = _locate_along_axis(x, require_constant(indices), axis)
    return _apply_scatter(builder, x, positions, updates, reduction)


def _clamp_slice(size: int, start: int, end: int, step: int) -> range:
    """Returns the indices that ONNX's Slice selects from an axis of `size`."""
    start, end = (index + size if index < 0 else index for index in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


@register_converter("Slice")
def convert_slice(
    builder: OnnxBuilder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    lengths = builder.sampled_lengths
    start_samples = [require_ints(sample) for sample in builder.get_samples(starts)]
    end_samples = [require_ints(sample) for sample in builder.get_samples(ends)]
    axis_count = len(start_samples[0])
    axes = range(axis_count) if axes is None else [normalize_axis(x, axis) for axis in require_ints(axes)]
    steps = [1] * axis_count if steps is None else require_ints(steps)
    for index, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        ranges = [
            _clamp_slice(
                bind_token_count(x.shape, length)[axis], start_sample[index], end_sample[index], step
            )
            for length, start_sample, end_sample in zip(lengths, start_samples, end_samples, strict=True)
        ]
        if x.shape[axis] == TOKENS:
            if ranges != [range(length) for length in lengths]:
                x = select_token(builder, x, axis, ranges)
        elif len(set(ranges)) == 1:
            x = slice_axis(builder, x, axis, ranges[0])
        else:
            raise UnsupportedError(
                f"starts and ends along the static axis {axis} depend on the token count: for {lengths} tokens "
                f"they select {ranges}"
            )
    return x


@register_converter("Concat")
def convert_concat(builder: OnnxBuilder, *inputs: Value, axis: int) -> Value:
    return concat_tensors(builder, *inputs, axis=axis)


def split_axis(builder: OnnxBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    """Splits a static axis into consecutive parts of `sizes`."""
    if sum(sizes) != x.shape[axis]:
        raise UnsupportedError(
            f"split={list(sizes)} does not match axis {axis} of shape {format_shape(x.shape)}"
        )
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_axis(builder, x, normalize_axis(x, axis), range(start, stop)) for start, stop in bounds]


def compute_chunk_sizes(total: int, chunk_size: int, chunk_count: int) -> list[int]:
    """Returns the sizes of consecutive chunks of `total` elements. The last ones may be short or empty."""
    return [min(chunk_size, max(total - index * chunk_size, 0)) for index in range(chunk_count)]


@register_converter("Split")
def convert_split(
    builder: OnnxBuilder, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    if split is None:
        output_count = builder.node.output_count
        sizes = compute_chunk_sizes(x.shape[axis], math.ceil(x.shape[axis] / output_count), output_count)
    else:
        sizes = require_ints(split)
    return tuple(split_axis(builder, x, axis, sizes))


@register_converter("Pad")
def convert_pad(
    builder: OnnxBuilder, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    widths = np.zeros((len(x.shape), 2), int)
    widths[slice(None) if axes is None else require_ints(axes)] = np.reshape(require_ints(pads), (2, -1)).T
    padded_axes = np.flatnonzero(widths.any(axis=1)).tolist()
    added = np.maximum(widths, 0)
    removed = np.maximum(-widths, 0).tolist()
    for axis in padded_axes:
        if x.shape[axis] == TOKENS:
            has_zero_fill = mode == "constant" and (value is None or not require_constant(value).any())
            if padded_axes == [axis] and widths[axis].sum() == 0 and has_zero_fill:
                return shift_tokens(builder, x, int(widths[axis, 0]))
            raise UnsupportedError(
                f"pads={require_ints(pads)} on the token axis of {format_shape(x.shape)} must keep its length and "
                "fill with zeros"
            )
        x = slice_axis(builder, x, axis, range(removed[axis][0], x.shape[axis] - removed[axis][1]))
        if mode == "constant":
            continue
        if mode not in ("edge", "reflect", "wrap") or added[axis].max() > MAX_PADDING:
            raise UnsupportedError(f"mode={mode!r} with pads={require_ints(pads)} is not supported")
        indices = np.pad(np.arange(x.shape[axis]), added[axis], mode)  # type: ignore[call-overload]
        x = take_indices(builder, x, axis, indices)
    if mode != "constant":
        return x
    fill_value = 0.0
    if value is not None and require_constant(value).size:
        fill_value = require_scalar(clip_infinities(require_constant(value)))
    layout = get_layout(x.shape, *padded_axes)
    return builder.apply_op("pad", x, layout, widths=added[layout], value=fill_value)


@register_converter("TopK")
def convert_top_k(
    builder: OnnxBuilder, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    """PyTorch sorts a batch of packed sequences by length, which is the identity for one row."""
    if x.shape[axis] != 1 or require_ints(k) != [1] or TOKENS in x.shape:
        raise UnsupportedError(f"it sorts axis {axis} of shape {format_shape(x.shape)}")
    return x, np.zeros(x.shape, np.int64)
