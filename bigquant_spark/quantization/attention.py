"""Selects the attention layers that run with 8-bit products. They have no weights to quantize."""

import dataclasses

from bigquant_spark.graph import MIN_INT8_TOKENS, Graph, Node
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.attention import get_head_size
from bigquant_spark.quantization import config, precision_reasons


def quantize_attention(graph: Graph) -> Graph:
    """Returns a copy of `graph` with int8 attention wherever a sequence can be long enough to gain from it."""
    types = infer_types(graph)

    def convert_node(node: Node) -> Node:
        # With one query, quantizing the keys and values takes longer than the products.
        if node.op != "attention" or node.attrs["first_only"] or node.precision != "float32":
            return node
        input_type = types[node.inputs[0]]
        max_length = graph.max_tokens if input_type.is_ragged else input_type.shape[-2]
        min_tokens = config.INT8_ATTENTION_MIN_TOKENS
        if max_length < min_tokens or get_head_size(node, input_type) not in config.INT8_ATTENTION_HEAD_SIZES:
            return node
        if _may_mask_all_keys(node):
            return node
        return dataclasses.replace(
            node,
            attrs=node.attrs | {MIN_INT8_TOKENS: min_tokens},
            precision_reason=precision_reasons.INT8_ATTENTION.format(min_tokens=min_tokens),
        )

    return dataclasses.replace(graph, nodes=list(map(convert_node, graph.nodes)))


def _may_mask_all_keys(node: Node) -> bool:
    """Whether the bias masks a query's own key, the only one that it has at every length and in every window."""
    if "relative_bias" in node.weights:
        table = node.get_array("relative_bias")
        own_key_biases = table[:, table.shape[1] // 2]
    elif "score_bias" in node.weights:
        own_key_biases = node.get_array("score_bias").diagonal(axis1=-2, axis2=-1)
    else:
        return False
    return bool(own_key_biases.min() <= config.INT8_ATTENTION_MAX_MASK_BIAS)
