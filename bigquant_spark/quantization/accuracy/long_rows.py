"""Validates int8 attention on rows that are joined from short ones, because only long rows use it."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from bigquant_spark.graph import MIN_INT8_TOKENS, Graph, Node
from bigquant_spark.model import Model
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.runtime import Batch


def validate_int8_attention(model: Model, graph: Graph, batches: Iterable[Batch], tolerance: float) -> Graph:
    """Returns `graph`, with its attention in float if the validation rows are short and it fails on longer ones.

    Args:
        model: The float model.
        graph: Its quantized graph.
        batches: The validation rows.
        tolerance: The relative error that the outputs may have.
    """
    has_int8_attention = any(MIN_INT8_TOKENS in node.attrs for node in graph.nodes)
    if not has_int8_attention or graph.max_tokens < config.INT8_ATTENTION_MIN_TOKENS:
        return graph
    batches = list(batches)
    lengths = np.concatenate(
        [np.diff(batch.token_offsets) for batch in batches if batch.token_offsets is not None]
    )
    if np.count_nonzero(lengths >= config.INT8_ATTENTION_MIN_TOKENS) >= config.JOINED_ROW_COUNT:
        return graph
    float_attention_graph = dataclasses.replace(graph, nodes=list(map(_revert_attention, graph.nodes)))
    if not lengths.any():
        return float_attention_graph
    validator = AccuracyValidator(model, model.graph, [_join_rows(graph, batches, lengths)])
    if not validator.has_finite_outputs:
        return float_attention_graph
    error = validator.measure_stable_error(graph)
    if error <= tolerance:
        return graph
    other_layers_error = validator.measure_stable_error(float_attention_graph)
    return graph if error <= config.MAX_ATTENTION_ERROR_RATIO * other_layers_error else float_attention_graph


def _revert_attention(node: Node) -> Node:
    if MIN_INT8_TOKENS not in node.attrs:
        return node
    attrs = {key: value for key, value in node.attrs.items() if key != MIN_INT8_TOKENS}
    return dataclasses.replace(node, attrs=attrs, precision_reason=precision_reasons.JOINED_ROWS_FALLBACK)


def _join_rows(graph: Graph, batches: Sequence[Batch], lengths: np.ndarray) -> Batch:
    """Each new row has consecutive tokens of `batches`, between the special tokens of one of their rows."""
    ends = lengths.cumsum()
    starts = ends - lengths
    is_interior = np.ones(ends[-1], bool)
    is_interior[starts[lengths > 2]] = is_interior[ends[lengths > 2] - 1] = False
    max_length = min(graph.max_tokens, config.MAX_JOINED_ROW_TOKENS)
    new_lengths = np.geomspace(
        config.INT8_ATTENTION_MIN_TOKENS, max_length, config.JOINED_ROW_COUNT, dtype=int
    )
    token_offsets = np.cumsum([0, *new_lengths])
    tokens = np.resize(np.flatnonzero(is_interior), token_offsets[-1])
    source_rows = np.resize(np.flatnonzero(lengths), len(new_lengths))
    tokens[token_offsets[:-1]] = starts[source_rows]
    tokens[token_offsets[1:] - 1] = ends[source_rows] - 1
    arrays = {}
    for name, input_type in graph.inputs.items():
        items = np.concatenate([batch.arrays[name] for batch in batches])
        arrays[name] = items[tokens if input_type.is_ragged else source_rows]
    return Batch(arrays, token_offsets)
