"""Rescales the channels of a dense layer's input, and applies the inverse to its weights.

SmoothQuant and input equalization choose the scales, and this module rewrites the graph. The rescaling is free if
the producer can absorb it: into the scale and shift of a normalization, or by cross-layer equalization into the
weights of the previous layer. Otherwise it takes an `affine` node.

Saved models contain the names generated here, so this rewrite cannot use `passes.rewriter`, whose names differ.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import Graph, Node, Weight
from bigquant_spark.graph.analysis import RESCALED_SUFFIX
from bigquant_spark.ops import get_operator, infer_types
from bigquant_spark.ops.activations import is_positively_homogeneous
from bigquant_spark.quantization import precision_reasons
from bigquant_spark.quantization.dense_layers import compute_constant_response, get_grouped_weight, is_dense
from bigquant_spark.quantization.precision_rules import can_quantize


@dataclass(frozen=True)
class ChannelRescaling:
    """The layer reads `(x - center) / scale`. Both arrays have one element for each input channel."""

    center: np.ndarray
    scale: np.ndarray


def is_rescaled_value(value: str) -> bool:
    """Returns whether `ChannelRescaler` has rescaled the value with this name. A model file has no other record."""
    return value.rstrip("_").endswith(RESCALED_SUFFIX)


def can_rescale_input(node: Node) -> bool:
    """Returns whether `node` is a dense layer with a channels-last input and no per-channel padding value."""
    return is_dense(node) and node.attrs.get("input_layout") != "NCHW" and "border" not in node.weights


class ChannelRescaler:
    """Rescales the inputs of layers in `graph`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._types = infer_types(graph)
        consumers = graph.find_consumers()
        graph_outputs = set(graph.outputs.values())
        self._single_use_producers = {
            value: node
            for value, node in graph.find_producers().items()
            if len(consumers[value]) == 1 and value not in graph_outputs
        }

    def can_center_input(self, node: Node) -> bool:
        """Returns whether the input of `node` may be shifted as well as scaled."""
        if any(node.attrs.get("padding", ())):
            return False  # the padding would not be shifted
        # These producers absorb a scale at no cost, but not a shift.
        producer = self._single_use_producers.get(node.inputs[0])
        return not (producer and (_supports_cross_layer_equalization(producer) or self._find_gate(producer)))

    def rescale_inputs(self, rescalings: Mapping[str, ChannelRescaling]) -> Graph:
        """Returns an equivalent graph in which the layers named in `rescalings` read rescaled inputs."""
        nodes = {node.name: node for node in self._graph.nodes}
        inserted_before: dict[str, Node] = {}
        used_names = {*nodes, *self._types}

        def generate_name(value: str) -> str:
            name = value + RESCALED_SUFFIX
            while name in used_names:
                name += "_"
            used_names.add(name)
            return name

        def insert_affine(consumer: Node, value: str, scale: np.ndarray, shift: np.ndarray) -> str:
            name = generate_name(value)
            weights = _convert_to_float32(scale=scale, shift=shift)
            inserted_before[consumer.name] = Node(
                "affine",
                name,
                (value,),
                (name,),
                {"activation": None},
                weights,
                precision_reasons.RESCALING_AFFINE,
            )
            return name

        def fold_into_producer(value: str, scale: np.ndarray, shift: np.ndarray) -> Node | None:
            if value not in self._single_use_producers:
                return None
            producer = nodes[self._single_use_producers[value].name]
            if get_operator(producer).ends_in_affine and not producer.attrs.get("activation"):
                return _fold_into_affine(producer, scale, shift)
            if shift.any():
                return None
            if _supports_cross_layer_equalization(producer):
                return _apply_cross_layer_equalization(producer, scale)
            if gate := self._find_gate(producer):
                scaled_gate = insert_affine(producer, gate, scale, shift)
                inputs = tuple(scaled_gate if operand == gate else operand for operand in producer.inputs)
                return dataclasses.replace(producer, inputs=inputs)
            return None

        for name, rescaling in rescalings.items():
            value = nodes[name].inputs[0]
            scale = 1 / rescaling.scale
            shift = -rescaling.center / rescaling.scale
            if producer := fold_into_producer(value, scale, shift):
                rescaled_value = generate_name(value)
                nodes[producer.name] = dataclasses.replace(producer, outputs=(rescaled_value,))
            else:
                rescaled_value = insert_affine(nodes[name], value, scale, shift)
            nodes[name] = _compensate_weights(nodes[name], rescaled_value, rescaling)

        ordered_nodes = []
        for name, node in nodes.items():
            if name in inserted_before:
                ordered_nodes.append(inserted_before[name])
            ordered_nodes.append(node)
        return dataclasses.replace(self._graph, nodes=ordered_nodes)

    def _find_gate(self, node: Node) -> str | None:
        """Returns the operand of a product that has one element per channel, as in squeeze-and-excite."""
        if node.op != "binary" or node.attrs["kind"] != "mul" or node.attrs["activation"]:
            return None
        output_type = self._types[node.output]
        for operand in node.inputs:
            operand_type = self._types[operand]
            is_per_channel = operand_type.item_size == operand_type.shape[-1] == output_type.shape[-1]
            if is_per_channel and operand_type.item_size < output_type.item_size:
                return operand
        return None


def _supports_cross_layer_equalization(producer: Node) -> bool:
    """A scale passes back through a dense layer that has no residual, if it commutes with the activation."""
    return (
        is_dense(producer)
        and can_quantize(producer)
        and len(producer.inputs) == 1
        and is_positively_homogeneous(producer.attrs.get("activation"))
    )


def _apply_cross_layer_equalization(producer: Node, scale: np.ndarray) -> Node:
    """Scales the producer's output channels (cross-layer equalization, Nagel et al. 2019)."""
    weight = (producer.get_array("weight").T * scale).T
    return _replace_weights(producer, weight=weight, bias=producer.weights.get("bias", 0) * scale)


def _fold_into_affine(producer: Node, scale: np.ndarray, shift: np.ndarray) -> Node:
    weights = {
        "scale": producer.get_array("scale") * scale,
        "shift": producer.get_array("shift") * scale + shift,
    }
    if "center" in producer.weights:
        weights["center"] = np.broadcast_to(producer.get_array("center"), weights["shift"].shape)
    return _replace_weights(producer, **weights)


def _compensate_weights(node: Node, rescaled_value: str, rescaling: ChannelRescaling) -> Node:
    """Makes `node` compute its original output from `rescaled_value`."""
    weight = get_grouped_weight(node)
    scaled_weight = weight * rescaling.scale.astype(np.float32).reshape(len(weight), 1, 1, -1)
    bias = node.weights.get("bias", 0) + compute_constant_response(weight, rescaling.center)
    node = _replace_weights(node, weight=scaled_weight.reshape(node.weights["weight"].shape), bias=bias)
    return dataclasses.replace(node, inputs=(rescaled_value, *node.inputs[1:]))


def _convert_to_float32(**weights: np.ndarray) -> dict[str, Weight]:
    return {key: np.asarray(weight, np.float32, order="C") for key, weight in weights.items()}


def _replace_weights(node: Node, **weights: np.ndarray) -> Node:
    return dataclasses.replace(node, weights=node.weights | _convert_to_float32(**weights))
