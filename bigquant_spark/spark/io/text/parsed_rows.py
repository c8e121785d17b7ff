"""Scores the rows of a text format. No Spark expression is built for each column, as there may be thousands."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from bigquant_spark.model import Model
from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.batch_sizes import get_max_batch_rows
from bigquant_spark.spark.column_selection import convert_to_arrow_type
from bigquant_spark.spark.io.split_scheduler import TaskPlan, choose_task_count
from bigquant_spark.spark.io.splits import (
    WHOLE_INPUT,
    InputBatch,
    InputRange,
    TaskInput,
    TaskReader,
    score_batch,
)
from bigquant_spark.spark.io.text.files import TextFiles
from bigquant_spark.spark.request import READ_ERROR_COLUMN, ScoringRequest
from bigquant_spark.spark.session import count_task_slots
from bigquant_spark.spark.tasks import TASKS_PER_SLOT, Batches

# Below this many multiply-accumulates per row, scoring a row takes less time than parsing and shuffling it.
_MIN_MACS_TO_REPARTITION = 5e5
_MAX_SHUFFLED_SHARDS = 4096  # a shuffle has a block for each pair of an input partition and a shard
_SHARD_COLUMN = "bigquant_shard"


def create_batch(
    inputs: Sequence[pa.Array], kept: Sequence[pa.Array], errors: dict[int, str]
) -> pa.RecordBatch:
    """The inputs, the kept columns and a column of errors. A row that has an error gets null inputs."""
    row_count = len(inputs[0])
    error_column = arrow.build_string_array(errors, row_count)
    if errors:
        indices = pa.array(np.arange(row_count), mask=~arrow.get_null_mask(error_column))
        inputs = [column.take(indices) for column in inputs]
    return _create_unnamed_batch([*inputs, *kept, error_column])


def _create_unnamed_batch(columns: list[pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(columns, [str(index) for index in range(len(columns))])


@dataclasses.dataclass(frozen=True)
class ParsedRows:
    """A lazy table, in which `parse` turns the batches of `source` into those of `create_batch`.

    In a task, `parse` adds the number of blank lines in each file to `blank_line_counts`.
    """

    source: DataFrame
    parse: Callable[[Batches], Batches]
    input_fields: list[StructField]
    kept_fields: list[StructField]
    blank_line_counts: dict[str, int] = dataclasses.field(default_factory=dict)

    def limit_rows(self, row_count: int) -> ParsedRows:
        """The first rows without a null input. Nulls are often clustered, and so not representative."""
        parse = functools.partial(_take_non_null_rows, self.parse, len(self.input_fields), row_count)
        return dataclasses.replace(self, source=self.source.coalesce(1), parse=parse)

    def get_input_fields(self) -> list[StructField]:
        """Renamed to differ from each other, and from a kept column that has the unconverted text."""
        return [
            StructField(f"{field.name} (input {number})", field.dataType)
            for number, field in enumerate(self.input_fields, 1)
        ]

    def to_frame(self) -> DataFrame:
        fields = [*self.get_input_fields(), *self.kept_fields, StructField(READ_ERROR_COLUMN, StringType())]
        return _map_batches(self.source, self.parse, fields)

    def score(self, request: ScoringRequest, is_sample: bool) -> DataFrame:
        """The kept columns, followed by the result columns."""
        spark = self.source.sparkSession
        request.check_name_conflicts([field.name for field in self.kept_fields])
        fields = self.kept_fields + request.get_result_fields()
        scorer, unpack = request.create_scorer(spark), self._create_unpacker(request)

        def score(batches: Batches) -> Batches:
            return (_create_unnamed_batch(score_batch(scorer, batch)) for batch in unpack(batches))

        task_count = TASKS_PER_SLOT * count_task_slots(spark)
        if not is_sample and self._should_repartition(request.model, task_count):
            return _map_batches(self.to_frame().repartition(task_count), score, fields)
        parse = self.parse  # the closure must not capture `self`, since a DataFrame cannot be pickled
        return _map_batches(self.source, lambda batches: score(parse(batches)), fields)

    def plan_tasks(self, request: ScoringRequest, files: TextFiles) -> TaskPlan:
        """Each task is a shard. Its rows depend only on `files` and the model, so a later run can omit it."""
        request.check_name_conflicts([field.name for field in self.kept_fields])
        compute_count = choose_task_count(request.model, files.estimate_line_count(), files.slot_count)
        shard_count = max(TASKS_PER_SLOT * files.slot_count, min(compute_count, _MAX_SHUFFLED_SHARDS))
        repartitions = self._should_repartition(request.model, shard_count)
        if not repartitions:
            shard_count = self.source.rdd.getNumPartitions()
        parse = iter if repartitions else self.parse
        unpack, blank_line_counts = self._create_unpacker(request), self.blank_line_counts

        def read_task(batches: Batches) -> TaskInput:
            task = TaskContext.get()
            assert task
            shard = InputRange(WHOLE_INPUT, task.partitionId(), task.partitionId() + 1)
            return TaskInput([shard], unpack(parse(batches)), blank_line_counts)

        def create_tasks(finished: Sequence[InputRange]) -> tuple[DataFrame, TaskReader]:
            if repartitions:
                df = self.to_frame().withColumn(
                    _SHARD_COLUMN, (F.monotonically_increasing_id() % shard_count).cast("int")
                )
            else:
                df = self.source.withColumn(_SHARD_COLUMN, F.spark_partition_id())
            if finished:
                df = df.where(f"{_SHARD_COLUMN} NOT IN ({', '.join(str(shard.start) for shard in finished)})")
            if repartitions:
                df = df.repartitionById(shard_count, _SHARD_COLUMN)
            return df.drop(_SHARD_COLUMN), read_task

        return TaskPlan(request, self.kept_fields, create_tasks, shard_count=shard_count)

    def _should_repartition(self, model: Model, task_count: int) -> bool:
        is_expensive = model.estimate_macs(1, model.graph.typical_token_count) >= _MIN_MACS_TO_REPARTITION
        return is_expensive and self.source.rdd.getNumPartitions() < task_count

    def _create_unpacker(self, request: ScoringRequest) -> Callable[[Batches], Iterator[InputBatch]]:
        max_rows = get_max_batch_rows(request.model, request.postprocessor)
        return functools.partial(_unpack_batches, len(self.input_fields), max_rows)


def _map_batches(
    df: DataFrame, function: Callable[[Batches], Batches], fields: list[StructField]
) -> DataFrame:
    schema = pa.schema(convert_to_arrow_type(StructType(fields)))

    def map_batches(batches: Batches) -> Batches:
        for batch in function(batches):
            yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)  # casts where the types differ

    return df.mapInArrow(map_batches, StructType(fields))


def _take_non_null_rows(
    parse: Callable[[Batches], Batches], input_count: int, row_count: int, batches: Batches
) -> Batches:
    remaining_count = row_count
    for batch in parse(batches):
        has_null = functools.reduce(np.logical_or, map(arrow.get_null_mask, batch.columns[:input_count]))
        indices = np.flatnonzero(~has_null)[:remaining_count]
        yield batch.take(indices)
        remaining_count -= len(indices)
        if not remaining_count:
            return


def _unpack_batches(input_count: int, max_rows: int, batches: Batches) -> Iterator[InputBatch]:
    for batch in batches:
        for start in range(0, len(batch), max_rows):
            *columns, read_errors = batch.slice(start, max_rows).columns
            yield InputBatch(columns[:input_count], columns[input_count:], read_errors)
