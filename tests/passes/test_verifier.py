import numpy as np
import pytest

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import TOKENS, TensorType
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.passes import verify_graph


@pytest.fixture
def graph():
    builder = GraphBuilder()
    x = builder.add_node("cast", builder.add_input("x", "uint8", (4, 4, 2)), dtype="float32")
    x = builder.add_node("conv", x, weights={"weight": np.ones((3, 1, 1, 2))})
    return builder.build_graph({"y": builder.add_node("pool", x, kind="max", kernel=(2, 2))})


def test_verify_graph_returns_the_types_of_a_valid_graph(graph):
    assert verify_graph(graph)["pool"] == TensorType("float32", (3, 3, 3))


def add_uint8_inputs(graph, names, *shape):
    graph.inputs.update(dict.fromkeys(names, TensorType("uint8", shape)))


# Maps a part of the expected message to the mutation that causes it.
MUTATIONS = {
    "layer name 'cast' is used twice": lambda graph: setattr(graph.nodes[1], "name", "cast"),
    "value name 'x' is used twice": lambda graph: setattr(graph.nodes[2], "outputs", ("x",)),
    "input 'conv' is not defined before it": lambda graph: graph.nodes.reverse(),
    "no such operator": lambda graph: setattr(graph.nodes[0], "op", "eval"),
    "undefined value 'missing'": lambda graph: graph.outputs.update(y="missing"),
    "not a float32 value": lambda graph: graph.static_qparams.update(x=StaticQuantParams(1.0, 0)),
    "'weight' contains NaN or infinity": lambda graph: graph.nodes[1].weights["weight"].fill(np.nan),
    "groups must be .* not inf": lambda graph: graph.nodes[1].attrs.update(groups=np.inf),
    "padding must be .* 4,096": lambda graph: graph.nodes[2].attrs.update(padding=(1 << 30,) * 4),
    "has dtype object": lambda graph: graph.inputs.update(x=TensorType("object", (4, 4, 2))),
    "'x' has shape": lambda graph: add_uint8_inputs(graph, ["x"], 4, 0, 2),
    "a row of 'x' has .* elements": lambda graph: add_uint8_inputs(graph, ["x"], 1 << 20, 1 << 20, 2),
    "live elements": lambda graph: add_uint8_inputs(graph, ["a", "b", "c", "d"], 1 << 28),
    "token axis, but max_tokens is 0": lambda graph: add_uint8_inputs(graph, ["ids"], TOKENS),
    "max_tokens must be .* not 40000": lambda graph: setattr(graph, "max_tokens", 40_000),
    "120,003 layers; the limit": lambda graph: graph.nodes.extend(graph.nodes * 40_000),
}


@pytest.mark.parametrize(("expected", "mutate_graph"), MUTATIONS.items(), ids=MUTATIONS)
def test_verify_graph_names_the_defect(graph, expected, mutate_graph):
    mutate_graph(graph)
    with pytest.raises(ModelError, match=expected):
        verify_graph(graph)
