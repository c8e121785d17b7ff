"""Lowers a copy that is given as the source of each output element. Gathers and fused copies both use it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import TensorType
from bigquant_spark.native import NativeMemory, kernel_set
from bigquant_spark.native.steps import Extent, IndirectStep, Pointer, Step
from bigquant_spark.ops.lowering import Lowering, get_item_extent

MAX_ITEM_BYTES = 2**31 - 1  # the tables have int32 offsets
_MIN_MEAN_RUN_BYTES = 32  # shorter runs are shuffled
_MIN_MEAN_RUN_ELEMENTS = 4  # shorter runs are copied element by element
_MAX_SHUFFLE_BYTES = 4096  # in a period; the table is up to 16 times as large
_MAX_WINDOWS_PER_ELEMENT = 0.75
# The fields of ShuffleWindow in ext/kernels/gather.pxi.
_WINDOW_DTYPE = np.dtype(
    {
        "names": ["indices", "mask", "source", "source_stride", "target_offset", "window_count"],
        "formats": ["16u1", "16u1", "i8", "i8", "i8", "i8"],
    }
)


class GatherStep(Step):
    kernel = "gather"
    source: Pointer
    target: Pointer
    source_stride: int
    target_stride: int
    runs: Pointer
    run_count: int
    element_bytes: int


class ShuffleStep(IndirectStep):
    kernel = "shuffle"
    target: Pointer
    target_stride: int
    windows: Pointer
    window_count: int


class GatherSource(NamedTuple):
    """A buffer with `size` elements for each item, or for each period of an item."""

    memory: NativeMemory
    size: int


class _Period(NamedTuple):
    """A copy that repeats for each work item of `extent`. The arrays have an entry for each target element."""

    extent: Extent
    sources: Sequence[GatherSource]
    source_indices: np.ndarray
    offsets: np.ndarray
    target: NativeMemory
    element_bytes: int


def emit_gather(
    plan: Lowering,
    extent: Extent,
    sources: Sequence[GatherSource],
    indices: np.ndarray,
    target: NativeMemory,
    element_bytes: int,
) -> None:
    """Emits the steps that fill `target`.

    Args:
        plan: The plan under construction.
        extent: The periods, such as rows or pixels, in each of which the same elements move.
        sources: The buffers to read, with their sizes for one period.
        indices: For each element of the target's period, an index into the concatenated periods of `sources`.
        target: The buffer to write.
        element_bytes: The size of an element.
    """
    source_indices, offsets = _locate_elements(sources, indices)
    period = _Period(extent, sources, source_indices, offsets, target, element_bytes)
    is_continuation = (np.diff(offsets) == 1) & (np.diff(source_indices) == 0)
    run_starts = np.flatnonzero(np.append(True, ~is_continuation))
    mean_run_length = len(indices) / len(run_starts)
    if mean_run_length * element_bytes < _MIN_MEAN_RUN_BYTES and (shuffle := _build_shuffle_step(period)):
        plan.emit_step(shuffle)
        return
    is_elementwise = mean_run_length < _MIN_MEAN_RUN_ELEMENTS and element_bytes in (1, 4, 8)
    if is_elementwise:
        run_starts = np.arange(len(indices))
    runs = np.stack([offsets[run_starts], run_starts, np.diff(run_starts, append=len(indices))], axis=1)
    for index in np.unique(source_indices).tolist():
        source_runs = runs[source_indices[run_starts] == index] * element_bytes
        plan.emit_step(
            GatherStep(
                extent=extent,
                source=sources[index].memory,
                target=target,
                source_stride=sources[index].size * element_bytes,
                target_stride=len(indices) * element_bytes,
                runs=np.ascontiguousarray(source_runs, np.int32),
                run_count=len(source_runs),
                element_bytes=element_bytes if is_elementwise else 0,
            )
        )


def emit_item_gather(
    plan: Lowering,
    output_type: TensorType,
    sources: Sequence[GatherSource],
    indices: np.ndarray,
    target: NativeMemory,
    element_bytes: int,
) -> None:
    """As `emit_gather`, for `sources` and `indices` that describe a whole item of `output_type`.

    If the copy repeats along the item's leading axes, as a channel shuffle does for each pixel, the tables
    describe one repetition.
    """
    source_indices, offsets = _locate_elements(sources, indices.ravel())
    used_indices = np.flatnonzero(np.bincount(source_indices))
    sources = [sources[index] for index in used_indices.tolist()]
    source_indices = np.searchsorted(used_indices, source_indices)
    sizes = np.array([source.size for source in sources])
    for axis in reversed(range(len(output_type.item_shape) + 1)):
        period_count = math.prod(output_type.item_shape[:axis])
        width = len(offsets) // period_count
        if (sizes % period_count).any():
            continue
        strides = (sizes // period_count)[source_indices[:width]]
        expected_offsets = offsets[:width] + np.arange(period_count)[:, None] * strides
        if (
            (offsets[:width] < strides).all()
            and (offsets.reshape(-1, width) == expected_offsets).all()
            and (source_indices.reshape(-1, width) == source_indices[:width]).all()
        ):
            break  # at the latest for axis 0, where the period is the item
    sizes //= period_count
    period_indices = offsets[:width] + (np.cumsum(sizes) - sizes)[source_indices[:width]]
    sources = [GatherSource(source.memory, source.size // period_count) for source in sources]
    emit_gather(
        plan, get_item_extent(output_type, period_count), sources, period_indices, target, element_bytes
    )


def _locate_elements(sources: Sequence[GatherSource], indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Converts indices into the concatenation of `sources` to the index of a source and an offset in it."""
    starts = np.cumsum([0, *(source.size for source in sources[:-1])])
    source_indices = np.searchsorted(starts, indices, "right") - 1
    return source_indices, indices - starts[source_indices]


def _build_shuffle_step(period: _Period) -> ShuffleStep | None:
    """Returns None if shuffling windows of the sources would take more loads than copying single elements."""
    window_bytes = kernel_set().module.WINDOW_BYTES
    element_bytes = period.element_bytes
    element_count = len(period.offsets)
    target_stride = element_count * element_bytes
    if not window_bytes <= target_stride <= _MAX_SHUFFLE_BYTES:
        return None
    byte_offsets = (period.offsets[:, None] * element_bytes + np.arange(element_bytes)).ravel()
    byte_sources = np.repeat(period.source_indices, element_bytes)
    # The last part of the target may overlap the previous one. The arrays below are [parts, window_bytes].
    target_offsets = np.minimum(np.arange(0, target_stride, window_bytes), target_stride - window_bytes)
    target_bytes = target_offsets[:, None] + np.arange(window_bytes)
    offsets = byte_offsets[target_bytes]
    sources = byte_sources[target_bytes]
    addresses = np.array([source.memory.get_view().ctypes.data for source in period.sources])
    strides = np.array([source.size * element_bytes for source in period.sources])
    is_missing = np.ones(offsets.shape, bool)
    rounds = []  # each adds a window to every part that still lacks a byte
    while (parts := np.flatnonzero(is_missing.any(axis=1))).size:
        source_indices = sources[parts, is_missing[parts].argmax(axis=1)]
        is_candidate = is_missing[parts] & (sources[parts] == source_indices[:, None])
        first_offsets = np.where(is_candidate, offsets[parts], MAX_ITEM_BYTES).min(axis=1)
        indices = offsets[parts] - first_offsets[:, None]
        is_supplied = is_candidate & (indices < window_bytes)
        is_missing[parts] &= ~is_supplied
        windows = np.zeros(len(parts), _WINDOW_DTYPE)
        windows["indices"] = np.where(is_supplied, indices, 0)
        windows["mask"] = np.where(is_supplied, 255, 0)
        windows["source"] = addresses[source_indices] + first_offsets
        windows["source_stride"] = strides[source_indices]
        windows["target_offset"] = target_offsets[parts]
        rounds.append(windows)
    windows = np.concatenate(rounds)
    if len(windows) > element_count * _MAX_WINDOWS_PER_ELEMENT:
        return None
    windows = windows[np.argsort(windows["target_offset"])]
    windows["window_count"] = np.bincount(windows["target_offset"])[windows["target_offset"]]
    return ShuffleStep(
        extent=period.extent,
        target=period.target,
        target_stride=target_stride,
        windows=windows,
        window_count=len(windows),
        buffers=[source.memory for source in period.sources],
    )
