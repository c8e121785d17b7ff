"""Parquet files that pyarrow lists and reads in place of Spark: those that the JVM cannot open, and Delta tables."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import NullType, StringType, StructField, StructType

from bigquant_spark.errors import InputError
from bigquant_spark.native import split_evenly
from bigquant_spark.spark.column_selection import convert_to_arrow_type, get_column
from bigquant_spark.spark.io.delta import read_delta_snapshot
from bigquant_spark.spark.io.listing import (
    HIDDEN_FROM_SPARK_REASON,
    TABULAR_EXTENSIONS,
    InputFile,
    Listing,
    SkippedFile,
)
from bigquant_spark.spark.io.parquet.arrow_schema import infer_partition_type, read_schema_json
from bigquant_spark.spark.io.parquet.layout import merge_schemas
from bigquant_spark.spark.io.parquet.table_formats import detect_table_format
from bigquant_spark.spark.io.parquet.whole_files import PartitionedFile, read_whole_files
from bigquant_spark.spark.io.paths import (
    is_hidden_from_spark,
    open_path,
    requires_arrow,
    resolve_arrow_locations,
    unescape_glob,
)
from bigquant_spark.spark.io.worker_environment import check_worker_endpoint
from bigquant_spark.spark.session import count_task_slots, get_setting
from bigquant_spark.spark.tasks import create_task_indices, map_on_executors

_TASK_BYTES = 128 << 20


@dataclass(frozen=True)
class ArrowDataset:
    """What Spark's file index would give. No footer is read until `df` is used.

    Attributes:
        files: The data files, sorted by path.
        partition_values: For each file, the unparsed value of each partition column that it has.
        partition_fields: The partition columns, whose types are inferred from all files.
        skipped_files: The other files of the input.
        table_format: "delta", or None.
        table_schema: All columns of a table. None if they follow from the files' footers.
    """

    spark: SparkSession
    files: list[InputFile]
    partition_values: list[dict[str, str | None]]
    partition_fields: list[StructField]
    skipped_files: list[SkippedFile]
    table_format: str | None = None
    table_schema: StructType | None = None

    def select_files(self, files: Sequence[InputFile]) -> ArrowDataset:
        """The dataset of a subset of the files."""
        values_by_file = dict(zip(self.files, self.partition_values, strict=True))
        partition_values = [values_by_file[file] for file in files]
        return dataclasses.replace(self, files=list(files), partition_values=partition_values)

    @functools.cached_property
    def df(self) -> DataFrame:
        """The rows, which the workers read with pyarrow. Every column is read, whichever ones a query selects."""
        locations = resolve_arrow_locations(self.spark, [file.path for file in self.files]) or []
        schema = self.table_schema or self._infer_schema(locations)
        partition_names = {field.name for field in self.partition_fields}
        # The workers return partition values as strings, and Spark casts them as its own reader does.
        raw_schema = StructType(
            [
                StructField(field.name, StringType()) if field.name in partition_names else field
                for field in schema
            ]
        )
        files = list(map(PartitionedFile, locations, self.partition_values, strict=True))
        total_bytes = sum(file.size for file in self.files)
        task_count = max(count_task_slots(self.spark), math.ceil(total_bytes / _TASK_BYTES))
        tasks = [files[indices.start : indices.stop] for indices in split_evenly(len(files), task_count)]
        read_tasks = functools.partial(read_whole_files, tasks, pa.schema(convert_to_arrow_type(raw_schema)))
        task_indices = create_task_indices(self.spark, len(tasks), total_bytes)
        raw_rows = task_indices.mapInArrow(lambda batches: read_tasks(batches), raw_schema)
        casts = {
            field.name: F.lit(None)
            if field.dataType == NullType()
            else get_column(field.name).cast(field.dataType)
            for field in self.partition_fields
        }
        return raw_rows.withColumns(casts) if casts else raw_rows

    def _infer_schema(self, locations: list[str]) -> StructType:
        distinct_schemas = dict.fromkeys(map_on_executors(self.spark, read_schema_json, locations))
        schema = merge_schemas([StructType.fromJson(json.loads(text)) for text in distinct_schemas])
        # As in Spark, a directory's value replaces a stored column of the same name.
        fields = {field.name.lower(): field for field in (*schema, *self.partition_fields)}
        return StructType(list(fields.values()))


def open_arrow_dataset(spark: SparkSession, paths: Sequence[str]) -> ArrowDataset | None:
    """The dataset of files, directories or globs, or None if Spark's reader or a connector defines their rows.

    Raises:
        InputError: A path does not exist or has no Parquet file, or a table is not the only path.
    """
    needs_arrow = [requires_arrow(spark, path) for path in paths]
    if any(needs_arrow):
        check_worker_endpoint(spark)
        if not all(needs_arrow):
            raise InputError(
                f"{paths[needs_arrow.index(True)]} and {paths[needs_arrow.index(False)]} are on different kinds "
                "of storage. Score them separately."
            )
    elif len(paths) > 1:
        return None
    table_formats = [detect_table_format(spark, path) for path in paths]
    if table_formats == ["delta"]:
        return _open_delta_table(spark, unescape_glob(paths[0]))
    if any(table_formats) or not any(needs_arrow):
        return None
    return _open_parquet_files(spark, paths)


def _open_delta_table(spark: SparkSession, path: str) -> ArrowDataset | None:
    snapshot = read_delta_snapshot(spark, path)
    if snapshot is None:
        return None
    partition_fields = [snapshot.schema[name] for name in snapshot.partition_columns]
    return ArrowDataset(
        spark, snapshot.files, snapshot.partition_values, partition_fields, [], "delta", snapshot.schema
    )


def _open_parquet_files(spark: SparkSession, paths: Sequence[str]) -> ArrowDataset:
    roots: list[str] = []
    try:
        for path in paths:
            arrow_path = open_path(spark, path)
            matches = [str(arrow_path)] if arrow_path.exists() else arrow_path.expand_glob()
            if not matches:
                raise InputError(f"The input {arrow_path} does not exist.")
            roots += matches
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error}") from error
    return open_listed_files(spark, ", ".join(paths[:3]), Listing(spark, list(dict.fromkeys(roots))))


def open_listed_files(spark: SparkSession, name: str, listing: Listing) -> ArrowDataset:
    """The Parquet files of `listing`. `name` is the input, for messages."""
    selected_files, skipped_files = listing.select_files("parquet", TABULAR_EXTENSIONS["parquet"])
    files = []
    for file in selected_files:
        if file.size and not is_hidden_from_spark(file.path):
            files.append(file)
        else:
            skipped_files.append(
                SkippedFile(file.path, HIDDEN_FROM_SPARK_REASON if file.size else "it is empty")
            )
    if not files:
        raise InputError(f"{name} has no Parquet file.")
    partition_values = list(map(listing.get_partition_values, files))
    infers_types = get_setting(spark, "spark.sql.sources.partitionColumnTypeInference.enabled") != "false"
    partition_fields = [
        StructField(
            name,
            infer_partition_type(values.get(name) for values in partition_values)
            if infers_types
            else StringType(),
        )
        for name in dict.fromkeys(name for values in partition_values for name in values)
    ]
    return ArrowDataset(spark, files, partition_values, partition_fields, skipped_files)
