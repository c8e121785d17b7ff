"""The matmul kernel against a float64 oracle."""

import numpy as np
import pytest
from support.graphs import build_single_node_graph, sample_normal
from support.native_runs import run_natively

pytestmark = pytest.mark.usefixtures("kernel_set_name")


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 23, 24, 31])
@pytest.mark.parametrize("depth", [1, 35])
@pytest.mark.parametrize("columns", [1, 2, 9, 16, 49, 64, 67])
def test_matmul_is_accurate_for_every_tile_remainder(rng, rows, depth, columns):
    left, right = sample_normal(rng, 2, rows, depth), sample_normal(rng, 2, depth, columns)
    actual = run_natively(*build_single_node_graph("matmul", left, right))
    expected = left.astype(np.float64) @ right
    assert (np.abs(actual - expected) <= 4 * np.finfo(np.float32).eps * (np.abs(left) @ np.abs(right))).all()


@pytest.mark.parametrize("columns", [1, 21])
def test_matmul_confines_nan_to_its_row_and_column(rng, columns):
    left, right = sample_normal(rng, 3, 5, 19), sample_normal(rng, 3, 19, columns)
    left[1, 2, 0], right[2, 0, 0] = np.nan, np.nan
    actual = run_natively(*build_single_node_graph("matmul", left, right))
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(left @ right))
