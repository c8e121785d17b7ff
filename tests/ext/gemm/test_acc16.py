"""Inputs at the bounds that the acc16 backend relies on. Every kernel set must give the exact accumulators."""

import numpy as np
import pytest
from support.gemm_cases import build_integer_layer
from support.graphs import sample_normal
from support.native_runs import run_and_get_paths

from bigquant_spark.native import kernel_set

pytestmark = pytest.mark.usefixtures("kernel_set_name")


def sample_int8_weight(rng, std, *shape):
    return np.clip(np.rint(sample_normal(rng, *shape) * std), -127, 127).astype(np.int64)


def assert_exact_accumulators(x, weight, zero_point, acc16_paths):
    x = np.clip(np.rint(x), -zero_point, 255 - zero_point).astype(np.int64)
    actual, paths = run_and_get_paths(*build_integer_layer("linear", x, weight, zero_point))
    np.testing.assert_array_equal(actual, np.float32(x @ weight.T))
    assert paths >= (acc16_paths if kernel_set().module.USES_ACC16 else {"direct_gemm"})


@pytest.mark.parametrize("row_count", [1, 12])
@pytest.mark.parametrize(
    ("path", "zero_point", "mean", "spike"),
    [
        ("acc16_unsigned", 0, 8, 0),
        ("acc16_centered", 128, 0, 0),
        ("acc16_widened", 0, 240, 0),
        ("acc16_outliers", 0, 8, 255),
    ],
)
def test_each_form_is_exact(rng, path, zero_point, mean, spike, row_count):
    x = mean + 3 * sample_normal(rng, row_count, 512)
    x[0, 100:102] += spike
    assert_exact_accumulators(x, sample_int8_weight(rng, 50, 256, 512), zero_point, {path})


@pytest.mark.parametrize("channel_count", [9, 24, 48, 64, 80])
@pytest.mark.parametrize(
    ("path", "zero_point", "mean"),
    [("acc16_unsigned", 3, 8), ("acc16_centered", 128, 0), ("acc16_widened", 0, 240)],
)
def test_partial_tiles_are_exact(rng, path, zero_point, mean, channel_count):
    """The row and channel counts end inside each kind of subtile, and the last row has outliers."""
    weight = sample_int8_weight(rng, 50, channel_count, 260)
    for row_count in (2, 5, 9, 16, 17, 29):
        x = mean + 3 * sample_normal(rng, row_count, 260)
        x[-1, 100:102] += 255
        assert_exact_accumulators(x, weight, zero_point, {path})


@pytest.mark.parametrize("zero_point", [0, 37, 128, 255])
@pytest.mark.parametrize("weight_std", [12, 40, 90])
def test_rows_parallel_to_a_weight_channel_are_exact(rng, weight_std, zero_point):
    """Such a row attains the Cauchy-Schwarz bound. Its magnitude sweeps across the overflow limit."""
    weight = sample_int8_weight(rng, weight_std, 160, 200)
    weight[:, 0] = 127
    directions = weight[rng.integers(160, size=(40, 12))] / weight_std * rng.choice([-1, 1], (40, 12, 1))
    x = directions * np.geomspace(2, 150, 40)[:, None, None]
    assert_exact_accumulators(x.reshape(-1, 200), weight, zero_point, {"acc16_outliers"})


@pytest.mark.parametrize("zero_point", [100, 128, 160])
@pytest.mark.parametrize("weight_std", [8, 25, 60])
def test_pairs_near_saturation_are_exact(rng, weight_std, zero_point):
    """Each row has one pair of large activations of one sign, whose sum sweeps across the limit of vpmaddubsw."""
    row_count = 3000
    depth = 64
    weight = sample_int8_weight(rng, weight_std, 96, depth)
    weight[np.arange(96), rng.integers(8, size=96)] = 127
    x = 3 * sample_normal(rng, row_count, depth)
    pair_columns = 2 * rng.integers(depth // 2, size=(row_count, 1)) + [0, 1]
    pair_values = rng.integers(30, 140, (row_count, 2)) * rng.choice([-1, 1], (row_count, 1))
    np.put_along_axis(x, pair_columns, pair_values, axis=1)
    assert_exact_accumulators(x, weight, zero_point, {"acc16_centered", "acc16_outliers"})


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("channel_count", "depth"), [(5, 70), (24, 33), (48, 200), (150, 16)])
@pytest.mark.parametrize("max_pair_sum", [128, 129])
def test_thin_layer_runs_in_place_only_if_no_pair_can_saturate(
    rng, max_pair_sum, channel_count, depth, sign, zero_point
):
    weight = np.clip(sample_int8_weight(rng, 40, channel_count, depth), -64, 64)
    weight[-1, 12:14] = sign * 127, sign * (max_pair_sum - 127)
    x = rng.integers(256, size=(20, depth)) - zero_point
    x[::3] = 255 - zero_point
    actual, paths = run_and_get_paths(*build_integer_layer("linear", x, weight, zero_point))
    np.testing.assert_array_equal(actual, np.float32(x @ weight.T))
    assert ("acc16_in_place" in paths) == (kernel_set().module.USES_ACC16 and max_pair_sum == 128)
