"""Without calibration data, only a feature map that the model bounds is statically quantized."""

import numpy as np
import pytest
from support import networks
from support.graphs import compute_relative_error

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder


def build_two_convolutions(activation):
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_node("cast", builder.add_input("image", "uint8", (16, 16, 3)), dtype="float32")
    stem = networks.make_dense_weights(rng, 64, 3, 3, 3)
    stem["weight"] /= 64
    x = builder.add_node("conv", x, name="hidden", weights=stem, activation=activation)
    y = builder.add_node("conv", x, weights=networks.make_dense_weights(rng, 64, 3, 3, 64))
    return bq.FloatModel(builder.build_graph({"y": y}))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (("clip", 0.0, 6.0), {"hidden": (6 / 255, 0)}),
        (("clip", -1.0, 4.0), {"hidden": (5 / 255, 51)}),
        (("clip", 0.0, 600.0), {}),
        (("relu",), {}),
    ],
)
def test_static_range_without_data_is_that_of_a_tight_clip(activation, expected):
    float_model = build_two_convolutions(activation)
    model = bq.quantize(float_model)
    actual = {
        value: (qparams.scale, qparams.zero_point) for value, qparams in model.graph.static_qparams.items()
    }
    assert actual == {value: pytest.approx(qparams) for value, qparams in expected.items()}
    images = networks.make_images(8)
    assert compute_relative_error(model.predict(images), float_model.predict(images)) < 0.02
