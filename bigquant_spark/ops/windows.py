"""The sliding windows of convolution and pooling."""

import math

import numpy as np

from bigquant_spark.native import ConvDataParams
from bigquant_spark.native.steps import WindowParams


def view_windows(
    padded: np.ndarray, kernel: tuple[int, int], stride: tuple[int, int], dilation: tuple[int, int] = (1, 1)
) -> np.ndarray:
    """Views images as their windows. Each pair is (height, width).

    Args:
        padded: [rows, height, width, channels], padding included.
        kernel: The number of taps in a window.
        stride: The distance between windows.
        dilation: The distance between taps.

    Returns:
        [rows, output height, output width, kernel height, kernel width, channels].
    """
    dilated_size = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True))
    view = np.lib.stride_tricks.sliding_window_view(padded, dilated_size, axis=(1, 2))
    return np.moveaxis(view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]], 3, -1)


def build_window_params(geometry: ConvDataParams) -> WindowParams:
    """The kernel arguments for `geometry`."""
    return WindowParams(
        input_size=geometry.size,
        kernel_size=geometry.kernel,
        stride=geometry.stride,
        leading_padding=geometry.padding[:2],
        output_size=geometry.output_size,
    )


def count_padded_elements(geometry: ConvDataParams) -> int:
    """The size of a padded image of `geometry`. A longer stride counts too, as kernels compute whole tiles."""
    return math.prod(map(max, geometry.padded_size, geometry.stride, strict=True)) * geometry.channels
