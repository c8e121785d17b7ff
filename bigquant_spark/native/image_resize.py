"""Resizes an image along one axis."""

import numpy as np

from bigquant_spark.native.isa import kernel_set


class Resampler:
    """A resampling filter in fixed point. Each output pixel is a weighted sum of consecutive source pixels.

    Args:
        first_taps: The index of each output pixel's first source pixel.
        tap_counts: The number of its source pixels.
        weights: Their weights, as [output pixels, maximum tap count].

    Attributes:
        source_range: The source pixels that the filter reads.
    """

    def __init__(self, first_taps: np.ndarray, tap_counts: np.ndarray, weights: np.ndarray) -> None:
        if not first_taps.shape == tap_counts.shape == weights.shape[:1]:
            raise ValueError(
                f"first_taps {first_taps.shape}, tap_counts {tap_counts.shape} and weights {weights.shape} "
                "must have one entry for each output pixel."
            )
        if tap_counts.min() < 0 or tap_counts.max() > weights.shape[1]:
            raise ValueError(f"tap_counts must be from 0 to {weights.shape[1]}, not {tap_counts}.")
        end_taps = first_taps + tap_counts
        if (first_taps[1:] < first_taps[:-1]).any() or (end_taps[1:] < end_taps[:-1]).any():
            raise ValueError(f"The taps must not move backward, but are {first_taps} to {end_taps}.")
        self.source_range = range(int(first_taps[0]), int(end_taps[-1]))
        scaled_weights = weights * (1 << kernel_set().module.IMAGE_RESIZE_WEIGHT_BITS)
        self._output_size, max_tap_count = weights.shape
        tables = {
            "first_taps": first_taps - self.source_range.start,
            "tap_counts": tap_counts,
            "weights": scaled_weights + np.copysign(0.5, scaled_weights),
        }
        self._tables = {name: np.ascontiguousarray(table, np.int32) for name, table in tables.items()}
        self._filter = {name: table.ctypes.data for name, table in self._tables.items()}
        self._filter["max_tap_count"] = max_tap_count

    def run(self, source: np.ndarray, target: np.ndarray) -> None:
        """Resamples along the first axis. Each element of both arrays is one pixel.

        Args:
            source: The RGBX pixels in `source_range`, as [pixels, size of the other axis], with any strides.
            target: The RGB or RGBX result, as [output pixels, size of the other axis], contiguous along one axis.
        """
        input_size, other_size = len(self.source_range), source.shape[1]
        if (
            (source.shape, target.shape) != ((input_size, other_size), (self._output_size, other_size))
            or (source.itemsize, target.itemsize) not in ((4, 3), (4, 4))
            or target.itemsize not in target.strides
        ):
            raise ValueError(
                f"The filter maps {input_size} RGBX pixels to {self._output_size} adjacent RGB or RGBX pixels, but "
                f"source is {source.dtype} {source.shape} and target is {target.dtype} {target.shape} with "
                f"strides {target.strides}."
            )
        kernel_set().module.resize_image_axis(
            _describe_pixels(source), _describe_pixels(target), other_size, target.itemsize, self._filter
        )


def _describe_pixels(pixels: np.ndarray) -> dict[str, int]:
    stride, other_stride = pixels.strides
    return {
        "address": pixels.ctypes.data,
        "size": len(pixels),
        "stride": stride,
        "other_stride": other_stride,
    }
