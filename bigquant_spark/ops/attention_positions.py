"""The position terms of DeBERTa's disentangled attention, which the `attention` operator adds to its scores."""

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.native.steps import KernelParams, Pointer
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import describe_weight, require_array, require_condition, require_weight

POSITION_KEYS = "position_keys"
POSITION_QUERIES = "position_queries"
POSITION_INDICES = "position_indices"

# The largest values of these constants of ext/simd/vector.pxd.
_MAX_LANES = 16
_MAX_WORDS_PER_LOAD = 4


class PositionTable(KernelParams):
    vectors: Pointer = None
    entry_count: int = 0
    runs: Pointer = None
    entries: Pointer = None
    run_count: int = 0


def build_position_weights(terms: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    """Returns the weights of an attention node, with only the entries that some distance selects.

    Args:
        terms: For `POSITION_KEYS`, `POSITION_QUERIES` or both, a table [heads, entries, head size], and its entry
            for each key position minus query position from -max_distance to max_distance.
    """
    indices = np.stack([term_indices for _, term_indices in terms.values()])
    used_entries, merged_indices = np.unique(indices, axis=1, return_inverse=True)
    weights = {key: terms[key][0][:, entries] for key, entries in zip(terms, used_entries, strict=True)}
    return weights | {POSITION_INDICES: merged_indices.ravel().astype(np.int32)}


def validate_position_weights(node: Node, head_size: int) -> None:
    keys = [key for key in (POSITION_KEYS, POSITION_QUERIES) if key in node.weights]
    if not keys:
        return
    indices = require_array(node, POSITION_INDICES)
    require_condition(
        indices.dtype == np.int32 and indices.ndim == 1 and len(indices) % 2 == 1 and indices.min() >= 0,
        node,
        f"weight {POSITION_INDICES!r} must be an odd number of non-negative int32, not {describe_weight(indices)}",
    )
    for key in keys:
        require_weight(node, key, (node.attrs["heads"], int(indices.max()) + 1, head_size))


def compute_position_scores(node: Node, queries: np.ndarray, keys: np.ndarray) -> np.ndarray | int:
    """The sum of the terms, before scaling. `queries` and `keys` are [..., heads, tokens, head size]."""
    scores: np.ndarray | int = 0
    positions = np.arange(queries.shape[-2])
    for key, tokens, own_positions in (
        (POSITION_KEYS, queries, positions[:, None]),
        (POSITION_QUERIES, keys, positions),
    ):
        if key in node.weights:
            products = tokens @ node.get_array(key).swapaxes(-1, -2)
            scores += products[..., own_positions, _select_entries(node, positions - positions[:, None])]
    return scores


def build_position_table(node: Node, key: str, plan: Lowering, max_length: int) -> PositionTable:
    """The kernel's form of the weight `key`, in which a distance is from the token that it multiplies."""
    if key not in node.weights:
        return PositionTable()
    distances = np.arange(1 - max_length, max_length)
    entries = _select_entries(node, distances if key == POSITION_KEYS else -distances)
    is_run_start = np.diff(entries, prepend=-1) != 0
    runs = np.pad(
        is_run_start.cumsum() - 1, (0, _MAX_LANES), "edge"
    )  # the kernel loads a vector from any distance
    vectors = np.ascontiguousarray(node.get_array(key))
    # Each thread has a plan, so the table is copied to a padded buffer only if a load could pass its end.
    needs_padding = vectors.shape[-1] % _MAX_WORDS_PER_LOAD != 0
    return PositionTable(
        vectors=plan.add_constant(vectors) if needs_padding else vectors,
        entry_count=vectors.shape[1],
        runs=runs.astype(np.int32),
        entries=entries[is_run_start],
        run_count=int(is_run_start.sum()),
    )


def _select_entries(node: Node, key_minus_query: np.ndarray) -> np.ndarray:
    indices = node.get_array(POSITION_INDICES)
    return indices.take(key_minus_query + len(indices) // 2, mode="clip")
