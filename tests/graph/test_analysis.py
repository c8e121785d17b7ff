import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, build_single_node_graph

from bigquant_spark.graph import Node, analysis


@pytest.fixture
def graph():
    builder = RandomWeightBuilder((4,))
    builder.add_input("unused_input", "float32", (4,))
    hidden = builder.add_linear("x", 4, name="hidden")
    builder.add_linear(hidden, 2, name="unused")
    total = builder.add_node("binary", hidden, "x", name="total", kind="add")
    return builder.build_graph({"total": total, "y": builder.add_linear(total, 1, name="head")})


def test_find_last_uses_omits_graph_outputs_and_unused_inputs(graph):
    actual = {value: node.name for value, node in analysis.find_last_uses(graph).items()}
    assert actual == {"x": "total", "hidden": "total", "unused": "unused"}


def test_find_dead_values_has_an_entry_for_every_node(graph):
    actual = {node.name: sorted(values) for node, values in analysis.find_dead_values(graph).items()}
    assert actual == {"hidden": [], "unused": ["unused"], "total": ["hidden", "x"], "head": []}


@pytest.mark.parametrize(
    ("weight_shape", "attrs", "expected"),
    [
        ((4, 3, 3, 4), {}, set()),
        ((4, 3, 3, 2), {"groups": 2}, {"grouped"}),
        ((8, 3, 3, 1), {"groups": 4}, {"grouped", "depthwise"}),
        ((4, 1, 1, 1), {"groups": 4}, {"grouped", "depthwise"}),
        ((6, 1, 1, 4), {}, {"pointwise"}),
        ((6, 1, 1, 4), {"stride": (1, 2)}, set()),
        ((6, 1, 1, 4), {"padding": (0, 0, 1, 0)}, set()),
    ],
)
def test_convolution_predicates_distinguish_the_kinds(weight_shape, attrs, expected):
    x = np.zeros((1, 5, 5, 4), np.float32)
    graph, _ = build_single_node_graph("conv", x, weights={"weight": np.ones(weight_shape)}, **attrs)
    predicates = {
        "grouped": analysis.is_grouped_convolution,
        "depthwise": analysis.is_depthwise,
        "pointwise": analysis.is_pointwise_convolution,
    }
    assert {kind for kind, predicate in predicates.items() if predicate(graph.nodes[0])} == expected


def test_count_parameters_excludes_the_float_fallback_weights():
    matrix, vector = np.ones((3, 4)), np.ones(3)
    weights = {"weight": matrix, "bias": vector, "weight_residual": matrix, "float_bias": vector}
    assert analysis.count_parameters(Node("linear", "layer", ("x",), ("y",), weights=weights)) == 15
