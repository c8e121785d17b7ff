"""1-D and 2-D convolutions. The fallback takes other ranks, and weights that are computed at run time."""

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.windows import (
    Sizes,
    apply_per_image,
    compute_dilated_kernel,
    extend_pads_to_2d,
    extend_to_2d,
    require_image,
    resolve_padding,
    split_padding,
)
from bigquant_spark.importers.common.values import Value, require_constant
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.indexing import convert_pad
from bigquant_spark.importers.onnx.operators.tokens import convolve_tokens
from bigquant_spark.importers.onnx.registry import register_converter


def _get_2d_kernels(weight: Value) -> np.ndarray:
    return require_constant(weight).reshape(*weight.shape[:2], *extend_to_2d(weight.shape[2:]))


@register_converter("Conv")
def convert_conv(
    builder: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    if (
        x.shape[2:] == (TOKENS,)
        and auto_pad == "NOTSET"
        and extend_to_2d(strides) == extend_to_2d(dilations) == (1, 1)
    ):
        return convolve_tokens(builder, x, require_constant(weight), bias, pads or (0, 0))
    require_image(x)
    kernels = _get_2d_kernels(weight)
    stride = extend_to_2d(strides)
    dilation = extend_to_2d(dilations)
    padding = resolve_padding(x, compute_dilated_kernel(kernels.shape[2:], dilation), stride, pads, auto_pad)
    if extend_to_2d(x.shape[2:]) == kernels.shape[2:] == (1, 1) and group == 1 and not any(padding):
        return apply_linear(builder, x, 1, kernels[:, :, 0, 0], bias)
    weights = {
        "weight": np.ascontiguousarray(kernels.transpose(0, 2, 3, 1)),
        "bias": None if bias is None else require_constant(bias),
    }
    return apply_per_image(
        builder, "conv", x, weights=weights, stride=stride, padding=padding, dilation=dilation, groups=group
    )


@register_converter("ConvTranspose")
def convert_conv_transpose(
    builder: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    require_image(x)
    spatial_rank = len(x.shape) - 2
    kernels = _get_2d_kernels(weight)
    stride = extend_to_2d(strides)
    dilation = extend_to_2d(dilations)
    padding = np.array(extend_pads_to_2d(None if auto_pad == "VALID" else pads))  # crops the output
    leading_zeros = np.zeros(2, int)
    trailing_zeros = np.array(extend_to_2d(output_padding, 0))
    if output_shape or auto_pad.startswith("SAME"):
        input_size = np.array(extend_to_2d(x.shape[2:]))
        output_size = extend_to_2d(output_shape[-spatial_rank:]) if output_shape else input_size * stride
        spans = compute_dilated_kernel(kernels.shape[2:], dilation)
        total_padding = (input_size - 1) * stride + trailing_zeros + spans - output_size
        # A negative total adds elements. The specification splits it like any other total, but with
        # output_shape they all go at the end, as TensorFlow's exports expect.
        if output_shape:
            trailing_zeros += np.maximum(-total_padding, 0)
            total_padding = np.maximum(total_padding, 0)
        padding = np.array(split_padding(total_padding, auto_pad))
        leading_zeros = np.maximum(-padding[:2], 0)
        trailing_zeros += np.maximum(-padding[2:], 0)
        padding = np.maximum(padding, 0)

    # [inputs, outputs per group, height, width] to [outputs, height, width, inputs per group]
    grouped = kernels.reshape(group, -1, *kernels.shape[1:]).transpose(0, 2, 3, 4, 1)
    weights = {"weight": grouped.reshape(-1, *grouped.shape[2:])}
    if bias is not None and not leading_zeros.any():
        weights["bias"] = require_constant(bias)
    y: Value = apply_per_image(
        builder,
        "conv_transpose",
        x,
        weights=weights,
        groups=group,
        stride=stride,
        padding=padding,
        output_padding=trailing_zeros,
        dilation=dilation,
    )
    if not leading_zeros.any():
        return y
    # The bias applies to the added elements too, so it comes after the padding.
    y = convert_pad(builder, y, np.array([0, 0, *leading_zeros[-spatial_rank:], *[0] * len(x.shape)]))
    if bias is None:
        return y
    return apply_affine(builder, y, shift=require_constant(bias).reshape(-1, *[1] * spatial_rank))
