import numpy as np
import pytest
from support import networks
from support.graphs import compute_relative_error
from support.networks import get_node, make_features

import bigquant_spark as bq
from bigquant_spark.quantization.transforms.channel_rescaling import is_rescaled_value


def test_compare_agrees_with_numpy():
    float_model = networks.build_mlp()
    model = bq.quantize(float_model, make_features(500, seed=2))
    rows = make_features(12_000)  # several batches
    expected = float_model.predict(rows)
    actual = model.predict(rows)
    comparison = bq.compare(float_model, model, rows)
    assert comparison.rows == 12_000
    assert comparison.top1_agreement == np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))

    (output,) = comparison.outputs
    cosines = (
        (actual * expected).sum(axis=1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    )
    assert output.relative_error == pytest.approx(compute_relative_error(actual, expected), rel=1e-4)
    assert output.worst_cosine == pytest.approx(cosines.min(), abs=1e-6)
    assert output.largest_difference == pytest.approx(np.abs(actual - expected).max())

    metrics = {metric.name: metric.value for metric in comparison.figures}
    errors = (actual - expected) / expected.std(axis=0)
    assert metrics["field_error"] == pytest.approx(np.sqrt(np.mean(errors**2, axis=0)).max(), rel=1e-3)
    assert metrics["worst_field_error"] == pytest.approx(np.abs(errors).max(), rel=1e-3)
    normalized_errors = [0.05 * metric.value / metric.limit for metric in comparison.figures]
    assert comparison.relative_error == pytest.approx(max(normalized_errors))

    layer_rows = slice(comparison.layer_rows)
    last_layer_error = compute_relative_error(actual[layer_rows], expected[layer_rows])
    assert comparison.layers[-1].relative_error == pytest.approx(last_layer_error, rel=1e-3)


def test_compare_shows_the_layer_where_the_error_begins():
    def scale_second_layer(weights):
        weights[1]["weight"] *= 1.25

    model = networks.build_mlp(edit_weights=scale_second_layer)
    comparison = bq.compare(networks.build_mlp(), model, make_features(50))
    assert [layer.relative_error for layer in comparison.layers] == pytest.approx([0, 0.25, 0.25], abs=0.02)


def test_compare_does_not_count_cross_layer_equalization_as_error():
    def add_outlier_channels(weights):
        weights[0]["weight"][:3] *= 100
        weights[1]["weight"][:, :3] /= 100

    float_model = networks.build_mlp(edit_weights=add_outlier_channels)
    model = bq.quantize(float_model, make_features(500, seed=2))
    assert is_rescaled_value(get_node(model, "layer0").output)
    comparison = bq.compare(float_model, model, make_features(100))
    assert "smoothed" in comparison.layers[1].why
    assert all(0 < layer.relative_error < 0.03 for layer in comparison.layers)


def test_compare_counts_a_scale_error_in_a_layer_whose_output_was_renamed():
    def scale_last_layer(weights):
        weights[-1]["weight"] *= 1.25
        weights[-1]["bias"] *= 1.25

    graph = networks.build_mlp(edit_weights=scale_last_layer).graph
    graph.nodes[-1].outputs = ("renamed",)
    graph.outputs["y"] = "renamed"
    comparison = bq.compare(networks.build_mlp(), bq.FloatModel(graph), make_features(50))
    assert comparison.layers[-1].relative_error == pytest.approx(0.25, rel=1e-3)


def test_compare_measures_saturated_rows_in_the_graph_that_scores_them():
    float_model = networks.build_mlp()
    model = bq.quantize(float_model, make_features(1000))
    assert model.graph.has_saturation_checks
    rows = make_features(100, seed=2)
    rows[::2] *= 8
    comparison = bq.compare(float_model, model, rows)
    assert comparison.layers[-1].relative_error == pytest.approx(
        comparison.outputs[0].relative_error, rel=1e-3
    )


def test_compare_reproduces_the_model_report_on_the_validation_rows():
    float_model = networks.build_mlp()
    rows = make_features(500)
    model = bq.quantize(float_model, rows)
    comparison = bq.compare(float_model, model, rows)
    output_report = model.report["outputs"]["y"]
    assert output_report["kind"] == comparison.outputs[0].kind == "values or logits"
    assert model.report["relative_error"] == pytest.approx(comparison.relative_error)
    for metric in comparison.figures:
        assert output_report["figures"][metric.name] == pytest.approx(
            {"value": metric.value, "limit": metric.limit}
        )
        assert metric.name in str(bq.inspect(model))
        assert metric.name in str(comparison)


def test_compare_rejects_models_with_different_outputs():
    with pytest.raises(bq.InputError, match="differ in their inputs or outputs"):
        bq.compare(networks.build_mlp(), networks.build_mlp((48, 5)), make_features(2))
