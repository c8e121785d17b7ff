"""Finds the values and layers that see a graph's inputs before any learned weights have rescaled them."""

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.analysis import trace_input_copies
from bigquant_spark.quantization import config
from bigquant_spark.quantization.dense_layers import is_dense


def find_category_inputs(graph: Graph) -> set[str]:
    """Returns the integer inputs that are only compared with keys, so that their magnitude means nothing."""
    input_copies = trace_input_copies(graph)
    key_inputs: set[str] = set()
    numeric_inputs: set[str] = set()
    for node in graph.nodes:
        if node.output in input_copies:
            continue
        input_names = {name for value in node.inputs for name in input_copies.get(value, ())}
        if node.op == "translate" or node.attrs.get("function") == "equal":
            key_inputs |= input_names
        else:
            numeric_inputs |= input_names
    return {name for name in key_inputs - numeric_inputs if "int" in graph.inputs[name].dtype}


def find_raw_features(graph: Graph) -> set[str]:
    """Returns the inputs other than uint8 pixels, and the values that only scale or rearrange their elements."""
    input_copies = trace_input_copies(graph, lambda node: node.op == "affine")
    return {
        value
        for value, input_names in input_copies.items()
        if all(graph.inputs[name].dtype != "uint8" for name in input_names)
    }


def find_unnormalized_values(graph: Graph) -> set[str]:
    """Returns the values that depend on an input's magnitude, with no weights or layer norm in between."""
    values = set(graph.inputs)
    for node in graph.nodes:
        if "weight" not in node.weights and node.op != "layer_norm" and not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def find_first_layers(graph: Graph) -> list[Node]:
    """Returns the dense layers that read raw features."""
    raw_features = find_raw_features(graph)
    return [node for node in graph.nodes if is_dense(node) and node.inputs[0] in raw_features]


def find_large_bias_layers(graph: Graph) -> list[str]:
    """Returns the names of the first layers whose bias seems to cancel features that are far from zero."""
    return [
        node.name
        for node in find_first_layers(graph)
        if node.op == "linear"
        and "bias" in node.weights
        and np.sqrt(np.mean(node.get_array("bias") ** 2)) > config.MAX_FIRST_LAYER_BIAS_RMS
    ]


def find_pixel_values(graph: Graph) -> set[str]:
    """Returns the outputs of casts from uint8, which int8 layers multiply with no quantization error."""
    types = infer_types(graph)
    return {
        node.output for node in graph.nodes if node.op == "cast" and types[node.inputs[0]].dtype == "uint8"
    }
