"""Finds repeated texts and files in a batch. Equal rows give equal bits, so each is scored only once."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column
from bigquant_spark.preprocessing.lazy_arrow import is_instance, pa

_SAMPLED_BYTE_COUNT = 6
_FINGERPRINT_MULTIPLIER = np.uint64(1_000_003)


def find_first_occurrences(columns: Sequence[Column]) -> np.ndarray | None:
    """The index of the first equal row for each row, or None if no row repeats.

    Only strings and bytes are compared. A row with a null or a value of another type equals no other row.
    """
    fingerprints = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        fingerprints = fingerprints * _FINGERPRINT_MULTIPLIER + _compute_fingerprints(column)
    _, groups, group_sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    first_occurrences = np.arange(len(fingerprints))
    first_indices: dict[tuple[Any, ...], int] = {}
    has_repeats = False
    for index in np.flatnonzero(group_sizes[groups] > 1).tolist():  # so most rows are never read in full
        row = [_get_comparable_value(column[index]) for column in columns]
        if all(value is not None for value in row):
            first_index = first_indices.setdefault(tuple(map(_compute_key, row)), index)
            if first_index != index:
                first_occurrences[index] = first_index
                has_repeats = True
    return first_occurrences if has_repeats else None


def take_rows(column: Column, indices: np.ndarray) -> Column:
    """The rows at the ascending `indices`. Arrow's `take` would concatenate all chunks of the column first."""
    if isinstance(column, list):
        return [column[index] for index in indices]
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return pa.concat_arrays([arrow.decode_array(column[run[0] : run[-1] + 1]) for run in runs])


def _compute_fingerprints(column: Column) -> np.ndarray:
    """A uint64 for each row, which is equal for equal rows.

    Arrow's `dictionary_encode` would copy all the distinct values, and import `pyarrow.compute` in every worker.
    """
    if isinstance(column, list) or column.type not in _list_offset_types():
        values = map(_get_comparable_value, column)
        return np.fromiter((0 if value is None else len(value) for value in values), np.uint64, len(column))
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return np.concatenate([_sample_bytes(chunk) for chunk in chunks if len(chunk)])


def _list_offset_types() -> list[pa.DataType]:
    return [pa.string(), pa.binary(), pa.large_string(), pa.large_binary()]


def _sample_bytes(array: pa.Array) -> np.ndarray:
    """Combines the size of each value with some evenly spaced bytes of it."""
    _, offset_buffer, data_buffer = array.buffers()
    dtype = np.dtype(np.int64 if array.type in (pa.large_string(), pa.large_binary()) else np.int32)
    offsets = np.frombuffer(offset_buffer, dtype, len(array) + 1, array.offset * dtype.itemsize)
    sizes = np.diff(offsets).astype(np.int64)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    fingerprints = sizes.astype(np.uint64)
    rows = np.flatnonzero(sizes)
    for index in range(1, _SAMPLED_BYTE_COUNT + 1):
        positions = offsets[rows] + (sizes[rows] - 1) * index // _SAMPLED_BYTE_COUNT
        fingerprints[rows] = fingerprints[rows] * _FINGERPRINT_MULTIPLIER + data[positions]
    return fingerprints


def _get_comparable_value(cell: Any) -> Any:
    """A string, bytes or a zero-copy buffer, or None if the cell cannot be compared."""
    if type(cell) in (str, bytes):
        return cell
    if not is_instance(cell, "pyarrow", "Scalar"):
        return None
    scalar = cell.value if isinstance(cell, pa.DictionaryScalar) else cell
    return scalar.as_buffer() if isinstance(scalar, pa.BinaryScalar) else None


def _compute_key(value: Any) -> str | bytes:
    """A digest stands for a buffer, which would otherwise be copied."""
    return value if isinstance(value, str) else hashlib.sha256(value).digest()
