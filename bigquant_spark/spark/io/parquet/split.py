"""The input split of a Parquet file, and the division of row groups among tasks."""

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.parquet.file import name_file_in_errors, read_footer
from bigquant_spark.spark.io.parquet.row_group import Batch, RowGroupReader
from bigquant_spark.spark.io.splits import InputRange, InputSplit, SplitBatch
from bigquant_spark.storage import open_file

_BATCH_BYTES = 2 << 20
# A task boundary moves to a row group boundary that is within this fraction of a task's rows.
_MAX_BOUNDARY_SHIFT = 0.02


@dataclass(frozen=True)
class ParquetSource:
    """A Parquet file as it was when the scan was planned."""

    location: str
    footer_digest: bytes
    partition_values: dict[str, str | None]
    missing_columns: dict[str, pa.DataType]  # stored only in other files, and null in this one
    ignore_if_deleted: bool = False
    path: str = ""  # the Hadoop URI


@dataclass(frozen=True)
class RowGroupSplit:
    """A range of rows within one row group."""

    file: ParquetSource
    row_group_index: int
    rows: range
    row_bytes: int
    first_row: int = 0  # the index in the file of the row group's first row

    @property
    def file_rows(self) -> range:
        """`rows` as indices in the file."""
        return range(self.first_row + self.rows.start, self.first_row + self.rows.stop)

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @property
    def estimated_bytes(self) -> int:
        return len(self.rows) * self.row_bytes

    def slice_rows(self, start: int, stop: int) -> RowGroupSplit:
        return dataclasses.replace(self, rows=self.rows[start:stop])

    def read_batches(self, names: Sequence[str], max_rows: int) -> Iterator[SplitBatch]:
        return (SplitBatch(columns, {}) for _, columns in self.read_columns(names, max_rows))

    def read_columns(self, names: Sequence[str], max_rows: int) -> Iterator[Batch]:
        file = self.file
        stored_names = [name for name in names if name not in file.partition_values]
        batch_size = max(1, min(max_rows, _BATCH_BYTES // self.row_bytes, self.rows.stop))
        with name_file_in_errors(file.location):
            try:
                source = open_file(file.location)
            except FileNotFoundError:
                if file.ignore_if_deleted:
                    return
                raise
            with source:
                footer = read_footer(source)
                if footer.digest != file.footer_digest:
                    raise ValueError("the file was replaced after the scan was planned")
                reader = RowGroupReader(source, footer, self.row_group_index, stored_names)
                for row_count, columns in reader.read_batches(self.rows, batch_size):
                    for name, value in file.partition_values.items():
                        columns[name] = repeat_string(value, row_count)
                    for name, data_type in file.missing_columns.items():
                        columns[name] = pa.nulls(row_count, data_type)
                    yield row_count, columns


def repeat_string(value: str | None, count: int) -> pa.Array:
    """Avoids `pa.scalar`, which imports pandas."""
    return pa.repeat(arrow.build_string_array({} if value is None else {0: value}, 1)[0], count)


def subtract_ranges(row_groups: Sequence[RowGroupSplit], ranges: Sequence[InputRange]) -> list[RowGroupSplit]:
    """The parts of the whole `row_groups` that are outside `ranges`. Both must be disjoint."""
    ranges_by_path = defaultdict(list)
    for input_range in sorted(ranges):
        ranges_by_path[input_range.file.path].append(input_range)
    splits = []
    for row_group in row_groups:
        file_ranges = ranges_by_path[row_group.file.path]
        offset, stop = row_group.file_rows.start, row_group.file_rows.stop
        first_index = bisect.bisect_right(file_ranges, offset, key=lambda other: other.stop)
        stop_index = bisect.bisect_left(file_ranges, stop, key=lambda other: other.start)
        start = 0
        for input_range in file_ranges[first_index:stop_index]:
            splits.append(row_group.slice_rows(start, max(0, input_range.start - offset)))
            start = input_range.stop - offset
        splits.append(row_group.slice_rows(start, row_group.row_count))
    return [split for split in splits if split.row_count]


class DivisibleSplit(InputSplit, Protocol):
    def slice_rows(self, start: int, stop: int) -> Self: ...


def split_row_groups[S: DivisibleSplit](row_groups: Sequence[S], task_count: int) -> list[list[S]]:
    """Divides the rows into at most `task_count` contiguous ranges of nearly equal size.

    A task that starts inside a row group must decode the rows before its own, so row group boundaries are preferred.
    """
    offsets = np.cumsum([0, *(row_group.row_count for row_group in row_groups)])
    row_count = int(offsets[-1])
    max_shift = _MAX_BOUNDARY_SHIFT * row_count / task_count
    boundaries = {0, row_count}
    for task_index in range(1, task_count):
        target = row_count * task_index // task_count
        next_index = np.searchsorted(offsets, target)
        neighbors = offsets[max(0, next_index - 1) : next_index + 1]
        nearest = int(neighbors[np.argmin(np.abs(neighbors - target))])
        boundaries.add(nearest if abs(nearest - target) <= max_shift else target)
    tasks = []
    for start, stop in itertools.pairwise(sorted(boundaries)):
        indices = range(np.searchsorted(offsets, start, "right") - 1, np.searchsorted(offsets, stop))
        tasks.append(
            [row_groups[i].slice_rows(max(0, start - offsets[i]), stop - offsets[i]) for i in indices]
        )
    return tasks
