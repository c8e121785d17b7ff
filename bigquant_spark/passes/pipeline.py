"""The order of the passes."""

from bigquant_spark.graph import Graph, Node
from bigquant_spark.passes import fusion, layout, pattern_matching, simplify, subpixel
from bigquant_spark.passes.centering import extract_centers
from bigquant_spark.passes.cls_pruning import prune_to_cls_token
from bigquant_spark.passes.rewriter import Replacement, Rewriter, define_rule, rewrite_graph
from bigquant_spark.passes.verifier import verify_graph


def optimize_graph(graph: Graph) -> Graph:
    """Simplifies, folds and fuses a graph.

    Args:
        graph: The graph to optimize. It is not modified.

    Returns:
        A verified graph that computes the same outputs, up to float rounding.

    Raises:
        ModelError: If the graph is invalid or exceeds a limit.
    """
    # Sinking precedes absorption, because a transpose that has been absorbed cannot cancel a later one.
    for rules in (pattern_matching.RULES, layout.SINKING_RULES, layout.ABSORPTION_RULES):
        graph = rewrite_graph(graph, simplify.RULES + rules)
    graph = extract_centers(graph)
    for fusion_rules in (fusion.RULES, subpixel.RULES):
        graph = rewrite_graph(graph, simplify.RULES + fusion_rules)
    graph = prune_to_cls_token(graph)
    verify_graph(graph)
    return graph


@define_rule("round_to_steps")
def _remove_fake_quantize(rewriter: Rewriter, node: Node) -> Replacement:
    return node.inputs[0]


def remove_fake_quantization(graph: Graph) -> Graph:
    """Removes the fake quantization of a model that another tool quantized.

    Args:
        graph: An optimized graph. It is not modified.

    Returns:
        A graph that is optimized again, or `graph` itself if it has no fake quantization.
    """
    if all(node.op != "round_to_steps" for node in graph.nodes):
        return graph
    return optimize_graph(rewrite_graph(graph, [_remove_fake_quantize]))
