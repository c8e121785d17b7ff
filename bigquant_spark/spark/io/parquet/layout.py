"""Builds a DataFrame of all Parquet files under a path, with the columns of all of them.

By itself, Spark ignores subdirectories beside files and files beside partition directories, and takes the
columns from one file.
"""

import contextlib
import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import (
    ArrayType,
    DataType,
    DoubleType,
    FloatType,
    IntegralType,
    StringType,
    StructField,
    StructType,
)

from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.errors import SPARK_ERRORS
from bigquant_spark.spark.io.listing import TABULAR_EXTENSIONS, InputFile, Listing, filter_by_extension
from bigquant_spark.spark.io.parquet.arrow_schema import SPARK_SCHEMA_KEY
from bigquant_spark.spark.io.parquet.file import READ_ERRORS, read_footer
from bigquant_spark.spark.io.paths import (
    HadoopPath,
    escape_glob,
    find_common_directory,
    is_hidden_from_spark,
    list_input_files,
    normalize_uri,
    resolve_arrow_location,
)
from bigquant_spark.spark.session import is_connect

# A column that has two of these types gets the later one. A column of only nulls is stored as `void` or `int`.
_WIDENING_ORDER = ("void", "tinyint", "smallint", "int", "bigint", "float", "double")
_MAX_COMPARED_FILES = 1024
_EXTENSIONS = TABULAR_EXTENSIONS["parquet"]

# The directory above a file's partition directories, and the names of their columns.
type _Partitioning = tuple[str, tuple[str, ...]]


def read_all_files(spark: SparkSession, *paths: str) -> DataFrame:
    """One scan if the files have a uniform layout, and otherwise a union of scans."""
    local_files = _list_local_files(spark, paths)
    df = _read_uniform_layout(spark, paths, local_files) if local_files else None
    if df is not None:
        return df
    binary_files = spark.read.format("binaryFile").load(list(paths), recursiveFileLookup=True)
    listed_files = [file for file in list_input_files(binary_files) if not is_hidden_from_spark(file)]
    df = _read_uniform_layout(spark, paths, listed_files) if listed_files != local_files else None
    if df is not None:
        return df
    # This scan reads no content, and omits empty files, such as the directory markers of object stores.
    non_empty_files = {normalize_uri(row[0]) for row in binary_files.select("_metadata.file_path").collect()}
    files = [file for file in filter_by_extension(listed_files, _EXTENSIONS) if file in non_empty_files]
    if not files:
        return spark.read.parquet(*paths)  # raises Spark's error
    root = _find_root(paths, listed_files)
    return _read_mixed_layout(spark, {file: _find_partitioning(root, file) for file in files})


def read_selected_files(
    spark: SparkSession, path: str, listing: Listing, files: Sequence[InputFile]
) -> DataFrame:
    """Some of the files in the `listing` of `path`, with the partition columns that `read_all_files` gives them."""
    root = _find_root([path], [file.path for file in listing.files])
    is_uniform = is_one_scan(path, listing)
    partitionings = {
        # Spark looks for partition directories only below each match of a glob.
        file.path: _find_partitioning(listing.get_root(file) if is_uniform else root, file.path)
        for file in files
    }
    return _read_mixed_layout(spark, partitionings)


def is_one_scan(path: str, listing: Listing) -> bool:
    """Whether Spark accepts the layout of `listing`. It rejects partitions below several matches of a glob."""
    if len(listing.roots) > 1 and any(map(listing.get_partition_values, listing.files)):
        return False
    return _has_uniform_layout([path], [file.path for file in listing.files])


def _read_mixed_layout(spark: SparkSession, partitionings: dict[str, _Partitioning]) -> DataFrame:
    """The union of one scan for each combination of a schema and a partitioning, which is given for each file."""
    files = list(partitionings)
    schema_groups = _group_by_schema(spark, files)
    merged_schema = merge_schemas([schema for schema, _ in schema_groups])
    scans = []
    for stored_schema, schema_files in schema_groups:
        files_by_partitioning = defaultdict(list)
        for file in schema_files:
            files_by_partitioning[partitionings[file]].append(file)
        for (base_path, partition_names), scan_files in files_by_partitioning.items():
            options = {"basePath": base_path} if partition_names else {"recursiveFileLookup": "true"}
            scans.append((spark.read.options(**options), scan_files, stored_schema, partition_names))
    frames = [_read_with_schema(reader, paths, stored, merged_schema) for reader, paths, stored, _ in scans]
    if string_fields := _find_conflicting_partitions(frames, merged_schema):
        for index, (reader, paths, stored, partition_names) in enumerate(scans):
            fields = [field for field in string_fields if field.name.lower() in partition_names]
            frames[index] = _read_with_schema(reader, paths, stored, StructType([*merged_schema, *fields]))
    return functools.reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), frames)


def _find_conflicting_partitions(frames: Sequence[DataFrame], stored_schema: StructType) -> list[StructField]:
    """The partition columns that are strings in only some scans. A union would cast those strings to numbers."""
    stored_names = {name.lower() for name in stored_schema.names}
    types_by_name = defaultdict(set)
    for field in itertools.chain(*(df.schema for df in frames)):
        if field.name.lower() not in stored_names:
            types_by_name[field.name].add(field.dataType)
    return [
        StructField(name, StringType())
        for name, data_types in types_by_name.items()
        if len(data_types) > 1 and StringType() in data_types
    ]


def _list_local_files(spark: SparkSession, paths: Sequence[str]) -> list[str] | None:
    """Ten times faster than Spark's listing. None unless the driver can list `paths` on a local file system."""
    if is_connect(spark):
        return None
    roots = []
    for hadoop_path in (HadoopPath(spark, path) for path in paths):
        if not (resolve_arrow_location(spark, str(hadoop_path)) or "").startswith("/"):
            return None
        roots += hadoop_path.expand_glob()
    try:
        return [file.path for file in Listing(spark, roots).files]
    except InputError:  # the directory may be one that Spark does not list
        return None


def _has_uniform_layout(paths: Sequence[str], files: Sequence[str]) -> bool:
    """Whether the `files` of `paths` are all Parquet files, in directories of the same partition columns."""
    root = _find_root(paths, files)
    partitionings = {_find_partitioning(root, file) for file in files}
    return len(partitionings) == 1 and filter_by_extension(files, _EXTENSIONS) == files


def _read_uniform_layout(spark: SparkSession, paths: Sequence[str], files: Sequence[str]) -> DataFrame | None:
    """Spark's own DataFrame for `paths`, if it has all of `files`."""
    if not _has_uniform_layout(paths, files):
        return None
    # Spark rejects some layouts and mixes of types. A corrupt file fails again in the caller.
    with contextlib.suppress(*SPARK_ERRORS):
        merges_schemas = not _has_uniform_schema(spark, files)
        df = spark.read.parquet(*paths, mergeSchema=merges_schemas)
        read_files = set(list_input_files(df))
        if not merges_schemas and read_files > set(files):  # Spark prefers `_metadata`, which may be stale
            return spark.read.parquet(*paths, mergeSchema=True)
        if read_files.issuperset(files):
            return df
    return None


def _has_uniform_schema(spark: SparkSession, files: Sequence[str]) -> bool:
    """False if unknown. pyarrow reads a local footer far faster than Spark's schema merge."""
    if is_connect(spark) or len(files) > _MAX_COMPARED_FILES or not files[0].startswith("file:"):
        return False
    try:
        first = _read_schemas(files[0])
        return all(_read_schemas(file) == first for file in files[1:])
    except READ_ERRORS:
        return False


def _read_schemas(file: str) -> tuple[pq.ParquetSchema, bytes | None]:
    """The Parquet schema of a local file, and the Spark schema that overrides it."""
    with pa.OSFile(file.removeprefix("file:")) as source:
        metadata = read_footer(source).metadata
    return metadata.schema, (metadata.metadata or {}).get(SPARK_SCHEMA_KEY)


def _find_root(paths: Sequence[str], files: Sequence[str]) -> str:
    """The files' common directory, or the one above it if that is a partition that `paths` do not name."""
    root = find_common_directory(files)
    while True:
        name, equals, _ = posixpath.basename(root).partition("=")
        if not equals or any(f"{name}=" in path for path in paths):
            return root
        root = posixpath.dirname(root)


def _find_partitioning(root: str, file: str) -> _Partitioning:
    """The directory above the innermost run of `column=value` directories, and the names of their columns."""
    directories = file.removeprefix(root).split("/")[1:-1]
    names: list[str] = []
    while directories and ("=" in directories[-1] or not names):
        name, equals, _ = directories.pop().partition("=")
        if equals:
            names.insert(0, name.lower())
    return "/".join([root, *directories]) if names else "", tuple(names)


def _group_by_schema(spark: SparkSession, files: list[str]) -> list[tuple[StructType, list[str]]]:
    """Spark's merge fails if a column has two types, even if the job never reads it. Then this bisects."""
    try:
        df = spark.read.parquet(*map(escape_glob, files), mergeSchema=True, recursiveFileLookup=True)
        return [(df.schema, files)]
    except SPARK_ERRORS as error:
        if len(files) == 1 or not re.search("merge|merging", str(error), re.IGNORECASE):
            raise
    groups: dict[StructType, list[str]] = defaultdict(list)
    middle = len(files) // 2
    for schema, group in (*_group_by_schema(spark, files[:middle]), *_group_by_schema(spark, files[middle:])):
        groups[schema] += group
    return list(groups.items())


def merge_schemas(schemas: Sequence[StructType]) -> StructType:
    fields: dict[str, StructField] = {}
    for field in itertools.chain(*schemas):
        previous = fields.setdefault(field.name.lower(), field)
        if _get_widening_rank(field.dataType) > _get_widening_rank(previous.dataType):
            fields[field.name.lower()] = StructField(previous.name, field.dataType)
    return StructType(list(fields.values()))


def _read_with_schema(
    reader: DataFrameReader, files: Sequence[str], stored_schema: StructType, schema: StructType
) -> DataFrame:
    """Casts integers that Spark's reader cannot convert, as where pandas wrote doubles in files that have nulls."""
    stored_types = {field.name.lower(): field.dataType for field in stored_schema}
    fields = []
    casts = {}
    for field in schema:
        stored_type = stored_types.get(field.name.lower())
        if isinstance(stored_type, IntegralType) and isinstance(
            field.dataType, FloatType | DoubleType | StringType
        ):
            column = get_column(field.name)
            converted = column.cast(field.dataType)
            type_name = field.dataType.simpleString()
            message = f"Column {field.name!r} has an integer that would be rounded as {type_name}."
            is_lossless = converted.try_cast(stored_type).eqNullSafe(column)
            casts[field.name] = F.when(is_lossless, converted).otherwise(F.raise_error(message))
            field = StructField(field.name, stored_type)
        fields.append(field)
    df = reader.schema(StructType(fields)).parquet(*map(escape_glob, files))
    return df.withColumns(casts) if casts else df


def _get_widening_rank(data_type: DataType) -> int:
    if isinstance(data_type, ArrayType):
        return _get_widening_rank(data_type.elementType) + len(_WIDENING_ORDER)
    name = data_type.simpleString()
    return _WIDENING_ORDER.index(name) if name in _WIDENING_ORDER else len(_WIDENING_ORDER)
