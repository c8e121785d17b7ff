"""Reductions, ArgMax and ArgMin, and cumulative sums."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_binary,
    apply_elementwise,
    cast_tensor,
)
from bigquant_spark.importers.common.tensor_ops.indexing import (
    slice_axis,
)
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import (
    squeeze_axes,
)
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    get_layout,
    normalize_axis,
    require_ints,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.tokens import find_extreme_token
from bigquant_spark.importers.onnx.registry import register_converter

_REDUCTION_KINDS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
}


def compute_norm(builder: OnnxBuilder, x: Value, axes: Sequence[int], p: int) -> Tensor:
    """Computes the L1 or L2 norm over `axes`, which remain with size 1."""
    if p == 1:
        return reduce_axes(builder, "sum", apply_elementwise(builder, "abs", x), axes)
    if p == 2:
        return apply_elementwise(builder, "sqrt", _compute_sum_of_squares(builder, x, axes))
    raise UnsupportedError(f"p={p} must be 1 or 2")


def _compute_sum_of_squares(builder: OnnxBuilder, x: Value, axes: Sequence[int]) -> Tensor:
    return reduce_axes(builder, "sum", apply_binary(builder, "mul", x, x), axes)


def _compute_log_sum(builder: OnnxBuilder, x: Value, axes: Sequence[int]) -> Tensor:
    return apply_elementwise(builder, "log", reduce_axes(builder, "sum", x, axes))


def _compute_log_sum_exp(builder: OnnxBuilder, x: Value, axes: Sequence[int]) -> Tensor:
    maximum = reduce_axes(builder, "max", x, axes)
    exponentials = apply_elementwise(builder, "exp", apply_binary(builder, "sub", x, maximum))
    return apply_binary(builder, "add", _compute_log_sum(builder, exponentials, axes), maximum)


_COMPOSITE_REDUCTIONS: dict[str, Callable[[OnnxBuilder, Value, Sequence[int]], Tensor]] = {
    "ReduceL1": functools.partial(compute_norm, p=1),
    "ReduceL2": functools.partial(compute_norm, p=2),
    "ReduceLogSum": _compute_log_sum,
    "ReduceLogSumExp": _compute_log_sum_exp,
    "ReduceSumSquare": _compute_sum_of_squares,
}


@register_converter(*_REDUCTION_KINDS, *_COMPOSITE_REDUCTIONS)
def convert_reduction(
    builder: OnnxBuilder, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    axes = [] if axes is None else [normalize_axis(x, axis) for axis in require_ints(axes)]
    if not axes and not noop_with_empty_axes:
        axes = list(range(len(x.shape)))
    op = builder.node.op
    source = builder.get_source_node(x)
    is_mask = source is not None and source.op == "Cast" and source.inputs[0].dtype == bool
    if op == "ReduceSum" and is_mask and x.dtype.kind in "iu" and TOKENS in (x.shape[axis] for axis in axes):
        # Only floats are summed along the tokens, and a count of tokens is exact in float32.
        y = cast_tensor(
            builder, reduce_axes(builder, "sum", cast_tensor(builder, x, np.float32), axes), x.dtype
        )
    elif op in _REDUCTION_KINDS:
        y = reduce_axes(builder, _REDUCTION_KINDS[op], x, axes)
    else:
        y = _COMPOSITE_REDUCTIONS[op](builder, x, axes)
    return y if keepdims else squeeze_axes(builder, y, axes)


@register_converter("ArgMax", "ArgMin")
def convert_arg_reduction(
    builder: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = normalize_axis(x, axis)
    size = x.shape[axis]
    kind = builder.node.op.lower()
    if x.dtype == np.float32:  # an index cannot propagate NaN
        builder.validity_checks.append(builder.materialize_tensor(x))
    if size == TOKENS:
        if select_last_index:
            raise UnsupportedError("along the token axis, select_last_index must be 0")
        y = find_extreme_token(builder, kind, x)
    elif select_last_index:
        index_from_end = reduce_axes(builder, kind, slice_axis(builder, x, axis, range(size)[::-1]), [axis])
        y = apply_elementwise(builder, "subtract", np.array(size - 1, np.int64), index_from_end)
    else:
        y = reduce_axes(builder, kind, x, [axis])
    return y if keepdims else squeeze_axes(builder, y, axis)


@register_converter("CumSum")
def convert_cumsum(
    builder: OnnxBuilder, x: Value, axis: Any, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    if exclusive or reverse:
        raise UnsupportedError(f"exclusive={exclusive} and reverse={reverse} must both be 0")
    axis = normalize_axis(x, *require_ints(axis))
    other_axes = [other for other in get_layout(x.shape) if other != axis]
    return builder.apply_op("running_sum", x, [axis, *other_axes], over_tokens=x.shape[axis] == TOKENS)
