"""Which affines keep their offset as a `center`."""

import numpy as np
import pytest
from support.graphs import list_node_ops

from bigquant_spark.ops import GraphBuilder
from bigquant_spark.passes import optimize_graph
from bigquant_spark.runtime import Batch, Session, evaluate


def build_scaler(offset, after_linear):
    builder = GraphBuilder()
    value = builder.add_input("x", "float32", (3,))
    if after_linear:
        value = builder.add_node("linear", value, weights={"weight": np.eye(3)})
    value = builder.add_node(
        "affine", value, weights={"scale": np.ones(()), "shift": np.array(-float(offset))}
    )
    value = builder.add_node("affine", value, weights={"scale": np.full(3, 0.3), "shift": np.ones(3)})
    return builder.build_graph({"y": builder.add_node("activation", value, activation=("relu",))})


@pytest.mark.parametrize("after_linear", [False, True])
def test_optimize_extracts_a_large_offset_as_center(after_linear, rng):
    graph = optimize_graph(optimize_graph(build_scaler(20260300, after_linear)))
    assert list_node_ops(graph) == (["linear", "affine"] if after_linear else ["affine"])
    assert "center" in graph.nodes[-1].weights
    days = 2 * rng.integers(-5, 15, (300, 3))
    batch = Batch({"x": (20260300 + days).astype(np.float32)})
    with Session(graph) as session:
        for outputs in session.run(batch), evaluate(graph, batch):
            np.testing.assert_allclose(outputs["y"], np.maximum(days * 0.3 + 1, 0), atol=1e-5)


@pytest.mark.parametrize(("offset", "after_linear"), [(40, False), (2000, True)])
def test_optimize_folds_an_ordinary_offset(offset, after_linear):
    (node,) = optimize_graph(build_scaler(offset, after_linear)).nodes
    assert "center" not in node.weights


def test_optimize_keeps_the_difference_of_two_large_shifts():
    builder = GraphBuilder()
    value = builder.add_input("x", "float32", (1,))
    for shift in -20260300.0, 20260302.0:
        value = builder.add_node("affine", value, weights={"scale": np.ones(()), "shift": np.array(shift)})
    batch = Batch({"x": np.array([[20260310]], np.float32)})
    graph = optimize_graph(builder.build_graph({"y": value}))
    assert any("center" in node.weights for node in graph.nodes)
    assert evaluate(graph, batch)["y"].item() == 20260312
