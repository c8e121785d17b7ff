"""Softmax and normalization."""

import math
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_affine,
    apply_binary,
    apply_clip,
    apply_elementwise,
)
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    get_layout_ending_in,
    normalize_axis,
    require_constant,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder, OnnxNode
from bigquant_spark.importers.onnx.operators.infinite_masks import restore_nan_of_masked_vectors
from bigquant_spark.importers.onnx.operators.reductions import compute_norm
from bigquant_spark.importers.onnx.registry import register_converter

_MIN_NORM = np.finfo(np.float32).tiny.item()  # keeps a vector of zeros from becoming NaN


def _apply_to_trailing_axes(builder: OnnxBuilder, op: str, x: Value, axis: int, **arguments: Any) -> Tensor:
    """Applies an operator on vectors to the axes from `axis` on, flattened into one."""
    tensor = builder.materialize_tensor(x)
    flat_shape = builder.infer_shape(lambda shape: (*shape[:axis], math.prod(shape[axis:])), x)
    flat = reshape_tensor(tensor, flat_shape)
    return reshape_tensor(
        builder.apply_op(op, flat, get_layout_ending_in(flat_shape, axis), **arguments), x.shape
    )


def apply_softmax(builder: OnnxBuilder, x: Value, axis: int, log: bool = False) -> Tensor:
    """Applies a softmax along one axis."""
    return builder.apply_op("softmax", x, get_layout_ending_in(x.shape, normalize_axis(x, axis)), log=log)


def apply_softmax_for_opset(
    builder: OnnxBuilder, x: Value, axis: int, opset: int, log: bool = False
) -> Tensor:
    """Like `apply_softmax`, but before opset 13 the softmax covers all the axes from `axis` on."""
    if opset < 13:
        return _apply_to_trailing_axes(builder, "softmax", x, normalize_axis(x, axis), log=log)
    return apply_softmax(builder, x, axis, log)


def get_softmax_axis(node: OnnxNode) -> int:
    return node.attrs.get("axis", 1 if node.opset < 13 else -1)


@register_converter("Softmax", "LogSoftmax")
def convert_softmax(builder: OnnxBuilder, x: Value, *, axis: int | None = None) -> Value:
    node = builder.node
    axis = normalize_axis(x, get_softmax_axis(node))
    y = apply_softmax_for_opset(builder, x, axis, node.opset, log=node.op == "LogSoftmax")
    return restore_nan_of_masked_vectors(
        builder, x, y, range(axis, len(x.shape) if node.opset < 13 else axis + 1)
    )


def _apply_scale_and_bias(builder: OnnxBuilder, x: Value, scale: Value, bias: Value | None) -> Value:
    x = apply_binary(builder, "mul", x, scale)
    return x if bias is None else apply_binary(builder, "add", x, bias)


def _standardize_trailing_axes(builder: OnnxBuilder, x: Value, axis: int, epsilon: float) -> Tensor:
    width = abs(math.prod(x.shape[axis:]))  # negative with a token axis, which is rejected below
    weights = {"scale": np.ones(width), "shift": np.zeros(width)}
    return _apply_to_trailing_axes(builder, "layer_norm", x, axis, weights=weights, epsilon=epsilon)


def _align_to_channels(x: Value, *parameters: Any) -> list[Any]:
    """Appends axes of size 1, so that each parameter broadcasts from axis 1 of `x`."""
    return [
        reshape_tensor(parameter, (*parameter.shape, *[1] * (len(x.shape) - 1 - len(parameter.shape))))
        for parameter in parameters
    ]


def _compute_root_mean_square(builder: OnnxBuilder, x: Value, axis: int, epsilon: float) -> Tensor:
    mean_square = reduce_axes(builder, "mean", apply_binary(builder, "mul", x, x), range(axis, len(x.shape)))
    return apply_elementwise(builder, "sqrt", apply_affine(builder, mean_square, shift=epsilon))


@register_converter("LayerNormalization")
def convert_layer_norm(
    builder: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axis = normalize_axis(x, axis)
    y = _apply_scale_and_bias(builder, _standardize_trailing_axes(builder, x, axis, epsilon), scale, bias)
    if builder.node.output_count == 1:
        return (y,)
    mean = reduce_axes(builder, "mean", x, range(axis, len(x.shape)))
    std = _compute_root_mean_square(builder, apply_binary(builder, "sub", x, mean), axis, epsilon)
    return y, mean, apply_elementwise(builder, "reciprocal", std)


def _normalize_by_root_mean_square(
    builder: OnnxBuilder, x: Value, scale: Value, axis: int, epsilon: float
) -> tuple[Value, Value]:
    """The result, and the root mean square."""
    root_mean_square = _compute_root_mean_square(builder, x, normalize_axis(x, axis), epsilon)
    y = apply_binary(builder, "mul", apply_binary(builder, "div", x, root_mean_square), scale)
    return y, root_mean_square


@register_converter("RMSNormalization")
def convert_rms_norm(
    builder: OnnxBuilder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    y, _ = _normalize_by_root_mean_square(builder, x, scale, axis, epsilon)
    return y


@register_converter("SimplifiedLayerNormalization")
def convert_simplified_layer_norm(
    builder: OnnxBuilder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    """ONNX Runtime's name for RMSNormalization, with the reciprocal of the root mean square as a second output."""
    y, root_mean_square = _normalize_by_root_mean_square(builder, x, scale, axis, epsilon)
    return y, apply_elementwise(builder, "reciprocal", root_mean_square)


def _add_skip(builder: OnnxBuilder, x: Value, skip: Value, bias: Value | None) -> Value:
    """The bias comes first, so that it folds into the layer that produces `x`."""
    return apply_binary(builder, "add", x if bias is None else apply_binary(builder, "add", x, bias), skip)


@register_converter("com.microsoft.SkipLayerNormalization")
def convert_skip_layer_norm(
    builder: OnnxBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _add_skip(builder, x, skip, bias)
    return *convert_layer_norm(builder, total, gamma, beta, epsilon=epsilon), total


@register_converter("com.microsoft.SkipSimplifiedLayerNormalization")
def convert_skip_rms_norm(
    builder: OnnxBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _add_skip(builder, x, skip, bias)
    y, inverse_root = convert_simplified_layer_norm(builder, total, gamma, epsilon=epsilon)
    return y, apply_affine(builder, inverse_root, 0), inverse_root, total  # the mean counts as 0


@register_converter("BatchNormalization")
def convert_batch_norm(
    builder: OnnxBuilder,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    output_count = builder.node.output_count
    if training_mode or output_count > 1:
        raise UnsupportedError(
            f"training_mode={training_mode} with {output_count} outputs is for training; "
            "export the model in evaluation mode"
        )
    constants = (require_constant(parameter).astype(np.float64) for parameter in parameters)
    scale, bias, mean, variance = _align_to_channels(x, *constants)
    # Two nodes, so that the passes can subtract a large mean before any multiplication.
    centered = apply_affine(builder, x, shift=-mean)
    return apply_affine(builder, centered, scale / np.sqrt(variance + epsilon), bias)


@register_converter("InstanceNormalization")
def convert_instance_norm(
    builder: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    standardized = _standardize_trailing_axes(builder, x, 2, epsilon)
    return _apply_scale_and_bias(builder, standardized, *_align_to_channels(x, scale, bias))


@register_converter("GroupNormalization")
def convert_group_norm(
    builder: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    grouped = reshape_tensor(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    standardized = reshape_tensor(_standardize_trailing_axes(builder, grouped, 2, epsilon), x.shape)
    # Before opset 21 the parameters are per group, not per channel.
    per_channel = (
        np.repeat(require_constant(parameter), x.shape[1] // parameter.shape[0])
        for parameter in (scale, bias)
    )
    return _apply_scale_and_bias(builder, standardized, *_align_to_channels(x, *per_channel))


@register_converter("LpNormalization")
def convert_lp_normalization(builder: OnnxBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    axis = normalize_axis(x, axis)
    if p == 2:
        return builder.apply_op("unit_length", x, get_layout_ending_in(x.shape, axis), epsilon=_MIN_NORM)
    norm = apply_clip(builder, compute_norm(builder, x, [axis], p), low=_MIN_NORM)
    return apply_binary(builder, "div", x, norm)


@register_converter("LRN")
def convert_lrn(
    builder: OnnxBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return builder.apply_op(
        "lrn", x, get_layout_ending_in(x.shape, 1), size=size, alpha=alpha, beta=beta, bias=bias
    )
