"""Layers that stay in float because of their shape."""

import numpy as np
import pytest
from support import networks

import bigquant_spark as bq
from bigquant_spark.quantization import precision_reasons
from bigquant_spark.quantization.precision_rules import find_float_layers
from bigquant_spark.runtime import Session


@pytest.mark.parametrize("is_calibrated", [False, True], ids=["no-data", "calibrated"])
def test_narrow_mlp_stays_in_float_and_runs_as_one_step(is_calibrated):
    float_model = networks.build_mlp((10, 6, 3, 6, 10))
    rows = networks.make_features(200, 10)
    model = bq.quantize(float_model, rows if is_calibrated else None)
    np.testing.assert_array_equal(model.predict(rows), float_model.predict(rows))
    with Session(model.graph) as session:
        assert session.describe_plan().kernels == ["columnar"]


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ((40, 8, 64, 12), ["layer0", "layer1", "layer2"]),
        ((40, 128, 64, 12), []),  # transposing the 64 inputs of the last layer costs too much
        ((40, 128, 16, 12), ["layer2"]),
        ((400, 400, 16, 12), []),
    ],
)
def test_layer_is_narrow_if_its_macs_and_transposes_are_few(widths, expected):
    reasons = find_float_layers(networks.build_mlp(widths).graph)
    assert [name for name, reason in reasons.items() if reason == precision_reasons.NARROW_LAYER] == expected
