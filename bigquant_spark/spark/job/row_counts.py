"""Checks, before the commit, that no row was lost or duplicated between the input and the written files."""

import contextlib
from collections.abc import Callable

from pyspark.sql import SparkSession

from bigquant_spark.errors import BigQuantError
from bigquant_spark.spark.io.parquet.file import read_footer
from bigquant_spark.spark.io.paths import requires_arrow
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.writing.compaction import SplitFile
from bigquant_spark.spark.session import create_hadoop_configuration, get_java_class
from bigquant_spark.storage import open_file


def count_staged_rows(file_system: FileSystem, data_location: str, files: list[SplitFile]) -> list[SplitFile]:
    """`files` with the row counts in their footers. A missing or corrupt file has 0."""

    def recount_file(split_file: SplitFile) -> SplitFile:
        split, file = split_file
        try:
            return split, file._replace(rows=_read_row_count(f"{data_location}/{file.path}"))
        except FileNotFoundError, ValueError:
            return split, file._replace(rows=0)

    return file_system.map_files(recount_file, files)


def _read_row_count(location: str) -> int:
    with open_file(location) as source:
        return read_footer(source).metadata.num_rows


def create_row_counter(spark: SparkSession, directory_uri: str) -> Callable[[str], int]:
    """A function from the URI of a Parquet file in a directory to its row count, which needs no Spark job.

    Where it can, it reads the footer in the JVM, with the storage and encryption settings that wrote the file.
    """
    if requires_arrow(spark, directory_uri):
        return _read_row_count
    configuration = create_hadoop_configuration(spark)
    path_class = get_java_class(spark, "org.apache.hadoop.fs.Path")
    reader_class = get_java_class(spark, "org.apache.parquet.hadoop.ParquetFileReader")
    open_reader = reader_class.open  # each attribute lookup is a Py4J round trip

    def count_rows(uri: str) -> int:
        with contextlib.closing(open_reader(configuration, path_class(uri))) as reader:
            return reader.getRecordCount()

    return count_rows


def check_row_counts(input_count: int | None, scored_count: int, written_count: int) -> None:
    """`input_count` is None if only scoring reads the input."""
    if input_count is not None and scored_count != input_count:
        raise BigQuantError(
            f"The input has {input_count:,} rows, but {scored_count:,} were scored, so nothing was committed. "
            "Check that no input file is corrupt, or was changed or deleted while the job ran."
        )
    if written_count != scored_count:
        raise BigQuantError(
            f"{scored_count:,} rows were scored, but the staged files have {written_count:,}, so nothing was "
            "committed. Check that the driver and all executors see the same storage at the output path."
        )
