"""Writes one task's rows to files of bounded size, in bounded memory."""

import itertools
import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from bigquant_spark.errors import BigQuantError
from bigquant_spark.spark.job.writing.file_format import FileFormat
from bigquant_spark.storage import create_file, get_file_info, start_writeback

_MAX_FILE_BYTES = 512 << 20
_MAX_BUFFERED_BYTES = 32 << 20  # of all partitions, and so also the maximum size of a row group
_ARRAY_OVERHEAD_BYTES = 512
_MAX_OPEN_FILES = 64


class StagedFile(NamedTuple):
    path: str  # relative to the checkpoint's data directory
    size: int
    rows: int


@dataclass(frozen=True)
class Destination:
    """Where and how the tasks of a run write.

    Attributes:
        data_location: The checkpoint's data directory.
        lock_location: The run's lock file.
        file_format: The format of the data files.
    """

    data_location: str
    lock_location: str
    file_format: FileFormat

    def create_file(self, location: str) -> pa.NativeFile:
        """Fails in a task that has outlived its run, which would otherwise re-create a deleted checkpoint."""
        if not get_file_info(self.lock_location).is_file:
            raise BigQuantError(
                f"The lock file {self.lock_location} is missing, so this task writes nothing."
            )
        return create_file(location)


class _OpenFile:
    def __init__(self, destination: Destination, path: str) -> None:
        file_format = destination.file_format
        self._path = path
        self.row_count = 0
        self._location = f"{destination.data_location}/{path}"
        self.stream = destination.create_file(self._location)
        self._writer = pq.ParquetWriter(self.stream, file_format.schema, **file_format.writer_options)
        self._writer.add_key_value_metadata(file_format.metadata)

    def write_table(self, table: pa.Table) -> None:
        self._writer.write_table(table)
        self.row_count += len(table)
        start_writeback(self._location)

    def close(self) -> StagedFile:
        with self.stream:
            self._writer.close()
            return StagedFile(self._path, self.stream.tell(), self.row_count)


class FileWriter:
    """A context manager, after which `files` lists what it wrote.

    The file names are unique to this instance, so a retried or speculative task never touches another's files.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        attempt_id = secrets.token_hex(8)
        self._names = (f"part-{attempt_id}-{index}.parquet" for index in itertools.count())
        self._buffers: dict[str, list[pa.RecordBatch]] = defaultdict(list)
        self._buffer_sizes: Counter[str] = Counter()
        self._buffered_bytes = 0
        self._open_files: dict[str, _OpenFile] = {}  # by directory, from the least recently used
        self.files: list[StagedFile] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *exception: object) -> None:
        for directory in [] if exception_type else list(self._buffers):
            self._flush_buffer(directory)
        for directory in list(self._open_files):
            self._close_file(directory)

    def write_batch(self, directory: str, batch: pa.RecordBatch) -> None:
        """`directory` is empty, or ends with a slash."""
        size = batch.nbytes + _ARRAY_OVERHEAD_BYTES * batch.num_columns
        self._buffers[directory].append(batch)
        self._buffer_sizes[directory] += size
        self._buffered_bytes += size
        while self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._flush_buffer(self._buffer_sizes.most_common(1)[0][0])

    def write_empty_file(self) -> None:
        self._open_file("")

    def _flush_buffer(self, directory: str) -> None:
        table = pa.Table.from_batches(self._buffers.pop(directory))
        self._buffered_bytes -= self._buffer_sizes.pop(directory)
        max_rows = self._destination.file_format.max_rows
        while len(table):
            file = self._open_file(directory)
            row_count = min(len(table), max_rows - file.row_count) if max_rows else len(table)
            file.write_table(table[:row_count])
            table = table[row_count:]
            if file.row_count == max_rows or file.stream.tell() > _MAX_FILE_BYTES - _MAX_BUFFERED_BYTES:
                self._close_file(directory)

    def _open_file(self, directory: str) -> _OpenFile:
        file = self._open_files.pop(directory, None)
        if len(self._open_files) == _MAX_OPEN_FILES:
            self._close_file(next(iter(self._open_files)))
        self._open_files[directory] = file or _OpenFile(self._destination, directory + next(self._names))
        return self._open_files[directory]

    def _close_file(self, directory: str) -> None:
        self.files.append(self._open_files.pop(directory).close())
