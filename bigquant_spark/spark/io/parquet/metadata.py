"""Reads Parquet footers for the row group sizes, and to check that pyarrow reads the same values as Spark."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.parquet.file import READ_ERRORS, create_reader, read_footer
from bigquant_spark.spark.io.parquet.large_values import estimate_decoded_bytes
from bigquant_spark.spark.io.parquet.row_group import find_leaves
from bigquant_spark.storage import open_file

_STRING_TYPES = pa.string(), pa.large_string(), pa.string_view()
_BINARY_TYPES = pa.binary(), pa.large_binary(), pa.binary_view()
_LEGACY_CALENDAR_KEYS = b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96"


class RowGroupSize(NamedTuple):
    row_count: int
    decoded_bytes: int  # of the requested columns


class FileSummary(NamedTuple):
    footer_digest: bytes
    row_groups: list[RowGroupSize]
    missing_columns: dict[str, pa.DataType]


def summarize_file(location: str, fields: Sequence[pa.Field]) -> FileSummary | str:
    """The metadata for planning a scan of `fields`, or the reason why the file requires Spark's reader."""
    try:
        with open_file(location) as source:
            if not source.size():  # Spark skips an empty file
                return FileSummary(b"", [], {})
            footer = read_footer(source)
            reader = create_reader(source, footer)
            schema = reader.schema_arrow
            # Spark is case-insensitive by default, so `ID` is not missing from a file that has `id`.
            stored_names = {name.lower() for name in schema.names}
            missing = {field.name: field.type for field in fields if field.name.lower() not in stored_names}
            stored_fields = [field for field in fields if field.name not in missing]
            for field in stored_fields:
                index = schema.get_field_index(field.name)
                if index < 0 or not _is_equivalent_cast(schema.field(index).type, field.type):
                    return f"Spark converts column {field.name!r} of {location}"
                if has_temporal_type(field.type) and uses_legacy_calendar(footer.metadata.metadata or {}):
                    return f"{location} has dates in Spark's legacy calendar"
            row_groups = _measure_columns(source, reader, {field.name for field in stored_fields})
            return FileSummary(footer.digest, row_groups, missing)
    except READ_ERRORS as error:
        return f"the workers cannot open {location}: {error}"


def measure_row_groups(location: str, is_requested: Callable[[str], bool]) -> list[RowGroupSize] | None:
    """The size of the requested columns in each row group, or None if pyarrow cannot read the file."""
    try:
        with open_file(location) as source:
            reader = create_reader(source, read_footer(source))
            return _measure_columns(source, reader, set(filter(is_requested, reader.schema_arrow.names)))
    except READ_ERRORS:
        return None


def _measure_columns(source: pa.NativeFile, reader: pq.ParquetFile, names: set[str]) -> list[RowGroupSize]:
    metadata = reader.metadata
    columns = {leaf: metadata.schema.column(leaf) for leaf in find_leaves(reader, names)}
    sizes = []
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        decoded_bytes = sum(
            estimate_decoded_bytes(source, column, row_group.column(leaf)) for leaf, column in columns.items()
        )
        sizes.append(RowGroupSize(row_group.num_rows, decoded_bytes))
    return sizes


def has_temporal_type(data_type: pa.DataType) -> bool:
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return types.is_temporal(data_type) or any(map(has_temporal_type, child_types))


def uses_legacy_calendar(metadata: dict[bytes, bytes]) -> bool:
    """Whether Spark wrote the file in the hybrid Julian and Gregorian calendar, which it rebases on reading."""
    version = metadata.get(b"org.apache.spark.version", b"")
    return version.startswith((b"1.", b"2.", b"3.0.")) or any(
        key in metadata for key in _LEGACY_CALENDAR_KEYS
    )


def _is_equivalent_cast(stored_type: pa.DataType, spark_type: pa.DataType) -> bool:
    """Whether casting the values that pyarrow reads to `spark_type` gives exactly the values that Spark reads."""
    stored_type = arrow.get_value_type(stored_type)
    if stored_type == spark_type:
        return True
    if types.is_string(spark_type):
        return stored_type in _STRING_TYPES
    if types.is_binary(spark_type):
        return stored_type in _BINARY_TYPES or types.is_fixed_size_binary(stored_type)
    if types.is_timestamp(stored_type) and types.is_timestamp(spark_type):
        return stored_type.unit != "ns"
    if types.is_unsigned_integer(stored_type) and types.is_signed_integer(spark_type):
        return stored_type.bit_width < spark_type.bit_width
    if types.is_map(stored_type) and types.is_map(spark_type):
        has_equivalent_keys = _is_equivalent_cast(stored_type.key_type, spark_type.key_type)
        return has_equivalent_keys and _is_equivalent_cast(stored_type.item_type, spark_type.item_type)
    if types.is_struct(stored_type) and types.is_struct(spark_type):
        return stored_type.names == spark_type.names and all(
            _is_equivalent_cast(stored_field.type, spark_field.type)
            for stored_field, spark_field in zip(stored_type, spark_type, strict=True)
        )
    if (
        types.is_list(stored_type)
        or types.is_large_list(stored_type)
        or types.is_fixed_size_list(stored_type)
    ):
        return types.is_list(spark_type) and _is_equivalent_cast(
            stored_type.value_type, spark_type.value_type
        )
    return False
