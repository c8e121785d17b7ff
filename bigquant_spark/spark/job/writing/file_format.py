"""Chooses pyarrow's Parquet settings, so that Spark reads the files back as if it had written them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession, types

from bigquant_spark.spark.column_selection import convert_to_arrow_type
from bigquant_spark.spark.io.parquet.arrow_schema import SPARK_SCHEMA_KEY
from bigquant_spark.spark.session import create_hadoop_configuration, get_setting

_CODEC_KEY = "spark.sql.parquet.compression.codec"
_ARROW_CODECS = {
    **{name: name for name in ("none", "snappy", "gzip", "brotli", "zstd")},
    "uncompressed": "none",
    "lz4_raw": "lz4",
}
# Hadoop settings, with the explicit values that pyarrow reproduces. The session's settings are among them.
_SUPPORTED_SETTINGS = {
    _CODEC_KEY: tuple(_ARROW_CODECS),
    "spark.sql.parquet.writeLegacyFormat": ("false",),
    "spark.sql.parquet.outputTimestampType": ("timestamp_micros",),
    "spark.sql.parquet.datetimeRebaseModeInWrite": ("corrected",),
    "parquet.crypto.factory.class": (),
}
_FLOAT_TYPES = "FLOAT", "DOUBLE"
_PARTITION_TYPES = types.NullType, types.StringType, types.IntegralType, types.BooleanType, types.DateType
_LEAF_TYPES = (
    *_PARTITION_TYPES,
    types.FractionalType,
    types.BinaryType,
    types.TimestampType,
    types.TimestampNTZType,
)


@dataclass(frozen=True)
class FileFormat:
    """The columns that are stored in each file, and how.

    Attributes:
        schema: The Arrow schema.
        metadata: The key-value pairs of the footer.
        writer_options: Keyword arguments of `pq.ParquetWriter`.
        max_rows: The maximum row count of a file, or None.
    """

    schema: pa.Schema
    metadata: dict[bytes, str]
    writer_options: dict[str, Any]
    max_rows: int | None


def find_unsupported_feature(
    spark: SparkSession, schema: types.StructType, partition_by: Sequence[str]
) -> str | None:
    """The reason why only Spark's writer can write `schema` with the session's settings, or None."""
    configuration = create_hadoop_configuration(spark)
    for key, supported_values in _SUPPORTED_SETTINGS.items():
        if (value := configuration.get(key)) and value.strip().lower() not in supported_values:
            return f"{key} is set"
    for field in schema:
        is_partition = field.name in partition_by
        if not (
            isinstance(field.dataType, _PARTITION_TYPES) if is_partition else _is_supported(field.dataType)
        ):
            role = "partition column" if is_partition else "column"
            return f"{role} {field.name!r} has the type {field.dataType.simpleString()}"
    return None


def _is_supported(data_type: types.DataType) -> bool:
    match data_type:
        case types.ArrayType():
            return _is_supported(data_type.elementType)
        case types.MapType():
            return _is_supported(data_type.keyType) and _is_supported(data_type.valueType)
        case types.StructType():
            return len(data_type) > 0 and all(_is_supported(field.dataType) for field in data_type)
    return isinstance(data_type, _LEAF_TYPES)


def create_file_format(spark: SparkSession, schema: types.StructType, prediction_column: str) -> FileFormat:
    """The format of files with the nullable columns `schema`."""
    arrow_schema = pa.schema(convert_to_arrow_type(schema))
    leaves = _list_leaf_columns(arrow_schema)
    # Predicted floats neither repeat nor compress. Building a dictionary of them costs a fifth of the write.
    predicted_floats = {
        leaf.path
        for leaf in leaves
        if leaf.physical_type in _FLOAT_TYPES and f"{leaf.path}.".startswith(f"{prediction_column}.")
    }
    if codec := get_setting(spark, _CODEC_KEY):
        compression: str | dict[str, str] = _ARROW_CODECS[codec.strip().lower()]
    else:
        compression = {leaf.path: "none" if leaf.path in predicted_floats else "snappy" for leaf in leaves}
    writer_options = {
        "compression": compression,
        "use_dictionary": [leaf.path for leaf in leaves if leaf.path not in predicted_floats],
        # No reader skips rows by the statistics of a list's elements.
        # pyarrow's maximum ignores NaN, which Spark orders above all numbers, so a filter would skip those rows.
        "write_statistics": [
            leaf.path
            for leaf in leaves
            if not leaf.max_repetition_level and leaf.physical_type not in _FLOAT_TYPES
        ],
        "write_page_checksum": True,
        "store_schema": False,
    }
    max_rows = int(get_setting(spark, "spark.sql.files.maxRecordsPerFile") or 0)
    return FileFormat(
        arrow_schema, {SPARK_SCHEMA_KEY: schema.json()}, writer_options, max(0, max_rows) or None
    )


def _list_leaf_columns(schema: pa.Schema) -> list[pq.ColumnSchema]:
    stream = pa.BufferOutputStream()
    pq.write_metadata(schema, stream)
    return list(pq.read_metadata(pa.BufferReader(stream.getvalue())).schema)
