"""Reads byte ranges of a compressed page without holding the whole page in memory."""

import bisect
import io
from collections.abc import Callable

import pyarrow as pa

from bigquant_spark.spark.io.parquet.pages import read_varint

CODECS = "UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "BROTLI"

# Takes a size and an offset into the decompressed bytes, as `pa.NativeFile.read_at` does.
ReadAt = Callable[[int, int], bytes]

_MAX_BUFFERED_BYTES = 16 << 20
_BLOCK_BYTES = 1 << 20
# Snappy's encoders compress each 64 KiB of input independently.
_SNAPPY_FRAGMENT_BYTES = 64 << 10
_SNAPPY_MAX_TAG_BYTES = 5


def open_compressed(source: pa.NativeFile, extent: range, codec: str, uncompressed_size: int) -> ReadAt:
    """`extent` is the compressed bytes' position in `source`."""

    def read_stored(size: int, offset: int) -> bytes:
        return source.read_at(max(0, min(size, len(extent) - offset)), extent.start + offset)

    if codec == "UNCOMPRESSED" or not extent:
        return read_stored
    if uncompressed_size <= _MAX_BUFFERED_BYTES:
        return pa.BufferReader(pa.decompress(read_stored(len(extent), 0), uncompressed_size, codec)).read_at
    if codec == "SNAPPY":
        return _SnappyReader(read_stored, len(extent)).read_at
    return _StreamReader(
        lambda: pa.CompressedInputStream(source.get_stream(extent.start, len(extent)), codec)
    ).read_at


class _StreamReader:
    """For codecs that pyarrow can stream. A backward seek restarts the stream."""

    def __init__(self, open_stream: Callable[[], pa.NativeFile]) -> None:
        self._open_stream = open_stream
        self._stream = open_stream()
        self._position = 0

    def read_at(self, size: int, offset: int) -> bytes:
        if offset < self._position:
            self._stream = self._open_stream()
            self._position = 0
        for position in range(self._position, offset, _BLOCK_BYTES):
            self._stream.read(min(_BLOCK_BYTES, offset - position))
        self._position = offset + size
        return self._stream.read(size)


class _SnappyReader:
    """Snappy has no streaming API, so this splits a page into blocks that pyarrow decompresses one by one."""

    def __init__(self, read_stored: ReadAt, compressed_size: int) -> None:
        self._read_stored = read_stored
        self._compressed_size = compressed_size
        preamble = io.BytesIO(read_stored(_SNAPPY_MAX_TAG_BYTES, 0))
        self._size = read_varint(preamble)
        # The boundaries of the blocks indexed so far.
        self._input_offsets = [preamble.tell()]
        self._output_offsets = [0]
        self._block_offset = 0
        self._block = memoryview(b"")

    def read_at(self, size: int, offset: int) -> bytes:
        parts = []
        end = min(offset + size, self._size)
        while offset < end:
            if not 0 <= offset - self._block_offset < len(self._block):
                self._load_block(offset)
            parts.append(self._block[offset - self._block_offset : end - self._block_offset])
            offset += len(parts[-1])
        return b"".join(parts)

    def _load_block(self, offset: int) -> None:
        while self._output_offsets[-1] <= offset:
            self._index_next_block()
        index = bisect.bisect_right(self._output_offsets, offset) - 1
        input_start, input_end = self._input_offsets[index : index + 2]
        output_start, output_end = self._output_offsets[index : index + 2]
        size = output_end - output_start
        compressed = _encode_varint(size) + self._read_stored(input_end - input_start, input_start)
        try:
            block = pa.decompress(compressed, size, "snappy")
        except (
            OSError
        ):  # the format allows a copy from an earlier fragment, and then only the whole page decodes
            output_start = 0
            block = pa.decompress(self._read_stored(self._compressed_size, 0), self._size, "snappy")
        self._block_offset = output_start
        self._block = memoryview(block)

    def _index_next_block(self) -> None:
        """Skips from tag to tag, up to the first fragment boundary past `_BLOCK_BYTES` of output."""
        input_offset, output_offset = self._input_offsets[-1], self._output_offsets[-1]
        min_output_end = output_offset + _BLOCK_BYTES
        window = b""
        index = 0
        window_end = 0
        while output_offset < min_output_end or output_offset % _SNAPPY_FRAGMENT_BYTES:
            if index >= window_end:
                input_offset += index
                index = 0
                if input_offset >= self._compressed_size:
                    if output_offset != self._size:
                        raise ValueError("a Snappy page is corrupt")
                    break
                window = self._read_stored(_BLOCK_BYTES + _SNAPPY_MAX_TAG_BYTES, input_offset)
                window_end = min(len(window), _BLOCK_BYTES)
                if not window_end:
                    raise EOFError("a page is truncated")
            tag = window[index]
            tag_type = tag & 3
            length = (tag >> 2) + 1
            if tag_type == 1:  # a short copy with a 1-byte offset
                length = (tag >> 2 & 7) + 4
                index += 2
            elif tag_type:  # a copy with a 2-byte or 4-byte offset
                index += 3 if tag_type == 2 else 5
            elif length <= 60:  # a literal
                index += 1 + length
            else:  # a literal whose length follows in 1 to 4 bytes
                data_index = index + length - 59
                length = int.from_bytes(window[index + 1 : data_index], "little") + 1
                index = data_index + length
            output_offset += length
        if output_offset > self._size:
            raise ValueError("a Snappy page is corrupt")
        self._input_offsets.append(input_offset + index)
        self._output_offsets.append(output_offset)


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
