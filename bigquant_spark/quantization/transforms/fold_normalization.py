"""Folds an image's normalization into the first convolution, which then multiplies the uint8 pixels exactly."""

import dataclasses

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.passes.rewriter import Rewriter, define_rule, rewrite_graph
from bigquant_spark.quantization import config
from bigquant_spark.quantization.input_analysis import find_pixel_values

_PIXEL_MIDPOINT = 255 / 2


def fold_pixel_normalization(graph: Graph) -> Graph:
    """Rewrites `conv(pixels * scale + shift)` as `conv(pixels)`, padded with the pixel that normalizes to zero."""
    pixel_values = find_pixel_values(graph)
    consumers = graph.find_consumers()
    foldable_affines = {
        node.output: node
        for node in graph.nodes
        if node.op == "affine"
        and node.inputs[0] in pixel_values
        and node.output not in graph.outputs.values()
        and _is_foldable(node)
        and all(map(_can_absorb_normalization, consumers[node.output]))
    }

    @define_rule("conv")
    def fold_affine(rewriter: Rewriter, convolution: Node) -> Node | None:
        affine = foldable_affines.get(convolution.inputs[0])
        return _fold_into_convolution(affine, convolution) if affine else None

    return rewrite_graph(graph, [fold_affine])


def _get_scale_and_shift(affine: Node) -> tuple[np.ndarray, np.ndarray]:
    scale = affine.get_array("scale").astype(float)
    shift = affine.get_array("shift").astype(float) - affine.weights.get("center", 0) * scale
    return scale, shift


def _is_foldable(affine: Node) -> bool:
    scale, shift = _get_scale_and_shift(affine)
    is_per_channel = scale.size in (*scale.shape[-1:], 1)
    max_scale = config.FOLDED_NORMALIZATION_MAX_SCALE_RATIO * np.abs(scale).min()
    if (
        affine.attrs["activation"] is not None
        or not is_per_channel
        or not 0 < np.abs(scale).max() <= max_scale
    ):
        return False
    pad_value = -shift / scale
    return bool((np.abs(pad_value - _PIXEL_MIDPOINT) <= _PIXEL_MIDPOINT).all())


def _can_absorb_normalization(node: Node) -> bool:
    return (
        node.op == "conv"
        and node.precision == "float32"
        and len(node.inputs) == 1
        and node.attrs["groups"] == 1
        and node.attrs["input_layout"] == "NHWC"
        and "border" not in node.weights
    )


def _fold_into_convolution(affine: Node, convolution: Node) -> Node:
    scale, shift = map(np.ravel, _get_scale_and_shift(affine))
    weight = convolution.get_array("weight")
    weights = {
        "weight": weight * scale,
        "bias": convolution.weights.get("bias", 0) + (weight * shift).sum(axis=(1, 2, 3)),
        "border": np.broadcast_to(-shift / scale, weight.shape[-1:]),
    }
    return dataclasses.replace(
        convolution,
        inputs=affine.inputs,
        weights={key: array.astype(np.float32) for key, array in weights.items()},
    )
