"""Parses the page headers of a column chunk, which pyarrow does not expose."""

import io
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# A header holds statistics of any length, so a longer read follows one that was too short.
_HEADER_READ_SIZES = 1 << 10, 64 << 10, 16 << 20
_CHECKSUM_BLOCK_BYTES = 1 << 20


class PageType(IntEnum):
    DATA = 0
    INDEX = 1
    DICTIONARY = 2
    DATA_V2 = 3


# The field of parquet.thrift's PageHeader that holds each type's own header.
_TYPE_HEADER_FIELDS = {PageType.DATA: 5, PageType.DICTIONARY: 7, PageType.DATA_V2: 8}


@dataclass(frozen=True)
class Page:
    type: PageType
    header_offset: int
    offset: int
    compressed_size: int
    uncompressed_size: int
    checksum: int | None
    value_count: int
    encoding: int
    # A version 2 data page has its levels first, never compressed.
    level_bytes: int
    is_compressed: bool

    @property
    def is_empty_data_page(self) -> bool:
        return self.type != PageType.DICTIONARY and not self.value_count


def read_pages(source: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> Iterator[Page]:
    """The chunk's dictionary page and data pages, in order."""
    offset = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    remaining_values = chunk.num_values
    while remaining_values > 0:
        page = _read_page_header(source, offset)
        offset = page.offset + page.compressed_size
        if page.type in (PageType.DATA, PageType.DATA_V2):
            remaining_values -= page.value_count
        if page.type != PageType.INDEX:
            yield page


def _read_page_header(source: pa.NativeFile, offset: int) -> Page:
    for read_size in _HEADER_READ_SIZES:
        stream = io.BytesIO(source.read_at(read_size, offset))
        try:
            fields = _read_thrift_struct(stream)
            return _create_page(fields, offset, offset + stream.tell())
        except EOFError:
            continue
        except KeyError, TypeError, ValueError, RecursionError:
            break
    raise ValueError(f"the page header at byte {offset} is corrupt")


def _create_page(fields: dict[int, Any], header_offset: int, offset: int) -> Page:
    """`fields` is a PageHeader struct, keyed by the field ids of parquet.thrift."""
    page_type = PageType(fields[1])
    uncompressed_size = fields[2]
    compressed_size = fields[3]
    checksum = fields[4] & 0xFFFFFFFF if 4 in fields else None
    header = {1: 0, 2: 0} if page_type == PageType.INDEX else fields[_TYPE_HEADER_FIELDS[page_type]]
    value_count = header[1]
    if page_type == PageType.DATA_V2:
        encoding = header[4]
        level_bytes = header[5] + header[6]  # definition levels and repetition levels
        is_compressed = bool(header.get(7, True))
    else:
        encoding = header[2]
        level_bytes = 0
        is_compressed = True
    if min(uncompressed_size, compressed_size, value_count, level_bytes) < 0:
        raise ValueError("negative size")
    return Page(
        page_type,
        header_offset,
        offset,
        compressed_size,
        uncompressed_size,
        checksum,
        value_count,
        encoding,
        level_bytes,
        is_compressed,
    )


def _read_thrift_struct(stream: io.BytesIO) -> dict[int, Any]:
    """Thrift's compact protocol, for the types in a page header. Binary fields are skipped."""
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := _read_byte(stream):
        id_delta, field_type = divmod(field_header, 16)
        field_id = field_id + id_delta if id_delta else _read_zigzag(stream)
        match field_type:
            case 1 | 2:  # true, false
                fields[field_id] = field_type == 1
            case 4 | 5 | 6:  # i16, i32, i64
                fields[field_id] = _read_zigzag(stream)
            case 8:  # binary
                stream.seek(read_varint(stream), io.SEEK_CUR)
            case 12:  # struct
                fields[field_id] = _read_thrift_struct(stream)
            case _:
                raise ValueError(f"unexpected Thrift type {field_type}")
    return fields


def _read_byte(stream: io.BytesIO) -> int:
    if not (byte := stream.read(1)):
        raise EOFError("a page is truncated")
    return byte[0]


def read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _read_byte(stream)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is longer than 10 bytes")


def _read_zigzag(stream: io.BytesIO) -> int:
    value = read_varint(stream)
    return (value >> 1) ^ -(value & 1)


def verify_checksum(source: pa.NativeFile, page: Page) -> None:
    if page.checksum is None:
        return
    checksum = 0
    end = page.offset + page.compressed_size
    for offset in range(page.offset, end, _CHECKSUM_BLOCK_BYTES):
        checksum = zlib.crc32(source.read_at(min(_CHECKSUM_BLOCK_BYTES, end - offset), offset), checksum)
    if checksum != page.checksum:
        raise ValueError(f"CRC checksum verification failed for the page at byte {page.header_offset}")


class PageMaskingFile(io.RawIOBase):
    """A view of `source` in which `pages` are index pages, which every Parquet reader skips."""

    def __init__(self, source: pa.NativeFile, pages: Collection[Page]) -> None:
        self._source = source
        # A header begins with a byte that introduces its type field, then the zigzag-encoded type.
        self._type_offsets = [page.header_offset + 1 for page in pages]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._source.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        start = self._source.tell()
        data = bytearray(self._source.read(None if size < 0 else size))
        for offset in self._type_offsets:
            if start <= offset < start + len(data):
                data[offset - start] = PageType.INDEX << 1
        return bytes(data)
