"""The float fallback: a float32 copy of a quantized graph, for the rows that are outside its calibrated range."""

import dataclasses
from typing import cast

from bigquant_spark.graph import MIN_INT8_TOKENS, Graph, Node
from bigquant_spark.ops import get_operator
from bigquant_spark.ops.dense import WeightedOperator


def has_float_weights(graph: Graph) -> bool:
    """Returns whether every quantized GEMM in `graph` keeps the residual that restores its float weight."""
    return all("weight_residual" in node.weights for node in graph.nodes if _has_quantized_gemm(node))


def convert_to_float(graph: Graph) -> Graph:
    """Returns `graph` in float32, with each layer's restored weight.

    Embedding tables stay quantized, since their error does not depend on the row.
    """
    return dataclasses.replace(graph, nodes=list(map(_convert_node, graph.nodes)), static_qparams={})


def _has_quantized_gemm(node: Node) -> bool:
    return get_operator(node).uses_gemm and node.precision != "float32"


def _convert_node(node: Node) -> Node:
    attrs = {key: value for key, value in node.attrs.items() if key != MIN_INT8_TOKENS}
    if not _has_quantized_gemm(node):
        return node if attrs == node.attrs else dataclasses.replace(node, attrs=attrs)
    weights = node.weights | {"weight": cast(WeightedOperator, get_operator(node)).restore_weight(node)}
    weights.pop("weight_residual", None)
    if "float_bias" in weights:
        weights["bias"] = weights.pop("float_bias")
    if "max_input_scale" in attrs:
        attrs["max_input_scale"] = None
    return dataclasses.replace(node, attrs=attrs, weights=weights)
