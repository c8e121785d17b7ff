"""Validation on held-out rows, sensitivity analysis, and the accuracy fallback."""

from functools import partial

import numpy as np
import pytest
from support import networks
from support.networks import get_node, make_features, make_images
from support.quantization_oracles import list_precisions, measure_l2_error

import bigquant_spark as bq
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.candidate import Candidate, QuantizationSite
from bigquant_spark.quantization.accuracy.fallback import find_min_cost_cover, select_fallback_sites
from bigquant_spark.quantization.accuracy.sensitivity import run_sensitivity_analysis
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.quantization.calibration.dataset import Dataset
from bigquant_spark.quantization.weights.conversion import quantize_to_int8


class CountingValidator(AccuracyValidator):
    """Counts the sensitivity measurements, which are those with a row limit."""

    sensitivity_run_count = 0

    def measure_stable_error(self, graph, max_rows=None):
        if max_rows:
            self.sensitivity_run_count += 1
        return super().measure_stable_error(graph, max_rows)


def measure_field_error(float_model, model, rows):
    expected = float_model.predict(rows)
    rms_errors = np.sqrt(np.mean(np.square(model.predict(rows) - expected), axis=0))
    return (rms_errors / expected.std(axis=0)).max()


def add_cancellation(weights, magnitude=2, offset=0.003):
    """Makes the last layer ill-conditioned: it takes a large difference of nearly equal hidden units."""
    hidden = weights[-2]
    hidden["weight"][32:] = hidden["weight"][:32]
    hidden["bias"][32:] = hidden["bias"][:32] + offset
    large_weights = magnitude * np.random.default_rng(3).normal(size=(10, 32))
    weights[-1]["weight"] += np.c_[large_weights, -large_weights]


def test_fallback_moves_only_the_sensitive_layer_to_int16():
    float_model = networks.build_mlp(edit_weights=add_cancellation)
    model = bq.quantize(float_model, make_features(400))
    assert model.report["raised"] == ["layer2"]
    assert list_precisions(model) == ["int8", "int8", "int16"]
    assert get_node(model, "layer2").precision_reason.startswith(
        "raised: in int8 it alone moved the outputs by"
    )
    metric = model.report["outputs"]["y"]["figures"]["field_error"]
    expected = measure_field_error(float_model, model, make_features(400, seed=2))
    assert metric["value"] == pytest.approx(expected, rel=0.2)
    assert metric["value"] <= metric["limit"] == 0.05


def test_fallback_moves_a_layer_to_float_if_int16_is_not_enough():
    def add_cancellation_with_small_weights(weights):
        add_cancellation(weights, magnitude=2000, offset=0)
        weights[-1]["weight"] /= 1e4  # otherwise the int16 layer would multiply these rows in float by itself

    float_model = networks.build_mlp(edit_weights=add_cancellation_with_small_weights)
    model = bq.quantize(float_model, make_features(400))
    assert get_node(model, "layer2").precision == "float32"
    assert get_node(model, "layer2").precision_reason.startswith("raised: in int16")
    assert get_node(model, "layer0").precision == "int8"
    assert measure_field_error(float_model, model, make_features(400, seed=2)) < 0.05


def test_bisection_finds_the_dominant_layer_in_fewer_runs_than_sensitivity_analysis():
    model = networks.build_mlp(
        (64,) * 7 + (10,), edit_weights=partial(add_cancellation, magnitude=20, offset=0)
    )
    rows = make_features(400, 64)
    assert bq.quantize(model, rows, tolerance=0.1).report["raised"] == ["layer6"]
    candidate = Candidate(model.graph, quantize_to_int8(model.graph, float_layers={}, statistics={}))
    validator = CountingValidator(model, model.graph, model.iterate_batches(rows))

    actual = select_fallback_sites(candidate, validator, target_error=0.2)
    assert validator.sensitivity_run_count <= 4  # three bisections of seven layers, and one confirmation
    site_errors = run_sensitivity_analysis(candidate, validator)
    most_sensitive_site = max(site_errors, key=site_errors.get)
    assert most_sensitive_site == QuantizationSite("layer6")
    assert actual == {most_sensitive_site: site_errors[most_sensitive_site]}


def test_sensitivity_analysis_of_a_large_model_isolates_the_sensitive_layer_in_bounded_runs(monkeypatch):
    monkeypatch.setattr(config, "MAX_SENSITIVITY_MACS", 0)

    def add_large_weights_for_inactive_input(weights):
        weights[24]["bias"][0] = -1000
        weights[25]["weight"][:, 0] = 30

    model = networks.build_mlp((64,) * 41, edit_weights=add_large_weights_for_inactive_input)
    candidate = Candidate(model.graph, quantize_to_int8(model.graph, float_layers={}, statistics={}))
    validator = CountingValidator(model, model.graph, model.iterate_batches(make_features(64, 64)))
    site_errors = run_sensitivity_analysis(candidate, validator)
    assert validator.sensitivity_run_count <= config.MIN_SENSITIVITY_RUNS
    assert site_errors.keys() == set(candidate.list_sites())
    assert max(site_errors, key=site_errors.get) == QuantizationSite("layer25")


def test_smaller_tolerance_moves_more_layers():
    float_model = networks.build_mlp((64,) * 9)
    rows = make_features(400, 64)
    fallback_counts = []
    for tolerance in (0.1, 0.03, 0.015):
        model = bq.quantize(float_model, rows, tolerance=tolerance)
        assert measure_field_error(float_model, model, rows) < tolerance
        fallback_counts.append(len(model.report["raised"]))
    assert 0 == fallback_counts[0] < fallback_counts[1] < fallback_counts[2] < 8


def test_accuracy_error_names_the_most_sensitive_layers_first():
    message = r"tolerance=1e-05.*alone: 'layer2' \(\d+\.\d+%\), 'layer[01]'.*Raise `tolerance`"
    with pytest.raises(bq.AccuracyError, match=message):
        bq.quantize(networks.build_mlp(edit_weights=add_cancellation), make_features(100), tolerance=1e-5)


def test_fallback_reverts_static_quantization_that_clips_held_out_rows():
    float_model = networks.build_cnn(has_uint8_input=False)
    rows = make_images(32).astype(np.float32) / 128
    _, holdout_indices = Dataset(float_model, rows).split_indices(max_holdout_rows=32)
    rows[holdout_indices] *= 5
    model = bq.quantize(float_model, rows)
    assert "a fixed range alone moved the outputs" in get_node(model, "stem").precision_reason
    assert measure_l2_error(float_model, model, rows) < 0.05


@pytest.mark.parametrize("output_count", [1, 10])
def test_validation_detects_error_in_an_output_with_a_large_mean(output_count):
    def add_large_mean(weights):
        add_cancellation(weights)
        weights[-1] = {"weight": weights[-1]["weight"][:output_count], "bias": np.full(output_count, 1013.0)}

    float_model = networks.build_mlp(edit_weights=add_large_mean)
    rows = make_features(400)
    assert measure_field_error(float_model, bq.quantize(float_model, rows), rows) < 0.05


def test_static_quantization_never_clips_an_image_regression():
    float_model = networks.build_cnn(is_classifier=False)
    images = make_images(72)
    model = bq.quantize(float_model, images[:64] // 2 + 64, tolerance=0.2)
    assert len(model.graph.static_qparams) > 1
    assert measure_l2_error(float_model, model, images[64:]) < 0.03


@pytest.mark.parametrize(
    ("required_gain", "expected"), [(1, "a"), (5, "ab"), (9.5, "c"), (14, "abc"), (99, "abc"), (0, "a")]
)
def test_find_min_cost_cover_selects_the_cheapest_items(required_gain, expected):
    actual = find_min_cost_cover({"a": 2, "b": 3, "c": 10}, {"a": 1, "b": 2, "c": 9}, required_gain)
    assert "".join(sorted(actual)) == expected
