"""Tabular models stay accurate, with and without calibration rows, however their features are scaled."""

import numpy as np
import pyarrow as pa
import pytest
from support import networks
from support.networks import make_dense_weights, make_features
from support.quantization_oracles import evaluate_graph_output, list_precisions, measure_l2_error

import bigquant_spark as bq
from benchmarks.table_accuracy import check_model
from benchmarks.table_models import MODELS
from bigquant_spark.ops import GraphBuilder


@pytest.mark.parametrize(
    "name",
    [
        "sklearn-forecast-none-0",
        "sklearn-forecast-standard-2",
        "sklearn-adult-robust-2",
        "sklearn-adult-standard-0",
        "sklearn-hours-none-2",
        "sklearn-letter-minmax-2",
        "torch-adult-none-0",
    ],
)
def test_quantized_trained_model_agrees_with_onnx_runtime(name, tmp_path, request):
    pytest.importorskip(MODELS[name].library)
    if MODELS[name].table != "forecast":
        request.getfixturevalue("test_data")
    MODELS[name].export_onnx(tmp_path / "model")
    results = list(check_model(MODELS[name], tmp_path / "model", calibration_count=1000))
    assert results
    assert [result for result in results if not result.passed] == []
    assert all(result.int8_fraction + result.int16_fraction > 0.5 for result in results)


def test_data_free_mlp_is_int16():
    float_model = networks.build_mlp()
    model = bq.quantize(float_model)
    assert list_precisions(model) == ["int16"] * 3
    assert [node.attrs["row_bits"] for node in model.graph.nodes] == [8] * 3
    assert measure_l2_error(float_model, model, make_features(200)) < 3e-4


@pytest.mark.parametrize(
    ("cell", "gate_count", "output_count"), [("rnn", 1, 2), ("gru", 3, 2), ("lstm", 4, 3)]
)
def test_data_free_recurrent_model_is_int16(rng, cell, gate_count, output_count):
    width = 40 * gate_count
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (9, 48))
    x = builder.add_node("linear", x, weights=make_dense_weights(rng, width, 48))
    outputs = builder.add_multi_output_node(
        "recurrent", (x,), output_count, weights=make_dense_weights(rng, width, 40), attrs={"cell": cell}
    )
    float_model = bq.FloatModel(builder.build_graph({"y": outputs[1]}))
    model = bq.quantize(float_model)
    assert list_precisions(model) == ["int16"] * 2
    assert measure_l2_error(float_model, model, make_features(90).reshape(10, 9, 48)) < 1e-3


def test_data_free_model_resolves_small_features_beside_a_huge_one():
    def attenuate_first_feature(weights):
        weights[0]["weight"][:, 0] *= 1e-7

    float_model = networks.build_mlp(edit_weights=attenuate_first_feature)
    rows = make_features(200)
    rows[::7, 0] = 2e7
    assert measure_l2_error(float_model, bq.quantize(float_model), rows) < 3e-4


@pytest.mark.parametrize(
    "calibration", [None, make_features(4), make_features(400)], ids=["no-data", "few-rows", "calibrated"]
)
def test_quantized_model_resolves_hidden_rows_with_a_large_offset(calibration):
    def add_hidden_offset(weights):
        weights[0]["bias"] += 1e4
        weights[1]["bias"] -= weights[1]["weight"] @ weights[0]["bias"]

    float_model = networks.build_mlp(edit_weights=add_hidden_offset)
    model = bq.quantize(float_model, calibration)
    assert measure_l2_error(float_model, model, make_features(200, seed=2)) < 0.02


def make_rows_with_rare_categories(row_count, seed):
    """Returns features with standardized one-hot columns, of which the last two are too rare to be sampled."""
    frequencies = np.r_[np.full(8, 0.12), np.geomspace(0.02, 1e-3, 30), 1e-5, 1e-5]
    one_hot = np.random.default_rng(seed).random((row_count, 40)) < frequencies
    return np.float32(
        np.c_[make_features(row_count, 8, seed), (one_hot - frequencies) / np.sqrt(frequencies)]
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_float_fallback_scores_a_category_that_calibration_lacked(tmp_path, threads):
    float_model = networks.build_mlp()
    calibration = make_rows_with_rare_categories(1000, seed=1)
    bq.quantize(float_model, calibration, tolerance=0.5).save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq")
    assert set(list_precisions(model)) == {"int8"}
    rows = make_rows_with_rare_categories(300, seed=2)
    rows[5, -1] = rows[200, -2] = 316

    actual = model.predict(rows, threads)
    expected = evaluate_graph_output(float_model, float_model.graph, rows)
    is_float = np.abs(actual - expected).max(axis=1) < 1e-4
    assert is_float[[5, 200]].all()
    assert is_float.mean() < 0.1
    single_row_outputs = np.concatenate([model.predict(rows[[index]]) for index in (4, 5, 200)])
    np.testing.assert_array_equal(single_row_outputs, actual[[4, 5, 200]])
    result = model.score_arrow([pa.array(rows.tolist())]).result
    np.testing.assert_array_equal(np.float32(result.field("prediction").to_pylist()), actual)
    assert bq.compare(float_model, model, rows[[5, 200]]).layers[-1].relative_error < 1e-5


@pytest.mark.parametrize("calibration_row_count", [8, 50, 1000])
@pytest.mark.parametrize("outlier", [100, -1e6])
def test_float_fallback_scores_an_outlier(calibration_row_count, outlier):
    float_model = networks.build_mlp()
    model = bq.quantize(float_model, make_features(calibration_row_count), tolerance=0.5)
    assert model.has_float_fallback
    rows = make_features(10, seed=2)
    rows[:, 3] = outlier
    assert measure_l2_error(float_model, model, rows) < 1e-5


def test_static_recurrent_state_can_have_a_float_consumer(rng):
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (9, 48))
    x = builder.add_node("linear", x, weights=make_dense_weights(rng, 256, 48))
    states, _, _ = builder.add_multi_output_node(
        "recurrent", (x,), 3, weights=make_dense_weights(rng, 256, 64), attrs={"cell": "lstm"}
    )
    y = builder.add_node("linear", states, weights=make_dense_weights(rng, 1, 64))
    float_model = bq.FloatModel(builder.build_graph({"y": y}))
    rows = make_features(1800).reshape(200, 9, 48)
    model = bq.quantize(float_model, rows, tolerance=0.1)
    assert states in model.graph.static_qparams
    assert model.graph.nodes[-1].precision == "float32"
    assert measure_l2_error(float_model, model, rows) < 0.05


def test_window_of_features_is_not_quantized_as_an_image(rng):
    weights = make_dense_weights(rng, 64, 3, 16, 1)
    weights["weight"][:, :, 0] /= 1e4
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (24, 16, 1))
    x = builder.add_node("conv", x, weights=weights, activation=("relu",))
    y = builder.add_node("conv", x, weights=make_dense_weights(rng, 64, 3, 1, 64))
    float_model = bq.FloatModel(builder.build_graph({"y": y}))
    rows = make_features(240, 16).reshape(10, 24, 16, 1)
    rows[:, :, 0] *= 1e4
    assert measure_l2_error(float_model, bq.quantize(float_model), rows) < 2e-3
