"""The columns of a job's output, which an append must share with the earlier runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as F

from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import format_names, get_column
from bigquant_spark.spark.io.parquet.partitions import cast_partition_columns
from bigquant_spark.spark.job.incremental import WAY_OUT
from bigquant_spark.spark.job.writing.split_writer import ColumnSource
from bigquant_spark.spark.worker import TRUNCATED_COLUMN

_INTEGER_TYPES = "tinyint", "smallint", "int", "bigint"
_NUMBER_TYPES = *_INTEGER_TYPES, "float", "double"
_NESTED_TYPES = types.ArrayType, types.MapType, types.StructType, types.UserDefinedType, types.BinaryType


@dataclass(frozen=True)
class OutputSchema:
    """Maps the scored columns to the output's.

    Attributes:
        scored: The kept and result columns, which may include TRUNCATED_COLUMN.
        output: The columns that readers see.
        partition_by: The partition columns, in the spelling of `output`.
    """

    scored: types.StructType
    output: types.StructType
    partition_by: list[str]

    @classmethod
    def from_fields(
        cls,
        fields: Sequence[types.StructField],
        partition_by: Sequence[str],
        previous: types.StructType | None,
        is_cast_by_workers: bool,
    ) -> OutputSchema:
        """`previous` is the schema to append to. The workers' casts are checked, so they allow more types."""
        output = types.StructType([field for field in fields if field.name != TRUNCATED_COLUMN]).toNullable()
        if previous:
            _check_appendable(output, previous, is_cast_by_workers)
            output = previous
        partition_names = [_resolve_partition_column(output, name) for name in partition_by]
        return cls(types.StructType(list(fields)), output, partition_names)

    @property
    def stored(self) -> types.StructType:
        """The columns in the files."""
        return types.StructType([field for field in self.output if field.name not in self.partition_by])

    def create_sources(
        self, spark: SparkSession, partition_values: Mapping[str, list[str]]
    ) -> list[ColumnSource]:
        """`partition_values` is that of TaskPlan."""
        sources = []
        for field, index in zip(self.output, self._find_scored_indices(), strict=True):
            if index is None or isinstance(field.dataType, types.StringType):
                sources.append(ColumnSource(index))
            elif isinstance(self.scored[index].dataType, types.StringType):
                message = _describe_type_change(self.scored[index], field.dataType)
                sources.append(ColumnSource(index, non_null_error=message))
            elif (texts := partition_values.get(field.name)) is not None:
                sources.append(ColumnSource(index, _parse_partition_values(spark, texts, field.dataType)))
            else:
                sources.append(ColumnSource(index))
        return sources

    def select_output(self, scored: DataFrame) -> DataFrame:
        columns = []
        for field, index in zip(self.output, self._find_scored_indices(), strict=True):
            column = F.lit(None) if index is None else get_column(self.scored[index].name)
            if index is None or self.scored[index].dataType.simpleString() != field.dataType.simpleString():
                column = column.cast(field.dataType)
            columns.append(column.alias(field.name))
        return scored.select(*columns)

    def _find_scored_indices(self) -> list[int | None]:
        indices = {name: index for index, name in enumerate(self.scored.names)}
        return list(map(indices.get, self.output.names))


def _parse_partition_values(
    spark: SparkSession, texts: list[str], data_type: types.DataType
) -> tuple[pa.Array, pa.Array]:
    unparsed = pa.array(texts, pa.string())
    df = spark.createDataFrame(pa.table({"text": unparsed, "value": unparsed}))
    table = cast_partition_columns(df, [types.StructField("value", data_type)]).toArrow()
    return table["text"].combine_chunks(), table["value"].combine_chunks()


def _resolve_partition_column(schema: types.StructType, name: str) -> str:
    fields = [field for field in schema if field.name.lower() == name.lower()]
    if not fields:
        raise InputError(
            f"--partition-by {name}: the output has no such column. Its columns are: {format_names(schema.names)}. "
            "To keep a model input, add --keep."
        )
    field = fields[0]
    if isinstance(field.dataType, _NESTED_TYPES) or field.name.startswith("."):
        raise InputError(
            f"--partition-by {name}: a directory cannot be named after this column, of type "
            f"{field.dataType.simpleString()}."
        )
    return field.name


def _check_appendable(schema: types.StructType, previous: types.StructType, is_cast_by_workers: bool) -> None:
    previous_types = {field.name: field.dataType for field in previous}
    for field in schema:
        if field.name not in previous_types:
            raise InputError(
                f"The new files add the column {field.name!r}, which the output lacks. {WAY_OUT}"
            )
        # A JSON key whose values are all null is inferred as a string. ColumnSource checks the values.
        may_be_null = is_cast_by_workers and isinstance(field.dataType, types.StringType)
        if not (may_be_null or _can_widen(field.dataType, previous_types[field.name], is_cast_by_workers)):
            raise InputError(_describe_type_change(field, previous_types[field.name]))


def _describe_type_change(field: types.StructField, previous_type: types.DataType) -> str:
    return (
        f"Column {field.name!r} has the type {field.dataType.simpleString()} in the new files, and "
        f"{previous_type.simpleString()} in the output. {WAY_OUT}"
    )


def _can_widen(source: types.DataType, target: types.DataType, is_cast_by_workers: bool) -> bool:
    """Types are inferred from the new files alone, so they may be narrower than those of the whole input."""
    source_name, target_name = source.simpleString(), target.simpleString()
    if source_name in (target_name, "void"):
        return True
    if isinstance(source, types.ArrayType) and isinstance(target, types.ArrayType):
        return _can_widen(source.elementType, target.elementType, is_cast_by_workers)
    if not is_cast_by_workers:
        return (
            source_name in _INTEGER_TYPES
            and target_name in _INTEGER_TYPES[_INTEGER_TYPES.index(source_name) :]
        )
    if isinstance(source, types.StructType) and isinstance(target, types.StructType):
        return all(
            field.name in target.names and _can_widen(field.dataType, target[field.name].dataType, True)
            for field in source
        )
    if target_name == "string":
        return source_name in (*_INTEGER_TYPES, "date")
    return source_name in _NUMBER_TYPES and target_name in _NUMBER_TYPES[_NUMBER_TYPES.index(source_name) :]
