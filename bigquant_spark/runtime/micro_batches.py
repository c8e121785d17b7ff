"""Chooses the size of a micro-batch, and splits a batch into micro-batches."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.native import kernel_set, split_evenly
from bigquant_spark.ops import get_operator
from bigquant_spark.ops.analysis import count_macs
from bigquant_spark.runtime.batch import Batch

# The largest value of a micro-batch stays in a core's private cache. If weight reuse needs more items than that
# allows, it stays in the shared cache.
_PRIVATE_CACHE_BYTES = 384 << 10
_SHARED_CACHE_BYTES = 10 << 20
# A model with more weights than this reads them from outside the private cache...
_MAX_CACHED_WEIGHTS = 4 * _PRIVATE_CACHE_BYTES
# ...so each read of a weight should serve this many MACs.
_TARGET_MACS_PER_WEIGHT = 384
_MAX_ITEMS = 8192
_MAX_WORKSPACE_ELEMENTS = 1 << 24  # a small image may have a large padding
_MIN_RAGGED_ROWS = 64  # so that short rows can fill the token capacity
_MAX_PACKED_TOKENS = 512  # a larger `max_tokens` does not enlarge the micro-batches of short rows
# From this capacity up, micro-batches are whole GEMM tiles, since a partial tile costs as much as a full one.
_MIN_TILES_FOR_ALIGNMENT = 4


class Capacity(NamedTuple):
    """The size of the largest micro-batch. `max_tokens` is 0 if no input is ragged.

    Only a micro-batch of one row exceeds `preferred_tokens`.
    """

    max_rows: int
    max_tokens: int
    preferred_tokens: int


def choose_capacity(graph: Graph, types: Mapping[str, TensorType]) -> Capacity:
    """Returns the micro-batch size for `graph`, whose values have `types`."""
    row_count = _choose_item_count(graph, types, is_ragged=False)
    if not any(tensor_type.is_ragged for tensor_type in graph.inputs.values()):
        return Capacity(row_count, 0, 0)
    token_count = _choose_item_count(graph, types, is_ragged=True)
    max_rows = max(row_count, min(token_count, _MIN_RAGGED_ROWS))
    preferred_tokens = max(token_count, min(graph.max_tokens, _MAX_PACKED_TOKENS))
    return Capacity(max_rows, max(token_count, graph.max_tokens), preferred_tokens)


def _choose_item_count(graph: Graph, types: Mapping[str, TensorType], is_ragged: bool) -> int:
    item_bytes = max(
        (
            graph.estimate_item_bytes(value, tensor_type)
            for value, tensor_type in types.items()
            if tensor_type.is_ragged == is_ragged
        ),
        default=1,
    )
    workspace = max(
        (get_operator(node).estimate_workspace(node, types[node.inputs[0]]) for node in graph.nodes),
        default=0,
    )
    preferred_count = max(
        _PRIVATE_CACHE_BYTES // item_bytes,
        _count_items_for_weight_reuse(graph, types, is_ragged),
        *(get_operator(node).min_rows for node in graph.nodes),
    )
    max_count = min(
        _SHARED_CACHE_BYTES // item_bytes, _MAX_WORKSPACE_ELEMENTS // max(workspace, 1), _MAX_ITEMS
    )
    return max(1, min(preferred_count, max_count))


def _count_items_for_weight_reuse(graph: Graph, types: Mapping[str, TensorType], is_ragged: bool) -> int:
    """Averages, over the layers and weighted by their size, the items that reach `_TARGET_MACS_PER_WEIGHT`."""
    weight_count = 0
    weighted_item_count = 0.0
    for node in graph.nodes:
        output_type = types[node.output]
        macs = count_macs(node, output_type)
        if macs and output_type.is_ragged == is_ragged:
            size = node.weights["weight"].size
            weight_count += size
            weighted_item_count += size * _TARGET_MACS_PER_WEIGHT * size / macs
    return math.ceil(weighted_item_count / weight_count) if weight_count > _MAX_CACHED_WEIGHTS else 1


def partition_rows(row_count: int, max_rows: int, threads: int) -> list[range]:
    """Splits `row_count` rows into near-equal ranges of at most `max_rows`, a multiple of `threads` in number."""
    if row_count <= max_rows and threads == 1:
        return [range(row_count)] if row_count else []
    ranges_per_thread = max(1, math.ceil(row_count / (max_rows * threads)))
    return split_evenly(row_count, threads * ranges_per_thread)


def split_batch(batch: Batch, capacity: Capacity, threads: int, tile_rows: int | None = None) -> list[range]:
    """Splits the rows of `batch` into micro-batches within `capacity`, which load `threads` threads equally.

    Large micro-batches are multiples of `tile_rows`, by default the height of this kernel set's GEMM tile.
    """
    if batch.token_offsets is not None:
        return _split_ragged_rows(batch.token_offsets, capacity, threads)
    row_count = batch.row_count
    tile_rows = tile_rows or kernel_set().module.GEMM_TILE_ROWS
    if row_count <= capacity.max_rows * threads or capacity.max_rows < _MIN_TILES_FOR_ALIGNMENT * tile_rows:
        return partition_rows(row_count, capacity.max_rows, threads)
    tile_ranges = partition_rows(math.ceil(row_count / tile_rows), capacity.max_rows // tile_rows, threads)
    return [range(tiles.start * tile_rows, min(tiles.stop * tile_rows, row_count)) for tiles in tile_ranges]


def _split_ragged_rows(token_offsets: np.ndarray, capacity: Capacity, threads: int) -> list[range]:
    row_count = len(token_offsets) - 1
    max_tokens = capacity.preferred_tokens
    # A row goes to the micro-batch that contains its midpoint.
    midpoints = (token_offsets[:-1] + token_offsets[1:]) / 2
    micro_batches: list[range] = []
    start = 0
    while start < row_count:
        first_token = token_offsets[start]
        remaining_tokens = int(token_offsets[-1] - first_token)
        remaining_batches = max(
            math.ceil(remaining_tokens / max_tokens),
            math.ceil((row_count - start) / capacity.max_rows),
        )
        remaining_batches += -(len(micro_batches) + remaining_batches) % threads
        balanced_stop = int(
            midpoints.searchsorted(first_token + remaining_tokens / remaining_batches, "right")
        )
        max_stop = int(token_offsets.searchsorted(first_token + max_tokens, "right")) - 1
        stop = max(start + 1, min(balanced_stop, max_stop, start + capacity.max_rows))
        micro_batches.append(range(start, stop))
        start = stop
    return micro_batches
