import numpy as np
from support.graphs import build_single_node_graph, compute_relative_error, run_graph
from support.int8_graphs import build_mlp_with_saturation_checks, build_static_cnn, make_batch

from bigquant_spark.runtime import evaluate
from bigquant_spark.runtime.instrumentation import InstrumentedSession


def test_observer_reads_every_node_output_dequantized(rng):
    graph, rows = build_static_cnn(rng)
    batch = make_batch(graph, rows)
    observed = {node.output: [] for node in graph.nodes}
    with InstrumentedSession(graph) as session:
        session.run(
            batch, lambda node, read_value: observed[node.output].append(read_value(node.output).copy())
        )
    actual = {value: np.concatenate(arrays) for value, arrays in observed.items()}
    expected = {}
    evaluate(graph, batch, expected.__setitem__)
    for value, array in actual.items():
        assert compute_relative_error(array, expected[value]) < 0.05
    np.testing.assert_array_equal(actual[graph.outputs["y"]], run_graph(graph, batch))


def test_micro_batches_do_not_depend_on_the_kernel_set(kernel_set_name):
    graph, batch = build_single_node_graph(
        "activation", np.zeros((1000, 256), np.float32), activation=("relu",)
    )
    row_counts = []
    with InstrumentedSession(graph) as session:
        session.run(batch, lambda node, read_value: row_counts.append(len(read_value(node.output))))
    assert row_counts == [336, 336, 328]


def test_run_returns_the_saturated_rows(rng):
    graph, _ = build_mlp_with_saturation_checks(rng)
    rows = np.zeros((4, 70), np.float32)
    rows[2, 0] = 100
    with InstrumentedSession(graph) as session:
        assert session.run(make_batch(graph, rows), lambda node, read_value: None) == [2]
