"""Schedules input splits as Spark tasks."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import NumericType, StructField, StructType

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.spark.batch_sizes import get_max_batch_rows
from bigquant_spark.spark.column_selection import convert_to_arrow_type
from bigquant_spark.spark.io.paths import requires_arrow
from bigquant_spark.spark.io.splits import (
    InputRange,
    InputSplit,
    SplitReader,
    Task,
    TaskReader,
    create_typed_batch,
    score_batch,
    serialize_tasks,
)
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.tasks import Batches, create_task_indices

# Starting a task costs 0.1 s. With these bounds, a task runs for between a few seconds and about a minute.
_MIN_TASK_MACS = 3e11
_MAX_TASK_MACS = 4e12
# Tasks per slot in a long job, which limits the time that the last task leaves the other slots idle.
_TARGET_WAVE_COUNT = 8
_NUMERIC_COLUMN_BYTES = 8
_UNSCORED_BATCH_ROWS = 4096


class SparkReaderRequired(Exception):
    """The workers cannot read the files, or might not read them as Spark does. The message is the reason."""


def check_spark_can_read(spark: SparkSession, uri: str, reason: str) -> None:
    """`reason` states why Spark's reader is required."""
    if requires_arrow(spark, uri):
        raise InputError(f"Only Spark can read this input, since {reason}, but Spark cannot open {uri}.")


def choose_task_count(model: Model, row_count: int, slot_count: int) -> int:
    """A multiple of `slot_count`, so that every wave of tasks is full, and at most `row_count`."""
    macs_per_slot = model.estimate_macs(row_count, row_count * model.graph.typical_token_count) / slot_count
    wave_count = min(_TARGET_WAVE_COUNT, int(macs_per_slot / _MIN_TASK_MACS))
    wave_count = max(1, wave_count, int(macs_per_slot / _MAX_TASK_MACS))
    return max(1, min(row_count, wave_count * slot_count))


class TaskPlan(NamedTuple):
    """An input as tasks of unscored rows, which the job scores and writes in the same task.

    Attributes:
        request: The scoring request, adapted to the input columns.
        kept_fields: The names and types of `InputBatch.kept` in the output.
        create_tasks: Takes the ranges to omit. Returns a DataFrame for `mapInArrow`, and the reader of its batches.
        partition_values: The distinct values of each kept column that is read as unparsed strings.
        shard_count: The number of shards of WHOLE_INPUT, or None if the ranges are rows of files.
    """

    request: ScoringRequest
    kept_fields: list[StructField]
    create_tasks: Callable[[Sequence[InputRange]], tuple[DataFrame, TaskReader]]
    partition_values: Mapping[str, list[str]] = {}
    shard_count: int | None = None


def create_split_reader(
    tasks: Iterable[Task],
    kept_fields: Sequence[StructField],
    request: ScoringRequest | None,
    input_names: Sequence[str],
) -> SplitReader:
    max_rows = get_max_batch_rows(request.model, request.postprocessor) if request else _UNSCORED_BATCH_ROWS
    kept_names = [field.name for field in kept_fields]
    return SplitReader(serialize_tasks(tasks), list(input_names), kept_names, max_rows)


def read_splits(
    spark: SparkSession,
    tasks: Sequence[Sequence[InputSplit]],
    kept_fields: Sequence[StructField],
    request: ScoringRequest | None = None,
    input_names: Sequence[str] = (),
) -> DataFrame:
    """Creates a DataFrame with one partition for each task.

    Args:
        spark: The session.
        tasks: The splits of each task.
        kept_fields: The columns to return.
        request: If set, its result columns follow the kept columns.
        input_names: The columns to score for `request`.
    """
    schema = StructType([*kept_fields, *(request.get_result_fields() if request else ())])
    arrow_schema = pa.schema(convert_to_arrow_type(schema))
    reader = create_split_reader(map(Task, tasks), kept_fields, request, input_names)
    scorer = request.create_scorer(spark) if request else None

    def read_and_score(batches: Batches) -> Batches:
        for batch in reader.read_task(batches).batches:
            yield create_typed_batch(score_batch(scorer, batch) if scorer else batch.kept, arrow_schema)

    result_bytes = _estimate_result_bytes(itertools.chain(*tasks), kept_fields, request)
    return create_task_indices(spark, len(tasks), result_bytes).mapInArrow(read_and_score, schema)


def _estimate_result_bytes(
    splits: Iterable[InputSplit], kept_fields: Sequence[StructField], request: ScoringRequest | None
) -> int:
    """An upper estimate: any kept column of variable width counts as all the bytes that are read."""
    row_bytes = _NUMERIC_COLUMN_BYTES * len(kept_fields)
    if request:
        row_bytes += request.model.estimate_prediction_bytes(request.postprocessor)
    if all(isinstance(field.dataType, NumericType) for field in kept_fields):
        return sum(split.row_count * row_bytes for split in splits)
    return sum(split.row_count * row_bytes + split.estimated_bytes for split in splits)
