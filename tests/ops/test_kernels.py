"""Each kernel against its operator's NumPy definition in float64, with the same bits on every kernel set."""

import numpy as np
import pytest
from support import kernel_sets
from support.graphs import build_single_node_graph, run_graph, sample_normal
from support.kernel_cases import generate_kernel_cases
from support.native_runs import run_natively

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import GraphBuilder, evaluate_node, get_operator
from bigquant_spark.runtime import Batch, Session, evaluate

CASES = list(generate_kernel_cases())
parametrize_cases = pytest.mark.parametrize(
    ("graph", "batch"), CASES, ids=[graph.nodes[0].op for graph, _ in CASES]
)


@parametrize_cases
def test_kernel_matches_the_definition(graph, batch):
    inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in batch.arrays.values()]
    (expected,) = evaluate_node(graph.nodes[0], inputs, batch.token_offsets)
    np.testing.assert_allclose(run_natively(graph, batch), expected, rtol=1e-5, atol=4e-6)
    np.testing.assert_allclose(evaluate(graph, batch)["y"], expected, rtol=1e-5, atol=4e-6)


@parametrize_cases
def test_kernel_sets_give_the_same_bits(graph, batch):
    distinct_outputs = set()
    for name in filter(kernel_sets.is_runnable, kernel_sets.KERNEL_SETS):
        with kernel_sets.use_kernel_set(name):
            y = run_graph(graph, batch)
            distinct_outputs.add(np.where(np.isnan(y), 0, y).tobytes())
    assert len(distinct_outputs) == 1


@pytest.mark.parametrize(
    ("op", "input_count", "attrs"),
    [
        ("pool", 1, {"kind": "max", "kernel": (3, 3), "padding": (1,) * 4}),
        ("pool", 1, {"kind": "mean", "kernel": (3, 3), "padding": (1,) * 4, "counted_padding": (1,) * 4}),
        ("global_pool", 1, {"kind": "mean"}),
        ("activation", 1, {"activation": ("sigmoid",)}),
        ("reshape", 1, {"shape": (30, 21)}),
        ("slice", 1, {"ranges": (None, (1, 4, 2), None)}),
        ("transpose", 1, {"axes": (2, 0, 1)}),
        ("pad", 1, {"widths": ((0, 0), (1, 0), (0, 2))}),
        ("concat", 2, {"axis": -1}),
        ("softmax", 1, {}),
        ("binary", 2, {"kind": "mul"}),
        ("conv", 1, {"padding": (1, 2, 0, 1), "weights": {"weight": np.ones((3, 2, 2, 21))}}),
        ("conv", 1, {"input_layout": "NCHW", "weights": {"weight": np.ones((3, 2, 2, 5))}}),
        ("conv", 1, {"groups": 21, "padding": (1,) * 4, "weights": {"weight": np.ones((21, 3, 3, 1))}}),
    ],
)
def test_operator_reads_u8_and_keeps_it_if_it_preserves_quantization(
    kernel_set_name, rng, op, input_count, attrs
):
    qparams = StaticQuantParams(1 / 16, 100)
    x = (rng.integers(256, size=(2, 5, 6, 21)) - qparams.zero_point).astype(np.float32) * qparams.scale
    builder = GraphBuilder()
    builder.add_input("x", "float32", x.shape[1:])
    quantized = builder.add_node("conv", "x", weights={"weight": np.eye(21).reshape(21, 1, 1, 21)})
    graph = builder.build_graph({"y": builder.add_node(op, *[quantized] * input_count, **attrs)})
    graph.static_qparams[quantized] = qparams
    batch = Batch({"x": x})
    with Session(graph) as session:
        np.testing.assert_allclose(session.run(batch)["y"], evaluate(graph, batch)["y"], rtol=1e-5, atol=1e-6)
        quantized_values = session.describe_plan().quantized_values
    node = graph.nodes[-1]
    assert quantized in quantized_values
    assert (node.output in quantized_values) == get_operator(node).preserves_quantization(node)


@pytest.mark.parametrize("op", ["activation", "binary", "conv"])
def test_operator_rounds_a_u8_output_to_nearest(kernel_set_name, rng, op):
    x = sample_normal(rng, 2, 5, 6, 21)
    inputs, arguments = {
        "activation": ([x], {}),
        "binary": ([x, x], {"kind": "mul"}),
        "conv": ([x], {"groups": 21, "weights": {"weight": sample_normal(rng, 21, 2, 2, 1)}}),
    }[op]
    graph, batch = build_single_node_graph(op, *inputs, activation=("hard_swish",), **arguments)
    qparams = StaticQuantParams.from_bounds(-0.2, 2)
    graph.static_qparams[graph.outputs["y"]] = qparams
    unclipped = evaluate(graph, batch)["y"] / qparams.scale
    expected = np.clip(unclipped, -qparams.zero_point, 255 - qparams.zero_point)
    actual = run_graph(graph, batch) / qparams.scale
    np.testing.assert_allclose(actual, np.rint(actual), atol=1e-4)
    np.testing.assert_allclose(actual, expected, atol=0.5001)
