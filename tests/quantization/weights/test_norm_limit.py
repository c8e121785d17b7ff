"""Output channels with large quantized norms get a larger scale, at a bounded cost in accuracy."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
from support import networks
from support.graphs import compute_relative_error

import bigquant_spark as bq
from bigquant_spark.quantization.weights.conversion import quantize_to_int8


def quantize_weight(float_weight, params):
    model = networks.build_mlp(
        float_weight.shape[::-1], lambda weights: weights[0].update(weight=float_weight)
    )
    graph = dataclasses.replace(model.graph, quant_params=params)
    (node,) = quantize_to_int8(graph, float_layers={}, statistics={}).nodes
    return node.weights["weight"]


def compute_max_accumulator_norm(row):
    """Returns the largest norm of the weights that share a 16-bit accumulator: alternate pairs of 32 weights."""
    segments = (row[start : start + 32].astype(int).tolist() for start in range(0, len(row), 32))
    groups = (segment[offset::4] + segment[offset + 1 :: 4] for segment in segments for offset in (0, 2))
    return max(np.linalg.norm(group) for group in groups)


@pytest.mark.parametrize("depth", [256, 301])
def test_scale_is_inflated_only_for_channels_above_the_norm_limit(depth):
    float_weight = np.random.default_rng(0).standard_normal((96, depth), np.float32)
    float_weight[0] = 0
    float_weight[1, 5] = 9
    float_weight[2] = np.sign(float_weight[2])
    weight = quantize_weight(float_weight, bq.QuantParams())
    abs_max = np.abs(weight.data).max(axis=1)
    norms = np.array(list(map(compute_max_accumulator_norm, weight.data)))
    assert abs_max[:3].tolist() == [0, 127, 79]
    assert norms[3:].max() <= 181 + 2  # each of the 16 weights is rounded
    assert (norms[3:][abs_max[3:] < 127] >= 181 - 2).all()
    assert 100 < np.median(abs_max) < 120
    assert compute_relative_error(weight.dequantize(), float_weight) < 0.01


@pytest.mark.parametrize(
    ("shape", "params"),
    [((48, 512), bq.QuantParams()), ((96, 96), bq.QuantParams()), ((96, 256), bq.QuantParams.bigquant())],
    ids=["few-outputs", "few-weights", "bigquant-params"],
)
def test_norm_limit_skips_small_and_requantized_layers(shape, params):
    float_weight = np.random.default_rng(0).standard_normal(shape, np.float32)
    weight = quantize_weight(float_weight, params)
    np.testing.assert_array_equal(weight.max_of_row, float_weight.max(axis=1))
    assert (np.abs(weight.data).max(axis=1) == 127).all()


def test_scale_inflation_is_independent_of_the_blas_kernels():
    script = """
import numpy as np
from bigquant_spark.quantization.weights.norm_limit import compute_scale_inflation
print(compute_scale_inflation(np.random.default_rng(0).standard_normal((256, 256), np.float32)).tolist())
"""
    command = [sys.executable, "-c", script]
    expected = subprocess.check_output(command)
    assert subprocess.check_output(command, env=os.environ | {"OPENBLAS_CORETYPE": "Prescott"}) == expected
