"""How `formula`, `reduce`, `running_sum` and `matmul` take part in a plan: storage and row errors."""

import numpy as np
import pytest
from support.graphs import build_single_node_graph, quantize_weights_to_int8, run_graph, sample_normal
from support.guard_pages import copy_to_page_end
from support.kernel_cases import generate_math_cases
from support.native_runs import list_numpy_nodes, run_natively

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, evaluate

MATH_NODES = [
    ("formula", 1, {"function": "exp"}),
    ("formula", 2, {"function": "power"}),
    ("reduce", 1, {"kind": "prod"}),
    ("running_sum", 1, {}),
    ("matmul", 2, {}),
]


@pytest.mark.parametrize(("op", "input_count", "attrs"), MATH_NODES)
def test_operator_reads_u8_values(rng, op, input_count, attrs):
    builder = GraphBuilder()
    x = builder.add_node("cast", builder.add_input("x", "uint8", (5, 5)), dtype="float32")
    graph = builder.build_graph({"y": builder.add_node(op, *[x] * input_count, **attrs)})
    batch = Batch({"x": rng.integers(9, size=(3, 5, 5), dtype=np.uint8)})
    np.testing.assert_allclose(run_natively(graph, batch), evaluate(graph, batch)["y"], rtol=1e-6)


@pytest.mark.parametrize(("op", "input_count", "attrs"), MATH_NODES)
def test_non_finite_result_fails_its_row_before_static_quantization(rng, op, input_count, attrs):
    builder = GraphBuilder()
    result = builder.add_node(op, *[builder.add_input("x", "float32", (5, 5))] * input_count, **attrs)
    output = builder.add_node("linear", result, weights={"weight": sample_normal(rng, 4, 5)})
    graph = builder.build_graph({"y": output})
    graph.static_qparams[result] = StaticQuantParams(1 / 16, 0)
    x = rng.uniform(0.1, 1, (3, 5, 5)).astype(np.float32)
    x[1] = 3e38  # finite, but each operator overflows on it
    y = run_natively(quantize_weights_to_int8(graph), Batch({"x": x}))
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[[0, 2]]).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_stay_within_their_buffers(kernel_set_name, guarded_buffers, threads):
    for graph, batch in generate_math_cases():
        (node,) = graph.nodes
        node.weights.update({key: copy_to_page_end(weight) for key, weight in node.weights.items()})
        actual = run_natively(graph, batch, threads)
        np.testing.assert_allclose(actual, evaluate(graph, batch)["y"], rtol=1e-5, atol=4e-6)


def test_row_has_the_same_bits_alone_and_in_a_batch(kernel_set_name):
    for graph, batch in generate_math_cases():
        first, token_offsets = -1, None
        if batch.token_offsets is not None:
            first, stop = batch.token_offsets[-2:]
            token_offsets = np.array([0, stop - first])
        last_row = Batch({name: x[first:] for name, x in batch.arrays.items()}, token_offsets)
        assert run_graph(graph, last_row, threads=3).tobytes() == run_graph(graph, batch)[first:].tobytes()


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("formula", {"function": "abs"}, [2**40 + 1, 3]),
        ("reduce", {"kind": "sum"}, 2**40 - 2),
        ("running_sum", {}, [2**40 + 1, 2**40 - 2]),
    ],
)
def test_integers_run_in_numpy(op, attrs, expected):
    graph, batch = build_single_node_graph(op, np.int64([[2**40 + 1, -3]]), **attrs)
    assert list_numpy_nodes(graph) == graph.nodes
    assert run_graph(graph, batch)[0].tolist() == expected
