"""Scores an input that Spark's reader has opened as a DataFrame."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField

from bigquant_spark.model import Model
from bigquant_spark.spark.column_selection import (
    SelectedColumn,
    create_not_null_condition,
    get_column,
    select_model_inputs,
)
from bigquant_spark.spark.io.paths import list_input_files
from bigquant_spark.spark.io.split_scheduler import TaskPlan
from bigquant_spark.spark.io.splits import InputBatch, TaskInput
from bigquant_spark.spark.request import READ_ERROR_COLUMN, ScoringRequest
from bigquant_spark.spark.scoring import score_columns
from bigquant_spark.spark.session import count_task_slots
from bigquant_spark.spark.tasks import TASKS_PER_SLOT, Batches


def score_frame(df: DataFrame, request: ScoringRequest, sample_size: int | None) -> DataFrame:
    data_columns = df.drop(READ_ERROR_COLUMN)
    inputs = select_model_inputs(data_columns, request.model, request.columns)
    kept = request.select_kept_columns(data_columns, inputs)
    if sample_size:  # nulls are often clustered, so the first non-null rows are more representative
        df = df.where(create_not_null_condition(inputs)).limit(sample_size)
    else:
        df = repartition_input(df, request.model)
    return score_with_udf(df, request, inputs, kept)


def repartition_input(df: DataFrame, model: Model) -> DataFrame:
    """A small file, or one with a single row group, is one task however many partitions Spark reports."""
    slot_count = count_task_slots(df.sparkSession)
    if df.rdd.getNumPartitions() >= TASKS_PER_SLOT * slot_count:
        return df
    if not model.preprocessor.has_cheap_rows:
        return df.repartition(TASKS_PER_SLOT * slot_count)
    return df if len(list_input_files(df)) >= slot_count else df.repartition(slot_count)


def score_with_udf(
    df: DataFrame, request: ScoringRequest, inputs: list[SelectedColumn], kept: list[SelectedColumn]
) -> DataFrame:
    """An error in READ_ERROR_COLUMN, if `df` has that column, replaces the model's error."""
    if READ_ERROR_COLUMN not in df.columns:
        return score_columns(df, request, inputs, kept)
    read_error = SelectedColumn(StructField(READ_ERROR_COLUMN, StringType()))
    scored = score_columns(df, request, inputs, [*kept, read_error])
    error = F.coalesce(read_error.column, get_column(request.error_column))
    return scored.withColumn(request.error_column, error).drop(READ_ERROR_COLUMN)


def plan_frame_inputs(df: DataFrame, request: ScoringRequest) -> TaskPlan:
    """Tasks that read only the model's inputs. Spark partitions the rows, so no task can be omitted."""
    inputs = select_model_inputs(df.drop(READ_ERROR_COLUMN), request.model, request.columns)
    source = df.select(*(selected.udf_argument for selected in inputs)).toDF(*map(str, range(len(inputs))))

    def read_task(batches: Batches) -> TaskInput:
        return TaskInput([], (InputBatch(batch.columns, [], None) for batch in batches))

    return TaskPlan(request.with_inputs(inputs), [], lambda finished: (source, read_task))
