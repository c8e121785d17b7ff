"""QDQ and QOperator models, converted to float graphs with fake quantization.

Weights are dequantized, and a quantized tensor becomes a float tensor that holds its integer values. Saturation,
which often replaces a ReLU, is a separate node from rounding, so that `quantize` can remove only the rounding.

A QOperator node takes each quantized input as three consecutive inputs: the values, the scale and the zero
point. The output's scale and zero point follow.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_activation,
    apply_affine,
    apply_binary,
    apply_clip,
    apply_elementwise,
    cast_tensor,
)
from bigquant_spark.importers.common.tensor_ops.indexing import (
    concat_tensors,
)
from bigquant_spark.importers.common.tensor_ops.pooling import apply_pooling
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import (
    transpose_tensor,
)
from bigquant_spark.importers.common.tensor_ops.windows import (
    Sizes,
)
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    normalize_axis,
    require_constant,
)
from bigquant_spark.importers.onnx.builder import GRAPH_OUTPUT, OnnxBuilder
from bigquant_spark.importers.onnx.operators.activations import convert_leaky_relu
from bigquant_spark.importers.onnx.operators.convolution import convert_conv
from bigquant_spark.importers.onnx.operators.matmul import convert_gemm, convert_matmul
from bigquant_spark.importers.onnx.operators.normalization import apply_softmax_for_opset
from bigquant_spark.importers.onnx.registry import register_converter

_DYNAMIC_QUANTIZATION_CONSUMERS = frozenset(
    {"MatMulInteger", "ConvInteger", "DequantizeLinear", "Mul", "QAttention"}
)
# Makes `inspect.signature`, and so the check for unknown attributes, see the attributes of Conv.
_accept_conv_attributes = functools.wraps(convert_conv, assigned=())


def _align_qparam(x: Value, qparam: Any, axis: int, block_size: int) -> np.ndarray:
    """Returns a scale or zero point, per tensor, per axis or per block, as an array that broadcasts to `x`."""
    array = require_constant(0 if qparam is None else qparam).astype(np.float32)
    if array.size == 1:
        return array.reshape(())
    axis = normalize_axis(x, axis)
    if block_size:
        return array.take(np.arange(x.shape[axis]) // block_size, axis)
    return array.reshape(-1, *[1] * (len(x.shape) - axis - 1)) if array.ndim == 1 else array


@register_converter("DequantizeLinear", "com.microsoft.DequantizeLinear", folds_constants=True)
def convert_dequantize(
    builder: OnnxBuilder,
    x: Value,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    scale = _align_qparam(x, scale, axis, block_size)
    zero_point = _align_qparam(x, zero_point, axis, block_size)
    if isinstance(x, np.ndarray):
        return np.asarray((x.astype(np.float32) - zero_point) * scale)
    shift = -zero_point * scale.astype(np.float64)
    return apply_affine(builder, cast_tensor(builder, x, np.float32), scale, shift)


def _get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    """Like `np.iinfo`, but also for types of fewer than 8 bits."""
    if "float" in dtype.name:
        raise UnsupportedError(f"the quantized type {dtype} is not supported")
    bit_count = int(dtype.name.rpartition("int")[2])
    if dtype.name.startswith("u"):
        return 0, 2**bit_count - 1
    return -(2 ** (bit_count - 1)), 2 ** (bit_count - 1) - 1


@register_converter("QuantizeLinear", "com.microsoft.QuantizeLinear")
def convert_quantize(
    builder: OnnxBuilder,
    x: Value,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    if zero_point is None:
        qmin, qmax = _get_integer_range(helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8))
    else:
        qmin, qmax = _get_integer_range(zero_point.dtype)
    scale = _align_qparam(x, scale, axis, block_size)
    zero_point = _align_qparam(x, zero_point, axis, block_size)
    x = cast_tensor(builder, x, np.float32)
    # Integers that the model returns or casts are part of its result, so their rounding must not be removable.
    needs_integers = not builder.node.consumer_ops.isdisjoint({GRAPH_OUTPUT, "Cast"})
    if scale.ndim or zero_point.ndim or needs_integers:
        scaled = apply_elementwise(builder, "divide", builder.materialize_tensor(x), scale)
        rounded = apply_elementwise(builder, "rint", scaled)
        return apply_clip(builder, apply_affine(builder, rounded, shift=zero_point), qmin, qmax)
    scale = scale.item()
    zero_point = zero_point.item()
    saturated = apply_clip(builder, x, (qmin - zero_point) * scale, (qmax - zero_point) * scale)
    fake_quantized = builder.apply_op("round_to_steps", saturated, step=scale)
    return apply_affine(builder, fake_quantized, 1 / scale, zero_point)


@register_converter("DynamicQuantizeLinear")
def convert_dynamic_quantize(builder: OnnxBuilder, x: Tensor) -> tuple[Value, ...]:
    """Dynamic quantization never saturates, so `x` itself serves as the result, with a scale of 1."""
    if others := sorted(builder.node.consumer_ops - _DYNAMIC_QUANTIZATION_CONSUMERS):
        raise UnsupportedError(f"its consumers {others} need the integer values")
    return x, np.ones((), np.float32), np.zeros((), np.uint8)


@register_converter("MatMulInteger")
def convert_matmul_integer(
    builder: OnnxBuilder, a: Value, b: Value, a_zero_point: Any = None, b_zero_point: Any = None
) -> Value:
    a = convert_dequantize(builder, a, 1, a_zero_point, axis=-2)
    b = convert_dequantize(builder, b, 1, b_zero_point, axis=-1)
    return convert_matmul(builder, a, b)


@register_converter("QLinearMatMul")
def convert_qlinear_matmul(builder: OnnxBuilder, *inputs: Any) -> Value:
    a = convert_dequantize(builder, *inputs[:3], axis=-2)
    b = convert_dequantize(builder, *inputs[3:6], axis=-1)
    return convert_quantize(builder, convert_matmul(builder, a, b), *inputs[6:], axis=-2)


@register_converter("ConvInteger")
@_accept_conv_attributes
def convert_conv_integer(
    builder: OnnxBuilder,
    x: Value,
    weight: Value,
    x_zero_point: Any = None,
    w_zero_point: Any = None,
    **attrs: Any,
) -> Value:
    x = convert_dequantize(builder, x, 1, x_zero_point)
    weight = convert_dequantize(builder, weight, 1, w_zero_point, axis=0)
    return convert_conv(builder, x, weight, **attrs)


def _dequantize_bias(builder: OnnxBuilder, inputs: Sequence[Any], position: int, axis: int) -> Value | None:
    """Dequantizes the optional int32 bias at `position`. Its scale is the product of the operands' scales."""
    bias = _get_optional_input(inputs, position)
    if bias is None:
        return None
    return convert_dequantize(
        builder, bias, require_constant(inputs[1]) * require_constant(inputs[4]), axis=axis
    )


def _get_optional_input(inputs: Sequence[Any], position: int) -> Any:
    return inputs[position] if position < len(inputs) else None


@register_converter("QLinearConv")
@_accept_conv_attributes
def convert_qlinear_conv(builder: OnnxBuilder, *inputs: Any, **attrs: Any) -> Value:
    x = convert_dequantize(builder, *inputs[:3])
    weight = convert_dequantize(builder, *inputs[3:6], axis=0)
    bias = _dequantize_bias(builder, inputs, position=8, axis=0)
    return convert_quantize(builder, convert_conv(builder, x, weight, bias, **attrs), *inputs[6:8])


@register_converter("com.microsoft.QGemm")
def convert_qgemm(
    builder: OnnxBuilder, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    a = convert_dequantize(builder, *inputs[:3])
    b = convert_dequantize(builder, *inputs[3:6], axis=0 if transB else 1)
    bias = _dequantize_bias(builder, inputs, position=6, axis=-1)
    y = convert_gemm(builder, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    has_output_scale = _get_optional_input(inputs, 7) is not None
    return convert_quantize(builder, y, *inputs[7:9]) if has_output_scale else y


def _requantize_output(
    builder: OnnxBuilder, y: Value, input_zero_point: Any, scale: Any, zero_point: Any = None
) -> Value:
    """Quantizes `y`. Without a `zero_point`, it has the input's type."""
    if zero_point is None:
        if input_zero_point is None:
            raise UnsupportedError(
                "neither its input nor its output has a zero point to tell int8 from uint8"
            )
        zero_point = np.zeros((), input_zero_point.dtype)
    return convert_quantize(builder, y, scale, zero_point)


@register_converter("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def convert_qlinear_arithmetic(builder: OnnxBuilder, *inputs: Any) -> Value:
    a = convert_dequantize(builder, *inputs[:3])
    b = convert_dequantize(builder, *inputs[3:6])
    kind = "add" if builder.node.op == "com.microsoft.QLinearAdd" else "mul"
    return _requantize_output(builder, apply_binary(builder, kind, a, b), inputs[2], *inputs[6:])


@register_converter("com.microsoft.QLinearWhere")
def convert_qlinear_where(builder: OnnxBuilder, condition: Value, *inputs: Any) -> Value:
    a = convert_dequantize(builder, *inputs[:3])
    b = convert_dequantize(builder, *inputs[3:6])
    return convert_quantize(builder, apply_elementwise(builder, "where", condition, a, b), *inputs[6:])


@register_converter("com.microsoft.QLinearConcat")
def convert_qlinear_concat(
    builder: OnnxBuilder, scale: Any, zero_point: Any, *inputs: Any, axis: int
) -> Value:
    parts = [convert_dequantize(builder, *triple) for triple in itertools.batched(inputs, 3, strict=False)]
    return convert_quantize(builder, concat_tensors(builder, *parts, axis=axis), scale, zero_point)


def _apply_in_float(builder: OnnxBuilder, inputs: Sequence[Any], function: Callable[[Value], Value]) -> Value:
    """Dequantizes the one input of a QOperator node, applies `function`, and quantizes the result."""
    x = convert_dequantize(builder, *inputs[:3])
    return _requantize_output(builder, function(x), *inputs[2:])


@register_converter("com.microsoft.QLinearSigmoid")
def convert_qlinear_sigmoid(builder: OnnxBuilder, *inputs: Any) -> Value:
    return _apply_in_float(builder, inputs, lambda x: apply_activation(builder, x, "sigmoid"))


@register_converter("com.microsoft.QLinearLeakyRelu")
def convert_qlinear_leaky_relu(builder: OnnxBuilder, *inputs: Any, alpha: float = 0.01) -> Value:
    return _apply_in_float(builder, inputs, lambda x: convert_leaky_relu(builder, x, alpha=alpha))


@register_converter("com.microsoft.QLinearSoftmax")
def convert_qlinear_softmax(builder: OnnxBuilder, *inputs: Any, opset: int, axis: int = -1) -> Value:
    return _apply_in_float(builder, inputs, lambda x: apply_softmax_for_opset(builder, x, axis, opset))


@register_converter("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def convert_qlinear_average_pool(
    builder: OnnxBuilder,
    *inputs: Any,
    channels_last: int = 0,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    def apply_average_pool(x: Value) -> Value:
        rank = len(x.shape)
        to_channels_first = [0, rank - 1, *range(1, rank - 1)] if channels_last else list(range(rank))
        x = transpose_tensor(builder, x, to_channels_first)
        if kernel_shape:
            window_attrs = {
                name: value for name, value in builder.node.attrs.items() if name != "channels_last"
            }
            y = apply_pooling(builder, x, kind="mean", **window_attrs)
        else:
            y = reduce_axes(builder, "mean", x, range(2, rank))
        return transpose_tensor(builder, y, np.argsort(to_channels_first).tolist())

    return _apply_in_float(builder, inputs, apply_average_pool)
