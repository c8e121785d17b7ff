import math

import numpy as np
import pytest
from support import networks
from support.quantization_oracles import compute_softmax, make_logits

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind, infer_output_kinds

IMAGE_SHAPE = (3, 8, 8)
TABULAR_SHAPE = (20,)
OUTPUT_GENERATORS = {
    "logits": lambda rng: make_logits(rng, 8, 1000),
    "shifted logits": lambda rng: make_logits(rng, 8, 1000) - 10,
    "probabilities": lambda rng: compute_softmax(make_logits(rng, 8, 1000)),
    "features": lambda rng: rng.standard_normal((8, 512)) / 2,
    "landmarks": lambda rng: rng.uniform(20, 200, 136) + rng.standard_normal((8, 136)),
    "centered landmarks": lambda rng: rng.uniform(-90, 90, 136) + rng.standard_normal((8, 136)),
    "boxes and scores": lambda rng: rng.standard_normal((8, 50)) * np.tile([90, 90, 90, 90, 0.2], 10),
    "pose": lambda rng: rng.standard_normal((8, 3)) * [20, 10, 8],
    "forecast": lambda rng: 1013 + rng.standard_normal((8, 96)),
}


def build_model(input_shape, output_width, last_op):
    input_size = math.prod(input_shape)
    builder = GraphBuilder()
    x = builder.add_node("reshape", builder.add_input("x", "float32", input_shape), shape=(input_size,))
    activation = ("relu",) if last_op == "relu" else None
    y = builder.add_node(
        "linear", x, weights={"weight": np.ones((output_width, input_size))}, activation=activation
    )
    if last_op == "unit_length":
        y = builder.add_node(last_op, y)
    return bq.FloatModel(builder.build_graph({"y": y}))


@pytest.mark.parametrize(
    ("input_shape", "last_op", "output_name", "expected"),
    [
        (IMAGE_SHAPE, "linear", "logits", OutputKind.SOFTMAX_LOGITS),
        (IMAGE_SHAPE, "linear", "shifted logits", OutputKind.SOFTMAX_LOGITS),
        (IMAGE_SHAPE, "linear", "probabilities", OutputKind.SOFTMAX_PROBABILITIES),
        (IMAGE_SHAPE, "linear", "features", OutputKind.EMBEDDING),
        (IMAGE_SHAPE, "linear", "landmarks", OutputKind.VALUES),
        (IMAGE_SHAPE, "linear", "centered landmarks", OutputKind.VALUES),
        (IMAGE_SHAPE, "linear", "boxes and scores", OutputKind.VALUES),
        (IMAGE_SHAPE, "linear", "pose", OutputKind.VALUES),
        (IMAGE_SHAPE, "relu", "landmarks", OutputKind.VALUES),
        (TABULAR_SHAPE, "linear", "logits", OutputKind.VALUES_OR_LOGITS),
        (TABULAR_SHAPE, "linear", "forecast", OutputKind.VALUES),
        (TABULAR_SHAPE, "linear", "probabilities", OutputKind.SOFTMAX_PROBABILITIES),
        (TABULAR_SHAPE, "relu", "forecast", OutputKind.VALUES),
        (TABULAR_SHAPE, "relu", "features", OutputKind.EMBEDDING),
        (TABULAR_SHAPE, "unit_length", "features", OutputKind.EMBEDDING),
    ],
)
def test_output_kind_is_inferred_from_the_graph_and_its_outputs(
    rng, input_shape, last_op, output_name, expected
):
    values = OUTPUT_GENERATORS[output_name](rng).astype(np.float32)
    model = build_model(input_shape, values.shape[1], last_op)
    assert infer_output_kinds(model, {"y": values}) == {"y": expected}


def test_wide_output_of_a_token_model_is_an_embedding():
    model = bq.quantize(networks.build_encoder(), networks.make_token_rows(16))
    assert model.report["outputs"]["y"]["kind"] == "embedding"


def test_regression_that_is_cast_to_integers_is_values(rng):
    weights = networks.make_dense_weights(rng, 10, 48)
    weights["weight"] *= 1e4
    builder = GraphBuilder()
    x = builder.add_node("linear", builder.add_input("x", "float32", (48,)), weights=weights)
    float_model = bq.FloatModel(builder.build_graph({"y": builder.add_node("cast", x, dtype="int64")}))
    model = bq.quantize(float_model, networks.make_features(200))
    assert model.report["outputs"]["y"]["kind"] == "values"
    assert model.graph.nodes[0].precision == "int8"
