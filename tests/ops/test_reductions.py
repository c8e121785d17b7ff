"""The reduction and cumulative sum kernels against float64 oracles."""

import itertools

import numpy as np
import pytest
from support.graphs import build_single_node_graph, sample_normal
from support.native_runs import assert_within_ulps, run_natively

pytestmark = pytest.mark.usefixtures("kernel_set_name")
KINDS = ["sum", "mean", "prod", "max", "min"]


def assert_reduction_is_accurate(x, kind):
    with np.errstate(all="ignore"):
        expected = getattr(x.astype(np.float64), kind)(axis=-1)
    assert_within_ulps(run_natively(*build_single_node_graph("reduce", x, kind=kind)), expected, 0.501)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [1, 2, 15, 16, 17, 33, 100_003])
def test_reduction_error_does_not_grow_with_width(rng, kind, width):
    assert_reduction_is_accurate(1 + sample_normal(rng, 3, width) / 100, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [2, 19, 48])
def test_reduction_handles_special_values_at_every_index(kind, width):
    special = [np.nan, np.inf, -np.inf, 3e38, -2e38, 1e-45, -1.5]
    rows = []
    for first, second, index in itertools.product(special, special, range(width)):
        rows.append(np.ones(width, np.float32))
        rows[-1][[index, index - 1]] = first, second
    assert_reduction_is_accurate(np.array(rows), kind)


@pytest.mark.parametrize("width", [1, 3, 16, 37])
def test_cumulative_sum_adds_in_order_and_restarts_in_each_row(rng, width):
    token_offsets = [0, 3, 3, 4, 90]
    x = sample_normal(rng, token_offsets[-1], width)
    x[0], x[3], x[80, 0] = -0.0, np.inf, np.nan
    graph, batch = build_single_node_graph("running_sum", x, token_offsets=token_offsets, over_tokens=True)
    actual = run_natively(graph, batch)
    expected = np.concatenate([row.cumsum(axis=0) for row in np.split(x, token_offsets[1:-1])])
    assert_within_ulps(actual, expected, 0)
