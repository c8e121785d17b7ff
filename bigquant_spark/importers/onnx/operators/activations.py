"""Activation functions."""

from typing import Any

import numpy as np

from bigquant_spark.importers.common.builder import FLOAT32_MAX
from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_activation,
    apply_affine,
    apply_binary,
    apply_clip,
    apply_elementwise,
)
from bigquant_spark.importers.common.values import (
    Tensor,
    Value,
    require_scalar,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.registry import register_converter

_PARAMETERLESS_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hard_swish"}


@register_converter(*_PARAMETERLESS_ACTIVATIONS)
def convert_activation(builder: OnnxBuilder, x: Value) -> Value:
    return apply_activation(builder, x, _PARAMETERLESS_ACTIVATIONS[builder.node.op])


@register_converter("Relu")
def convert_relu(builder: OnnxBuilder, x: Value) -> Value:
    return apply_binary(builder, "max", x, np.zeros((), x.dtype))


@register_converter("Clip")
def convert_clip(builder: OnnxBuilder, x: Value, min: Any = None, max: Any = None) -> Value:
    if x.dtype == np.float32 and not isinstance(min, Tensor) and not isinstance(max, Tensor):
        low = -FLOAT32_MAX if min is None else require_scalar(min)
        high = FLOAT32_MAX if max is None else require_scalar(max)
        return apply_clip(builder, x, low, high)
    if min is not None:
        x = apply_binary(builder, "max", x, min)
    if max is not None:
        x = apply_binary(builder, "min", x, max)
    return x


@register_converter("LeakyRelu")
def convert_leaky_relu(builder: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return apply_activation(builder, x, "leaky_relu", alpha)


@register_converter("PRelu")
def convert_prelu(builder: OnnxBuilder, x: Value, slope: Value) -> Value:
    if isinstance(slope, np.ndarray) and slope.size == 1:
        return convert_leaky_relu(builder, x, alpha=require_scalar(slope))
    if isinstance(slope, np.ndarray) and (slope <= 1).all():
        return apply_binary(builder, "max", x, apply_affine(builder, x, slope))
    positive_part = apply_clip(builder, x, low=0)
    negative_part = apply_binary(builder, "mul", apply_clip(builder, x, high=0), slope)
    return apply_binary(builder, "add", positive_part, negative_part)


@register_converter("Elu")
def convert_elu(builder: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return apply_activation(builder, x, "elu", alpha)


@register_converter("Selu")
def convert_selu(
    builder: OnnxBuilder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Value:
    return apply_affine(builder, apply_activation(builder, x, "elu", alpha), gamma)


@register_converter("Celu")
def convert_celu(builder: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha <= 0:
        raise ValueError(f"alpha={alpha} must be positive")
    scaled = apply_affine(builder, x, 1 / alpha)
    return apply_affine(builder, apply_activation(builder, scaled, "elu", 1.0), alpha)


@register_converter("HardSigmoid")
def convert_hard_sigmoid(builder: OnnxBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return apply_activation(builder, x, "hard_sigmoid", alpha, beta)


@register_converter("ThresholdedRelu")
def convert_thresholded_relu(builder: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return apply_activation(builder, x, "threshold", alpha, 0.0)


@register_converter("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def convert_gelu(
    builder: OnnxBuilder, x: Value, bias: Value | None = None, *, approximate: str = "none"
) -> Value:
    if bias is not None:
        x = apply_binary(builder, "add", x, bias)
    uses_tanh = approximate == "tanh" or builder.node.op == "com.microsoft.FastGelu"
    return apply_activation(builder, x, "gelu_tanh" if uses_tanh else "gelu")


@register_converter("Swish")
def convert_swish(builder: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    gate = apply_activation(builder, apply_affine(builder, x, alpha), "sigmoid")
    return apply_binary(builder, "mul", x, gate)


@register_converter("com.microsoft.QuickGelu")
def convert_quick_gelu(builder: OnnxBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    if alpha in (0, 1):
        return convert_swish(builder, x, alpha=alpha)
    # The first factor and the SiLU fuse into the layer that produces `x`.
    return apply_affine(
        builder, apply_activation(builder, apply_affine(builder, x, alpha), "silu"), 1 / alpha
    )


@register_converter("Mish")
def convert_mish(builder: OnnxBuilder, x: Value) -> Value:
    gate = apply_activation(builder, apply_elementwise(builder, "softplus", x), "tanh")
    return apply_binary(builder, "mul", x, gate)


@register_converter("Softsign")
def convert_softsign(builder: OnnxBuilder, x: Value) -> Value:
    magnitude = apply_binary(builder, "max", x, apply_affine(builder, x, -1))
    return apply_binary(builder, "div", x, apply_affine(builder, magnitude, shift=1))


@register_converter("Shrink")
def convert_shrink(builder: OnnxBuilder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    signed_bias = apply_affine(builder, apply_elementwise(builder, "sign", x), bias)
    shrunk = apply_binary(builder, "sub", x, signed_bias)
    exceeds_threshold = apply_elementwise(builder, "greater", apply_elementwise(builder, "abs", x), lambd)
    return apply_elementwise(builder, "where", exceeds_threshold, shrunk, np.zeros((), np.float32))
