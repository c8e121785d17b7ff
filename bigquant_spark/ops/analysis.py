"""Graph analyses that need operator traits or shape rules. The purely structural ones are in `graph.analysis`."""

from collections.abc import Callable

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import count_items_per_row
from bigquant_spark.ops.base import DataMovement, get_operator
from bigquant_spark.ops.builder import infer_types

# Without GATHER: the quantizer treats gathered columns as computed values, and its choices depend on that.
_INPUT_COPY_KINDS = (
    DataMovement.PERMUTE | DataMovement.SLICE | DataMovement.JOIN | DataMovement.PAD | DataMovement.CAST
)


def is_data_movement(node: Node, kinds: DataMovement = DataMovement.COPY) -> bool:
    """Whether the node's operator only moves data, in one of the ways in `kinds`."""
    return bool(get_operator(node).data_movement & kinds)


def count_macs(node: Node, output_type: TensorType) -> int:
    """The multiply-accumulate operations (MACs) for one item of the node's output, of type `output_type`."""
    if not get_operator(node).uses_gemm:
        return 0
    vector_count = output_type.item_size // output_type.shape[-1]
    return vector_count * node.weights["weight"].size


def count_macs_per_row(graph: Graph) -> dict[str, int]:
    """Maps each node's name to its MACs for a typical row."""
    types = infer_types(graph)
    return {
        node.name: count_macs(node, types[node.output]) * count_items_per_row(graph, types[node.output])
        for node in graph.nodes
    }


def trace_input_copies(
    graph: Graph, is_transparent: Callable[[Node], bool] | None = None
) -> dict[str, set[str]]:
    """Finds the values that hold only elements of graph inputs, and padding.

    Args:
        graph: The graph to analyze.
        is_transparent: Selects more nodes to trace through, in addition to data movement.

    Returns:
        The names of the source inputs for each such value, the inputs themselves included.
    """
    sources = {name: {name} for name in graph.inputs}
    for node in graph.nodes:
        is_copy = is_data_movement(node, _INPUT_COPY_KINDS) or (is_transparent and is_transparent(node))
        if is_copy and all(value in sources for value in node.inputs):
            sources[node.output] = set().union(*(sources[value] for value in node.inputs))
    return sources


def find_id_limits(graph: Graph) -> dict[str, int]:
    """Maps each input that indexes embedding tables to the number of entries in the smallest of them."""
    sources = trace_input_copies(graph)
    limits: dict[str, int] = {}
    for node in graph.nodes:
        if node.op == "embedding":
            entry_count = node.weights["weight"].shape[0]
            for name in sources.get(node.inputs[0], ()):
                limits[name] = min(entry_count, limits.get(name, entry_count))
    return limits
