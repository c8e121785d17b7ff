"""Runs a 1 x 1 convolution as a linear layer, whose dynamic quantization has a scale per pixel, not per image."""

from bigquant_spark.graph import Graph, Node
from bigquant_spark.ops import OPERATORS
from bigquant_spark.passes.rewriter import Rewriter, define_rule, rewrite_graph
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.precision_rules import can_quantize


def convert_pointwise_to_linear(graph: Graph) -> Graph:
    """Returns `graph` with linear layers in place of the wide 1 x 1 convolutions that follow a `binary` node.

    Such an input, as after squeeze-and-excite, is float anyway, and is often far larger in a few pixels.
    """
    return rewrite_graph(graph, [_convert_convolution])


@define_rule("conv")
def _convert_convolution(rewriter: Rewriter, node: Node) -> Node | None:
    if not (can_quantize(node) and rewriter.get_producer(node.inputs[0], "binary")):
        return None
    weight = node.get_array("weight")
    activation = {"activation": node.attrs["activation"]}
    has_default_attrs = node.attrs == OPERATORS["conv"].attrs | activation
    if (
        not has_default_attrs
        or weight.shape[1:3] != (1, 1)
        or weight.shape[3] < config.PER_PIXEL_MIN_CHANNELS
    ):
        return None
    weights = {key: array for key, array in node.weights.items() if key != "border"}
    weights["weight"] = weight[:, 0, 0]
    attrs = OPERATORS["linear"].attrs | activation
    reason = precision_reasons.PER_PIXEL_QUANTIZATION
    return Node("linear", node.name, node.inputs, node.outputs, attrs, weights, reason)
