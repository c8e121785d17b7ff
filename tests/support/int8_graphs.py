"""Small int8 graphs for the runtime's tests. Each builder returns a graph and `ROW_COUNT` rows for its input "x"."""

import numpy as np
from support.graphs import quantize_weights_to_int8, sample_normal

from bigquant_spark.graph import TOKENS
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch

ROW_COUNT = 45
RELU = ("relu",)


def make_weights(rng, *shape):
    weight = sample_normal(rng, *shape) / np.sqrt(np.prod(shape[1:]))
    return {"weight": weight, "bias": sample_normal(rng, shape[0]) / 4}


def make_batch(graph, rows):
    if graph.max_tokens:
        return Batch({"x": np.concatenate(rows)}, np.cumsum([0, *map(len, rows)]))
    return Batch({"x": np.stack(rows)})


def build_dynamic_cnn(rng):
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (3, 40, 36))
    x = builder.add_node(
        "conv", x, weights=make_weights(rng, 70, 3, 3, 3), input_layout="NCHW", activation=RELU
    )
    x = builder.add_node("pool", x, kind="max", kernel=(3, 3), stride=(2, 2))
    y = builder.add_node("conv", x, weights=make_weights(rng, 24, 1, 1, 70), activation=("hard_swish",))
    weights = make_weights(rng, 70, 3, 3, 24)
    y = builder.add_node("conv", y, x, weights=weights, padding=(1, 1, 1, 1), activation=RELU)
    y = builder.add_node("global_pool", y, kind="mean")
    y = builder.add_node("linear", y, weights=make_weights(rng, 130, 70))
    graph = builder.build_graph({"y": builder.add_node("softmax", y)})
    return quantize_weights_to_int8(graph), list(sample_normal(rng, ROW_COUNT, 3, 40, 36))


def build_static_cnn(rng):
    graph, rows = build_dynamic_cnn(rng)
    qparams = StaticQuantParams.from_bounds(-0.4, 9)
    graph.static_qparams = {node.output: qparams for node in graph.nodes if node.op == "conv"}
    return graph, rows


def build_transformer(rng):
    builder = GraphBuilder()
    ids = builder.add_input("x", "int32", (TOKENS,))
    positions = builder.add_node("positions", ids)
    x = builder.add_node("embedding", positions, weights={"weight": sample_normal(rng, 150, 48)})
    x = builder.add_node("embedding", ids, x, weights={"weight": sample_normal(rng, 99, 48)})
    y = builder.add_node("linear", x, weights=make_weights(rng, 144, 48))
    y = builder.add_node("attention", y, heads=2)
    y = builder.add_node("linear", y, weights=make_weights(rng, 700, 48), activation=("gelu",))
    y = builder.add_node("linear", y, x, weights=make_weights(rng, 48, 700))
    norm_weights = {"scale": sample_normal(rng, 48), "shift": sample_normal(rng, 48)}
    y = builder.add_node("layer_norm", y, weights=norm_weights, epsilon=1e-12)
    y = builder.add_node("global_pool", y, kind="mean")
    graph = builder.build_graph({"y": builder.add_node("unit_length", y)}, max_tokens=150)
    lengths = [150, 0, 1, *rng.integers(1, 80, ROW_COUNT - 3)]
    return quantize_weights_to_int8(graph), [
        rng.integers(99, size=length, dtype=np.int32) for length in lengths
    ]


def build_gru(rng):
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (7, 11))
    x = builder.add_node("linear", x, weights=make_weights(rng, 3 * 37, 11))
    _, last_state = builder.add_multi_output_node(
        "recurrent", (x,), 2, weights=make_weights(rng, 3 * 37, 37), attrs={"cell": "gru"}
    )
    graph = builder.build_graph({"y": last_state})
    return quantize_weights_to_int8(graph), list(sample_normal(rng, ROW_COUNT, 7, 11))


def build_mlp_with_saturation_checks(rng):
    """Two rows in nine saturate the input's range, one at each end."""
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (70,))
    hidden = builder.add_node("linear", x, weights=make_weights(rng, 90, 70), activation=RELU)
    graph = builder.build_graph({"y": builder.add_node("linear", hidden, weights=make_weights(rng, 5, 90))})
    graph.static_qparams = {
        x: StaticQuantParams(1 / 40, 128, has_saturation_check=True),
        hidden: StaticQuantParams(1 / 80, 0, has_saturation_check=True),
    }
    rows = sample_normal(rng, ROW_COUNT, 70)
    rows[::9, 3] = 100
    rows[1::9, 69] = -3.3
    return quantize_weights_to_int8(graph), list(rows)
