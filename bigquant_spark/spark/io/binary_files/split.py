"""The input split that reads whole files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bigquant_spark.preprocessing import ErrorCause, arrow
from bigquant_spark.spark.io.binary_arrays import create_binary_array
from bigquant_spark.spark.io.splits import SplitBatch
from bigquant_spark.storage import open_file

_BATCH_BYTES = 8 << 20
_MAX_BATCH_FILES = 8
_MAX_FILE_BYTES = 1 << 30


class BinaryFile(NamedTuple):
    path: str  # the Hadoop URI, for the output
    location: str  # for pyarrow
    size: int


@dataclass(frozen=True)
class BinaryFileSplit:
    files: Sequence[BinaryFile]

    @property
    def row_count(self) -> int:
        return len(self.files)

    @property
    def estimated_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def read_batches(self, names: Sequence[str], max_rows: int) -> Iterator[SplitBatch]:
        max_rows = min(max_rows, _MAX_BATCH_FILES)
        batch_files: list[BinaryFile] = []
        for file in self.files:
            batch_files.append(file)
            if len(batch_files) == max_rows or sum(file.size for file in batch_files) >= _BATCH_BYTES:
                yield _read_files(batch_files)
                batch_files = []
        if batch_files:
            yield _read_files(batch_files)


def _read_files(files: Sequence[BinaryFile]) -> SplitBatch:
    contents: list[bytes | None] = [None] * len(files)
    errors = {}
    for row, file in enumerate(files):
        if file.size > _MAX_FILE_BYTES:
            errors[row] = ErrorCause.IMAGE_TOO_LARGE.format_error(f"the file has {file.size} bytes")
            continue
        try:
            with open_file(file.location) as source:
                contents[row] = source.read()
        except (
            FileNotFoundError,
            PermissionError,
        ) as error:  # others may be transient, so Spark retries them
            errors[row] = ErrorCause.UNREADABLE_FILE.format_error(type(error).__name__)
    paths = arrow.build_string_array({row: file.path for row, file in enumerate(files)}, len(files))
    return SplitBatch({"path": paths, "content": create_binary_array(contents)}, errors)
