"""Lowers the batch size of Spark's Parquet or ORC reader, where a scored column would exhaust the JVM heap.

Spark has this setting only for the whole session, where a low value slows every other scan.
"""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from bigquant_spark.model import Model
from bigquant_spark.postprocessing import Postprocessor
from bigquant_spark.spark.batch_sizes import COLUMNAR_INPUT_KEY, get_max_batch_rows
from bigquant_spark.spark.column_selection import SelectedColumn
from bigquant_spark.spark.errors import SPARK_ERRORS
from bigquant_spark.spark.io.listing import TABULAR_EXTENSIONS
from bigquant_spark.spark.io.parquet.metadata import RowGroupSize, measure_row_groups
from bigquant_spark.spark.io.paths import escape_glob, list_input_files, resolve_arrow_locations
from bigquant_spark.spark.io.scans import explain_plan, find_file_scans
from bigquant_spark.spark.session import get_setting, lower_size_limit
from bigquant_spark.spark.tasks import map_on_executors, sample_evenly

_MAX_BATCH_BYTES = 32 << 20
_DEFAULT_BATCH_SIZE = 4096  # Spark's columnarReaderBatchSize
_MAX_SAMPLED_FILES = 32
# Captures a file stream's path. The lookahead excludes the binaryFile format by its columns.
_STREAM_SOURCE = re.compile(
    r"StreamingRelation (?:FileSource\[(.*?)\], \[(?!path#\d+, modificationTime#)|(?i:delta))"
)
_FORMATS_BY_EXTENSION = {".orc": "orc", **dict.fromkeys(TABULAR_EXTENSIONS["parquet"], "parquet")}


def limit_scan_batch_size(
    df: DataFrame, inputs: Sequence[SelectedColumn], model: Model, postprocessor: Postprocessor | None = None
) -> None:
    """Does nothing unless `inputs` come from Parquet or ORC files with large rows."""
    spark = df.sparkSession
    estimated_size = max(1, _MAX_BATCH_BYTES // max(1, model.preprocessor.estimate_row_bytes(model.graph)))
    max_size = _DEFAULT_BATCH_SIZE
    # With columnar input, the reader's whole batch goes to the UDF, and its predictions return as one batch.
    max_output_rows = get_max_batch_rows(model, postprocessor)
    if max_output_rows < max_size and get_setting(spark, COLUMNAR_INPUT_KEY) == "true":
        max_size = max_output_rows
    if min(estimated_size, max_size) >= _DEFAULT_BATCH_SIZE:
        return
    # A query that cannot be planned fails with Spark's own error when it runs.
    with contextlib.suppress(*SPARK_ERRORS):
        measured_sizes = _measure_batch_sizes(df.select(*(selected.column for selected in inputs)))
        for file_format, measured_size in measured_sizes:
            batch_size = min(measured_size or estimated_size, max_size)
            if batch_size < _DEFAULT_BATCH_SIZE:
                lower_size_limit(spark, f"spark.sql.{file_format}.columnarReaderBatchSize", batch_size)


def _get_batch_size(row_groups: Sequence[RowGroupSize]) -> int:
    """A batch never spans row groups, so a row group within the limit imposes no batch size."""
    batch_sizes = (
        row_count * _MAX_BATCH_BYTES // decoded_bytes
        for row_count, decoded_bytes in row_groups
        if decoded_bytes > _MAX_BATCH_BYTES
    )
    return max(1, min(batch_sizes, default=_DEFAULT_BATCH_SIZE))


def _measure_batch_sizes(df: DataFrame) -> list[tuple[str, int | None]]:
    """The format of each of `df`'s scans, and its largest safe batch size if that can be measured."""
    spark = df.sparkSession
    if df.isStreaming:
        paths = set(_STREAM_SOURCE.findall(explain_plan(df, "simple")))
        return [measured for path in paths for measured in _measure_stream_source(spark, path)]
    scans = find_file_scans(df)
    files = list_input_files(df) if scans else []
    sizes = []
    for scan in scans:
        scan_files = files
        if scan.first_location and (len(scans) > 1 or not files):
            # A join lists the files of all its scans, and a cached DataFrame lists none.
            scan_files = [file for file in files if f"{file}/".startswith(f"{scan.first_location}/")]
            scan_files = scan_files or _list_files(spark, escape_glob(scan.first_location))
        sizes.append((scan.format, _measure_files(spark, scan.format, scan_files, scan.reads_column)))
    return sizes


def _measure_stream_source(spark: SparkSession, path: str) -> list[tuple[str, int | None]]:
    """A stream's plan has neither its format nor its pruned columns, so this inspects the existing files."""
    files = _list_files(spark, path) if path else []
    if not files:
        return [("parquet", None), ("orc", None)]
    file_format = _FORMATS_BY_EXTENSION.get(posixpath.splitext(files[0])[1].lower())
    if not file_format:
        return []
    return [(file_format, _measure_files(spark, file_format, files, lambda name: True))]


def _list_files(spark: SparkSession, glob: str) -> list[str]:
    try:
        return list_input_files(_read_file_metadata(spark, "parquet", [glob]))
    except SPARK_ERRORS:
        return []


def _measure_files(
    spark: SparkSession, file_format: str, files: list[str], is_read: Callable[[str], bool]
) -> int | None:
    if not files:
        return None
    files = sample_evenly(files, _MAX_SAMPLED_FILES)
    try:
        row_groups = _read_footers(spark, files, is_read) if file_format == "parquet" else None
        if row_groups is None:
            row_groups = _measure_with_spark(spark, file_format, files)
    except SPARK_ERRORS:
        return None
    return _get_batch_size(row_groups)


def _read_footers(
    spark: SparkSession, files: list[str], is_read: Callable[[str], bool]
) -> list[RowGroupSize] | None:
    locations = resolve_arrow_locations(spark, files)
    if locations is None:
        return None
    measured = map_on_executors(spark, functools.partial(measure_row_groups, is_requested=is_read), locations)
    if None in measured:
        return None
    return [row_group for row_groups in measured for row_group in row_groups or ()]


def _measure_with_spark(spark: SparkSession, file_format: str, files: list[str]) -> list[RowGroupSize]:
    """Treats each file as one row group, with the compressed size of all its columns."""
    by_file = _read_file_metadata(spark, file_format, list(map(escape_glob, files))).groupBy("file_path")
    rows = by_file.agg(F.count(F.lit(1)), F.max("file_size")).collect()
    return [RowGroupSize(row_count, file_size) for _, row_count, file_size in rows]


def _read_file_metadata(spark: SparkSession, file_format: str, globs: list[str]) -> DataFrame:
    """Each row's `file_path` and `file_size`, for which Spark decodes no column."""
    reader = spark.read.format(file_format).schema("bigquant_no_such_column string")
    files = reader.option("recursiveFileLookup", True).load(globs)
    return files.select("_metadata.file_path", "_metadata.file_size")
