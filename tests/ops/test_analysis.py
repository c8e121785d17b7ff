import numpy as np
from support.graphs import RandomWeightBuilder

from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.ops.analysis import count_macs_per_row, find_id_limits, trace_input_copies


def test_count_macs_per_row_counts_every_output_pixel():
    builder = RandomWeightBuilder((6, 5, 3))
    y = builder.add_linear(builder.add_relu(builder.add_convolution("x", 8)), 2)
    expected = {"conv": 6 * 5 * 8 * 3 * 3 * 3, "activation": 0, "linear": 6 * 5 * 2 * 8}
    assert count_macs_per_row(builder.build_graph({"y": y})) == expected


def test_count_macs_per_row_assumes_the_typical_token_count():
    builder = GraphBuilder()
    ids = builder.add_input("ids", "int32", (TOKENS,))
    x = builder.add_node("embedding", ids, weights={"weight": np.ones((9, 4))})
    y = builder.add_node("linear", x, weights={"weight": np.ones((2, 4))})
    graph = builder.build_graph({"y": y}, max_tokens=10)
    assert count_macs_per_row(graph) == {"embedding": 0, "linear": 10 * 2 * 4}


def test_trace_input_copies_stops_at_computed_values():
    builder = RandomWeightBuilder((4,))
    counts = builder.add_node("cast", builder.add_input("counts", "int32", (2,)), dtype="float32")
    joined = builder.add_node("concat", "x", counts, axis=-1)
    builder.add_node("take", joined, weights={"indices": np.array([0])}, axis=-1)
    y = builder.add_node("reshape", builder.add_affine(joined, ()), shape=(2, 3))
    graph = builder.build_graph({"y": y})
    both = {"x", "counts"}
    expected = {"x": {"x"}, "counts": {"counts"}, "cast": {"counts"}, "concat": both}
    assert trace_input_copies(graph) == expected
    through_affines = trace_input_copies(graph, lambda node: node.op == "affine")
    assert through_affines == expected | {"affine": both, "reshape": both}


def test_find_id_limits_takes_the_smallest_table():
    builder = GraphBuilder()
    ids = builder.add_node("cast", builder.add_input("ids", "int32", (2,)), dtype="int64")
    outputs = [builder.add_node("embedding", ids, weights={"weight": np.ones((size, 3))}) for size in (5, 9)]
    assert find_id_limits(builder.build_graph({value: value for value in outputs})) == {"ids": 5}
