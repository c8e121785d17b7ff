"""Limits the norm of quantized weights by inflating per-channel scales, which makes a layer faster on AVX2.

The acc16 kernel in ext/gemm/ sums as many products in 16 bits as the largest such norm in the layer allows. So one
output channel with a run of large weights slows all of them. That channel also has the smallest relative rounding
error, so it can best afford a coarser scale.
"""

import math

import numpy as np

from bigquant_spark.native import WEIGHT_QMAX
from bigquant_spark.quantization import config

# Within a segment of this many weights, alternate pairs go to two 16-bit accumulators.
_SEGMENT_LENGTH = 32


def compute_scale_inflation(weight: np.ndarray) -> np.ndarray | float:
    """Returns the factor on each output channel's scale that brings its segments within `WEIGHT_NORM_LIMIT`."""
    output_count = len(weight)
    if output_count < config.NORM_LIMIT_MIN_OUTPUTS or weight.size < config.NORM_LIMIT_MIN_WEIGHTS:
        return 1
    rows = weight.reshape(output_count, -1)
    depth = rows.shape[1]
    segment_count = math.ceil(depth / _SEGMENT_LENGTH)
    normalized = np.zeros((output_count, segment_count * _SEGMENT_LENGTH), np.float32)
    abs_max = np.maximum(rows.max(axis=1), -rows.min(axis=1))[:, None]
    with np.errstate(invalid="ignore"):  # QuantizedTensor rejects weights that are not finite
        np.divide(rows, abs_max, out=normalized[:, :depth], where=abs_max > 0)
    squares = np.square(normalized, out=normalized).reshape(output_count, segment_count, _SEGMENT_LENGTH)
    squared_norms = np.zeros((2, output_count, segment_count), np.float32)
    # A loop fixes the order of summation. That of a matrix product depends on the CPU.
    for index in range(_SEGMENT_LENGTH):
        accumulator_index = index // 2 % 2
        squared_norms[accumulator_index] += squares[..., index]
    max_norms = WEIGHT_QMAX * np.sqrt(squared_norms.max(axis=(0, 2)))
    return np.clip(max_norms / config.WEIGHT_NORM_LIMIT, 1, config.MAX_SCALE_INFLATION)
