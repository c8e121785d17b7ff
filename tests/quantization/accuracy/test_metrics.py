"""The metrics of each kind of output detect the errors that matter for that kind."""

import numpy as np
import pytest
from support.quantization_oracles import compute_softmax, make_logits

from bigquant_spark.quantization.accuracy.metrics import create_metric, get_max_error
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind

TOLERANCE = 0.05


def measure_metrics(kind, expected, actual, is_tabular=True):
    """Adds the rows in two unequal batches, and returns the values by name."""
    metric = create_metric(kind, is_tabular)
    split = len(expected) // 3
    metric.add_batch(expected[:split], actual[:split])
    metric.add_batch(expected[split:], actual[split:])
    return {value.name: value for value in metric.compute_values()}


@pytest.mark.parametrize("means", [[100], [100, -3], [0.998, 0.002], [1013] * 12, [1013] * 500])
def test_field_error_is_relative_to_the_standard_deviation(rng, means):
    expected = means + rng.standard_normal((500, len(means))) / 200
    actual = np.broadcast_to(expected.mean(axis=0), expected.shape)
    assert measure_metrics(OutputKind.VALUES, expected, actual)["field_error"].value == pytest.approx(
        1, rel=1e-6
    )


@pytest.mark.parametrize("is_tabular", [True, False])
@pytest.mark.parametrize("shape", [(5,), (300, 5), (5, 300)])
def test_field_error_detects_a_small_field_beside_large_ones(rng, shape, is_tabular):
    scales = np.array([200, 200, 50, 50, 0.1]).reshape([5 if size == 5 else 1 for size in shape])
    expected = (3 + rng.standard_normal((1500, *shape))) * scales
    actual = expected + 0.024 * rng.standard_normal(expected.shape)
    metrics = measure_metrics(OutputKind.VALUES, expected, actual, is_tabular)
    assert metrics["field_error"].value == pytest.approx(0.24, rel=0.15)


def test_field_error_scales_constant_and_sparse_fields_by_the_other_fields(rng):
    expected = np.c_[2 * rng.standard_normal((1000, 3)), np.full(1000, 7), np.arange(1000) == 0]
    metrics = measure_metrics(OutputKind.VALUES, expected, expected + 0.02)
    assert metrics["field_error"].value == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("is_tabular", [True, False])
@pytest.mark.parametrize("kind", [kind for kind in OutputKind if kind is not OutputKind.LABELS])
def test_metrics_detect_one_wrong_row_in_thousands(rng, kind, is_tabular):
    expected = make_logits(rng, 4000, 40) - 4
    if kind is OutputKind.SOFTMAX_PROBABILITIES:
        expected = compute_softmax(expected)
    elif kind is OutputKind.SIGMOID_PROBABILITIES:
        expected = 1 / (1 + np.exp(-expected))

    def measure_error(row):
        actual = expected.copy()
        actual[3000] = row
        return get_max_error(measure_metrics(kind, expected, actual, is_tabular).values())

    assert measure_error(expected[3000]) == 0
    assert measure_error(np.roll(expected[3000], 1)) > TOLERANCE
    assert measure_error(np.nan) == np.inf


@pytest.mark.parametrize("shift", [0, -10])
def test_class_metric_accepts_noisy_logits_that_keep_their_probabilities(rng, shift):
    expected = make_logits(rng, 64, 1000) + shift
    actual = expected + 0.17 * rng.standard_normal(expected.shape)
    metrics = measure_metrics(OutputKind.SOFTMAX_LOGITS, expected, actual, is_tabular=False)
    assert metrics["logit_error"].value == pytest.approx(0.16, rel=0.05)
    assert get_max_error(metrics.values()) < TOLERANCE


def test_probability_error_detects_a_steep_classifier_with_no_row_near_the_boundary(rng):
    expected = rng.choice([-1, 1], (1000, 1)) * rng.uniform(20, 2000, (1000, 1))
    actual = expected + rng.standard_normal(expected.shape)
    metrics = measure_metrics(OutputKind.VALUES_OR_LOGITS, expected, actual)
    assert metrics["worst_probability_error"].value < 1e-6
    assert metrics["probability_error"].value == pytest.approx(1 / 4, rel=0.2)


def test_probability_error_detects_clipped_detections_among_background_anchors(rng):
    logits = np.stack([np.zeros((20, 4000)), rng.normal(-6, 1, (20, 4000))], axis=-1)
    logits[::4, :10, 1] = 1
    expected = compute_softmax(logits)
    actual = compute_softmax(np.minimum(logits, 0.6))
    metrics = measure_metrics(OutputKind.SOFTMAX_PROBABILITIES, expected, actual, is_tabular=False)
    assert metrics["logit_error"].normalized_error < TOLERANCE < metrics["probability_error"].normalized_error


def test_embedding_distance_depends_only_on_the_cosines(rng):
    expected = rng.standard_normal((50, 64)) * np.geomspace(1, 1000, 50)[:, None]
    actual = 3 * (expected + rng.standard_normal(expected.shape) / 10)
    cosines = (
        np.sum(expected * actual, axis=1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    )
    metrics = measure_metrics(OutputKind.EMBEDDING, expected, actual)
    assert metrics["embedding_distance"].value == pytest.approx(np.sqrt(2 - 2 * cosines.mean()))
    assert metrics["worst_embedding_distance"].value == pytest.approx(np.sqrt(2 - 2 * cosines.min()))
