"""Limits the sum of each pair of a thin convolution's int8 weights, which makes it faster on x86 without VNNI.

`vpmaddubsw` adds two products in 16 bits. If no pair of weights sums to more than 128, no activations can saturate it,
so the kernel needs no packing pass to prove that (ext/gemm/acc16.pxi). In a thin layer, that pass costs as much as the
products.
"""

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.native import WEIGHT_QMAX
from bigquant_spark.native.params import WeightParams
from bigquant_spark.quantization import precision_reasons
from bigquant_spark.quantization.weights.gptq import ColumnRounder, round_to_int8

# Measured with avx512bw: up to these sizes, multiplying in place is faster than packing the activations.
_MAX_DEPTH = 64
_MAX_OUTPUTS = 32
_MAX_POINTWISE_OUTPUTS = 96
_MAX_POINTWISE_DEPTH = 576
_MAX_PAIR_SUM = WEIGHT_QMAX + 1


def is_thin_convolution(node: Node, weight_params: WeightParams) -> bool:
    """Returns whether `node` is a convolution with few output channels or a short dot product."""
    if node.op != "conv" and precision_reasons.PER_PIXEL_QUANTIZATION not in node.precision_reason:
        return False
    params = weight_params.as_convolution()
    run_count, run_length = params.runs
    depth = run_count * run_length
    output_count = params.out_channels // params.groups
    if params.kernel == (1, 1) and depth <= _MAX_POINTWISE_DEPTH:
        return output_count <= _MAX_POINTWISE_OUTPUTS or depth <= _MAX_DEPTH
    return output_count <= _MAX_OUTPUTS or depth <= _MAX_DEPTH


def compute_pair_inflation(weight: np.ndarray, params: WeightParams) -> np.ndarray:
    """Returns the factor, from 1 to 2, on each output channel's scale that keeps its rounded pairs within the limit."""
    abs_max = np.abs(weight).reshape(len(weight), -1).max(axis=1)
    runs = weight.reshape(len(weight), *params.as_convolution().runs)
    # Each run starts a new pair when it is packed.
    padded = np.pad(runs, ((0, 0), (0, 0), (0, runs.shape[2] % 2)))
    with np.errstate(invalid="ignore"):  # QuantizedTensor rejects weights that are not finite
        max_sums = np.abs(padded[..., 0::2] + padded[..., 1::2]).max(axis=(1, 2))
        return np.maximum(max_sums / np.where(abs_max > 0, abs_max, 1), 1)


def create_pair_rounder(params: WeightParams) -> ColumnRounder:
    """Returns a rounder for GPTQ, which clips the second column of each pair to what the first has left."""
    _, run_length = params.as_convolution().runs
    rounded_columns: dict[int, np.ndarray] = {}

    def round_column(index: int, column: np.ndarray) -> np.ndarray:
        offset = index % run_length
        partner_offset = offset ^ 1
        rounded = round_to_int8(index, column)
        partner = rounded_columns.get(index - offset + partner_offset)
        if partner is not None and partner_offset < run_length:
            rounded = np.clip(rounded, -_MAX_PAIR_SUM - partner, _MAX_PAIR_SUM - partner)
        rounded_columns[index] = rounded
        return rounded

    return round_column
