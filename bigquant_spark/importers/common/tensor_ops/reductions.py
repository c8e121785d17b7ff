"""Reductions."""

import math
from collections.abc import Sequence

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine
from bigquant_spark.importers.common.values import Tensor, UnsupportedError, Value, format_shape, get_layout


def reduce_axes(builder: LayoutBuilder, kind: str, x: Value, axes: Sequence[int]) -> Tensor:
    """Reduces `x`, with a pooling node where one applies.

    Args:
        builder: The graph under construction.
        kind: "sum", "mean", "max", "min", "prod", "argmax" or "argmin".
        x: The input.
        axes: The non-negative axes to reduce. They remain in the result, with size 1.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    kept_axes = get_layout(shape)
    reduced_axes = [axis for axis in get_layout(x.shape) if axis in axes]
    reduced_sizes = [x.shape[axis] for axis in reduced_axes]
    if not reduced_axes and not kind.startswith("arg"):
        return builder.materialize_tensor(x)

    can_pool = x.dtype == np.float32 and TOKENS not in shape
    if can_pool and kind == "min":
        return apply_affine(builder, reduce_axes(builder, "max", apply_affine(builder, x, -1), axes), -1)
    if can_pool and kind in ("sum", "mean", "max"):
        if TOKENS in reduced_sizes and len(reduced_sizes) > 1:
            pooled_tokens = reduce_axes(builder, kind, x, reduced_axes[:1])
            return reduce_axes(builder, kind, pooled_tokens, reduced_axes[1:])
        value = builder.to_graph_value(x, reduced_axes + kept_axes)
        value = builder.reshape_value(value, (*reduced_sizes, math.prod(shape)))
        value = builder.add_node("global_pool", value, kind=kind)
    elif TOKENS in reduced_sizes:
        raise UnsupportedError(
            f"it computes the {kind} of {x.dtype} along the token axis of shape {format_shape(x.shape)}"
        )
    else:
        value = builder.to_graph_value(x, kept_axes + reduced_axes)
        value = builder.reshape_value(value, (*(shape[axis] for axis in kept_axes), math.prod(reduced_sizes)))
        value = builder.add_node("reduce", value, kind=kind)
    return Tensor(value, shape, np.dtype(builder.types[value].dtype))
