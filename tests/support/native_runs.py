"""Runs graphs on the native kernels, and measures errors in units in the last place."""

import numpy as np

from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.runtime import Session


def list_numpy_nodes(graph):
    with Session(graph) as session:
        return [node for node in graph.nodes if node.name in session.describe_plan().numpy_nodes]


def run_natively(graph, batch, threads=1):
    assert not list_numpy_nodes(graph)
    with Session(graph) as session:
        return session.run(batch, threads)["y"]


def run_and_get_paths(graph, batch, threads=1, **options):
    """Returns the output, and the paths that the kernels took. Even a small batch is divided among `threads`."""
    with Session(graph, PlanOptions(min_macs_per_thread=1, **options)) as session:
        return session.run(batch, threads)["y"], session.describe_plan().paths


def measure_ulps(actual, expected):
    """Each float32's distance from a float64. An infinity counts as 2^128, one ulp above the largest float32."""
    with np.errstate(invalid="ignore"):
        actual, expected = (np.clip(y.astype(np.float64), -(2.0**128), 2.0**128) for y in (actual, expected))
        exponent = np.frexp(np.clip(np.abs(expected), 2.0**-126, 2.0**127))[1]
        return np.where(np.isnan(expected), 0, np.abs(actual - expected) / np.ldexp(1.0, exponent - 24))


def assert_within_ulps(actual, expected, max_ulps):
    """NaN, infinities, zeros and signs must match exactly."""
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    np.testing.assert_array_equal(np.signbit(actual[~is_nan]), np.signbit(expected[~is_nan]))
    is_exact = np.isinf(expected) | (expected == 0)
    np.testing.assert_array_equal(actual[is_exact], expected[is_exact])
    assert measure_ulps(actual, expected).max() <= max_ulps
