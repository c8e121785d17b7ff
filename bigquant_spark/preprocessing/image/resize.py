"""Resizes and crops to the same pixels as Pillow, computing only those inside the crop."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bigquant_spark.native.image_resize import Resampler
from bigquant_spark.preprocessing.image.decoding import DecodedImage, ImageAxis

# The first pass reads the image in strips of about this size.
_STRIP_PIXELS = 1 << 18
_MIN_STRIP_THICKNESS = 16


def _evaluate_bicubic(x: np.ndarray) -> np.ndarray:
    x = np.abs(x)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = (((x - 5) * x + 8) * x - 4) * -0.5
    return np.select([x < 1, x < 2], [inner, outer])


def _evaluate_hamming(x: np.ndarray) -> np.ndarray:
    window = np.float32(0.54) + np.float32(0.46) * np.cos(np.pi * x)
    return np.where(np.abs(x) < 1, np.sinc(x) * window, 0)


# Each filter's support radius, and its weight as a function of distance.
_FILTERS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "box": (0.5, lambda x: np.where((x > -0.5) & (x <= 0.5), 1.0, 0.0)),
    "bilinear": (1, lambda x: np.maximum(1 - np.abs(x), 0)),
    "hamming": (1, _evaluate_hamming),
    "bicubic": (2, _evaluate_bicubic),
    "lanczos": (3, lambda x: np.where(np.abs(x) < 3, np.sinc(x) * np.sinc(x / 3), 0)),
}


class AxisTransform(NamedTuple):
    """Resizes the axis `source` to `resized_length` pixels, then keeps those in `crop`."""

    source: ImageAxis
    resized_length: int
    crop: range

    @property
    def shrinkage(self) -> int:
        """The number of pixels that resizing removes."""
        return self.source.decoded_length - self.resized_length


@functools.lru_cache(512)  # camera images have a few common sizes
def _build_resampler(transform: AxisTransform, interpolation: str) -> Resampler:
    source, resized_length, crop = transform
    scale = source.length / source.reduction / resized_length
    if interpolation == "nearest":
        # Pillow accumulates the position step by step, and its rounding errors break ties.
        steps = np.full(crop.stop, scale)
        steps[0] = source.origin + scale / 2
        positions = steps.cumsum()[crop.start :].astype(int)
        return Resampler(positions, np.ones(len(crop), int), np.ones((len(crop), 1)))
    support, evaluate_filter = _FILTERS[interpolation]
    filter_scale = max(scale, 1)  # antialiasing widens the filter when downsampling
    radius = support * filter_scale
    centers = source.origin + (np.arange(crop.start, crop.stop) + 0.5) * scale
    first_taps = np.maximum((centers - radius + 0.5).astype(int), 0)
    tap_counts = np.minimum((centers + radius + 0.5).astype(int), source.decoded_length) - first_taps
    taps = np.arange(tap_counts.max())[:, None]
    distances = (taps + first_taps - centers + 0.5) * (1 / filter_scale)
    weights = np.where(taps < tap_counts, evaluate_filter(distances), 0)
    totals = weights.cumsum(axis=0)[-1]  # unlike sum(), cumsum() has a fixed order
    return Resampler(first_taps, tap_counts, (weights / np.where(totals, totals, 1)).T)


def resize_and_crop(
    image: DecodedImage, x: AxisTransform, y: AxisTransform, interpolation: str, target: np.ndarray
) -> None:
    """Fills `target`, which is RGB uint8 [height, width, 3]."""
    # Each pass rounds and clips, so their order changes the pixels. This is Pillow 13's rule.
    is_vertical_first = y.shrinkage > max(0, 2 * x.shrinkage)
    first_transform, second_transform = (y, x) if is_vertical_first else (x, y)
    first_pass = _build_resampler(first_transform, interpolation)
    second_pass = _build_resampler(second_transform, interpolation)
    intermediate = np.empty((len(second_pass.source_range), len(first_transform.crop)), np.uint32)
    thickness = max(_MIN_STRIP_THICKNESS, _STRIP_PIXELS // len(first_pass.source_range))
    for start in range(0, len(intermediate), thickness):
        strip_range = second_pass.source_range[start : start + thickness]
        if is_vertical_first:
            strip = image.read_region(strip_range, first_pass.source_range)
        else:
            strip = image.read_region(first_pass.source_range, strip_range).T
        first_pass.run(strip, intermediate[start : start + thickness].T)
    result = target.view("V3")[..., 0]
    second_pass.run(intermediate, result.T if is_vertical_first else result)
