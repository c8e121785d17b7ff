"""Finds the values of partition columns, which Spark parses from directory names such as `day=2`."""

import posixpath
import re
from collections.abc import Sequence
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, NullType, StructField

from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.io.paths import NULL_PARTITION_VALUE
from bigquant_spark.spark.io.scans import find_file_scans
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired

type PartitionValues = dict[str, str | None]


def find_partition_values(df: DataFrame, files: Sequence[str], names: Sequence[str]) -> list[PartitionValues]:
    """For each of `df`'s `files`, the unparsed values of the columns in `names` that its directories define."""
    directories = list(map(posixpath.dirname, files))
    values_by_directory = {directory: _parse_directory(directory) for directory in set(directories)}
    keys = {key for values in values_by_directory.values() for key in values}
    partition_columns = [
        name for name in names if name.lower() in keys and _is_partition_column(df, name, values_by_directory)
    ]
    return [
        {name: values[name.lower()] for name in partition_columns if name.lower() in values}
        for values in map(values_by_directory.__getitem__, directories)
    ]


def _is_partition_column(df: DataFrame, name: str, values_by_directory: dict[str, PartitionValues]) -> bool:
    """Checks the query plan, since a directory above the input's root may also be named after a column."""
    scans = find_file_scans(df.select(get_column(name)))
    if not scans:
        raise SparkReaderRequired("the query plan does not show the partition columns")
    if all(scan.reads_column(name) for scan in scans):
        return False
    # In a union, each scan infers its own partition columns and their types.
    layouts = {
        re.sub("=[^/]*", "=", directory)
        for directory, values in values_by_directory.items()
        if name.lower() in values
    }
    if len(scans) > 1 and len(layouts) > 1:
        raise SparkReaderRequired(f"the directories named after column {name!r} have different layouts")
    return True


def _parse_directory(directory: str) -> PartitionValues:
    # Spark decodes each percent escape as one character, not as a byte of UTF-8.
    segments = (segment.partition("=") for segment in directory.split("/"))
    return {
        unquote(name, "latin-1").lower(): None if value == NULL_PARTITION_VALUE else unquote(value, "latin-1")
        for name, equals, value in segments
        if equals
    }


def cast_partition_columns(df: DataFrame, fields: Sequence[StructField]) -> DataFrame:
    """Parses the strings in the columns `fields` as Spark's reader parses directory names."""
    data_types = {field.name: field.dataType for field in fields}
    return df.select(*(_cast_column(name, data_types.get(name)) for name in df.columns)) if fields else df


def _cast_column(name: str, data_type: DataType | None) -> Column:
    if data_type is None:
        return get_column(name)
    if isinstance(data_type, NullType):  # Spark cannot cast a string to void
        return F.lit(None).alias(name)
    return get_column(name).cast(data_type).alias(name)
