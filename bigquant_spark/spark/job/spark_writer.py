"""Stages scored rows with Spark's Parquet writer, and counts them as it writes."""

import posixpath
import re

from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, FractionalType, StructType

from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.io.paths import escape_glob
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.row_counts import create_row_counter
from bigquant_spark.spark.job.schema import OutputSchema
from bigquant_spark.spark.job.writing.compaction import SplitFile
from bigquant_spark.spark.job.writing.file_writer import StagedFile
from bigquant_spark.spark.job.writing.split_record import BUILT_IN_CAUSES, MAX_CUSTOM_CAUSES, RowCounts
from bigquant_spark.spark.request import ScoringRequest

_STAGED_NAME = re.compile(r"part-(?P<split>\d+)-.*\.parquet")


def write_with_spark(
    scored: DataFrame, request: ScoringRequest, schema: OutputSchema, data_uri: str
) -> RowCounts:
    observed, observation = _observe_counts(scored, request)
    # Parquet would build a dictionary for each column chunk of floats, and then discard it as too large.
    float_columns = _list_float_columns(request.output_column, schema.output[request.output_column].dataType)
    options = {f"parquet.enable.dictionary#{path}": "false" for path in float_columns}
    writer = schema.select_output(observed).write.options(**options)
    (writer.partitionBy(*schema.partition_by) if schema.partition_by else writer).parquet(data_uri)
    counts = observation.get
    errors_by_cause = {cause: counts[cause] for cause in BUILT_IN_CAUSES if counts[cause]}
    if sum(errors_by_cause.values()) < counts["errors"]:
        errors_by_cause |= _count_custom_causes(scored.sparkSession, data_uri, request.error_column)
    return RowCounts(counts["rows"], counts["errors"], counts.get("truncated", 0), errors_by_cause)


def list_written_files(spark: SparkSession, file_system: FileSystem, directory: str) -> list[SplitFile]:
    """The row counts come from the footers."""
    statuses = file_system.list_files(directory)
    splits = {
        path: int(match["split"])
        for path in sorted(statuses)
        if (match := _STAGED_NAME.fullmatch(posixpath.basename(path))) and not path.startswith("_temporary/")
    }
    uris = [file_system.get_uri(f"{directory}/{path}") for path in splits]
    row_counts = file_system.map_files(create_row_counter(spark, file_system.uri), uris)
    return [
        (split, StagedFile(path, statuses[path].size, row_count))
        for (path, split), row_count in zip(splits.items(), row_counts, strict=True)
    ]


def _observe_counts(scored: DataFrame, request: ScoringRequest) -> tuple[DataFrame, Observation]:
    """Unlike accumulators in a UDF, observed metrics count a retried task only once."""
    row_cause = _get_cause_column(request.error_column)
    counts = {"rows": F.count(F.lit(1)), "errors": F.count(get_column(request.error_column))}
    counts |= {cause: F.count_if(row_cause == cause) for cause in BUILT_IN_CAUSES}
    if request.reports_truncation:
        counts["truncated"] = F.count_if(get_column(request.get_result_fields()[2].name))
    observation = Observation()
    return scored.observe(observation, *(count.alias(name) for name, count in counts.items())), observation


def _get_cause_column(error_column: str) -> Column:
    """`parse_cause` as a Spark expression."""
    return F.substring_index(get_column(error_column), ":", 1)


def _count_custom_causes(spark: SparkSession, data_uri: str, error_column: str) -> dict[str, int]:
    """Counts the causes that a custom processor defines. This needs a query, since an observation cannot group."""
    causes = spark.read.parquet(escape_glob(data_uri)).select(_get_cause_column(error_column).alias("cause"))
    counts = causes.where(~F.col("cause").isin(*BUILT_IN_CAUSES)).groupBy("cause").count()
    return dict(counts.orderBy(F.desc("count"), "cause").head(MAX_CUSTOM_CAUSES))


def _list_float_columns(path: str, data_type: DataType) -> list[str]:
    """The Parquet column paths of the floats in the field at `path`."""
    if isinstance(data_type, ArrayType):
        return _list_float_columns(f"{path}.list.element", data_type.elementType)
    if isinstance(data_type, StructType):
        return [leaf for f in data_type for leaf in _list_float_columns(f"{path}.{f.name}", f.dataType)]
    return [path] if isinstance(data_type, FractionalType) else []
