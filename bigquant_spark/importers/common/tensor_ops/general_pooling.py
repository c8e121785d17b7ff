"""Pooling of any rank or dilation, as a gather and a reduction along each spatial axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, take_indices
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import squeeze_axes
from bigquant_spark.importers.common.tensor_ops.windows import (
    Sizes,
    compute_dilated_kernel,
    compute_same_padding,
)
from bigquant_spark.importers.common.values import Tensor, UnsupportedError, Value, format_shape
from bigquant_spark.passes.verifier import MAX_PADDING

MAX_TAPS = 1 << 22  # in one table of indices


@dataclass(frozen=True)
class AxisWindows:
    """The pooling windows along one spatial axis.

    Attributes:
        size: The input's size, without padding.
        pads: The leading and the trailing padding.
        taps: The input index of each element of each window, with shape [outputs, kernel]. It is negative in
            the leading padding.
    """

    size: int
    pads: tuple[int, int]
    taps: np.ndarray

    @property
    def is_inside(self) -> np.ndarray:
        return (self.taps >= 0) & (self.taps < self.size)

    @property
    def overhang(self) -> int:
        """How far the last window extends beyond the trailing padding. Only ceil_mode makes this positive."""
        return max(int(self.taps[-1, -1]) + 1 - self.size - self.pads[1], 0)

    def clamp_taps(self) -> np.ndarray:
        """Replaces each tap in the padding by its window's first tap in the input, which preserves maxima."""
        if not self.is_inside.any(axis=1).all():
            raise ValueError(f"with pads={list(self.pads)}, a window lies entirely in the padding")
        first_inside = np.take_along_axis(self.taps, self.is_inside.argmax(axis=1, keepdims=True), axis=1)
        return np.where(self.is_inside, self.taps, first_inside)

    def count_taps(self, include_pads: bool) -> np.ndarray:
        """Returns the divisor of each window's mean. The overhang never counts."""
        is_counted = self.taps < self.size + self.pads[1] if include_pads else self.is_inside
        return np.maximum(is_counted.sum(axis=1), 1)


def compute_windows(
    x: Value,
    kernel_shape: Sequence[int],
    strides: Sizes,
    pads: Sizes,
    dilations: Sizes,
    auto_pad: str,
    ceil_mode: int,
) -> list[AxisWindows]:
    """Returns the windows along each spatial axis of `x`. The other parameters are ONNX's MaxPool attributes."""
    if TOKENS in x.shape:
        raise UnsupportedError(f"it takes feature maps of static size, not shape {format_shape(x.shape)}")
    sizes = x.shape[2:]
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    if min(*kernel_shape, *strides, *dilations) < 1:
        raise ValueError(
            f"kernel_shape={list(kernel_shape)}, strides={list(strides)} and dilations={list(dilations)} "
            "must be positive"
        )
    spans = compute_dilated_kernel(kernel_shape, dilations)
    if auto_pad.startswith("SAME"):
        pads = compute_same_padding(sizes, spans, strides, auto_pad)
    elif auto_pad == "VALID" or not pads:
        pads = [0] * 2 * rank
    if min(pads) < 0 or max(pads) > MAX_PADDING:
        raise ValueError(f"pads={list(pads)} must be from 0 to {MAX_PADDING}")

    windows = []
    for axis, (size, span, stride) in enumerate(zip(sizes, spans, strides, strict=True)):
        leading, trailing = pads[axis], pads[axis + rank]
        step_count, remainder = divmod(size + leading + trailing - span, stride)
        window_count = step_count + 1
        # ceil_mode adds a window for the remainder, unless that would start in the trailing padding.
        if ceil_mode and remainder and window_count * stride < size + leading:
            window_count += 1
        if not 0 < window_count * kernel_shape[axis] <= MAX_TAPS:
            raise ValueError(
                f"it has {window_count} windows of size {kernel_shape[axis]} along axis {axis + 2}"
            )
        starts = np.arange(window_count) * stride - leading
        taps = np.add.outer(starts, np.arange(kernel_shape[axis]) * dilations[axis])
        windows.append(AxisWindows(size, (leading, trailing), taps))
    return windows


def _reduce_taps(builder: LayoutBuilder, kind: str, x: Value, axis: int, taps: np.ndarray) -> Tensor:
    gathered = take_indices(builder, x, axis, taps)
    return squeeze_axes(builder, reduce_axes(builder, kind, gathered, [axis + 1]), axis + 1)


def compute_window_maxima(builder: LayoutBuilder, x: Value, windows: Sequence[AxisWindows]) -> Value:
    for axis, window in enumerate(windows, start=2):
        x = _reduce_taps(builder, "max", x, axis, window.clamp_taps())
    return x


def compute_window_sums(builder: LayoutBuilder, x: Value, windows: Sequence[AxisWindows]) -> Value:
    for axis, window in enumerate(windows, start=2):
        if not window.is_inside.all():  # the taps in the padding read one appended zero
            zeros = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), np.float32)
            x = concat_tensors(builder, x, zeros, axis=axis)
        x = _reduce_taps(builder, "sum", x, axis, np.where(window.is_inside, window.taps, window.size))
    return x


def compute_window_means(
    builder: LayoutBuilder, x: Value, windows: Sequence[AxisWindows], include_pads: bool
) -> Value:
    divisors = math.prod(np.ix_(*(window.count_taps(include_pads) for window in windows)))
    return apply_affine(builder, compute_window_sums(builder, x, windows), 1 / divisors)
