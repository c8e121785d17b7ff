"""A seeded 64-bit hash of each row's values. It depends on neither the row's position nor the other rows."""

import functools
import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from bigquant_spark.preprocessing import arrow

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = (30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB))
_BLOCK_BYTES = 120 << 10  # the temporary array then stays in the L2 cache, and malloc does not map it


def hash_tensors(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """`arrays` have equally many rows on their first axes."""
    return _combine_hashes(_hash_words(_view_words(array)) for array in arrays)


def hash_tensors_coarsely(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """As `hash_tensors`, in one pass. Rows that differ only in the high bits of their words often collide."""
    return _combine_hashes(
        np.einsum("ij,j->i", words, _create_keys(words.shape[1])) for words in map(_view_words, arrays)
    )


def hash_columns(columns: Iterable[pa.Array]) -> np.ndarray:
    return _combine_hashes(map(_hash_column, columns))


def _combine_hashes(hashes: Iterable[np.ndarray]) -> np.ndarray:
    return functools.reduce(
        lambda state, values: _mix_bits(state + values + _GOLDEN_RATIO), hashes, np.zeros(1, "u8")
    )


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64."""
    for shift, multiplier in _MIXING_ROUNDS:
        values = values ^ (values >> shift)
        values *= multiplier
    return values ^ (values >> 31)


def _view_words(array: np.ndarray) -> np.ndarray:
    """A matrix with the bytes of each row as 64-bit words, padded with zeros."""
    row_bytes = np.ascontiguousarray(array.reshape(len(array), -1)).view(np.uint8)
    if padding := -row_bytes.shape[1] % 8:
        row_bytes = np.pad(row_bytes, ((0, 0), (0, padding)))
    return row_bytes.view(np.uint64)


def _hash_words(words: np.ndarray) -> np.ndarray:
    """The dot product of each row with odd pseudorandom keys, modulo 2**64."""
    keys = _create_keys(words.shape[1])
    hashes = np.empty(len(words), np.uint64)
    block_row_count = max(1, _BLOCK_BYTES // max(1, keys.nbytes))
    for start in range(0, len(words), block_row_count):
        block = words[start : start + block_row_count]
        # A product discards the key's high bits if the word's low bits are zero, as they are in 1.0.
        folded = block >> 32
        folded ^= block
        np.einsum("ij,j->i", folded, keys, out=hashes[start : start + block_row_count])
    return hashes


@functools.lru_cache(16)
def _create_keys(count: int) -> np.ndarray:
    return _mix_bits(np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_RATIO) | 1


def _hash_column(column: pa.Array) -> np.ndarray:
    column = arrow.decode_array(column)
    if column.null_count == len(column):
        return np.zeros(len(column), np.uint64)
    if arrow.is_list(column.type):
        hashes = _hash_lists(column)
    elif pa.types.is_struct(column.type):
        hashes = hash_columns(column.flatten())
    elif arrow.is_number(column.type) and not pa.types.is_decimal(column.type):
        hashes = arrow.view_numbers(column).astype(np.float64).view(np.uint64)
    else:  # a text or a file, which takes far longer to score than to hash
        hashes = np.fromiter(map(_hash_value, column.to_pylist()), np.uint64, len(column))
    return np.where(arrow.get_null_mask(column), 0, hashes) if column.null_count else hashes


def _hash_lists(column: pa.Array) -> np.ndarray:
    offsets = np.append(0, np.cumsum(lengths := arrow.get_list_lengths(column)))
    elements = _hash_column(arrow.get_list_elements(column))
    positions = np.arange(1, len(elements) + 1) - np.repeat(offsets[:-1], lengths)
    terms = _mix_bits(elements + positions.astype(np.uint64) * _GOLDEN_RATIO)
    return np.diff(np.cumulative_sum(terms, include_initial=True)[offsets])


def _hash_value(value: object) -> int:
    content = value if isinstance(value, bytes) else str(value).encode()
    return zlib.crc32(content) | zlib.adler32(content) << 32
