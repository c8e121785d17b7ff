from functools import partial

from support.graphs import RandomWeightBuilder, list_node_ops

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.passes import optimize_graph
from bigquant_spark.passes.rewriter import define_rule, rewrite_graph


def test_sweep_removes_dead_nodes_and_their_quantization_parameters():
    builder = RandomWeightBuilder((4,))
    live = builder.add_linear("x", 3)
    dead = builder.add_relu(builder.add_linear(live, 5))
    graph = builder.build_graph({"y": live})
    graph.static_qparams = dict.fromkeys(["x", live, dead], StaticQuantParams(1.0, 0))
    rewritten = rewrite_graph(graph, [])
    assert list_node_ops(rewritten) == ["linear"]
    assert list(rewritten.static_qparams) == ["x", live]
    assert len(graph.nodes) == len(graph.static_qparams) == 3


def test_inserted_node_gets_an_unused_name():
    @define_rule("reshape")
    def flatten_first(rewriter, node):
        if len(rewriter.types[node.inputs[0]].shape) == 1 or len(node.attrs["shape"]) == 1:
            return None
        flat = rewriter.insert_op("reshape", node.inputs[0], shape=(6,))
        return rewriter.create_replacement(node, "reshape", flat, **node.attrs)

    builder = RandomWeightBuilder((2, 3))
    y = builder.add_node("reshape", "x", name="reshape~1", shape=(3, 2))
    graph = builder.apply_pass(partial(rewrite_graph, rules=[flatten_first]), y)
    assert [node.output for node in graph.nodes] == ["reshape~2", "reshape~1"]


def test_long_chain_does_not_exhaust_the_stack():
    builder = RandomWeightBuilder((2, 3))
    x = "x"
    for _ in range(2000):
        x = builder.add_relu(builder.add_node("transpose", x, axes=(1, 0)))
    assert set(list_node_ops(builder.apply_pass(optimize_graph, x))) == {"activation"}
