"""Analyses of a graph's structure: liveness, convolution kinds and sizes.

Those that need operator traits or shape rules, such as the MAC count, are in `ops.analysis`.
"""

from bigquant_spark.graph.graph import Graph, Node, TensorType

# Weights that only let a quantized layer also run in float.
_FLOAT_FALLBACK_KEYS = ("weight_residual", "float_bias")
# Ends the name of every value whose channels quantization has rescaled, followed by underscores if the name is taken.
RESCALED_SUFFIX = ".smoothed"


def find_last_uses(graph: Graph) -> dict[str, Node]:
    """Liveness: maps each value to its last consumer, or to its producer if it has no consumer.

    Graph outputs stay live to the end, so they are absent. So are graph inputs with no consumer.
    """
    graph_outputs = set(graph.outputs.values())
    return {
        value: node
        for node in graph.nodes
        for value in (*node.inputs, *node.outputs)
        if value not in graph_outputs
    }


def find_dead_values(graph: Graph) -> dict[Node, list[str]]:
    """Maps every node to the values whose storage can be freed once it has run."""
    dead_values: dict[Node, list[str]] = {node: [] for node in graph.nodes}
    for value, node in find_last_uses(graph).items():
        dead_values[node].append(value)
    return dead_values


def is_grouped_convolution(node: Node) -> bool:
    """Whether `node` is a convolution with more than one group."""
    return node.op == "conv" and node.attrs["groups"] > 1


def is_depthwise(node: Node) -> bool:
    """Whether `node` is a grouped convolution with one input channel per group, and any channel multiplier."""
    return is_grouped_convolution(node) and node.weights["weight"].shape[-1] == 1


def is_pointwise_convolution(node: Node) -> bool:
    """Whether `node` is a 1 x 1 convolution with stride 1, one group and no padding."""
    return (
        node.op == "conv"
        and node.attrs["groups"] == 1
        and node.weights["weight"].shape[1:3] == (1, 1)
        and node.attrs["stride"] == (1, 1)
        and not any(node.attrs["padding"])
    )


def count_parameters(node: Node) -> int:
    """The number of elements in the node's weights, without those kept for the float fallback."""
    return sum(weight.size for key, weight in node.weights.items() if key not in _FLOAT_FALLBACK_KEYS)


def count_items_per_row(graph: Graph, tensor_type: TensorType) -> int:
    """The number of items in a typical row of `tensor_type`: its tokens if it is ragged, otherwise 1."""
    return graph.typical_token_count if tensor_type.is_ragged else 1
