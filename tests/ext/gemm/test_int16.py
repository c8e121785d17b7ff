"""The int16 GEMM of every kernel set against the reference arithmetic, bit for bit."""

from functools import partial

import numpy as np
import pytest
from support import arithmetic
from support.gemm_cases import DISTRIBUTIONS, sample_convolution, sample_inputs, sample_weights
from support.graphs import build_single_node_graph, quantize_weights, run_graph, sample_normal
from support.native_runs import run_and_get_paths

from bigquant_spark.native import MAX_DEPTH

pytestmark = pytest.mark.usefixtures("kernel_set_name")


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("row_count", "depth", "channels"),
    [(1, 1, 1), (7, 3, 5), (6, 64, 64), (13, 130, 17), (5, 33, 49), (25, 771, 130), (100, 47, 97)],
)
def test_linear_matches_reference(rng, row_count, depth, channels, distribution):
    x = sample_inputs(rng, distribution, row_count, depth)
    weights = sample_weights(rng, channels, depth)
    graph, batch = build_single_node_graph("linear", x, weights=weights)
    actual = run_graph(quantize_weights(graph, "int16"), batch)
    assert graph.nodes[0].precision == "int16"
    np.testing.assert_array_equal(
        actual, arithmetic.compute_int16_layer(arithmetic.multiply_row, x, **weights)
    )


def convolve_in_layout(layout, geometry, image, weight):
    return arithmetic.convolve_image(
        image if layout == "NHWC" else image.transpose(1, 2, 0), weight, **geometry
    )


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("seed", "distribution"), list(enumerate(DISTRIBUTIONS)))
def test_convolution_matches_reference(seed, distribution, layout):
    rng = np.random.default_rng(seed)
    shape, weights, geometry = sample_convolution(rng)
    x = sample_inputs(rng, distribution, *shape)
    if layout == "NCHW":
        x = x.transpose(0, 3, 1, 2)
    graph, batch = build_single_node_graph("conv", x, weights=weights, input_layout=layout, **geometry)
    expected = arithmetic.compute_int16_layer(partial(convolve_in_layout, layout, geometry), x, **weights)
    np.testing.assert_array_equal(run_graph(quantize_weights(graph, "int16"), batch), expected)


@pytest.mark.parametrize("magnitude", [1e-24, 1e-18, 1.0, 1e25])
@pytest.mark.parametrize("depth", [2, 1000, MAX_DEPTH])
def test_accumulator_does_not_overflow_on_parallel_rows(rng, depth, magnitude):
    weight = np.float32([np.ones(depth), rng.choice([-1, 1], depth), rng.uniform(0, 1, depth)])
    x = np.float32(magnitude) * np.concatenate([weight, -weight])
    graph, batch = build_single_node_graph("linear", x, weights={"weight": weight})
    expected = x.astype(float) @ weight.T
    actual = run_graph(quantize_weights(graph, "int16"), batch)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_invalidates_only_its_row(rng, value):
    x = sample_normal(rng, 20, 37)
    x[3, 36] = x[11, 0] = value
    weights = {"weight": sample_normal(rng, 40, 37)}
    graph, batch = build_single_node_graph("linear", x, weights=weights, activation=("relu",))
    actual = run_graph(quantize_weights(graph, "int16"), batch)
    assert np.flatnonzero(np.isnan(actual).all(axis=1)).tolist() == [3, 11]
    assert np.isfinite(np.delete(actual, [3, 11], axis=0)).all()


@pytest.mark.parametrize("large_fraction", [0, 0.2, 0.9, 1])
@pytest.mark.parametrize("threads", [1, 2])
def test_rows_above_max_input_scale_are_multiplied_in_float(rng, large_fraction, threads):
    x = sample_normal(rng, 61, 45)
    residual = sample_normal(rng, 61, 70)
    is_large = rng.random(61) < large_fraction
    x[is_large, 7] = 1e5
    weights = {"weight": sample_normal(rng, 70, 45), "bias": sample_normal(rng, 70)}
    graph, batch = build_single_node_graph("linear", x, residual, weights=weights, activation=("relu",))
    float_output = run_graph(graph, batch)
    int16_output = run_graph(quantize_weights(graph, "int16"), batch)
    assert (float_output != int16_output).any(axis=1).all()
    (node,) = graph.nodes
    node.weights["weight_residual"] = weights["weight"] - node.get_array("weight")
    node.attrs["max_input_scale"] = 0.01
    actual, _ = run_and_get_paths(graph, batch, threads)
    np.testing.assert_array_equal(actual, np.where(is_large[:, None], float_output, int16_output))
