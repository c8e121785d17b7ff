"""Infers how each output of a model is used, which selects the metrics that it is validated by."""

from collections.abc import Mapping
from enum import StrEnum

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.model import Model
from bigquant_spark.ops import DataMovement, get_operator
from bigquant_spark.ops.analysis import is_data_movement
from bigquant_spark.postprocessing.top_k import find_class_outputs
from bigquant_spark.quantization import config

# Activations of hidden layers, as opposed to those that give probabilities or clip a regression.
_HIDDEN_ACTIVATIONS = frozenset({"gelu", "gelu_tanh", "hard_swish", "relu", "silu", "tanh"})
# Every output element of these operators is an element of their first input.
_SELECTING_MOVEMENTS = (
    DataMovement.PERMUTE | DataMovement.SLICE | DataMovement.GATHER | DataMovement.CAST | DataMovement.MASK
)


class OutputKind(StrEnum):
    """The values are stored in `model.report`."""

    LABELS = "labels"
    SOFTMAX_LOGITS = "softmax logits"
    SOFTMAX_PROBABILITIES = "softmax probabilities"
    SIGMOID_LOGITS = "sigmoid logits"
    SIGMOID_PROBABILITIES = "sigmoid probabilities"
    EMBEDDING = "embedding"
    VALUES = "values"
    VALUES_OR_LOGITS = "values or logits"  # must pass as both


def infer_output_kinds(model: Model, outputs: Mapping[str, np.ndarray]) -> dict[str, OutputKind]:
    """Returns the kind of each output by name, from the float `model` and its `outputs` for some rows."""
    return {name: _infer_kind(model, name, values) for name, values in outputs.items()}


def find_class_axis(values: np.ndarray) -> int | None:
    """Returns the last axis of [items, ...] `values` along which they are a probability distribution."""
    if values.min(initial=0) < 0:
        return None
    axes = (axis for axis in reversed(range(1, values.ndim)) if values.shape[axis] > 1)
    return next((axis for axis in axes if np.allclose(values.sum(axis), 1, rtol=0, atol=1e-3)), None)


def is_vector_output(values: np.ndarray) -> bool:
    """Returns whether an item of [items, ...] `values` has at most one axis that is longer than 1."""
    return values[:1].size == max(values.shape[1:], default=1)


def _infer_kind(model: Model, name: str, values: np.ndarray) -> OutputKind:
    producer = _find_computing_node(model.graph, name)
    if values.dtype.kind != "f":
        return OutputKind.VALUES if _is_rounded_regression(producer, values) else OutputKind.LABELS
    if not values.size:
        return OutputKind.VALUES
    if model.scores == "values" and values[0].size < config.MIN_EMBEDDING_SIZE:
        return OutputKind.VALUES
    if find_class_axis(values) is not None:
        return OutputKind.SOFTMAX_PROBABILITIES
    rows = values.reshape(len(values), -1).astype(np.float64)
    is_tabular = model.preprocessor.is_tabular(model.graph)
    if declared_kind := _get_declared_kind(model, name, rows, is_tabular):
        return declared_kind
    if producer and _is_embedding_layer(producer, rows, is_tabular):
        return OutputKind.EMBEDDING

    is_signed_vector = is_vector_output(values) and rows.min() < 0
    if is_tabular:
        return (
            OutputKind.VALUES_OR_LOGITS
            if is_signed_vector and model.scores != "values"
            else OutputKind.VALUES
        )
    width = rows.shape[1]
    if is_signed_vector and width >= config.MIN_INFERRED_CLASSES and _has_common_scale(rows):
        if _has_confident_softmax(rows):
            return OutputKind.SOFTMAX_LOGITS
        if width >= config.MIN_EMBEDDING_SIZE:
            return OutputKind.EMBEDDING
    has_wide_vectors = values.ndim > 1 and values.shape[-1] >= config.MIN_EMBEDDING_SIZE
    if has_wide_vectors and model.preprocessor.reads_tokens(model.graph):
        return OutputKind.EMBEDDING
    return OutputKind.VALUES


def _find_computing_node(graph: Graph, output_name: str) -> Node | None:
    """Returns the last node that computes the output's elements, as opposed to moving them."""
    producers = graph.find_producers()
    node = producers.get(graph.outputs[output_name])
    while node and is_data_movement(node, _SELECTING_MOVEMENTS):
        node = producers.get(node.inputs[0])
    return node


def _is_rounded_regression(producer: Node | None, integers: np.ndarray) -> bool:
    if producer is None:
        return False
    operator = get_operator(producer)
    is_arithmetic = operator.is_elementwise_math or operator.is_dense
    return is_arithmetic and len(np.unique(integers)) > config.MAX_DISTINCT_LABELS


def _get_declared_kind(model: Model, name: str, rows: np.ndarray, is_tabular: bool) -> OutputKind | None:
    """Returns the kind that the importer's `scores` and `labels` imply for the output with the class scores."""
    if find_class_outputs(model.output_types, model.labels)[:1] != [name]:
        return None
    if model.scores == "sigmoid":
        return OutputKind.SIGMOID_LOGITS
    if model.scores == "probabilities" and 0 <= rows.min() <= rows.max() <= 1:
        return OutputKind.SIGMOID_PROBABILITIES
    if model.scores == "logits" and model.labels and rows.shape[1] > 1 and not is_tabular:
        return OutputKind.SOFTMAX_LOGITS
    return None


def _is_embedding_layer(producer: Node, rows: np.ndarray, is_tabular: bool) -> bool:
    """A regression ends in a linear head, whereas an embedding can come from the inside of a network."""
    if producer.op == "unit_length":
        return True
    activation = producer.attrs.get("activation")
    has_hidden_activation = bool(activation and activation[0] in _HIDDEN_ACTIVATIONS)
    is_hidden_layer = get_operator(producer).outputs_features or has_hidden_activation
    if not is_hidden_layer or rows.shape[1] < config.MIN_EMBEDDING_SIZE:
        return False
    if len(rows) < config.MIN_ROWS_TO_ESTIMATE_STD:
        return True
    min_variation = config.MIN_TABULAR_EMBEDDING_VARIATION if is_tabular else config.MIN_EMBEDDING_VARIATION
    return bool(np.linalg.norm(rows.std(axis=0)) >= min_variation * np.linalg.norm(rows.mean(axis=0)))


def _has_common_scale(rows: np.ndarray) -> bool:
    if len(rows) < config.MIN_ROWS_TO_ESTIMATE_STD:
        return rows.shape[1] >= config.MIN_EMBEDDING_SIZE
    stds = rows.std(axis=0, ddof=1)
    has_similar_means = rows.mean(axis=0).std() <= config.COMMON_SCALE_MAX_MEAN_DISPERSION * stds.mean()
    has_similar_stds = np.quantile(stds, 0.01) >= config.COMMON_SCALE_MIN_STD_RATIO * np.median(stds)
    return bool(has_similar_means and has_similar_stds)


def _has_confident_softmax(logits: np.ndarray) -> bool:
    top_probabilities = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    min_probability = max(config.MIN_TOP_PROBABILITY, config.MIN_TOP_TO_UNIFORM_RATIO / logits.shape[1])
    return bool(np.median(top_probabilities) >= min_probability)
