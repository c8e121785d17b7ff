"""The division of row groups among tasks."""

import itertools

import numpy as np

from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.io.parquet.split import (
    ParquetSource,
    RowGroupSplit,
    split_row_groups,
    subtract_ranges,
)
from bigquant_spark.spark.io.splits import InputRange


def test_split_row_groups_covers_each_row_once_in_balanced_tasks(rng):
    for _ in range(200):
        row_counts = rng.integers(1, 300, rng.integers(0, 9))
        task_count = rng.integers(1, 12)
        row_groups = [RowGroupSplit(None, index, range(count), 1) for index, count in enumerate(row_counts)]
        tasks = split_row_groups(row_groups, task_count)
        actual = [(split.row_group_index, row) for task in tasks for split in task for row in split.rows]
        assert actual == [(index, row) for index, count in enumerate(row_counts) for row in range(count)]
        max_task_rows = 1.05 * row_counts.sum() / task_count + 1
        assert all(sum(split.row_count for split in task) <= max_task_rows for task in tasks)


def test_subtract_ranges_leaves_exactly_the_other_rows(rng):
    file = InputFile("a", 1, 1)
    source = ParquetSource("a", b"", {}, {}, path="a")
    for _ in range(200):
        offsets = np.cumsum([0, *rng.integers(1, 20, 5)])
        row_groups = [RowGroupSplit(source, 0, range(b - a), 1, a) for a, b in itertools.pairwise(offsets)]
        bounds = np.unique(rng.integers(0, offsets[-1] + 1, 8))
        ranges = [InputRange(file, *pair) for pair in itertools.pairwise(bounds) if rng.random() < 0.6]
        finished_rows = {row for _, start, stop in ranges for row in range(start, stop)}
        actual = [row for split in subtract_ranges(row_groups, ranges) for row in split.file_rows]
        assert actual == [row for row in range(offsets[-1]) if row not in finished_rows]
