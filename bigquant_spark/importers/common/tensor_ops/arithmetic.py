"""Element-wise arithmetic, activations and casts, with NumPy's broadcasting."""

from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import FLOAT32_MAX, LayoutBuilder, clip_infinities
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Shape,
    Tensor,
    UnsupportedError,
    Value,
    broadcast_shapes,
    format_shape,
    get_compute_dtype,
    get_layout,
    merge_samples,
    pad_shape,
)
from bigquant_spark.ops.math_functions import MATH_FUNCTIONS

_FUNCTIONS_BY_KIND = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
}


def _align_constant(constant: np.ndarray, shape: Shape) -> np.ndarray:
    """Reshapes a constant that broadcasts to `shape`, so that it broadcasts to one item of the graph value."""
    padded_shape = pad_shape(constant.shape, len(shape))
    sizes = [padded_shape[axis] for axis in get_layout(shape) if shape[axis] != TOKENS]
    while sizes and sizes[0] <= 1:
        del sizes[0]
    return constant.reshape(sizes)


def _align_operand(builder: LayoutBuilder, x: Value, shape: Shape) -> str:
    """Returns a graph value of `x` that broadcasts to the graph value of a tensor of `shape`."""
    if (TOKENS in shape) != (TOKENS in x.shape):
        raise UnsupportedError(
            f"it broadcasts shape {format_shape(x.shape)} along the token axis of {format_shape(shape)}"
        )
    return builder.to_graph_value(x, get_layout(shape), len(shape))


def expand_tensor(builder: LayoutBuilder, x: Value, shape: Shape) -> Tensor:
    """Broadcasts `x` to `shape`."""
    if pad_shape(x.shape, len(shape)) == shape:
        return Tensor(builder.materialize_tensor(x).value, shape, x.dtype)
    if shape.count(TOKENS) > 1:
        raise UnsupportedError(f"the broadcast shape {format_shape(shape)} has two token axes")
    item_shape = [size for size in shape if size not in (1, TOKENS)]
    value = builder.add_node("expand", _align_operand(builder, x, shape), shape=item_shape)
    return builder.from_graph_value(value, get_layout(shape), len(shape))


def apply_elementwise(builder: LayoutBuilder, function: str, *operands: Any) -> Any:
    """Applies one of `MATH_FUNCTIONS`, at import time if every operand is an array.

    An operand that is a Python number takes the dtype of the first operand.
    """
    operands = tuple(np.array(x, operands[0].dtype) if isinstance(x, int | float) else x for x in operands)
    if all(isinstance(x, np.ndarray) for x in operands):
        return np.asarray(MATH_FUNCTIONS[function](*operands))
    shape = broadcast_shapes(*(x.shape for x in operands))
    resolved = [builder.resolve_length_dependence(x) for x in operands]
    weights = {
        str(position): clip_infinities(_align_constant(x, shape))
        for position, x in enumerate(resolved)
        if isinstance(x, np.ndarray)
    }
    inputs = [_align_operand(builder, x, shape) for x in resolved if isinstance(x, Tensor)]
    value = builder.add_node("formula", *inputs, weights=weights, function=function)
    return builder.from_graph_value(value, get_layout(shape), len(shape))


def apply_affine(builder: LayoutBuilder, x: Value, scale: Any = 1.0, shift: Any = 0.0) -> Any:
    """Computes `x * scale + shift`, where `scale` and `shift` are constants."""
    scale = np.asarray(scale, np.float64)
    shift = np.asarray(shift, np.float64)
    if isinstance(x, np.ndarray):
        return np.asarray(x * scale.astype(np.float32) + shift.astype(np.float32), np.float32)
    scale, shift = np.broadcast_arrays(scale, clip_infinities(shift))
    x = expand_tensor(builder, x, broadcast_shapes(x.shape, scale.shape))
    weights = {"scale": _align_constant(scale, x.shape), "shift": _align_constant(shift, x.shape)}
    return builder.apply_op("affine", x, weights=weights)


def apply_activation(builder: LayoutBuilder, x: Value, kind: str, *parameters: float) -> Tensor:
    """Applies the function `kind` of `ops.activations`."""
    return builder.apply_op("activation", x, activation=(kind, *parameters))


def apply_clip(
    builder: LayoutBuilder, x: Value, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX
) -> Tensor:
    """Clips `x` to [low, high], with a ReLU or with no node where that is equivalent."""
    low = max(low, -FLOAT32_MAX)
    high = min(high, FLOAT32_MAX)
    if (low, high) == (-FLOAT32_MAX, FLOAT32_MAX):
        return builder.materialize_tensor(x)
    if (low, high) == (0, FLOAT32_MAX):
        return apply_activation(builder, x, "relu")
    return apply_activation(builder, x, "clip", low, high)


def apply_binary(builder: LayoutBuilder, kind: str, a: Any, b: Any, *, allow_reciprocal: bool = True) -> Any:
    """Applies a binary operation with the cheapest node that computes it.

    Args:
        builder: The graph under construction.
        kind: "add", "sub", "mul", "div", "max" or "min".
        a: The left operand.
        b: The right operand.
        allow_reciprocal: Whether a division by a constant may become a multiplication, which the passes can
            fuse but which may differ in the last bit.
    """
    if np.float64 in (a.dtype, b.dtype) and a.dtype != b.dtype:  # one operand was rounded to float32 earlier
        a = cast_tensor(builder, a, np.float64, allow_widening=True)
        b = cast_tensor(builder, b, np.float64, allow_widening=True)
    constant_count = len([x for x in (a, b) if isinstance(x, np.ndarray)])
    is_float64_affine = a.dtype == np.float64 and constant_count == 1 and kind not in ("max", "min")
    if constant_count == 2 or not (a.dtype == np.float32 or is_float64_affine):
        return apply_elementwise(builder, _FUNCTIONS_BY_KIND[kind], a, b)
    if kind == "div" and (mean := _match_mean_over_tokens(builder, a, b)):
        return mean

    shape = broadcast_shapes(a.shape, b.shape)
    a = builder.resolve_length_dependence(a)
    b = builder.resolve_length_dependence(b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        inputs = [_align_operand(builder, x, shape) for x in (a, b)]
        value = builder.add_node("binary", *inputs, kind=kind)
        return builder.from_graph_value(value, get_layout(shape), len(shape))

    is_constant_second = isinstance(a, Tensor)
    x, constant = (a, b) if is_constant_second else (b, a)
    x = expand_tensor(builder, x, shape)
    match kind:
        case "add":
            return apply_affine(builder, x, shift=constant)
        case "mul":
            return apply_affine(builder, x, constant)
        case "sub" if is_constant_second:
            return apply_affine(builder, x, shift=-constant)
        case "sub":
            return apply_affine(builder, x, -1, constant)
        case "max" if constant.size == 1:
            return apply_clip(builder, x, low=constant.item())
        case "min" if constant.size == 1:
            return apply_clip(builder, x, high=constant.item())
        case "div" if is_constant_second and allow_reciprocal and np.isfinite(1 / constant).all():
            return apply_affine(builder, x, 1 / constant.astype(np.float64))
    operands = (x, constant) if is_constant_second else (constant, x)
    return apply_elementwise(builder, _FUNCTIONS_BY_KIND[kind], *operands)


def _match_mean_over_tokens(builder: LayoutBuilder, dividend: Value, divisor: Value) -> Tensor | None:
    """Returns a mean pool if `dividend` is a sum over the tokens and `divisor` is the token count."""
    if not (isinstance(dividend, Tensor) and isinstance(divisor, LengthDependentConstant)):
        return None
    pool = builder.find_producer(dividend)
    is_token_count = all(
        np.allclose(sample, length, rtol=1e-6)
        for sample, length in zip(divisor.samples, builder.sampled_lengths, strict=True)
    )
    if not (is_token_count and pool and pool.op == "global_pool" and pool.attrs["kind"] == "sum"):
        return None
    if not builder.types[pool.inputs[0]].is_ragged:
        return None
    mean = Tensor(builder.add_node("global_pool", *pool.inputs, kind="mean"), dividend.shape, dividend.dtype)
    return expand_tensor(builder, mean, broadcast_shapes(dividend.shape, divisor.shape))


def cast_tensor(builder: LayoutBuilder, x: Value, dtype: Any, *, allow_widening: bool = False) -> Any:
    """Casts `x` to the dtype that stores `dtype`.

    The result of float32 arithmetic is rounded already, so a cast to float64 leaves it float32 unless
    `allow_widening` is set.
    """
    is_float32_result = isinstance(x, Tensor) and x.dtype == np.float32
    if is_float32_result and not allow_widening and not builder.find_source_inputs(x):
        dtype = get_compute_dtype(np.dtype(dtype))
    else:
        dtype = builder.get_dtype(dtype)
    if x.dtype == dtype:
        return x
    if isinstance(x, LengthDependentConstant):
        return merge_samples([sample.astype(dtype) for sample in x.samples], x.lengths)
    if isinstance(x, np.ndarray):
        return x.astype(dtype)
    return builder.apply_op("cast", x, dtype=dtype.name)
