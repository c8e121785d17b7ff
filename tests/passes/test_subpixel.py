import numpy as np
import pytest
from support.graphs import build_single_node_graph, list_node_ops, run_graph, sample_normal

from bigquant_spark.passes import optimize_graph
from bigquant_spark.runtime import evaluate


@pytest.mark.parametrize("seed", range(20))
def test_transposed_convolution_becomes_an_ordinary_one(seed):
    rng = np.random.default_rng(seed)
    groups = int(rng.integers(1, 3))
    kernel_size, stride = rng.integers(1, 5, size=2), rng.integers(1, 4, size=2)
    graph, batch = build_single_node_graph(
        "conv_transpose",
        sample_normal(rng, 2, 4, 5, 4 * groups),
        weights={
            "weight": sample_normal(rng, 3 * groups, *kernel_size, 4),
            "bias": sample_normal(rng, 3 * groups),
        },
        stride=stride,
        dilation=rng.integers(1, 3, size=2),
        padding=rng.integers(2, size=4),
        output_padding=rng.integers(stride),
        groups=groups,
    )
    optimized = optimize_graph(graph)
    assert list_node_ops(optimized)[0] == "conv"
    assert "conv_transpose" not in list_node_ops(optimized)
    np.testing.assert_allclose(run_graph(optimized, batch), evaluate(graph, batch)["y"], atol=1e-5)
