"""Min/max fusion: a convolution's epilogue finds each image's range while it writes the image.

The dynamic quantization of the next convolution then needs no pass of its own over the floats to find that range.
"""

from collections.abc import Mapping

from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import get_operator


def find_min_max_values(graph: Graph, types: Mapping[str, TensorType], options: PlanOptions) -> set[str]:
    """Returns the values of `graph` whose producer should find their range, if its kernel can.

    Args:
        graph: The graph.
        types: The types of its values.
        options: Whether the fusion is enabled.
    """
    if options.min_max_fusion is FastPath.DISABLED:
        return set()
    values = {node.inputs[0] for node in graph.nodes if get_operator(node).quantizes_per_image(node)}
    # The GEMM treats single-pixel images as the rows of a matrix, for which it finds no range.
    return {value for value in values - graph.static_qparams.keys() if types[value].item_shape[:2] != (1, 1)}
