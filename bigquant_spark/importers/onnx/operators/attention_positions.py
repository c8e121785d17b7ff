"""Matches the terms of attention scores that depend on the distance between the key and the query."""

import math
from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.importers.common.values import Tensor, UnsupportedError, Value
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.attention_inputs import (
    find_source_node,
    is_same_tensor,
    match_scalar_product,
    swaps_last_axes,
)
from bigquant_spark.ops.attention_positions import POSITION_KEYS, POSITION_QUERIES, build_position_weights

_MAX_TERM_OPERATIONS = 8  # from a product to the sum of the terms


class PositionTerm(NamedTuple):
    """A term of DeBERTa's scores: `scale * take_along_axis(tokens @ table, indices, -1)`, or its transpose."""

    tokens: Value
    table: np.ndarray
    indices: Value
    scale: float = 1.0
    is_transposed: bool = False


def build_distance_table(samples: list[Any]) -> np.ndarray | None:
    """Returns the table, indexed by head and by column minus row, that reproduces `samples`, if there is one.

    Args:
        samples: For each sampled length, a scalar or an array [heads or 1, length, length].
    """
    longest = samples[-1]
    if np.ndim(longest) != 3:
        return None
    table = np.concatenate([longest[:, :0:-1, 0], longest[:, 0]], axis=1)
    toeplitz = np.lib.stride_tricks.sliding_window_view(table, longest.shape[-1], axis=1)[:, ::-1]
    for sample in samples:
        length = np.shape(sample)[-1] if np.ndim(sample) else 2
        if not np.allclose(sample, toeplitz[:, :length, :length], rtol=1e-6, atol=0):
            return None
    return table


def match_position_terms(
    builder: OnnxBuilder, x: Value, max_depth: int = _MAX_TERM_OPERATIONS
) -> list[PositionTerm] | None:
    """Returns the terms whose sum is `x`, or None if it has another form."""
    if isinstance(x, np.ndarray) and x.size == 1 and not x.any():
        return []
    node = find_source_node(builder, x)
    if node is None or max_depth == 0:
        return None
    if node.op == "Add":
        first, second = (match_position_terms(builder, operand, max_depth - 1) for operand in node.inputs)
        return None if first is None or second is None else first + second
    if swaps_last_axes(node):
        terms = match_position_terms(builder, node.inputs[0], max_depth - 1)
        return terms and [term._replace(is_transposed=not term.is_transposed) for term in terms]
    if scaled := match_scalar_product(node):
        terms = match_position_terms(builder, scaled.tensor, max_depth - 1)
        return terms and [term._replace(scale=term.scale * scaled.scale) for term in terms]
    if node.op != "GatherElements":
        return None
    products, indices = node.inputs
    product = find_source_node(builder, products)
    if (
        not product
        or product.op != "MatMul"
        or node.attrs.get("axis", 0) not in (-1, len(products.shape) - 1)
    ):
        return None
    tokens, table = product.inputs
    has_square_indices = indices.shape == (*products.shape[:-1], products.shape[-2])
    if isinstance(indices, Tensor) or not (isinstance(table, np.ndarray) and has_square_indices):
        return None
    return [PositionTerm(tokens, table, indices)] if products.shape[:-1] == tokens.shape[:-1] else None


def convert_position_terms(
    builder: OnnxBuilder, terms: list[PositionTerm], queries: Value, keys: Value, scale: float
) -> dict[str, np.ndarray]:
    """Returns the weights that add `terms` to `queries @ keys.T * scale`, once that scale is in the queries."""
    *head_shape, _, head_size = queries.shape
    tables = {}
    for term in terms:
        key, tokens = (POSITION_QUERIES, keys) if term.is_transposed else (POSITION_KEYS, queries)
        entries = _find_entries_by_distance(builder, term)
        if key in tables or entries is None or not scale or not is_same_tensor(term.tokens, tokens):
            raise UnsupportedError("its scores have a position term that differs from DeBERTa's")
        factor = term.scale * (math.sqrt(head_size) if term.is_transposed else 1 / scale)
        table = np.broadcast_to(term.table, (*term.tokens.shape[:-2], *term.table.shape[-2:]))
        vectors = table.reshape(math.prod(head_shape), head_size, -1).swapaxes(1, 2) * factor
        tables[key] = (vectors, entries[::-1] if term.is_transposed else entries)
    return build_position_weights(tables)


def _find_entries_by_distance(builder: OnnxBuilder, term: PositionTerm) -> np.ndarray | None:
    samples = [sample.reshape(-1, *sample.shape[-2:]) for sample in builder.get_samples(term.indices)]
    if any((sample != sample[0]).any() for sample in samples):
        return None
    table = build_distance_table([sample[:1] for sample in samples])
    return None if table is None else table[0]
