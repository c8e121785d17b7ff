"""The texts of `Node.precision_reason`, which `inspect` prints.

They are stored in model files and covered by `content_hash`, so their wording is part of the format. In them,
"thin" means memory-bound, "raised" means moved to a higher precision, and a "fixed range" is static quantization.
"""

import dataclasses
from collections.abc import Mapping

from bigquant_spark.graph import Graph, Node

DEFAULT = "the default"
QUANTIZED_IN_SOURCE = "{precision} in the source"
TABULAR_WITHOUT_DATA = "only calibration rows can show that int8 is safe"
INT8_ATTENTION = "int8 for rows of at least {min_tokens} tokens; shorter ones are faster in float"

# Layers that stay in float.
SMALL_EMBEDDING = "a table too small to gain from int8"
ACCUMULATOR_OVERFLOW = "sums of {depth:,} products would overflow int32"
DEPTHWISE = "depthwise: few weights, and as fast in float"
SMALL_INPUT = "reads a few raw features, which is cheap in float"
SMALL_HEAD = "has a few outputs, which is cheap in float"
NARROW_LAYER = "has few inputs and outputs, which is faster in float"
MEMORY_BOUND = "too thin to be faster in {precision}"
CONVOLUTION_OF_RAW_INPUT = "reads the raw input, whose channels may differ in scale"
LARGE_BIAS = "its large bias suggests raw features far from zero; calibration rows would tell"
HIGH_PREDICTED_ERROR = "fragile: on synthetic rows, int8 would put its result {error:.0%} off"

# Transforms.
SMOOTHQUANT = "its input is smoothed, which cuts its error from {error_before:.1%} to {error_after:.1%}"
INPUT_EQUALIZATION = "its features are balanced by the norms of its weight columns"
RESCALING_AFFINE = "smooths a layer's input"
PER_PIXEL_QUANTIZATION = "a 1 x 1 convolution, with a range for each pixel"

# The accuracy fallback.
INT16_FALLBACK = "raised"
PRECISION_FALLBACK = "raised: in {precision} it alone moved the outputs by {error:.1%}"
JOINED_ROWS_FALLBACK = "raised: int8 attention was not accurate on long rows joined from the calibration rows"
STATIC_QUANTIZATION_FALLBACK = "{reason}; writes float: a fixed range alone moved the outputs by {error:.1%}"


def set_reason(node: Node, reason: str) -> Node:
    """Returns a copy of `node` whose `precision_reason` is `reason`."""
    return dataclasses.replace(node, precision_reason=reason)


def append_reasons(graph: Graph, reasons: Mapping[str, str]) -> Graph:
    """Returns a copy of `graph` with `reasons`, by node name, appended to those that the nodes have."""

    def append_reason(node: Node) -> Node:
        if node.name not in reasons:
            return node
        return set_reason(node, "; ".join(filter(None, [node.precision_reason, reasons[node.name]])))

    return dataclasses.replace(graph, nodes=list(map(append_reason, graph.nodes)))
