"""Operator traits against the operators' behavior."""

import numpy as np
import pytest
from support.graphs import build_single_node_graph, run_graph, sample_normal
from support.kernel_cases import generate_kernel_cases
from support.native_runs import list_numpy_nodes

from bigquant_spark.ops import OPERATORS, evaluate_node, get_operator
from bigquant_spark.ops.analysis import is_data_movement

CASES = list(generate_kernel_cases())


def parametrize_cases(predicate):
    cases = [(graph.nodes[0], batch) for graph, batch in CASES if predicate(graph.nodes[0])]
    assert cases
    return pytest.mark.parametrize(("node", "batch"), cases, ids=[node.op for node, _ in cases])


def test_every_operator_with_a_kernel_has_a_kernel_case():
    tested_elsewhere = {"recurrent", "cast"}  # the first has several outputs, and the second emits no step
    expected = {name for name, operator in OPERATORS.items() if operator.has_kernel}
    assert {graph.nodes[0].op for graph, _ in CASES} | tested_elsewhere >= expected


def test_plan_shows_an_operator_without_a_kernel():
    graph, batch = build_single_node_graph("round_to_steps", np.float32([[0.3, 0.75, -1.1]]), step=0.5)
    assert not get_operator(graph.nodes[0]).has_kernel
    assert list_numpy_nodes(graph) == graph.nodes
    assert run_graph(graph, batch).tolist() == [[0.5, 1, -1]]


@parametrize_cases(lambda node: is_data_movement(node) or get_operator(node).preserves_quantization(node))
def test_copying_operator_outputs_only_input_elements(node, batch):
    inputs = list(batch.arrays.values())
    (actual,) = evaluate_node(node, inputs, batch.token_offsets)
    assert np.isin(actual, np.concatenate(inputs, axis=None)).all()


@parametrize_cases(lambda node: get_operator(node).is_tokenwise(node))
def test_tokenwise_operator_computes_a_vector_from_that_vector_alone(node, batch, rng):
    inputs = [sample_normal(rng, 2, 5, x.shape[-1]) for x in batch.arrays.values()]
    (expected,) = evaluate_node(node, inputs)
    (actual,) = evaluate_node(node, [x[:, 3] for x in inputs])
    np.testing.assert_allclose(actual, expected[:, 3], rtol=1e-5, atol=1e-5)
