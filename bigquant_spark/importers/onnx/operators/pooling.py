"""Pooling."""

import math
from collections.abc import Sequence

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_binary, apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.general_pooling import (
    MAX_TAPS,
    AxisWindows,
    compute_window_maxima,
    compute_window_sums,
    compute_windows,
)
from bigquant_spark.importers.common.tensor_ops.indexing import take_indices
from bigquant_spark.importers.common.tensor_ops.pooling import apply_pooling
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, squeeze_axes
from bigquant_spark.importers.common.tensor_ops.windows import Sizes
from bigquant_spark.importers.common.values import Value
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.indexing import apply_lookup_table
from bigquant_spark.importers.onnx.operators.reductions import compute_norm
from bigquant_spark.importers.onnx.registry import register_converter


@register_converter("MaxPool", "AveragePool", folds_constants=True)
def convert_pool(
    builder: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    pads: Sizes = None,
    dilations: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Value | tuple[Value, Value]:
    kind = "max" if builder.node.op == "MaxPool" else "mean"
    if kind == "max" and builder.node.used_output_count > 1:
        windows = compute_windows(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
        floats = cast_tensor(builder, builder.materialize_tensor(x), np.float32)
        maxima = cast_tensor(builder, compute_window_maxima(builder, floats, windows), x.dtype)
        return maxima, _compute_max_indices(builder, floats, windows, is_column_major=bool(storage_order))
    return apply_pooling(
        builder,
        x,
        kind=kind,
        kernel_shape=kernel_shape,
        strides=strides,
        pads=pads,
        dilations=dilations,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )


def _compute_max_indices(
    builder: OnnxBuilder, x: Value, windows: Sequence[AxisWindows], is_column_major: bool
) -> Value:
    """Computes MaxPool's second output: the flat index in `x` of each window's first maximum."""
    rank = len(windows)
    batch_and_channels = x.shape[:2]
    spatial_shape = x.shape[2:]
    plane_size = math.prod(spatial_shape)
    tap_count = math.prod(window.taps.size for window in windows)
    if tap_count > MAX_TAPS:
        raise ValueError(f"its windows have {tap_count:,} elements in total; the limit is {MAX_TAPS:,}")
    coordinates = tuple(  # these broadcast to [*output_shape, *kernel_shape]
        np.expand_dims(window.clamp_taps(), [other for other in range(2 * rank) if other % rank != axis])
        for axis, window in enumerate(windows)
    )
    output_shape = [len(window.taps) for window in windows]
    taps = np.ravel_multi_index(coordinates, spatial_shape).reshape(math.prod(output_shape), -1)
    gathered = take_indices(builder, reshape_tensor(x, (*batch_and_channels, plane_size)), 2, taps)
    builder.validity_checks.append(gathered)  # an index cannot propagate NaN

    index_in_window = squeeze_axes(builder, reduce_axes(builder, "argmax", gathered, [3]), 3)
    tap_index = apply_elementwise(builder, "add", index_in_window, np.arange(0, taps.size, taps.shape[1]))
    table = np.ravel_multi_index(coordinates, spatial_shape, order="F" if is_column_major else "C").ravel()
    index_in_plane = apply_lookup_table(builder, tap_index, np.arange(table.size), table, 0)
    plane_offsets = plane_size * np.arange(math.prod(batch_and_channels)).reshape(*batch_and_channels, 1)
    indices = apply_elementwise(builder, "add", index_in_plane, plane_offsets)
    return reshape_tensor(indices, (*batch_and_channels, *output_shape))


@register_converter("LpPool", folds_constants=True)
def convert_lp_pool(
    builder: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    pads: Sizes = None,
    dilations: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Value:
    windows = compute_windows(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    x = builder.materialize_tensor(x)
    if p == 2:
        squares = apply_binary(builder, "mul", x, x)
        return apply_elementwise(builder, "sqrt", compute_window_sums(builder, squares, windows))
    magnitudes = apply_elementwise(builder, "abs", x)
    if p == 1:
        return compute_window_sums(builder, magnitudes, windows)
    powers = apply_elementwise(builder, "power", magnitudes, p)
    return apply_elementwise(builder, "power", compute_window_sums(builder, powers, windows), 1 / p)


@register_converter("GlobalAveragePool", "GlobalMaxPool")
def convert_global_pool(builder: OnnxBuilder, x: Value) -> Value:
    kind = "max" if builder.node.op == "GlobalMaxPool" else "mean"
    return reduce_axes(builder, kind, x, range(2, len(x.shape)))


@register_converter("GlobalLpPool")
def convert_global_lp_pool(builder: OnnxBuilder, x: Value, *, p: int = 2) -> Value:
    return compute_norm(builder, x, range(2, len(x.shape)), p)
