"""Plans the workers' scan of a Parquet dataset on the driver."""

import functools
import math
from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StringType, StructField

from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import select_model_inputs
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.io.parquet.metadata import has_temporal_type, summarize_file
from bigquant_spark.spark.io.parquet.partitions import PartitionValues, cast_partition_columns
from bigquant_spark.spark.io.parquet.row_filter import (
    FILE_FIELD,
    ROW_INDEX_FIELD,
    PositionedSplit,
    RowBitmaps,
    filter_row_groups,
)
from bigquant_spark.spark.io.parquet.scan import ParquetScan
from bigquant_spark.spark.io.parquet.split import (
    DivisibleSplit,
    ParquetSource,
    RowGroupSplit,
    split_row_groups,
    subtract_ranges,
)
from bigquant_spark.spark.io.paths import resolve_arrow_locations
from bigquant_spark.spark.io.split_scheduler import (
    SparkReaderRequired,
    TaskPlan,
    choose_task_count,
    create_split_reader,
    read_splits,
)
from bigquant_spark.spark.io.splits import InputRange, InputSplit, Task, TaskReader
from bigquant_spark.spark.request import ScoringRequest, is_disabled_type
from bigquant_spark.spark.session import count_task_slots, get_setting
from bigquant_spark.spark.tasks import create_task_indices, map_on_executors, sample_evenly

_MAX_TASK_BYTES = 1 << 30
_OPEN_COST_BYTES = 256 << 10  # limits the number of small files in a task
_MAX_SAMPLED_ROW_GROUPS = 64
# With these, Spark decides which rows of a corrupt file remain, or matches columns by id instead of by name.
_SPARK_READER_SETTINGS = ("spark.sql.files.ignoreCorruptFiles", "spark.sql.parquet.fieldId.read.enabled")
_CALENDAR_SETTINGS = ("datetimeRebaseModeInRead", "int96RebaseModeInRead", "int96TimestampConversion")


class ParquetDataset:
    """The row groups of the files of a scan.

    Args:
        scan: The result of `open_parquet`.
        request: The columns to score and to keep.

    Attributes:
        row_count: The sum of the footers' row counts, or None if files that are deleted later are ignored.

    Raises:
        SparkReaderRequired: The workers cannot reproduce the rows of `scan.df`.
    """

    def __init__(self, scan: ParquetScan, request: ScoringRequest) -> None:
        df = scan.df
        self._spark = df.sparkSession
        self._inputs = select_model_inputs(df, request.model, request.columns)
        self._input_names = [selected.name for selected in self._inputs]
        self._request = request.with_inputs(self._inputs)
        self._kept = request.select_kept_columns(df, self._inputs)
        self._request.check_name_conflicts([selected.name for selected in self._kept])
        scan.check_readable()
        self._reject_settings(_SPARK_READER_SETTINGS)
        locations = resolve_arrow_locations(self._spark, scan.files)
        if locations is None:
            raise SparkReaderRequired(f"only Hadoop can reach {scan.name}")
        partition_values = scan.get_partition_values([column.name for column in (*self._inputs, *self._kept)])
        self._partition_columns = {name for values in partition_values for name in values}
        ignores_deleted = self._is_enabled("spark.sql.files.ignoreMissingFiles")
        self._slot_count = count_task_slots(self._spark)
        self._row_groups = self._read_row_groups(scan.files, locations, partition_values, ignores_deleted)
        self.row_count = None if ignores_deleted else sum(group.row_count for group in self._row_groups)

    def _is_enabled(self, key: str) -> bool:
        return (get_setting(self._spark, key) or "").strip().lower() in ("legacy", "true")

    def _reject_settings(self, keys: Iterable[str]) -> None:
        for key in filter(self._is_enabled, keys):
            raise SparkReaderRequired(f"{key} is set")

    def _read_row_groups(
        self,
        paths: list[str],
        locations: list[str],
        partition_values: list[PartitionValues],
        ignores_deleted: bool,
    ) -> list[RowGroupSplit]:
        fields = self._get_stored_fields()
        # A file outside the partition directories has null in their columns, unless it stores them itself.
        for name in self._partition_columns:
            if any(name not in values for values in partition_values):
                fields.append(pa.field(name, pa.null()))
        summaries = map_on_executors(self._spark, functools.partial(summarize_file, fields=fields), locations)
        row_groups = []
        for path, location, values, summary in zip(
            paths, locations, partition_values, summaries, strict=True
        ):
            if isinstance(summary, str):
                raise SparkReaderRequired(summary)
            missing_columns = {
                name: data_type for name, data_type in summary.missing_columns.items() if name not in values
            }
            file = ParquetSource(
                location, summary.footer_digest, values, missing_columns, ignores_deleted, path
            )
            first_row = 0
            for index, (row_count, decoded_bytes) in enumerate(summary.row_groups):
                if row_count:
                    row_bytes = 1 + decoded_bytes // row_count
                    row_groups.append(RowGroupSplit(file, index, range(row_count), row_bytes, first_row))
                first_row += row_count
        return row_groups

    def _get_stored_fields(self) -> list[pa.Field]:
        """The input and kept columns that are not partition columns."""
        columns = *self._inputs, *self._kept
        for selected in self._inputs:
            if selected.name in self._partition_columns:
                raise SparkReaderRequired(f"input {selected.name!r} is a partition column")
        for selected in columns:
            if selected.expression is not None or is_disabled_type(self._spark, selected.field.dataType):
                raise SparkReaderRequired(f"{selected.name!r} is a struct's field or has the type TIME")
            if "EXISTS_DEFAULT" in selected.field.metadata:  # Spark's value for a file without the column
                raise SparkReaderRequired(f"column {selected.name!r} has a default value")
        for selected in self._kept:
            if '"udt"' in selected.field.dataType.json():
                raise SparkReaderRequired(f"kept column {selected.name!r} has a user-defined type")
        try:
            fields = [column.arrow_field for column in columns if column.name not in self._partition_columns]
        except InputError as error:
            raise SparkReaderRequired("a kept column has no Arrow type") from error
        if any(has_temporal_type(field.type) for field in fields):
            self._reject_settings(f"spark.sql.parquet.{key}" for key in _CALENDAR_SETTINGS)
        return fields

    def score_rows(self, sample_size: int | None = None) -> DataFrame:
        """Scores all rows, or about `sample_size` rows from the starts of evenly spaced row groups."""
        if sample_size is None:
            return self._score_tasks(self._divide_splits(self._row_groups))
        groups = sample_evenly(self._row_groups, min(sample_size, _MAX_SAMPLED_ROW_GROUPS))
        return self._score_tasks([[group.slice_rows(0, sample_size // len(groups)) for group in groups]])

    def score_selected_rows(self, bitmaps: RowBitmaps) -> DataFrame:
        return self._score_tasks(self._divide_splits(filter_row_groups(self._row_groups, bitmaps)))

    def read_with_positions(self) -> DataFrame:
        """The kept columns, FILE_FIELD and ROW_INDEX_FIELD, with no scoring."""
        tasks = split_row_groups(self._row_groups, self._count_tasks_for_io(self._row_groups))
        fields = [*self._get_read_fields(), FILE_FIELD, ROW_INDEX_FIELD]
        splits = [list(map(PositionedSplit, task)) for task in tasks]
        return self._cast_partition_columns(read_splits(self._spark, splits, fields))

    def plan_tasks(self, files: Sequence[InputFile]) -> TaskPlan:
        """`files` has the size and modification time of each file of the dataset."""
        files_by_path = {file.path: file for file in files}
        kept_fields = [column.field for column in self._kept]

        def create_task(splits: list[RowGroupSplit]) -> Task:
            ranges: list[InputRange] = []
            for split in splits:
                file, rows = files_by_path[split.file.path], split.file_rows
                is_adjacent = ranges and (ranges[-1].file, ranges[-1].stop) == (file, rows.start)
                ranges.append(InputRange(file, ranges.pop().start if is_adjacent else rows.start, rows.stop))
            return Task(splits, ranges)

        def create_tasks(finished: Sequence[InputRange]) -> tuple[DataFrame, TaskReader]:
            tasks = self._divide_splits(subtract_ranges(self._row_groups, finished))
            reader = create_split_reader(
                map(create_task, tasks), kept_fields, self._request, self._input_names
            )
            return create_task_indices(self._spark, len(tasks)), reader.read_task

        partition_values = {
            name: sorted({group.file.partition_values.get(name) or "" for group in self._row_groups} - {""})
            for name in self._partition_columns
        }
        return TaskPlan(self._request, kept_fields, create_tasks, partition_values)

    def _score_tasks(self, tasks: Sequence[Sequence[InputSplit]]) -> DataFrame:
        scored = read_splits(self._spark, tasks, self._get_read_fields(), self._request, self._input_names)
        return self._cast_partition_columns(scored)

    def _get_read_fields(self) -> list[StructField]:
        """The workers return partition values as strings, and Spark casts them as its own reader does."""
        return [
            StructField(column.name, StringType()) if column.name in self._partition_columns else column.field
            for column in self._kept
        ]

    def _cast_partition_columns(self, df: DataFrame) -> DataFrame:
        fields = [column.field for column in self._kept if column.name in self._partition_columns]
        return cast_partition_columns(df, fields)

    def _divide_splits[S: DivisibleSplit](self, splits: Sequence[S]) -> list[list[S]]:
        row_count = sum(split.row_count for split in splits)
        count_for_compute = choose_task_count(self._request.model, row_count, self._slot_count)
        return split_row_groups(splits, max(self._count_tasks_for_io(splits), count_for_compute))

    def _count_tasks_for_io(self, splits: Sequence[InputSplit]) -> int:
        total_bytes = sum(max(split.estimated_bytes, _OPEN_COST_BYTES) for split in splits)
        wave_count = math.ceil(total_bytes / (_MAX_TASK_BYTES * self._slot_count))
        return max(1, min(len(splits), wave_count * self._slot_count))
