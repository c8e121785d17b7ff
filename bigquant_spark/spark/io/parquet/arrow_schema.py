"""Infers the schema that Spark's Parquet reader would, for files that Spark cannot open."""

import datetime
import json
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyarrow import types
from pyspark.errors import PySparkException
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.parquet.file import create_reader, name_file_in_errors, read_footer
from bigquant_spark.storage import open_file

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"

_WIDENED_TYPES: dict[pa.DataType, T.DataType] = {
    pa.uint8(): T.ShortType(),
    pa.uint16(): T.IntegerType(),
    pa.uint32(): T.LongType(),
    pa.uint64(): T.DecimalType(20, 0),
    pa.float16(): T.FloatType(),
    pa.string_view(): T.StringType(),
    pa.binary_view(): T.BinaryType(),
}

_INTEGER = re.compile(r"[+-]?[0-9]{1,38}")
_DOUBLE = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-[0-9]+)?|Infinity|NaN)")
_DATE_OR_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?P<time> \d\d:\d\d:\d\d(\.\d)?)?", re.ASCII)


def read_schema_json(location: str) -> str:
    """A file's Spark schema. It is JSON, so that equal schemas are cheap to send and to deduplicate."""
    with name_file_in_errors(location), open_file(location) as source:
        footer = read_footer(source)
        if stored_schema := (footer.metadata.metadata or {}).get(SPARK_SCHEMA_KEY):
            return T.StructType.fromJson(json.loads(stored_schema)).toNullable().json()
        int96_names = {column.path for column in footer.metadata.schema if column.physical_type == "INT96"}
        return T.StructType(
            [
                T.StructField(field.name, T.TimestampType())
                if field.name in int96_names
                else convert_field(field)
                for field in create_reader(source, footer).schema_arrow
            ]
        ).json()


def convert_field(field: pa.Field) -> T.StructField:
    """The nullable Spark field that holds the values of `field`."""
    try:
        return T.StructField(field.name, _convert_type(field.type))
    except PySparkException as error:
        raise InputError(f"Column {field.name!r} has the type {field.type}, which Spark lacks.") from error


def _convert_type(data_type: pa.DataType) -> T.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return _convert_type(data_type.storage_type)
    if types.is_dictionary(data_type):
        return _convert_type(data_type.value_type)
    if types.is_map(data_type):
        return T.MapType(_convert_type(data_type.key_type), _convert_type(data_type.item_type))
    if types.is_struct(data_type):
        return T.StructType(list(map(convert_field, data_type)))
    if types.is_nested(data_type):
        return T.ArrayType(_convert_type(data_type.value_type))
    return _WIDENED_TYPES.get(data_type) or from_arrow_type(data_type, prefer_timestamp_ntz=True)


def infer_partition_type(values: Iterable[str | None]) -> T.DataType:
    """The type of a partition column whose directories have `values`."""
    value_types = {_infer_value_type(value) for value in set(values) if value is not None}
    lossless_widenings: Sequence[list[T.DataType]] = (
        [T.NullType()],
        [T.IntegerType(), T.LongType(), T.DecimalType(38, 0)],
        [T.IntegerType(), T.DoubleType()],
        [T.DateType(), T.TimestampType()],
    )
    for widening in lossless_widenings:
        if value_types.issubset(widening):
            return max(value_types, key=widening.index, default=T.NullType())
    return T.StringType()


def _infer_value_type(value: str) -> T.DataType:
    if _INTEGER.fullmatch(value):
        number = int(value)
        if -(2**31) <= number < 2**31:
            return T.IntegerType()
        return T.LongType() if -(2**63) <= number < 2**63 else T.DecimalType(38, 0)
    if _DOUBLE.fullmatch(value):
        return T.DoubleType()
    if match := _DATE_OR_TIMESTAMP.fullmatch(value):
        try:
            datetime.datetime.fromisoformat(value)
        except ValueError:
            return T.StringType()
        return T.TimestampType() if match["time"] else T.DateType()
    return T.StringType()
