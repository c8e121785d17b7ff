"""Opens a Parquet file, and identifies its version by a hash of its footer."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from bigquant_spark.errors import InputError

# What pyarrow and this package raise for a file that is unreadable or corrupt.
READ_ERRORS = OSError, EOFError, ValueError, pa.ArrowException

_MAGIC = b"PAR1"
_ENCRYPTED_MAGIC = b"PARE"
_TRAILER_BYTES = 8  # the footer's length, then the magic
_SPECULATIVE_READ_BYTES = 64 << 10
_SIGNATURE_BYTES = 28  # the AES-GCM nonce and tag after the plaintext footer of an encrypted file


@dataclass(frozen=True)
class Footer:
    metadata: pq.FileMetaData
    digest: bytes


def read_footer(source: pa.NativeFile) -> Footer:
    """Raises ValueError for an encrypted file, whose column metadata would abort the process in pyarrow."""
    file_size = source.size()
    tail_size = min(file_size, _SPECULATIVE_READ_BYTES)
    tail = source.read_at(tail_size, file_size - tail_size)
    if tail.endswith(_ENCRYPTED_MAGIC):
        raise ValueError("its footer is encrypted")
    footer_size = int.from_bytes(tail[-_TRAILER_BYTES : -len(_MAGIC)], "little") + _TRAILER_BYTES
    if not tail.endswith(_MAGIC) or footer_size > file_size:
        raise ValueError("it does not end with a Parquet footer")
    if footer_size > tail_size:
        tail = source.read_at(footer_size, file_size - footer_size)
    return _parse_footer(tail[-footer_size:])


@functools.lru_cache(1)  # a task opens a file once for each row group
def _parse_footer(serialized: bytes) -> Footer:
    metadata = pq.read_metadata(pa.BufferReader(serialized))
    if len(serialized) - _TRAILER_BYTES - metadata.serialized_size >= _SIGNATURE_BYTES:
        raise ValueError("it has encrypted columns")
    return Footer(metadata, hashlib.sha256(serialized).digest()[:16])


def create_reader(source: pa.NativeFile, footer: Footer) -> pq.ParquetFile:
    # Streamed through a buffer: by default a row group's whole column is read first, however large it is.
    return pq.ParquetFile(
        source,
        metadata=footer.metadata,
        pre_buffer=False,
        buffer_size=1 << 20,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


@contextlib.contextmanager
def name_file_in_errors(location: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        # One line, since a job reports the last line of a worker's traceback.
        raise InputError(f"Cannot read {location}: {' '.join(str(error).split())}") from error
