"""How the quantizer chooses the precision of attention."""

import json

import numpy as np
import pytest
import safetensors
from support.graphs import compute_relative_error, run_graph
from support.networks import get_node

import bigquant_spark as bq
from bigquant_spark.graph import TOKENS
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.attention import quantize_attention
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.float_fallback import convert_to_float

VOCABULARY_SIZE = 50


def build_model(max_tokens=128, head_size=32, query_scale=1.0, first_only=False):
    """Its embedding table holds Q, K and V, and is exact in int8, so only attention causes an error."""
    rng = np.random.default_rng(0)
    table = rng.integers(-126, 127, (VOCABULARY_SIZE, 3 * head_size)) / 64
    table[:, 0] = 127 / 64
    builder = GraphBuilder()
    x = builder.add_node("embedding", builder.add_input("x", "int32", (TOKENS,)), weights={"weight": table})
    scale = np.repeat([query_scale, 1, 1], head_size)
    x = builder.add_node("affine", x, weights={"scale": scale, "shift": 0 * scale})
    y = builder.add_node("attention", x, heads=1, first_only=first_only)
    return FloatModel(builder.build_graph({"y": y}, max_tokens))


def make_rows(row_count, length=128):
    return list(np.random.default_rng(1).integers(VOCABULARY_SIZE, size=(row_count, length), dtype=np.int32))


@pytest.mark.parametrize("is_calibrated", [False, True], ids=["no-data", "calibrated"])
def test_attention_is_int8_in_reports_and_after_loading(is_calibrated, tmp_path):
    float_model = build_model()
    rows = make_rows(40)
    model = bq.quantize(float_model, rows if is_calibrated else None)
    for report in (bq.inspect(model), bq.profile(model, rows[:2])):
        assert [layer.precision for layer in report.layers if layer.op == "attention"] == ["int8"]
    actual = np.concatenate(model.predict(rows))
    assert 1e-3 < compute_relative_error(actual, np.concatenate(float_model.predict(rows))) < 0.02

    path = tmp_path / "model.bq"
    model.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["bigquant"])["format_version"] == 4
    np.testing.assert_array_equal(np.concatenate(bq.load(path).predict(rows)), actual)
    assert convert_to_float(model.graph).nodes[-1].precision == "float32"


@pytest.mark.parametrize("options", [{"max_tokens": 95}, {"head_size": 16}, {"first_only": True}], ids=str)
def test_attention_stays_in_float_where_int8_is_not_faster(options):
    node = get_node(bq.quantize(build_model(**options)), "attention")
    assert node.precision == "float32"
    assert node.attrs.keys() == {"heads", "first_only"}


@pytest.mark.parametrize("bias_name", ["relative_bias", "score_bias"])
def test_query_with_every_key_masked_gets_the_mean_value(bias_name, rng):
    biases = {"relative_bias": [[0, -1e9, -1e9]], "score_bias": np.triu(np.full((1, 96, 96), -1e9))}
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (96, 96))
    y = builder.add_node("attention", x, weights={bias_name: np.float32(biases[bias_name])}, heads=1)
    graph = quantize_attention(builder.build_graph({"y": y}))
    rows = rng.normal(size=(2, 96, 96)).astype(np.float32)
    actual = run_graph(graph, Batch({"x": rows}))
    np.testing.assert_allclose(actual[:, 0], rows[:, :, 64:].mean(axis=1), atol=1e-5)


def test_accuracy_fallback_moves_attention_to_float():
    model = bq.quantize(build_model(query_scale=50.0), make_rows(40), tolerance=0.01)
    assert get_node(model, "attention").precision == "float32"
    assert model.report["raised"] == ["attention"]


@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize(("query_scale", "expected_precision"), [(1.0, "int8"), (50.0, "float32")])
def test_attention_is_validated_on_rows_joined_from_short_ones(query_scale, expected_precision, length):
    float_model = build_model(query_scale=query_scale)
    model = bq.quantize(float_model, make_rows(100, length), tolerance=0.02)
    assert get_node(model, "attention").precision == expected_precision
    long_rows = make_rows(8)
    actual, expected = (np.concatenate(scorer.predict(long_rows)) for scorer in (model, float_model))
    assert compute_relative_error(actual, expected) < 0.02
