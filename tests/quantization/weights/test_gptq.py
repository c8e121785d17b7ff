import numpy as np
import pytest
from support.graphs import compute_relative_error

from bigquant_spark.native import QuantizedTensor
from bigquant_spark.quantization.weights.gptq import round_with_gptq


@pytest.mark.parametrize("depth", [40, 500], ids=["one-block", "two-blocks"])
def test_gptq_is_more_accurate_than_round_to_nearest_on_correlated_inputs(rng, depth):
    float_weight = rng.normal(size=(16, depth)).astype(np.float32)
    inputs = rng.normal(size=(2000, 8)) @ rng.normal(size=(8, depth)) + rng.normal(size=(2000, depth)) / 4
    calibration, holdout = np.split(inputs, 2)

    def measure_error(weight):
        return compute_relative_error(holdout @ weight.dequantize().T, holdout @ float_weight.T)

    nearest = QuantizedTensor.from_floats(float_weight)
    assert measure_error(round_with_gptq(nearest, float_weight, calibration)) < 0.6 * measure_error(nearest)
