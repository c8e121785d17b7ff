"""JSON Lines files as one table. Spark infers the types, from records that hold exactly one object each."""

import contextlib
import datetime
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import Accumulator
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, DoubleType, StringType, StructField, StructType

from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.column_selection import SelectedColumn, quote_name
from bigquant_spark.spark.io.listing import EmptyInputError, Listing
from bigquant_spark.spark.io.text.column_names import NamedColumns, make_unique_names, normalize_heading
from bigquant_spark.spark.io.text.files import StreamOpener, TextFiles
from bigquant_spark.spark.io.text.input_conversion import InputConverter
from bigquant_spark.spark.io.text.json_records import RECORD_SCHEMA, read_records
from bigquant_spark.spark.io.text.number_parsing import NumberParser
from bigquant_spark.spark.io.text.options import TextOptions
from bigquant_spark.spark.io.text.parsed_rows import ParsedRows, create_batch
from bigquant_spark.spark.request import READ_ERROR_COLUMN
from bigquant_spark.spark.session import get_java_class
from bigquant_spark.spark.tasks import Batches

_CORRUPT_RECORD_COLUMN = "bigquant_corrupt_record"
_LONG_INTEGER = r"[-:\s][0-9]{16}"  # the shortest that a double may round
_PARTITION_TYPES: dict[str, Callable[[str], object]] = {
    "int": np.int32,
    "bigint": np.int64,
    "double": float,
    "date": datetime.date.fromisoformat,
    "timestamp": datetime.datetime.fromisoformat,
}


class JsonLinesTable:
    """`columns` has a column for each key and for each partition directory."""

    def __init__(self, name: str, listing: Listing, files: TextFiles, options: TextOptions) -> None:
        self._name = name
        self._files = files
        self._options = options
        if not files.files:
            raise InputError(f"{name} has no JSON object.")
        with files.open_on_driver(files.files[0]) as stream:
            if "\0" in stream.read(4):  # UTF-16 or UTF-32
                raise InputError(f"{files.files[0].path} is {options.describe_decode_error()}.")
        partitions = {file.path: listing.get_partition_values(file) for file in files.files}
        partition_names = list(dict.fromkeys(itertools.chain(*partitions.values())))
        # Internal names, since a partition's own name may also be a key.
        partition_columns = {f"bigquant_partition{i}": name for i, name in enumerate(partition_names)}
        source, open_streams = files.create_tasks(is_splittable=True)
        read_task = functools.partial(_read_task, open_streams, partitions, partition_columns, options)
        schema = ", ".join(f"{column} string" for column in (*RECORD_SCHEMA.names, *partition_columns))

        def create_records(long_integer_count: Accumulator[int] | None) -> DataFrame:
            return source.mapInArrow(lambda batches: read_task(long_integer_count, batches), schema)

        # Counted while Spark infers the types, which saves a pass over the input if there are none.
        long_integer_count = files.spark.sparkContext.accumulator(0)
        object_schema = _infer_schema(create_records(long_integer_count))
        df, keys = self._parse_objects(create_records(None), object_schema, long_integer_count.value > 0)
        normalized_keys = set(map(normalize_heading, keys))
        for column, partition_name in partition_columns.items():
            if normalize_heading(partition_name) not in normalized_keys:
                data_type = _infer_partition_type(
                    [values.get(partition_name) for values in partitions.values()]
                )
                df = df.withColumn(partition_name, F.col(column).cast(data_type))
        self._df = df.drop(*partition_columns)
        self.columns = NamedColumns(self._df.drop(READ_ERROR_COLUMN), keys)

    def _parse_objects(
        self, records: DataFrame, schema: StructType, has_long_integers: bool
    ) -> tuple[DataFrame, list[str]]:
        """A DataFrame of the values, READ_ERROR_COLUMN and the partition columns, and the key of each value."""
        fields = [field for field in schema if field.name != _CORRUPT_RECORD_COLUMN]
        if not fields:
            first = records.select("error").head()
            if first and first.error:
                raise InputError(
                    f"{self._name} is not JSON Lines, which has one whole object on each line: {first.error}."
                )
            raise EmptyInputError(f"{self._name} has no JSON object.")
        rounded_indices, merged_groups = _inspect_values(records, fields, has_long_integers)
        for index in rounded_indices:
            fields[index] = StructField(fields[index].name, StringType())
        merged_indices = set(itertools.chain(*merged_groups))
        single_groups = [[index] for index in range(len(fields)) if index not in merged_indices]
        groups = sorted(single_groups + merged_groups, key=max)
        keys = [fields[max(group)].name for group in groups]
        values = [
            f"coalesce({', '.join(f'value{index}' for index in group)}) AS {quote_name(name)}"
            for group, name in zip(groups, make_unique_names(keys), strict=True)
        ]
        parse_error = ErrorCause.MALFORMED_LINE.format_error("it is not a JSON object")
        error = f"coalesce(error, if(corrupt IS NULL, NULL, '{parse_error}')) AS {READ_ERROR_COLUMN}"
        partition_columns = records.columns[len(RECORD_SCHEMA) :]
        return _apply_schema(records, fields).selectExpr(*values, error, *partition_columns), keys

    def parse(
        self,
        converter: InputConverter,
        inputs: Sequence[SelectedColumn],
        kept: Sequence[SelectedColumn],
        is_sample: bool,
    ) -> ParsedRows:
        columns = [selected.udf_argument for selected in (*inputs, *kept)]
        source = self._df.select(*columns, READ_ERROR_COLUMN).toDF(*map(str, range(len(columns) + 1)))
        parse = functools.partial(_convert_batches, converter, self._name, self._options.decimal)
        return ParsedRows(source, parse, converter.fields, [selected.field for selected in kept])

    def count_rows(self, converter: InputConverter, inputs: Sequence[SelectedColumn]) -> int | None:
        """Counted on the driver for a small input. None for a larger one."""
        if not self._files.is_small():
            return None
        row_count = 0
        for file in self._files.files:
            with self._files.open_on_driver(file) as stream:
                row_count += sum(map(len, read_records(stream, file.path, self._options)))
        return row_count


def _read_task(
    open_streams: StreamOpener,
    partitions: dict[str, dict[str, str | None]],
    partition_columns: dict[str, str],
    options: TextOptions,
    long_integer_count: Accumulator[int] | None,
    batches: Batches,
) -> Batches:
    names = [*RECORD_SCHEMA.names, *partition_columns]
    for path, stream in open_streams(batches):
        constants = [
            pa.scalar(partitions[path].get(name), pa.string()) for name in partition_columns.values()
        ]
        for records in read_records(stream, path, options):
            if long_integer_count is not None:
                long_integer_count.add(pc.match_substring_regex(records["text"], _LONG_INTEGER).true_count)
            repeated = [pa.repeat(value, len(records)) for value in constants]
            yield pa.record_batch(records.columns + repeated, names)


def _infer_schema(records: DataFrame) -> StructType:
    spark = records.sparkSession
    # PySpark 4.1 has no public way to pass a DataFrame of strings to the JSON reader.
    encoder = get_java_class(spark, "org.apache.spark.sql.Encoders").STRING()
    texts = getattr(records.select("text").dropna()._jdf, "as")(encoder)
    reader = spark._jsparkSession.read().option("columnNameOfCorruptRecord", _CORRUPT_RECORD_COLUMN)
    return StructType.fromJson(json.loads(reader.json(texts).schema().json()))


def _apply_schema(records: DataFrame, fields: Sequence[StructField]) -> DataFrame:
    """Adds the columns `value0`, `value1`, ... and `corrupt`. Casting a struct renames its fields."""
    schema = StructType([*fields, StructField(_CORRUPT_RECORD_COLUMN, StringType())])
    renamed = [
        StructField(f"value{i}", _rename_nested_fields(field.dataType)) for i, field in enumerate(fields)
    ]
    parsed: Column = F.from_json("text", schema, {"columnNameOfCorruptRecord": _CORRUPT_RECORD_COLUMN})
    parsed = parsed.cast(StructType([*renamed, StructField("corrupt", StringType())]))
    return records.select("*", F.inline_outer(F.array(parsed)))  # a generator, so that it is evaluated once


def _rename_nested_fields(data_type: DataType) -> DataType:
    if isinstance(data_type, ArrayType):
        return ArrayType(_rename_nested_fields(data_type.elementType))
    if not isinstance(data_type, StructType):
        return data_type
    pairs = zip(make_unique_names(data_type.names), data_type.fields, strict=True)
    return StructType([StructField(name, _rename_nested_fields(field.dataType)) for name, field in pairs])


def _inspect_values(
    records: DataFrame, fields: Sequence[StructField], has_long_integers: bool
) -> tuple[set[int], list[list[int]]]:
    """The indices of the fields that must stay strings, and the groups of fields to merge into one column.

    One 2.0 among 64-bit integers makes Spark round them all to doubles. Keys that differ only in case are merged
    if they have the same type and no object has two of them.
    """
    double_indices = [
        index for index, field in enumerate(fields) if has_long_integers and field.dataType == DoubleType()
    ]
    indices_by_key = defaultdict(list)
    for index, field in enumerate(fields):
        indices_by_key[normalize_heading(field.name)].append(index)
    groups = [
        indices
        for indices in indices_by_key.values()
        if len(indices) > 1 and len({fields[index].dataType for index in indices}) == 1
    ]
    checks = [f"abs(value{index}) BETWEEN {2**53}D AND {2**64}D" for index in double_indices]
    checks += [" + ".join(f"int(value{index} IS NOT NULL)" for index in group) + " > 1" for group in groups]
    if not checks:
        return set(), []
    if not groups:  # only a record with an integer of 16 digits needs parsing
        records = records.where(F.col("text").rlike(_LONG_INTEGER))
    (results,) = _apply_schema(records, fields).selectExpr(*(f"any({check})" for check in checks)).collect()
    rounded_indices = set(itertools.compress(double_indices, results))
    merged_groups = [
        group
        for group, has_overlap in zip(groups, results[len(double_indices) :], strict=True)
        if not has_overlap and rounded_indices.isdisjoint(group)
    ]
    return rounded_indices, merged_groups


def _infer_partition_type(partition_values: Sequence[str | None]) -> str:
    """The first type through which every value round-trips. A numeric type would change `007`."""
    values = set(filter(None, partition_values))
    for name, parse in _PARTITION_TYPES.items():
        with contextlib.suppress(ValueError, OverflowError):
            if all(str(parse(value)) == value for value in values):
                return name
    return "string"


def _convert_batches(converter: InputConverter, name: str, decimal: str | None, batches: Batches) -> Batches:
    number_parser = NumberParser(name, decimal)
    input_count = len(converter.fields)
    for batch in batches:
        *columns, error_column = batch.columns
        rows = pc.indices_nonzero(error_column.is_valid()).to_pylist()
        errors = dict(zip(rows, error_column.drop_null().to_pylist(), strict=True))
        inputs = converter.convert(columns[:input_count], errors, number_parser)
        yield create_batch(inputs, columns[input_count:], errors)
