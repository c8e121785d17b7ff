import math

import numpy as np
import pytest
from support.graphs import build_single_node_graph, run_graph
from support.kernel_cases import ACTIVATIONS

from bigquant_spark.ops.activations import apply_activation, is_non_negative, is_positively_homogeneous

SWEEP = np.linspace(-8, 8, 321)


def test_gelu_definition_matches_erfc():
    expected = [x * math.erfc(-x / math.sqrt(2)) / 2 for x in SWEEP]
    np.testing.assert_allclose(apply_activation(SWEEP, ("gelu",)), expected, rtol=2e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation_kernel_propagates_nan(kernel_set_name, activation):
    graph, batch = build_single_node_graph("activation", np.float32([[np.nan]]), activation=activation)
    assert np.isnan(run_graph(graph, batch)).all()


@pytest.mark.parametrize("activation", [None, ("clip", 0.0, 6.0), *ACTIVATIONS], ids=str)
def test_activation_predicates_match_the_definition(activation):
    y = apply_activation(SWEEP, activation)
    assert is_non_negative(activation) == (y.min() >= 0)
    assert is_positively_homogeneous(activation) == np.allclose(
        apply_activation(3 * SWEEP, activation), 3 * y
    )
