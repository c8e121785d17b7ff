"""GPTQ (Frantar et al. 2022): rounds weights so that their errors cancel on typical inputs.

Columns are rounded one at a time, and each one's error is propagated to the remaining columns whose inputs are
correlated with its own. The scales do not change, so it costs nothing when the model runs.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from bigquant_spark.native import WEIGHT_QMAX, QuantizedTensor
from bigquant_spark.native.params import WeightParams
from bigquant_spark.quantization import config

# Takes a column's index and its real values, in units of each output channel's scale, and returns their integers.
type ColumnRounder = Callable[[int, np.ndarray], np.ndarray]


def round_to_int8(_index: int, column: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(column), -WEIGHT_QMAX, WEIGHT_QMAX)


def round_with_gptq(
    nearest: QuantizedTensor,
    float_weight: np.ndarray,
    patches: np.ndarray,
    round_column: ColumnRounder = round_to_int8,
) -> QuantizedTensor:
    """Rounds `float_weight` again, with error compensation.

    Args:
        nearest: The round-to-nearest int8 form of `float_weight`, which supplies the per-channel scales.
        float_weight: [output channels, ...].
        patches: Centered input samples, as [samples, weights per output channel].
        round_column: Called once for each column.
    """
    stored = nearest.stored
    scales = stored.compute_row_scales().astype(np.float64)
    columns = float_weight.reshape(len(float_weight), -1).T / np.where(scales > 0, scales, 1)
    blocks = np.array_split(np.arange(len(columns)), math.ceil(len(columns) / config.GPTQ_BLOCK_COLUMNS))
    quantized_columns = np.concatenate(
        [
            _round_block(columns[block], block, patches[:, block].astype(np.float64), round_column)
            for block in blocks
        ]
    )
    data = quantized_columns.T.astype(np.int8, order="C").reshape(float_weight.shape)
    params = cast(WeightParams | None, nearest.params)
    return QuantizedTensor.from_bytes(data, stored.max_of_row, stored.min_of_row, stored.sum_of_row, params)


def _round_block(
    columns: np.ndarray, indices: np.ndarray, patches: np.ndarray, round_column: ColumnRounder
) -> np.ndarray:
    """`columns` is [inputs, output channels], in units of each output channel's scale."""
    hessian = patches.T @ patches
    variances = hessian.diagonal()
    damping = config.GPTQ_MIN_DAMPING + len(columns) / len(patches) / 2
    hessian = hessian + np.diag(damping * (variances + (variances.mean() or 1)) / 2)
    # The loop runs backwards, so the column whose input has the largest variance is rounded first.
    order = np.argsort(variances, kind="stable")
    cholesky_factor = np.linalg.cholesky(hessian[order[:, None], order])
    propagation = (cholesky_factor / cholesky_factor.diagonal()).T
    sorted_columns = columns[order]
    errors = np.zeros_like(columns)
    for stop in range(len(columns), 0, -config.GPTQ_BATCH_COLUMNS):
        start = max(stop - config.GPTQ_BATCH_COLUMNS, 0)
        targets = sorted_columns[start:stop] + propagation[start:stop, stop:] @ errors[stop:]
        for index in reversed(range(start, stop)):
            target = targets[index - start] + propagation[index, index + 1 : stop] @ errors[index + 1 : stop]
            errors[index] = sorted_columns[index] - round_column(indices[order[index]], target)
    return np.rint(sorted_columns - errors)[np.argsort(order)]
