"""The single-pass checks detect one invalid element at any position."""

import numpy as np
import pytest

from bigquant_spark.native.bounds import Bounds, is_all_finite

pytestmark = pytest.mark.usefixtures("kernel_set_name")


@pytest.mark.parametrize("width", [1, 3, 4, 15, 16, 17, 40])
def test_bounds_apply_to_each_column(rng, width):
    low = np.float32(rng.uniform(-9, 9, width))
    high = low + 1
    bounds = Bounds(low, high)
    rows = np.stack([low, high, low + np.float32(0.5)])
    assert not bounds.is_any_outside(rows)
    assert not bounds.is_any_outside(rows[:0])
    for row, column in np.ndindex(rows.shape):
        for value in np.nextafter(low[column], -np.inf), np.nextafter(high[column], np.inf), np.nan:
            modified = rows.copy()
            modified[row, column] = value
            assert bounds.is_any_outside(modified)
            assert np.flatnonzero(bounds.find_rows_outside(modified)).tolist() == [row]


@pytest.mark.parametrize("non_finite_value", [np.nan, -np.nan, np.inf, -np.inf])
def test_is_all_finite_accepts_the_largest_floats_and_nothing_beyond(non_finite_value):
    values = np.resize(np.float32([1, -1, 0]) * np.finfo(np.float32).max, 70)
    assert is_all_finite(values)
    for index in range(len(values)):
        modified = values.copy()
        modified[index] = non_finite_value
        assert not is_all_finite(modified)
