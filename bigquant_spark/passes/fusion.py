"""Operator fusion: folds and fuses cheap nodes into the node that produces their input.

An affine is never folded into its consumer: a feature scaler inside int8 weights would erase the small
features. An affine with a `center` is not folded into its producer either.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import Node, Weight
from bigquant_spark.ops import evaluate_node, get_operator
from bigquant_spark.ops.elementwise import GATE_FUNCTIONS
from bigquant_spark.passes.rewriter import Replacement, Rewriter, copy_node, define_rule, fuse_into_producer

_MAX_CHAIN_LENGTH = 12  # of the nodes between a linear layer and a concat


def _get_fusable_producer(rewriter: Rewriter, value: str) -> Node | None:
    """The producer of `value`, if the value has one use and the producer has no fused activation."""
    producer = rewriter.get_single_use_producer(value)
    return producer if producer and producer.attrs.get("activation") is None else None


def _fold_affine(affine: Node, producer: Node, **weights: np.ndarray) -> Node | None:
    """`producer` with `weights` and the activation of `affine`; None if it takes none, or a weight overflows."""
    can_fuse_activation = get_operator(producer).can_fuse_activation
    if affine.attrs["activation"] and not can_fuse_activation:
        return None
    dtype = producer.get_array("scale").dtype if producer.op == "affine" else np.dtype(np.float32)
    with np.errstate(over="ignore"):
        rounded = {key: np.asarray(weight, dtype, order="C") for key, weight in weights.items()}
    if not all(np.isfinite(weight).all() for weight in rounded.values()):
        return None
    attrs = affine.attrs if can_fuse_activation else {}
    return fuse_into_producer(affine, producer, weights=rounded, **attrs)


@define_rule("affine")
def _fold_affine_into_weights(rewriter: Rewriter, node: Node) -> Replacement:
    """(W x + b) * scale + shift = (W * scale) x + (b * scale + shift), as in batch normalization folding."""
    layer = _get_fusable_producer(rewriter, node.inputs[0])
    if not layer or not (get_operator(layer).is_dense or layer.op == "conv_transpose"):
        return None
    is_per_channel = all(length == 1 for length in node.weights["scale"].shape[:-1])
    if not is_per_channel or "center" in node.weights:
        return None
    channels = layer.weights["weight"].shape[0]
    scale, shift = (np.broadcast_to(node.get_array(key).ravel(), channels) for key in ("scale", "shift"))
    bias = layer.get_array("bias") if "bias" in layer.weights else 0
    folded_bias = bias * scale.astype(np.float64) + shift
    if (scale == 1).all():
        return _fold_affine(node, layer, bias=folded_bias)
    has_residual = len(layer.inputs) > 1
    if has_residual or layer.precision != "float32":
        return None
    with np.errstate(over="ignore"):
        return _fold_affine(node, layer, weight=(layer.get_array("weight").T * scale).T, bias=folded_bias)


@define_rule("affine")
def _fold_affine_into_affine(rewriter: Rewriter, node: Node) -> Replacement:
    producer = _get_fusable_producer(rewriter, node.inputs[0])
    if not producer or not get_operator(producer).ends_in_affine or "center" in node.weights:
        return None
    if producer.op != "affine" and node.weights["scale"].ndim > 1:  # its weights are per-channel vectors
        return None
    scale = node.get_array("scale").astype(np.float64)
    shift = producer.get_array("shift") * scale + node.get_array("shift")
    weights = {"scale": producer.get_array("scale") * scale, "shift": shift}
    if "center" in producer.weights:
        weights["center"] = np.broadcast_to(producer.get_array("center"), shift.shape).copy()
    return _fold_affine(node, producer, **weights)


@define_rule("activation", "affine")
def _fold_into_embedding_table(rewriter: Rewriter, node: Node) -> Replacement:
    embedding = rewriter.get_single_use_producer(node.inputs[0], "embedding")
    if not embedding or len(embedding.inputs) > 1 or embedding.precision != "float32":
        return None
    if any(weight.ndim > 1 for weight in node.weights.values()):
        return None
    (table,) = evaluate_node(node, [embedding.get_array("weight")])
    if not np.isfinite(table).all():
        return None
    return fuse_into_producer(node, embedding, weights={"weight": table})


class _LinearSlice(NamedTuple):
    """Scaled and shifted output channels of `layer`, as the `weight` and `bias` that compute them directly."""

    layer: Node
    weight: np.ndarray
    bias: np.ndarray


def _match_linear_slice(rewriter: Rewriter, value: str) -> _LinearSlice | None:
    chain: list[Node] = []
    source = value
    while len(chain) < _MAX_CHAIN_LENGTH:
        node = rewriter.get_producer(source, "affine", "reshape", "slice", "take", "transpose")
        if not node:
            break
        chain.insert(0, node)
        source = node.inputs[0]
    layer = rewriter.get_producer(source, "linear")
    if not layer or len(layer.inputs) > 1 or layer.precision != "float32":
        return None
    source_type, output_type = rewriter.types[source], rewriter.types[value]
    if output_type.shape[:-1] != source_type.shape[:-1]:
        return None
    if any(node.attrs.get("activation") or "center" in node.weights for node in (layer, *chain)):
        return None

    # The chain is run on each element's index, to find its origin, and on 0 and 1, to find its shift and scale.
    shape = source_type.item_shape
    indices = np.arange(math.prod(shape)).reshape(1, *shape)
    probes = np.multiply.outer([0.0, 1.0], np.ones(shape))
    for node in chain:
        (probes,) = evaluate_node(node, [probes])
        if node.op != "affine":
            (indices,) = evaluate_node(node, [indices])
    source_vectors, channels = np.divmod(indices.reshape(-1, output_type.shape[-1]), shape[-1])
    shifts, unit_responses = probes.reshape(2, *channels.shape)
    mixes_vectors = (np.arange(len(source_vectors)) != source_vectors.T).any()
    if mixes_vectors or any((array != array[:1]).any() for array in (channels, shifts, unit_responses)):
        return None

    scale = unit_responses[0] - shifts[0]
    weight = layer.get_array("weight")[channels[0]] * scale[:, None].astype(np.float32)
    bias = layer.get_array("bias")[channels[0]] if "bias" in layer.weights else 0
    return _LinearSlice(layer, weight, bias * scale + shifts[0])


@define_rule("concat")
def _merge_parallel_linears(rewriter: Rewriter, node: Node) -> Replacement:
    """concat(W1 x, W2 x) = concat(W1, W2) x, which makes one GEMM of the Q, K and V projections."""
    if node.attrs["axis"] != -1 or any(rewriter.get_use_count(value) != 1 for value in node.inputs):
        return None
    layer = _concatenate_linear_slices(
        rewriter, [_match_linear_slice(rewriter, value) for value in node.inputs]
    )
    return layer and dataclasses.replace(layer, name=node.name, outputs=node.outputs)


def _concatenate_linear_slices(rewriter: Rewriter, matches: Sequence[_LinearSlice | None]) -> Node | None:
    """One layer that computes all of `matches`, if they have one input and are their layers' only consumers."""
    slices = [match for match in matches if match]
    if len(slices) < len(matches):
        return None
    layers, matrices, biases = zip(*slices, strict=True)
    has_other_consumers = any(rewriter.get_use_count(layer.output) > layers.count(layer) for layer in layers)
    if has_other_consumers or len({layer.inputs for layer in layers}) > 1:
        return None
    weights = {"weight": np.concatenate(matrices), "bias": np.concatenate(biases).astype(np.float32)}
    return copy_node(layers[0], weights=weights, activation=None)


def _match_gate(rewriter: Rewriter, value: str) -> tuple[str, _LinearSlice | None] | None:
    """Matches function(W x), where the function is a separate node or is fused into the layer."""
    producer = rewriter.get_single_use_producer(value, "activation", "linear")
    function = producer and producer.attrs["activation"] and producer.attrs["activation"][0]
    if not producer or function not in GATE_FUNCTIONS or len(producer.inputs) > 1:
        return None
    if producer.op == "activation":
        is_single_use = rewriter.get_use_count(producer.inputs[0]) == 1
        return (function, _match_linear_slice(rewriter, producer.inputs[0])) if is_single_use else None
    if producer.precision != "float32":
        return None
    weight = producer.get_array("weight")
    bias = producer.get_array("bias") if "bias" in producer.weights else np.zeros(len(weight))
    return function, _LinearSlice(producer, weight, bias)


@define_rule("binary")
def _fuse_gated_activation(rewriter: Rewriter, node: Node) -> Replacement:
    """function(W1 x) * (W2 x) becomes one GEMM, which quantizes x once, and one pass over its output."""
    has_equal_types = len({rewriter.types[value] for value in node.inputs}) == 1
    if node.attrs["kind"] != "mul" or node.attrs["activation"] or not has_equal_types:
        return None
    for gate, value in (node.inputs, node.inputs[::-1]):
        match = _match_gate(rewriter, gate)
        if not match or rewriter.get_use_count(value) != 1:
            continue
        function, gate_slice = match
        layer = _concatenate_linear_slices(rewriter, [gate_slice, _match_linear_slice(rewriter, value)])
        if layer:
            source = rewriter.insert_node(dataclasses.replace(layer, outputs=()))
            width = rewriter.types[value].shape[-1]
            weights: dict[str, Weight] = {
                "scale": np.ones(width, np.float32),
                "shift": np.zeros(width, np.float32),
            }
            return Node(
                "gated_activation", node.name, (source,), node.outputs, {"function": function}, weights
            )
    return None


@define_rule("binary")
def _fuse_residual(rewriter: Rewriter, node: Node) -> Replacement:
    """The fused layer takes the addition's position in the graph, where the residual has been computed."""
    if node.attrs["kind"] != "add" or len({rewriter.types[value] for value in node.inputs}) > 1:
        return None
    activation = node.attrs["activation"]
    for value, residual in (node.inputs, node.inputs[::-1]):
        layer = _get_fusable_producer(rewriter, value)
        if not layer or len(layer.inputs) > 1:
            continue
        if get_operator(layer).is_dense:
            return fuse_into_producer(node, layer, (*layer.inputs, residual), activation=activation)
        if layer.op == "embedding" and not activation:
            return fuse_into_producer(node, layer, (*layer.inputs, residual))
    return None


@define_rule("activation")
def _fuse_activation(rewriter: Rewriter, node: Node) -> Replacement:
    producer = _get_fusable_producer(rewriter, node.inputs[0])
    if not producer or not get_operator(producer).can_fuse_activation:
        return None
    return fuse_into_producer(node, producer, **node.attrs)


@define_rule("conv")
def _fold_pad_into_convolution(rewriter: Rewriter, node: Node) -> Replacement:
    pad = rewriter.get_producer(node.inputs[0], "pad")
    if not pad or pad.attrs["value"] != 0 or "border" in node.weights:
        return None
    widths = list(pad.attrs["widths"])
    channel_axis = 0 if node.attrs["input_layout"] == "NCHW" else 2
    if widths.pop(channel_axis) != (0, 0):
        return None
    (top, bottom), (left, right) = widths
    padding = np.add(node.attrs["padding"], (top, left, bottom, right))
    return copy_node(node, (*pad.inputs, *node.inputs[1:]), padding=padding)


RULES = (
    _fold_affine_into_weights,
    _fold_affine_into_affine,
    _fold_into_embedding_table,
    _merge_parallel_linears,
    _fuse_gated_activation,
    _fuse_residual,
    _fuse_activation,
    _fold_pad_into_convolution,
)
