"""The int8 and float32 GEMM of every kernel set against the reference arithmetic, bit for bit."""

from functools import partial

import numpy as np
import pytest
from support import arithmetic
from support.gemm_cases import (
    DISTRIBUTIONS,
    build_integer_layer,
    sample_convolution,
    sample_inputs,
    sample_weights,
)
from support.graphs import (
    build_single_node_graph,
    compute_relative_error,
    quantize_weights,
    quantize_weights_to_int8,
    run_graph,
    sample_normal,
)
from support.native_runs import run_and_get_paths

from bigquant_spark.errors import ModelError
from bigquant_spark.native import MAX_DEPTH, QuantParams, StaticQuantParams
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch

pytestmark = pytest.mark.usefixtures("kernel_set_name")

parametrize_quant_params = pytest.mark.parametrize(
    "params", [QuantParams(), QuantParams.bigquant()], ids=["default", "bigquant"]
)

# (rows, depth, channels). One dimension at a time is below, at and above the edges of every kernel set: tiles of 4 to
# 6 rows and blocks of 64 tiles; words of 4 bytes and segments of 16 words; vectors of 4 to 16 lanes, 1 to 4 in a panel.
EDGE_SHAPES = [
    *[(rows, 37, 70) for rows in (*range(1, 14), 256, 257, 320, 321, 384, 385)],
    *[(13, depth, 70) for depth in (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 32, 33, 63, 64, 65)],
    *[(13, 37, edge + step) for edge in (2, 4, 8, 12, 16, 32, 48, 64) for step in (-1, 0, 1)],
]


def compute_int8_linear(x, weight, bias, params=QuantParams()):  # noqa: B008
    return arithmetic.compute_dynamic_layer(
        arithmetic.multiply_row, arithmetic.quantize_row, x, weight, bias, params
    )


LINEAR_REFERENCES = {
    "float32": arithmetic.compute_float_linear,
    "int16": partial(arithmetic.compute_int16_layer, arithmetic.multiply_row),
    "int8": compute_int8_linear,
}


@pytest.mark.parametrize("precision", LINEAR_REFERENCES)
@pytest.mark.parametrize(("row_count", "depth", "channels"), dict.fromkeys(EDGE_SHAPES))
def test_linear_matches_reference_at_tile_edges(rng, row_count, depth, channels, precision):
    x = sample_normal(rng, row_count, depth)
    weights = sample_weights(rng, channels, depth)
    graph, batch = build_single_node_graph("linear", x, weights=weights)
    if precision != "float32":
        quantize_weights(graph, precision)
    np.testing.assert_array_equal(run_graph(graph, batch), LINEAR_REFERENCES[precision](x, **weights))


@pytest.mark.parametrize(("row_count", "channels"), [(5, 300), (50, 17)], ids=["panels", "rows"])
def test_linear_partitioned_among_threads_matches_reference(rng, row_count, channels):
    x = sample_normal(rng, row_count, 37)
    weights = sample_weights(rng, channels, 37)
    graph, batch = build_single_node_graph("linear", x[None], weights=weights)
    actual, _ = run_and_get_paths(quantize_weights_to_int8(graph), batch, threads=2)
    np.testing.assert_array_equal(actual[0], compute_int8_linear(x, **weights))


@parametrize_quant_params
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("row_count", "depth", "channels"),
    [(1, 1, 1), (7, 3, 5), (6, 64, 64), (13, 130, 17), (5, 33, 49), (25, 771, 300), (400, 47, 97)],
)
def test_linear_with_dynamic_quantization_matches_reference(
    rng, row_count, depth, channels, distribution, params
):
    x = sample_inputs(rng, distribution, row_count, depth)
    weights = sample_weights(rng, channels, depth)
    graph, batch = build_single_node_graph("linear", x, weights=weights)
    actual = run_graph(quantize_weights_to_int8(graph, params), batch)
    np.testing.assert_array_equal(actual, compute_int8_linear(x, **weights, params=params))


def test_linear_layers_with_different_row_bits_quantize_a_shared_input_separately(rng):
    x = sample_normal(rng, 21, 70)
    weights = sample_weights(rng, 9, 70)
    builder = GraphBuilder()
    builder.add_input("x", "float32", x.shape[1:])
    layers = [builder.add_node("linear", "x", weights=weights, row_bits=bits) for bits in (7, 8)]
    graph = quantize_weights_to_int8(builder.build_graph({"y": builder.add_node("concat", *layers, axis=-1)}))
    expected = [compute_int8_linear(x, **weights, params=QuantParams(threshold=qmax)) for qmax in (127, 255)]
    np.testing.assert_array_equal(run_graph(graph, Batch({"x": x})), np.hstack(expected))


@parametrize_quant_params
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("seed", "distribution"), list(enumerate([*DISTRIBUTIONS] * 2)))
def test_convolution_with_dynamic_quantization_matches_reference(seed, distribution, layout, params):
    rng = np.random.default_rng(seed)
    shape, weights, geometry = sample_convolution(rng)
    x = sample_inputs(rng, distribution, *shape)
    graph, batch = build_single_node_graph(
        "conv",
        x if layout == "NHWC" else x.transpose(0, 3, 1, 2),
        weights=weights,
        input_layout=layout,
        **geometry,
    )
    convolve = partial(arithmetic.convolve_image, **geometry)
    expected = arithmetic.compute_dynamic_layer(
        convolve, arithmetic.quantize_image, x, **weights, params=params
    )
    np.testing.assert_array_equal(run_graph(quantize_weights_to_int8(graph, params), batch), expected)


@parametrize_quant_params
@pytest.mark.parametrize("distribution", ["normal", "relu", "sparse", "student_t", "two_valued"])
@pytest.mark.parametrize("channels", [5, 64, 83])
def test_residual_block_with_static_quantization_matches_reference(rng, channels, distribution, params):
    x = sample_inputs(rng, distribution, 3, 9, 7, 20)
    first = sample_weights(rng, channels, 1, 1, 20)
    second = sample_weights(rng, channels, 3, 3, channels)
    second["weight"] /= 40
    builder = GraphBuilder()
    builder.add_input("x", "float32", x.shape[1:])
    hidden = builder.add_node("conv", "x", weights=first, activation=("relu",))
    y = builder.add_node("conv", hidden, hidden, weights=second, activation=("relu",), padding=[1] * 4)
    graph = quantize_weights_to_int8(builder.build_graph({"y": y}), params)
    bounds = {"x": (x.min(), x.max()), hidden: (-2, 15), y: (0, 25)}
    qparams = {value: StaticQuantParams.from_bounds(*bounds[value], params.threshold) for value in bounds}
    graph.static_qparams = qparams

    compute_layer = partial(arithmetic.compute_static_layer, params=params)
    q = arithmetic.quantize_static(x, qparams["x"], params.threshold)
    q = compute_layer(arithmetic.convolve_image, q, qparams["x"], **first, output_qparams=qparams[hidden])
    q = compute_layer(
        partial(arithmetic.convolve_image, padding=[1] * 4),
        q,
        qparams[hidden],
        **second,
        output_qparams=qparams[y],
        residual=q,
        residual_qparams=qparams[hidden],
    )
    expected = np.float32(q) * np.float32(qparams[y].scale)
    np.testing.assert_array_equal(run_graph(graph, Batch({"x": x})), expected)


@pytest.mark.parametrize("depth", [64, 1000, MAX_DEPTH])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [0], [1], [2], [3], [4], [5]], ids=str)
def test_extreme_accumulators_are_exact(rows, depth):
    # All 255, then at and just above the limits of a 16-bit accumulator.
    patterns = [[255], [128], [129], [8], [9], [255, 1, 0, 0]]
    x = np.stack([np.resize(patterns[row], depth) for row in rows])
    weight = np.repeat([[127], [-127], [-128]], depth, axis=1)
    actual = run_graph(*build_integer_layer("linear", x, weight, zero_point=0))
    np.testing.assert_array_equal(actual, np.float32(x @ weight.T))


def test_int8_layer_deeper_than_max_depth_is_rejected():
    x = np.ones((1, MAX_DEPTH + 1), np.float32)
    graph, _ = build_single_node_graph("linear", x, weights={"weight": x})
    with pytest.raises(ModelError, match=str(MAX_DEPTH + 1)):
        quantize_weights_to_int8(graph)


@pytest.mark.parametrize("seed", range(12))
def test_float_convolution_is_close_to_float64(seed):
    rng = np.random.default_rng(seed)
    shape, weights, geometry = sample_convolution(rng)
    x = sample_normal(rng, *shape)
    weight = weights["weight"]
    expected = np.stack([arithmetic.convolve_image(image.astype(float), weight, **geometry) for image in x])
    actual = run_graph(*build_single_node_graph("conv", x, weights={"weight": weight}, **geometry))
    assert compute_relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_invalidates_only_its_row(rng, value):
    x = sample_normal(rng, 40, 37)
    weights = {"weight": sample_normal(rng, 9, 37)}
    graph, batch = build_single_node_graph("linear", x, weights=weights, activation=("relu",))
    expected = run_graph(quantize_weights_to_int8(graph), batch)
    np.fill_diagonal(x, value)
    actual = run_graph(graph, batch)
    assert np.isnan(actual[:37]).all()
    np.testing.assert_array_equal(actual[37:], expected[37:])
