"""Winograd's algorithm, forced on every kernel set, against direct integer convolution."""

from functools import partial

import numpy as np
import pytest
from support import arithmetic
from support.gemm_cases import build_integer_layer
from support.graphs import build_single_node_graph, quantize_weights_to_int8, sample_normal
from support.native_runs import run_and_get_paths

from bigquant_spark.native import QuantParams
from bigquant_spark.native.plan_options import FastPath

pytestmark = pytest.mark.usefixtures("kernel_set_name")


def run_with_path(graph, batch, expected_path, threads=1, winograd=FastPath.FORCED):
    output, paths = run_and_get_paths(graph, batch, threads, winograd=winograd)
    assert paths & {"winograd", "direct_gemm"} == {expected_path}
    return output


def assert_exact_accumulators(x, weight, zero_point, expected_path="winograd", winograd=FastPath.FORCED):
    graph, batch = build_integer_layer("conv", x, weight, zero_point)
    expected = np.stack([arithmetic.convolve_image(image, weight) for image in x])
    np.testing.assert_array_equal(
        run_with_path(graph, batch, expected_path, 1, winograd), np.float32(expected)
    )


@pytest.mark.parametrize(
    ("shape", "channels", "padding"),
    [
        pytest.param((1, 16, 16, 64), 64, (1, 1, 1, 1), id="full_tiles"),
        pytest.param((3, 23, 18, 60), 70, (0, 2, 1, 0), id="partial_tiles_and_panels"),
        pytest.param((3, 23, 18, 60), 55, (0, 2, 1, 0), id="single_wide_filter_chunk"),
        pytest.param((3, 23, 18, 60), 7, (0, 2, 1, 0), id="single_narrow_filter_chunk"),
        pytest.param((3, 23, 18, 124), 119, (1, 1, 1, 1), id="partial_last_vector"),
        pytest.param((2, 4, 50, 128), 33, (1, 1, 1, 1), id="one_row_of_tiles"),
        pytest.param((9, 8, 7, 188), 96, (1, 1, 1, 1), id="unequal_chunks"),
        pytest.param((2, 3, 4, 4), 1, (0, 0, 0, 0), id="smaller_than_a_tile"),
        pytest.param((7, 3, 3, 8), 20, (0, 0, 0, 0), id="one_output_pixel"),
    ],
)
@pytest.mark.parametrize("threads", [1, 4])
def test_dynamic_quantization_matches_reference(rng, shape, channels, padding, threads):
    x = sample_normal(rng, *shape) + np.float32(rng.uniform(-3, 3, (shape[0], 1, 1, 1)))
    weights = {"weight": sample_normal(rng, channels, 3, 3, shape[-1]), "bias": sample_normal(rng, channels)}
    graph, batch = build_single_node_graph("conv", x, weights=weights, padding=padding)
    convolve = partial(arithmetic.convolve_image, padding=padding)
    expected = arithmetic.compute_dynamic_layer(
        convolve, arithmetic.quantize_image, x, **weights, params=QuantParams()
    )
    actual = run_with_path(quantize_weights_to_int8(graph), batch, "winograd", threads)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("zero_point", [0, 128, 255])
def test_transformed_operands_do_not_overflow_int16(rng, zero_point):
    """Every pattern of extreme weights, on extreme pixels that include the worst case of each transformed input."""
    signs = np.sign([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0], [0, 4, 0, -5, 0, 1]])
    x = rng.choice([0, 255], (2, 18, 18, 64))
    for channel, (row, column, sign) in enumerate(np.ndindex(4, 4, 2)):
        x[0, :6, :6, channel] = np.where(np.outer(signs[row], signs[column]) * (2 * sign - 1) > 0, 255, 0)
    patterns = np.where(np.arange(512)[:, None] >> np.arange(9) & 1, 127, -128).reshape(8, 64, 3, 3)
    weight = np.concatenate([np.roll(patterns, shift, axis=1) for shift in range(8)]).transpose(0, 2, 3, 1)
    assert_exact_accumulators(x - zero_point, weight, zero_point)


@pytest.mark.parametrize(("weight_sum", "expected_path"), [(131_586, "winograd"), (131_587, "direct_gemm")])
@pytest.mark.parametrize("sign", [1, -1])
def test_accumulators_on_both_sides_of_the_limit_are_exact(sign, weight_sum, expected_path):
    """255 * 131,586 is the last multiple of 255 below 2^25."""
    channel = np.diff(np.linspace(0, weight_sum, 9 * 128 + 1).round()).astype(int).reshape(3, 3, 128)
    assert_exact_accumulators(
        np.full((1, 18, 18, 128), 255), sign * np.stack([channel] * 64), 0, expected_path
    )


@pytest.mark.parametrize("input_size", [3, 30])
def test_cost_model_selects_winograd_only_where_it_is_faster(kernel_set_name, rng, input_size):
    is_faster = input_size == 30 and kernel_set_name != "neon"  # neon has no fast int16 dot product
    x = rng.integers(256, size=(1, input_size, input_size, 128))
    weight = rng.integers(-127, 128, (64, 3, 3, 128))
    assert_exact_accumulators(x, weight, 0, "winograd" if is_faster else "direct_gemm", FastPath.AUTO)
