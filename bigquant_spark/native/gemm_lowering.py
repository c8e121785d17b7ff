"""Builds the steps of a linear or convolution layer: input quantization, then the GEMM with its epilogue.

docs/arithmetic.md specifies the arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.native.descriptors import DataDescriptor, WeightDescriptor
from bigquant_spark.native.isa import kernel_set
from bigquant_spark.native.memory import NativeMemory, TensorBuffer
from bigquant_spark.native.params import UINT8_MAX, ConvDataParams, LinearDataParams, StaticQuantParams
from bigquant_spark.native.plan_options import FastPath
from bigquant_spark.native.steps import (
    ActivationParams,
    EpilogueParams,
    Extent,
    GemmStep,
    InputParams,
    OutputParams,
    QuantizeInputStep,
    RowSplitParams,
    WinogradStep,
)

# A function's name, then its parameters: ("relu",), ("clip", 0.0, 6.0).
Activation = tuple[Any, ...]

# Stands in for the parameters of a float value.
_IDENTITY_QPARAMS = StaticQuantParams(1.0, 0)


class OutputStage(NamedTuple):
    """A layer's epilogue: target = activation(accumulator * scale + bias + residual)."""

    target: TensorBuffer
    bias: np.ndarray | None = None
    residual: TensorBuffer | None = None
    activation: Activation | None = None
    min_max: NativeMemory | None = None  # receives each image's range, for min/max fusion


def build_input_params(source: TensorBuffer, channels: int) -> InputParams:
    """Describes `source`, whose pixels have `channels` elements, to a kernel that reads both u8 and float32."""
    qparams = source.qparams or _IDENTITY_QPARAMS
    return InputParams(
        source=source.memory,
        is_u8=source.qparams is not None,
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        channels=channels,
    )


def build_output_params(
    target: TensorBuffer, activation: Activation | None = None, qmax: int = UINT8_MAX
) -> OutputParams:
    """Describes the end of a kernel: the activation, requantization if `target` is u8, a clamp and the store.

    Args:
        target: The output buffer.
        activation: The activation. ReLU and clip become the clamp alone.
        qmax: The largest quantized value to store.
    """
    name, *parameters = activation or ("identity",)
    alpha, beta = (*parameters, 0.0, 0.0)[:2]
    function = 0
    bounds = [-math.inf, math.inf]
    if name == "clip":
        bounds = parameters
    elif name == "relu":
        bounds = [0.0, math.inf]
    elif name != "identity":
        function = kernel_set().module.ACTIVATION_FUNCTIONS[name]
    qparams = target.qparams or _IDENTITY_QPARAMS
    if target.qparams:
        bounds = [min(max(bound / qparams.scale + qparams.zero_point, 0), qmax) for bound in bounds]
    clamp_min, clamp_max = bounds
    return OutputParams(
        activation=ActivationParams(
            function=function, alpha=alpha, beta=beta, clamp_min=clamp_min, clamp_max=clamp_max
        ),
        inverse_scale=1 / qparams.scale,
        zero_point=qparams.zero_point,
        target=target.memory,
        is_u8=target.qparams is not None,
    )


def build_epilogue_params(
    stage: OutputStage,
    scale: np.ndarray,
    sum_of_row: np.ndarray | float,
    qmax: int,
    add_constant: Callable[[np.ndarray], NativeMemory],
) -> EpilogueParams:
    """Folds every static scale and zero point, in float64, into one multiplier and one bias for each channel.

    Args:
        stage: The bias, residual, activation and target.
        scale: The float64 value of one unit of each channel's accumulator, without any dynamic input scale.
        sum_of_row: The sum of each channel's float weights, which multiplies a dynamic input's offset.
        qmax: The largest quantized value to store.
        add_constant: Copies an array to memory that lives as long as the step.
    """
    output = build_output_params(stage.target, stage.activation, qmax)
    # An activation function needs real values, so requantization can be folded in only without one.
    can_fold = not output.activation.function
    inverse_scale = output.inverse_scale if can_fold else 1.0
    zero_point = output.zero_point if can_fold else 0
    residual_qparams = stage.residual.qparams if stage.residual else None
    residual_is_u8 = residual_qparams is not None
    residual_qparams = residual_qparams or _IDENTITY_QPARAMS
    bias = np.zeros_like(scale) + (0 if stage.bias is None else stage.bias)
    bias = bias - residual_qparams.scale * residual_qparams.zero_point
    weight_sums = np.zeros_like(scale) + sum_of_row
    return EpilogueParams(
        scale=add_constant((scale * inverse_scale).astype(np.float32)),
        bias=add_constant((bias * inverse_scale + zero_point).astype(np.float32)),
        float_weight_sums=add_constant((weight_sums * inverse_scale).astype(np.float32)),
        residual=stage.residual.memory if stage.residual else None,
        residual_is_u8=residual_is_u8,
        residual_scale=residual_qparams.scale * inverse_scale,
        output=output,
        row_stride=len(scale),
        min_max=stage.min_max,
    )


def build_input_step(
    data: DataDescriptor,
    source: TensorBuffer,
    extent: Extent,
    qparams: StaticQuantParams | None = None,
    padding_row: NativeMemory | None = None,
    min_max: NativeMemory | None = None,
) -> QuantizeInputStep:
    """Builds the step that converts `source` to the precision and the padded layout of `data`.

    Args:
        data: The descriptor to fill.
        source: The input. If it is u8, an int8 layer copies it and a float layer dequantizes it.
        extent: The images or vectors to convert.
        qparams: Static quantization of a float `source`. Without it, quantization is dynamic.
        padding_row: One padded image row in the target's dtype, if the padding is not zero.
        min_max: Each image's range, from the producer's epilogue. The step resets it, so only one step can read it.
    """
    conv = data.conv
    qmax = conv.quant.threshold
    if data.precision == "int16":
        mode = "dynamic_int16"
    elif data.precision == "float32":
        mode = "dequantize" if source.qparams else "copy"
    elif source.qparams:
        mode = "copy"
    elif qparams:
        mode = "static"
    elif isinstance(data.params, LinearDataParams):
        mode = "dynamic_per_row"
        qmax = min(qmax, 2**data.params.row_bits - 1)
    else:
        mode = "dynamic_per_image"
    qparams = source.qparams or qparams or _IDENTITY_QPARAMS
    top, left, bottom, right = conv.padding
    return QuantizeInputStep(
        extent=extent,
        source=source.memory,
        source_element_bytes=1 if source.qparams else 4,
        is_channels_first=conv.layout == "NCHW",
        target=data.buffers.data,
        dynamic_params=data.buffers.dynamic_qparams,
        min_max=min_max,
        mode=kernel_set().module.INPUT_MODES[mode],
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        qmax=qmax,
        patch_size=math.prod(conv.kernel) * conv.channels // conv.groups,
        pad_values=padding_row,
        height=conv.size[0],
        width=conv.size[1],
        channels=conv.channels,
        pad_top=top,
        pad_left=left,
        pad_bottom=bottom,
        pad_right=right,
    )


def build_gemm_step(
    data: DataDescriptor,
    qparams: StaticQuantParams | None,
    weights: WeightDescriptor,
    stage: OutputStage,
    extent: Extent,
    add_constant: Callable[[np.ndarray], NativeMemory],
    row_split: RowSplitParams | None = None,
) -> GemmStep:
    """Builds the step that multiplies each patch of `data` by `weights`, into a channels-last target.

    Args:
        data: The input, as `build_input_step` leaves it.
        qparams: The input's static quantization. None if it is dynamic, or if the layer is float.
        weights: The weights, which are packed now if they have not been.
        stage: The epilogue.
        extent: The input's images or vectors.
        add_constant: Copies an array to memory that lives as long as the step.
        row_split: Limits the step to some of the rows.

    Raises:
        ModelError: `weights` and `data` describe different layers, or another kernel set packed `weights`.
    """
    _validate_operands(data, weights)
    conv = weights.conv
    packed = weights.pack_weights()
    run_count, _ = conv.runs
    patch_count = math.prod(data.conv.output_size)
    is_dynamic = data.precision != "float32" and qparams is None
    qparams = qparams or _IDENTITY_QPARAMS
    scale = weights.scale.astype(np.float64) * qparams.scale
    return GemmStep(
        extent=extent.multiply_by(patch_count),
        precision=kernel_set().module.PRECISIONS[data.precision],
        source=data.buffers.data,
        item_bytes=data.item_bytes,
        patches_per_item=patch_count,
        patch_offsets=data.patch_offsets,
        run_count=run_count,
        run_offsets=data.build_run_offsets(run_count),
        run_words=packed.run_words,
        group_count=conv.groups,
        group_bytes=data.pixel_bytes // conv.groups,
        zero_point=qparams.zero_point,
        dynamic_params=data.buffers.dynamic_qparams if is_dynamic else None,
        packed_weights=packed.panels,
        group_channels=conv.out_channels // conv.groups,
        weight_sums=packed.row_sums,
        row_split=row_split or RowSplitParams(),
        epilogue=build_epilogue_params(
            stage, scale, weights.sum_of_row, data.conv.quant.threshold, add_constant
        ),
    )


def _validate_operands(data: DataDescriptor, weights: WeightDescriptor) -> None:
    weight_geometry = (
        weights.conv.in_channels,
        weights.conv.kernel,
        weights.conv.groups,
        weights.conv.dilation,
    )
    data_geometry = data.conv.channels, data.conv.kernel, data.conv.groups, data.conv.dilation
    if weight_geometry != data_geometry or weights.precision != data.precision:
        raise ModelError(
            f"The {weights.precision} weights {weights.params} do not match "
            f"the {data.precision} input {data.params}."
        )
    kernels = weights.pack_weights().kernels
    if kernels != kernel_set():
        raise ModelError(f"The weights were packed for the {kernels.name} kernels, not {kernel_set().name}.")


def has_winograd_geometry(conv: ConvDataParams) -> bool:
    """Returns whether the Winograd kernel can compute a convolution with the geometry `conv`."""
    return (
        conv.kernel == (3, 3)
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and conv.channels % kernel_set().module.WORD_BYTES == 0
    )


def apply_winograd(
    gemm: GemmStep, data: DataDescriptor, weights: WeightDescriptor, mode: FastPath
) -> GemmStep | WinogradStep:
    """Wraps `gemm`, which multiplies `data` by `weights`, in a Winograd step if the layer and `mode` allow one."""
    if (
        mode is FastPath.DISABLED
        or weights.precision != "int8"
        or not has_winograd_geometry(data.conv)
        or weights.pack_weights().max_accumulator > kernel_set().module.MAX_WINOGRAD_ACCUMULATOR
    ):
        return gemm
    return WinogradStep(
        extent=gemm.extent,
        gemm=gemm,
        output_width=data.conv.output_size[1],
        is_forced=mode is FastPath.FORCED,
    )
