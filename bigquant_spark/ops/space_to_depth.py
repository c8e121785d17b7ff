"""Runs the int8 stem of a CNN, 7 x 7 at stride 2 on 3 channels, as a 3 x 3 convolution that Winograd speeds up.

Each pixel of the transformed input is a 3 x 3 patch of the image, taken at stride 2. The accumulators are the
same, so no output bit changes.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bigquant_spark.native import (
    ConvDataParams,
    ConvWeightParams,
    DataDescriptor,
    Desc,
    QuantizedTensor,
    WeightDescriptor,
    kernel_set,
)
from bigquant_spark.native.plan_options import FastPath
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.strided_copy import build_copy_step

_IMAGE_CHANNELS = 3
_PATCH_ROW_BYTES = 3 * _IMAGE_CHANNELS
_PATCH_BYTES = 3 * _PATCH_ROW_BYTES
_CHANNELS = 28  # a patch, padded to whole 4-byte words
_MIN_OUTPUT_SIZE = 16  # of the height and the width; below it, the Winograd filter transform dominates


def is_enabled(geometry: ConvDataParams, mode: FastPath) -> bool:
    """Whether an int8 convolution of `geometry` takes this path under `mode`."""
    is_stem = (
        geometry.kernel == (7, 7)
        and geometry.stride == (2, 2)
        and geometry.dilation == (1, 1)
        and geometry.channels == _IMAGE_CHANNELS
        and geometry.groups == 1
    )
    if not is_stem or mode is FastPath.DISABLED:
        return False
    # Pixels are too dense for 16-bit accumulation, so only a kernel set that depends on it gains.
    is_faster = kernel_set().module.USES_ACC16 and min(geometry.output_size) >= _MIN_OUTPUT_SIZE
    return mode is FastPath.FORCED or is_faster


def transform_weight(weight: QuantizedTensor) -> WeightDescriptor:
    """Rearranges the stem's `weight` as that of the 3 x 3 convolution."""
    output_channels = weight.shape[0]
    # Along each axis, the stem's tap 2 * t + p becomes element p of the patch at tap t.
    taps = np.array([0, 0, 1, 1, 2, 2, 2])
    patch_indices = np.array([0, 1, 0, 1, 0, 1, 2])
    patches = np.zeros((output_channels, 3, 3, 3, 3, _IMAGE_CHANNELS), np.int8)
    patches[:, taps[:, None], taps, patch_indices[:, None], patch_indices] = weight.data
    padded = np.zeros((output_channels, 3, 3, _CHANNELS), np.int8)
    padded[..., :_PATCH_BYTES] = patches.reshape(output_channels, 3, 3, _PATCH_BYTES)
    params = ConvWeightParams(output_channels, _CHANNELS, (3, 3), quant=weight.descriptor.conv.quant)
    return Desc.get(params, weight.stored._replace(data=padded))


def transform_input(plan: Lowering, value: str, image: DataDescriptor) -> DataDescriptor:
    """Emits the copy that gathers the patches.

    Args:
        plan: The plan under construction.
        value: The stem's input.
        image: That input, quantized and padded.

    Returns:
        The input of the 3 x 3 convolution, which shares the quantization parameters of `image`.
    """
    stem = image.conv
    height, width = (length + 2 for length in stem.output_size)
    item_bytes = height * width * _CHANNELS
    memory = plan.allocate_temporary(stem.batch_size * item_bytes)
    shape = (stem.batch_size, height, 3, width, _PATCH_ROW_BYTES)
    image_row_bytes = stem.padded_size[1] * _IMAGE_CHANNELS
    source_strides = (image.item_bytes, 2 * image_row_bytes, image_row_bytes, 2 * _IMAGE_CHANNELS, 1)
    target_strides = (item_bytes, width * _CHANNELS, _PATCH_ROW_BYTES, _CHANNELS, 1)
    source = as_strided(image.buffers.data.get_view(), shape, source_strides)
    target = as_strided(memory.get_view(), shape, target_strides)
    plan.emit_step(build_copy_step(plan.get_type(value), source, target))
    params = ConvDataParams(stem.batch_size, _CHANNELS, (height, width), (3, 3), quant=stem.quant)
    return plan.own_resource(Desc.get(params, external_buffers=image.buffers._replace(data=memory)))
