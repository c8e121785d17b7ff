"""Finds a model's embedding: one of its outputs, or else the features that its classification head reads."""

import dataclasses

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import RESCALED_SUFFIX
from bigquant_spark.ops import get_operator, infer_types
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.postprocessing.top_k import find_class_outputs

EMBEDDING_OUTPUT = "embedding"


def find_embedding_output(signature: OutputSignature) -> str | None:
    """The name of the one output that could be an embedding, preferring a row's vector to its tokens' vectors."""
    if signature.labels is not None:
        return None
    vector_types = {name: value for name, value in signature.types.items() if _is_float_vector(value)}
    names = [name for name, value in vector_types.items() if not value.is_ragged] or list(vector_types)
    if len(names) > 1:
        names = list(filter(_is_embedding_name, names))
    return names[0] if len(names) == 1 else None


def remove_head(graph: Graph, signature: OutputSignature) -> Graph:
    """Returns a graph whose only output is the input of the head of `graph`, or `graph` if it has no head.

    Raises:
        InputError: Quantization has rescaled that input.
    """
    head = _find_head(graph, signature)
    if head is None:
        return graph
    features = head.inputs[0]
    if RESCALED_SUFFIX in features:
        producer = graph.find_producers()[features]
        if producer.name != features:  # the rescaling is folded into a layer, and is not a node of its own
            raise InputError(
                f"Quantization has rescaled the features that layer {head.name!r} reads. Pass "
                "postprocessor=Embedding() to quantize, which then also checks their accuracy."
            )
        features = producer.inputs[0]
    nodes = _find_live_nodes(graph, features)
    live_values = {*graph.inputs, *(value for node in nodes for value in node.outputs)} - {features}
    static_qparams = {
        value: qparams for value, qparams in graph.static_qparams.items() if value in live_values
    }
    features_type = infer_types(graph)[features]
    if not _is_float_vector(features_type):  # the head is a convolution, and its scores are pooled
        name = f"{features}.{EMBEDDING_OUTPUT}"
        nodes.append(Node("global_pool", name, (features,), (name,), {"kind": "mean"}))
        features = name
    return dataclasses.replace(
        graph, nodes=nodes, outputs={EMBEDDING_OUTPUT: features}, static_qparams=static_qparams
    )


def _find_head(graph: Graph, signature: OutputSignature) -> Node | None:
    """The last dense layer before the scores. Without labels, a model has one only if it seems to give scores."""
    has_labels = signature.labels is not None
    names = find_class_outputs(signature.types, signature.labels) or list(signature.types)
    if not has_labels:
        is_declared_vector = signature.score_kind == "values" and signature.types[names[0]].item_size > 1
        if is_declared_vector or any(map(_is_embedding_name, signature.types)):
            return None
    producers = graph.find_producers()
    node = producers.get(graph.outputs[names[0]])
    while node and (has_labels or not _gives_features(node)):
        if get_operator(node).is_dense:
            return node
        node = producers.get(node.inputs[0]) if node.inputs else None
    return None


def _gives_features(node: Node) -> bool:
    operator = get_operator(node)
    activation = node.attrs.get("activation")
    has_hidden_activation = bool(activation and activation[0] != "sigmoid")
    has_residual = operator.is_dense and len(node.inputs) > 1
    is_hidden_layer = operator.outputs_features and not operator.is_pooling
    return has_hidden_activation or has_residual or is_hidden_layer or node.op == "unit_length"


def _find_live_nodes(graph: Graph, output: str) -> list[Node]:
    live_values = {output}
    nodes = []
    for node in reversed(graph.nodes):
        if live_values.intersection(node.outputs):
            live_values.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _is_float_vector(tensor_type: TensorType) -> bool:
    return tensor_type.dtype == "float32" and tensor_type.item_size == max(tensor_type.item_shape, default=1)


def _is_embedding_name(name: str) -> bool:
    return "embed" in name.lower() or "feature" in name.lower()
