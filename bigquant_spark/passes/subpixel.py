"""Rewrites a transposed convolution as a sub-pixel convolution: an ordinary one, then depth-to-space.

Output pixel `q * stride + r` uses only the kernel taps r, r + stride, r + 2 * stride and so on. So one
convolution computes the stride x stride output pixels of each input pixel as channels, with no wasted MACs.
"""

import numpy as np

from bigquant_spark.graph import Node, Weight
from bigquant_spark.ops import OPERATORS
from bigquant_spark.passes.rewriter import Replacement, Rewriter, define_rule


def _build_subpixel_weight(node: Node) -> np.ndarray:
    """The convolution's weight. Its output channels are ordered (group, phase y, phase x, channel)."""
    weight = node.get_array("weight")
    output_channels, *kernel_size, group_channels = weight.shape
    stride, dilation = (np.array(node.attrs[key]) for key in ("stride", "dilation"))
    dilated_size = (np.array(kernel_size) - 1) * dilation + 1
    taps = -(-dilated_size // stride)
    dilated = np.zeros((output_channels, *(taps * stride), group_channels), np.float32)
    dilated[:, : dilated_size[0] : dilation[0], : dilated_size[1] : dilation[1]] = weight
    phases = dilated.reshape(node.attrs["groups"], -1, taps[0], stride[0], taps[1], stride[1], group_channels)
    flipped = np.flip(phases, axis=(2, 4))
    return flipped.transpose(0, 3, 5, 1, 2, 4, 6).reshape(-1, *taps, group_channels).copy()


@define_rule("conv_transpose")
def _convert_to_subpixel_convolution(rewriter: Rewriter, node: Node) -> Replacement:
    groups = node.attrs["groups"]
    stride = np.array(node.attrs["stride"])
    weights: dict[str, Weight] = {"weight": _build_subpixel_weight(node)}
    if "bias" in node.weights:
        weights["bias"] = np.tile(node.get_array("bias").reshape(groups, -1), stride.prod()).ravel()

    *output_size, channels = rewriter.types[node.output].shape
    crop_start = np.array(node.attrs["padding"][:2])
    crop_stop = crop_start + output_size
    input_size = np.array(rewriter.types[node.inputs[0]].shape[:2])
    grid_size = np.maximum(-(-crop_stop // stride), input_size)
    leading_padding = np.array(weights["weight"].shape[1:3]) - 1
    attrs = OPERATORS["conv"].attrs | {
        "padding": (*leading_padding.tolist(), *(grid_size - input_size).tolist()),
        "groups": groups,
        "activation": node.attrs["activation"],
    }

    value = rewriter.insert_node(Node("conv", node.name, node.inputs, (), attrs, weights))
    value = rewriter.insert_op("reshape", value, shape=(*grid_size, groups, *stride, channels // groups))
    value = rewriter.insert_op("transpose", value, axes=(0, 3, 1, 4, 2, 5))
    value = rewriter.insert_op("reshape", value, shape=(*(grid_size * stride), channels))
    crop = [(start, stop, 1) for start, stop in zip(crop_start, crop_stop, strict=True)]
    return rewriter.create_replacement(node, "slice", value, ranges=(*crop, None))


RULES = (_convert_to_subpixel_convolution,)
