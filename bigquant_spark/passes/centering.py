"""Avoids catastrophic cancellation in an affine that subtracts a large offset.

In float32, x * scale - offset * scale loses the days of a yyyymmdd date. So such an affine gets the offset as
its weight `center`, which is subtracted first and is never folded.
"""

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.passes.rewriter import Replacement, Rewriter, copy_node, define_rule, rewrite_graph

# Folding a shift has an error of 2^-24 of it, in units of the scaled value. These limits are on that shift.
_MAX_FEATURE_SHIFT = 32
_MAX_UNSCALED_FEATURE_SHIFT = 1  # with no scale, the feature's variance is unknown
_MAX_HIDDEN_SHIFT = 1024  # a layer's output already has a rounding error of that order


def find_cancelling_affines(graph: Graph, limit_factor: float = 1) -> list[Node]:
    """Finds the affines whose shift, times the scales that follow it, is too large to fold or round.

    Args:
        graph: The graph to analyze.
        limit_factor: Multiplies the limits on the shift.
    """
    producers, consumers = graph.find_producers(), graph.find_consumers()
    graph_outputs = set(graph.outputs.values())
    feature_values, hidden_values = _classify_values(graph)
    gains: dict[str, np.ndarray] = {}  # for a value, the product of the scales that would fold into it
    cancelling = []
    for node in reversed(graph.nodes):
        if node.op != "affine":
            continue
        source = node.inputs[0]
        gain = np.ones(()) if node.attrs["activation"] else gains.get(node.output, np.ones(()))
        with np.errstate(all="ignore"):
            total_scale = np.abs(gain * node.get_array("scale"))
            total_shift = np.abs(gain * node.get_array("shift"))
        if len(consumers[source]) == 1 and source not in graph_outputs:
            gains[source] = total_scale
        if node.output in feature_values:
            follows_affine = source in producers and producers[source].op == "affine"
            is_scaled = follows_affine or (total_scale != 1).any()
            limit = _MAX_FEATURE_SHIFT if is_scaled else _MAX_UNSCALED_FEATURE_SHIFT
        elif node.output in hidden_values and (gain != 1).any():
            limit = _MAX_HIDDEN_SHIFT
        else:  # a shift that no scale follows is a mask, or restores a regression target's mean
            continue
        if (total_shift > limit * limit_factor).any():
            cancelling.append(node)
    return cancelling


def _classify_values(graph: Graph) -> tuple[set[str], set[str]]:
    """The values that a non-pixel input reaches without a weighted layer, and those that follow such a layer."""
    feature_values = {name for name, input_type in graph.inputs.items() if input_type.dtype != "uint8"}
    hidden_values: set[str] = set()
    for node in graph.nodes:
        if "weight" in node.weights or not hidden_values.isdisjoint(node.inputs):
            hidden_values.update(node.outputs)
        if "weight" not in node.weights and not feature_values.isdisjoint(node.inputs):
            feature_values.update(node.outputs)
    return feature_values, hidden_values


def extract_centers(graph: Graph) -> Graph:
    """A copy of `graph` with a `center` in each float32 affine that `find_cancelling_affines` finds."""
    cancelling_outputs = {node.output for node in find_cancelling_affines(graph)}

    @define_rule("affine")
    def extract_center(rewriter: Rewriter, node: Node) -> Replacement:
        is_float32 = rewriter.types[node.output].dtype == "float32"
        if node.output not in cancelling_outputs or "center" in node.weights or not is_float32:
            return None
        scale, shift = (node.get_array(key).astype(np.float64) for key in ("scale", "shift"))
        with np.errstate(all="ignore"):
            center = np.nan_to_num((-shift / scale).astype(np.float32), posinf=0, neginf=0)
            weights = {"center": center, "shift": shift + center * scale}
        rounded = {key: np.asarray(weight, np.float32, order="C") for key, weight in weights.items()}
        return copy_node(node, weights=rounded)

    return rewrite_graph(graph, [extract_center])
