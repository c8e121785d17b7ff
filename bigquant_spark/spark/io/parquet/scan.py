"""Opens a Parquet input as a DataFrame, which defines the rows and types that the workers must reproduce."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from bigquant_spark.errors import InputError, SetupError
from bigquant_spark.spark.errors import SPARK_ERRORS, get_error_message, translate_read_errors
from bigquant_spark.spark.io.delta import has_deltalake
from bigquant_spark.spark.io.parquet.arrow_dataset import ArrowDataset, open_arrow_dataset
from bigquant_spark.spark.io.parquet.layout import read_all_files
from bigquant_spark.spark.io.parquet.partitions import PartitionValues, find_partition_values
from bigquant_spark.spark.io.parquet.table_formats import STREAMING_SINK, detect_table_format
from bigquant_spark.spark.io.paths import is_hidden_from_spark, list_input_files
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired


@dataclass(frozen=True)
class ParquetScan:
    """A DataFrame and its files.

    Attributes:
        name: The input, for messages.
        df: The rows.
        files: The URIs of the files that the workers read.
        spark_reader_reason: Why the rows of `df` are not simply those of its files, or None.
        partition_values: Those of each file if pyarrow listed them, and None if Spark did.
    """

    name: str
    df: DataFrame
    files: list[str]
    spark_reader_reason: str | None = None
    partition_values: list[PartitionValues] | None = None

    @classmethod
    def from_frame(cls, name: str, df: DataFrame, table_format: str | None = None) -> ParquetScan:
        # Spark also lists the summary files `_metadata` and `_common_metadata`.
        files = [file for file in list_input_files(df) if not is_hidden_from_spark(file)]
        return cls(name, df, files, table_format and f"{name} is a {table_format} table")

    @classmethod
    def from_dataset(cls, name: str, dataset: ArrowDataset) -> ParquetScan:
        return cls(name, dataset.df, [file.path for file in dataset.files], None, dataset.partition_values)

    def check_readable(self) -> None:
        """Raises SparkReaderRequired unless the rows of `df` are those of its files."""
        if self.spark_reader_reason:
            raise SparkReaderRequired(self.spark_reader_reason)

    def get_partition_values(self, names: Sequence[str]) -> list[PartitionValues]:
        """For each file, the unparsed values of the columns in `names` that are partition columns."""
        if self.partition_values is None:
            return find_partition_values(self.df, self.files, names)
        selected = set(names)
        return [
            {name: value for name, value in values.items() if name in selected}
            for values in self.partition_values
        ]

    def select_files(self, is_selected: Sequence[bool]) -> ParquetScan:
        """Narrows `files`, and leaves `df` unchanged."""
        return dataclasses.replace(
            self,
            files=list(itertools.compress(self.files, is_selected)),
            partition_values=self.partition_values
            and list(itertools.compress(self.partition_values, is_selected)),
        )


def open_parquet(spark: SparkSession, paths: Sequence[str]) -> ParquetScan:
    """The scan of files, directories or globs, or of one table."""
    if dataset := open_arrow_dataset(spark, paths):
        return ParquetScan.from_dataset(_format_paths(paths), dataset)
    return open_with_spark(spark, paths)


def open_with_spark(spark: SparkSession, paths: Sequence[str]) -> ParquetScan:
    name = _format_paths(paths)
    tables = {path: table_format for path in paths if (table_format := detect_table_format(spark, path))}
    if not tables:
        with translate_read_errors(f"{name} cannot be read as Parquet"):
            return ParquetScan.from_frame(name, read_all_files(spark, *paths))
    path, table_format = tables.popitem()
    if len(paths) > 1:
        raise InputError(f"{path} is a {table_format} table, so it must be the only path.")
    if table_format == STREAMING_SINK:
        with translate_read_errors(f"{path} cannot be read as Parquet"):
            return ParquetScan.from_frame(path, spark.read.parquet(path), table_format)  # follows the log
    try:
        return ParquetScan.from_frame(path, spark.read.format(table_format).load(path), table_format)
    except SPARK_ERRORS as error:
        extra = (
            ", install bigquant_spark[deltalake]" if table_format == "delta" and not has_deltalake() else ""
        )
        raise SetupError(
            f"{path} is a {table_format} table, so reading its Parquet files directly would give wrong rows. Add "
            f"its connector to Spark (--packages){extra}, or read it as a catalog table. Spark's error: "
            f"{get_error_message(error)}"
        ) from error


def _format_paths(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1:,} more)"
