"""Streams a column of large binary values, such as images, one value at a time.

pyarrow holds up to three copies of a page, and by default a page has 1,024 values, or 100 if Spark wrote it.
"""

import io
import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigquant_spark.spark.io.parquet.decompression import CODECS, ReadAt, open_compressed
from bigquant_spark.spark.io.parquet.pages import Page, PageType, read_pages, read_varint, verify_checksum

_MIN_LARGE_VALUE_BYTES = 16 << 10
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
_PLAIN_ENCODING = 0
_LENGTH_BYTES = 4


def estimate_decoded_bytes(
    source: pa.NativeFile, column: pq.ColumnSchema, chunk: pq.ColumnChunkMetaData
) -> int:
    """The chunk's size in memory, where a dictionary entry is repeated in each row that refers to it."""
    size = max(chunk.total_uncompressed_size, _LENGTH_BYTES * chunk.num_values)
    if _is_binary(column) and chunk.total_uncompressed_size >= _MIN_LARGE_VALUE_BYTES:
        page = next(read_pages(source, chunk), None)
        if page and page.type == PageType.DICTIONARY and page.value_count:
            return max(size, page.uncompressed_size // page.value_count * chunk.num_values)
    return size


def should_stream(source: pa.NativeFile, column: pq.ColumnSchema, chunk: pq.ColumnChunkMetaData) -> bool:
    # A deprecated encoding. Spark also lists it, beside RLE, for levels that it does not store.
    has_bit_packed_levels = (
        column.max_definition_level and "BIT_PACKED" in chunk.encodings and "RLE" not in chunk.encodings
    )
    return (
        _is_binary(column)
        and not column.max_repetition_level
        and chunk.compression in CODECS
        and _ENCODINGS.issuperset(chunk.encodings)
        and not has_bit_packed_levels
        and estimate_decoded_bytes(source, column, chunk) >= _MIN_LARGE_VALUE_BYTES * chunk.num_values
    )


def _is_binary(column: pq.ColumnSchema) -> bool:
    return column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"


def stream_values(
    source: pa.NativeFile, column: pq.ColumnSchema, chunk: pq.ColumnChunkMetaData, first_row: int
) -> Iterator[bytes | None]:
    """The value of each row from `first_row` on. Earlier data pages are not read."""
    dictionary_page = None
    dictionary = None
    for page in read_pages(source, chunk):
        if page.type == PageType.DICTIONARY:
            dictionary_page = page
            continue
        if first_row >= page.value_count:
            first_row -= page.value_count
            continue
        read_at = _open_page(source, page, chunk.compression)
        validity, offset = _read_validity(source, page, read_at, column.max_definition_level)
        valid_count = validity.count(True)
        if page.encoding == _PLAIN_ENCODING or not valid_count:
            values = _PlainValues(read_at, offset, valid_count)
            indices = list(range(valid_count))
        elif dictionary_page:
            if dictionary is None:
                read_dictionary = _open_page(source, dictionary_page, chunk.compression)
                dictionary = _PlainValues(read_dictionary, 0, dictionary_page.value_count)
            values = dictionary
            encoded = _read_exactly(read_at, page.uncompressed_size - page.level_bytes - offset, offset)
            indices = _decode_hybrid(encoded[1:], int.from_bytes(encoded[:1]), valid_count)
        else:
            raise ValueError(f"column {column.path!r} has no dictionary page")
        remaining_indices = itertools.islice(indices, validity[:first_row].count(True), None)
        for has_value in validity[first_row:]:
            yield values.read_value(next(remaining_indices)) if has_value else None
        first_row = 0


def _open_page(source: pa.NativeFile, page: Page, codec: str) -> ReadAt:
    verify_checksum(source, page)
    extent = range(page.offset + page.level_bytes, page.offset + page.compressed_size)
    codec = codec if page.is_compressed else "UNCOMPRESSED"
    return open_compressed(source, extent, codec, page.uncompressed_size - page.level_bytes)


def _read_validity(
    source: pa.NativeFile, page: Page, read_at: ReadAt, max_level: int
) -> tuple[list[bool], int]:
    """Whether each row has a value, and the offset for `read_at` at which the values begin."""
    if not max_level:
        return [True] * page.value_count, 0
    if page.type == PageType.DATA_V2:
        encoded = source.read_at(page.level_bytes, page.offset)
        offset = 0
    else:
        encoded = _read_exactly(read_at, _read_length(read_at, 0), _LENGTH_BYTES)
        offset = _LENGTH_BYTES + len(encoded)
    levels = _decode_hybrid(encoded, max_level.bit_length(), page.value_count)
    return [level == max_level for level in levels], offset


def _decode_hybrid(encoded: bytes, bit_width: int, count: int) -> list[int]:
    """Parquet's hybrid of run-length encoding and bit packing."""
    stream = io.BytesIO(encoded)
    values: list[int] = []
    while (remaining := count - len(values)) > 0:
        run_length, is_packed = divmod(read_varint(stream), 2)
        if is_packed:  # in groups of 8 values
            packed = np.frombuffer(stream.read(run_length * bit_width), np.uint8)
            run_length = min(8 * run_length, remaining)
            bits = np.unpackbits(packed, bitorder="little")[: run_length * bit_width]
            values += (bits.reshape(run_length, bit_width) @ (1 << np.arange(bit_width))).tolist()
        else:
            value = int.from_bytes(stream.read(math.ceil(bit_width / 8)), "little")
            values += [value] * min(run_length, remaining)
    return values


class _PlainValues:
    """Random access to `count` length-prefixed values that begin at `offset`."""

    def __init__(self, read_at: ReadAt, offset: int, count: int) -> None:
        self._read_at = read_at
        self._offsets = [offset]
        self._count = count
        self._last_index = -1
        self._last_value = b""

    def read_value(self, index: int) -> bytes:
        if index >= self._count:
            raise ValueError(f"index {index} is outside a dictionary of {self._count} values")
        if index != self._last_index:
            offsets = self._offsets
            while len(offsets) <= index + 1:
                offsets.append(offsets[-1] + _LENGTH_BYTES + _read_length(self._read_at, offsets[-1]))
            start = offsets[index] + _LENGTH_BYTES
            self._last_value = _read_exactly(self._read_at, offsets[index + 1] - start, start)
            self._last_index = index
        return self._last_value


def _read_length(read_at: ReadAt, offset: int) -> int:
    return int.from_bytes(_read_exactly(read_at, _LENGTH_BYTES, offset), "little")


def _read_exactly(read_at: ReadAt, size: int, offset: int) -> bytes:
    if len(data := read_at(size, offset)) != size:
        raise EOFError("a page is truncated")
    return data
