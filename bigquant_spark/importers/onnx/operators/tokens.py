"""The forms of ONNX operators that index along a dynamic token axis."""

import math
from collections.abc import Sequence

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.indexing import slice_axis, take_indices
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    get_layout,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder


def find_extreme_token(builder: OnnxBuilder, kind: str, x: Value) -> Tensor:
    """The "argmax" or "argmin" of a tensor that has one element for each token. The token axis gets size 1."""
    if math.prod(x.shape) != TOKENS:
        raise UnsupportedError(
            f"its input of shape {format_shape(x.shape)} has several elements for each token"
        )
    if kind == "argmin":  # unlike negation, a bitwise complement cannot overflow
        x = (
            apply_affine(builder, x, -1)
            if x.dtype.kind == "f"
            else apply_elementwise(builder, "bitwise_not", x)
        )
    index = builder.add_node("token_argmax", builder.to_graph_value(x, get_layout(x.shape)))
    return Tensor(index, (1,) * len(x.shape), np.dtype(np.int64))


def gather_tokens(builder: OnnxBuilder, x: Value, axis: int, indices: Value) -> Value:
    """Like `np.take` along the token axis. A computed index outside the row makes that row invalid."""
    if not isinstance(indices, Tensor):
        return take_indices(builder, x, axis, indices)
    if TOKENS in indices.shape or (math.prod(x.shape[:axis]) > 1 and math.prod(indices.shape) > 1):
        raise UnsupportedError(
            f"it gathers indices of shape {format_shape(indices.shape)} along the token axis of "
            f"{format_shape(x.shape)}"
        )
    value = builder.add_node(
        "gather_tokens",
        builder.to_graph_value(x, get_layout(x.shape)),
        builder.to_graph_value(indices, get_layout(indices.shape)),
    )
    return Tensor(value, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def gather_token_elements(builder: OnnxBuilder, x: Value, axis: int, indices: Value) -> Value:
    """GatherElements along the token axis, if every element has the same index."""
    index: Value | None = None
    if isinstance(indices, Tensor):
        index = indices
        while (node := builder.get_source_node(index)) and node.op in (
            "Expand",
            "Tile",
            "Unsqueeze",
            "Reshape",
        ):
            index = node.inputs[0]
    elif all(np.ptp(sample) == 0 for sample in builder.get_samples(indices)):
        index = builder.map_constants(lambda sample: sample.ravel()[:1], indices)
    expected_shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if index is None or math.prod(index.shape) != 1 or indices.shape != expected_shape:
        raise UnsupportedError(
            f"its indices of shape {format_shape(indices.shape)} do not select one token of {format_shape(x.shape)}"
        )
    return reshape_tensor(gather_tokens(builder, x, axis, index), expected_shape)


def gather_token_coordinates(builder: OnnxBuilder, x: Value, coordinates: Value, batch_dims: int) -> Value:
    """GatherND, if the coordinates index the token axis and otherwise only axes of size 1."""
    indexed_shape = x.shape[: batch_dims + coordinates.shape[-1]]
    if math.prod(indexed_shape) != TOKENS or TOKENS in indexed_shape[:batch_dims]:
        raise UnsupportedError(
            f"its indices of shape {format_shape(coordinates.shape)} do not select tokens of {format_shape(x.shape)}"
        )
    token_axis = indexed_shape.index(TOKENS)

    def select_coordinate(axis: int) -> Value:
        column = axis - batch_dims
        source = builder.get_source_node(coordinates)
        if (
            source
            and source.op == "Concat"
            and all(part.shape == (*coordinates.shape[:-1], 1) for part in source.inputs)
        ):
            return source.inputs[column]  # which keeps a constant coordinate constant
        if isinstance(coordinates, Tensor):
            return slice_axis(builder, coordinates, len(coordinates.shape) - 1, range(column, column + 1))
        return builder.map_constants(lambda sample: sample[..., column], coordinates)

    for axis in range(batch_dims, len(indexed_shape)):
        if axis != token_axis:
            _require_unit_axis_index(builder, select_coordinate(axis))
    tokens = gather_tokens(builder, x, token_axis, select_coordinate(token_axis))
    return reshape_tensor(tokens, (*coordinates.shape[:-1], *x.shape[len(indexed_shape) :]))


def _require_unit_axis_index(builder: OnnxBuilder, index: Value) -> None:
    if isinstance(index, Tensor):
        builder.validity_checks.append(apply_elementwise(builder, "equal", index, 0))
    elif any(sample.any() for sample in builder.get_samples(index)):
        raise UnsupportedError("it has an index other than 0 for an axis of size 1")


def _collect_token_windows(builder: OnnxBuilder, x: Value, first_offset: int, size: int) -> str:
    tokens = builder.to_graph_value(x, get_layout(x.shape))
    vectors = builder.reshape_value(tokens, (TOKENS, math.prod(x.shape) // TOKENS))
    name = f"{builder.source_name}/windows"
    return builder.add_node("token_windows", vectors, name=name, first_offset=first_offset, size=size)


def shift_tokens(builder: OnnxBuilder, x: Value, distance: int) -> Tensor:
    """Moves each token `distance` positions toward the row's end, and fills the vacated positions with zeros."""
    return Tensor(_collect_token_windows(builder, x, -distance, 1), x.shape, x.dtype)


def convolve_tokens(
    builder: OnnxBuilder, x: Value, weight: np.ndarray, bias: Value | None, pads: Sequence[int]
) -> Tensor:
    """A convolution of [1, channels, tokens] by [outputs, channels, size], with `pads` that keep the length."""
    output_count, channel_count, size = weight.shape
    if x.shape != (1, channel_count, TOKENS) or sum(pads) != size - 1:
        raise UnsupportedError(
            f"along the token axis of {format_shape(x.shape)}, it must have one group and keep the length, but its "
            f"weight has shape {weight.shape} and pads={list(pads)}"
        )
    windows = Tensor(
        _collect_token_windows(builder, x, -pads[0], size), (1, size * channel_count, TOKENS), x.dtype
    )
    return apply_linear(builder, windows, 1, weight.transpose(0, 2, 1).reshape(output_count, -1), bias)


def resolve_token_count(builder: OnnxBuilder, x: Value) -> Value:
    """Returns `x`, as a tensor that is computed at run time if it is the row's token count."""
    if not isinstance(x, LengthDependentConstant) or [sample.ravel().tolist() for sample in x.samples] != [
        [length] for length in x.lengths
    ]:
        return x
    count = reduce_axes(builder, "sum", builder.fill_constant((TOKENS,), 1, np.float32), [0])
    return reshape_tensor(cast_tensor(builder, count, x.dtype), x.shape)
