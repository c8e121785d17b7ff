"""Each layer's fraction of a graph's MACs and parameters, and how many rows a MAC budget allows."""

from collections.abc import Mapping

from bigquant_spark.graph import Graph
from bigquant_spark.graph.analysis import count_parameters
from bigquant_spark.native import Precision
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.analysis import count_macs_per_row


def count_rows_in_budget(graph: Graph, mac_budget: float, min_rows: int, max_rows: int) -> int:
    """Returns how many rows `graph` scores in `mac_budget` MACs, clamped to `min_rows` and then to `max_rows`."""
    row_macs = max(1, sum(count_macs_per_row(graph).values()))
    return min(max(int(mac_budget / row_macs), min_rows), max_rows)


def count_attention_macs(graph: Graph) -> dict[str, int]:
    """Returns the MACs of each attention layer's two products for a typical row, by name."""
    types = infer_types(graph)
    macs = {}
    for node in graph.nodes:
        if node.op == "attention":
            input_type = types[node.inputs[0]]
            key_count = graph.typical_token_count if input_type.is_ragged else input_type.shape[-2]
            macs[node.name] = 2 * key_count * types[node.output].get_max_row_size(graph.typical_token_count)
    return macs


def compute_mac_fractions(graph: Graph) -> dict[str, float]:
    """Returns each node's fraction of the MACs, by name."""
    return _normalize_counts(count_macs_per_row(graph))


def compute_parameter_fractions(graph: Graph) -> dict[str, float]:
    """Returns each node's fraction of the parameters, by name."""
    return _normalize_counts({node.name: count_parameters(node) for node in graph.nodes})


def compute_precision_fractions(graph: Graph, *precisions: Precision) -> tuple[float, float]:
    """Returns the fractions of the MACs and of the parameters that are in layers of these `precisions`."""
    mac_fractions = compute_mac_fractions(graph)
    parameter_fractions = compute_parameter_fractions(graph)
    names = [node.name for node in graph.nodes if node.precision in precisions]
    return sum(mac_fractions[name] for name in names), sum(parameter_fractions[name] for name in names)


def _normalize_counts(counts: Mapping[str, int]) -> dict[str, float]:
    total = sum(counts.values()) or 1
    return {name: count / total for name, count in counts.items()}
