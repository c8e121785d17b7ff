"""A job's Parquet input: its data files, and the scan of those that the job has not excluded."""

import re
from dataclasses import dataclass

from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.spark.errors import SPARK_ERRORS, translate_read_errors
from bigquant_spark.spark.io.listing import (
    HIDDEN_FROM_SPARK_REASON,
    TABULAR_EXTENSIONS,
    InputFile,
    Listing,
    SkippedFile,
)
from bigquant_spark.spark.io.parquet.arrow_dataset import open_arrow_dataset, open_listed_files
from bigquant_spark.spark.io.parquet.layout import is_one_scan, read_selected_files
from bigquant_spark.spark.io.parquet.scan import ParquetScan, open_with_spark
from bigquant_spark.spark.io.parquet.table_formats import STREAMING_SINK
from bigquant_spark.spark.io.paths import (
    escape_glob,
    is_hidden_from_spark,
    requires_arrow,
    resolve_arrow_location,
)

# For more files, Spark's listing and schema merge take much time, and fill the heap of the driver's JVM.
_MAX_FILES_FOR_SPARK = 1024
# Spark and pyarrow's listing decode these escapes in a directory name differently.
_NON_ASCII_ESCAPE = re.compile("%[89A-Fa-f]")

# A scan, its files, and the other files of the input.
type OpenedScan = tuple[ParquetScan, list[InputFile], list[SkippedFile]]


@dataclass(frozen=True)
class ParquetInput:
    spark: SparkSession
    name: str
    listing: Listing
    table_format: str | None

    def list_data_files(self) -> list[InputFile] | None:
        """The files that have rows. None for a table whose connector may also apply deletes and updates."""
        if self.table_format is None:
            selected, _ = self.listing.select_files("parquet", TABULAR_EXTENSIONS["parquet"])
            return [file for file in selected if file.size and not is_hidden_from_spark(file.path)]
        if self.table_format == STREAMING_SINK:
            return self._get_listed_files(open_with_spark(self.spark, [self.name]))
        dataset = open_arrow_dataset(self.spark, [self.name])
        return dataset.files if dataset else None

    def open_many_files(self) -> OpenedScan | None:
        """A scan that pyarrow plans. None unless there are many files, and it finds the schema that Spark would."""
        spark, listing = self.spark, self.listing
        if (
            self.table_format
            or len(listing.files) - len(listing.excluded_files) <= _MAX_FILES_FOR_SPARK
            or not resolve_arrow_location(spark, listing.roots[0])
            or requires_arrow(spark, listing.roots[0])
        ):
            return None
        if not is_one_scan(self.name, listing) or any(
            _NON_ASCII_ESCAPE.search(file.path) for file in listing.files
        ):
            return None
        try:
            dataset = open_listed_files(spark, self.name, listing)
            scan = ParquetScan.from_dataset(self.name, dataset)
            first_types = spark.read.parquet(escape_glob(scan.files[0])).dtypes
        except (InputError, *SPARK_ERRORS):  # Spark's reader then reports or ignores the file
            return None
        is_same_schema = set(first_types) <= set(scan.df.dtypes)
        return (scan, dataset.files, dataset.skipped_files) if is_same_schema else None

    def open_scan(self) -> OpenedScan:
        if dataset := open_arrow_dataset(self.spark, [self.name]):
            if self.listing.excluded_files:
                dataset = dataset.select_files(self._omit_excluded(dataset.files))
            return ParquetScan.from_dataset(self.name, dataset), dataset.files, dataset.skipped_files
        scan = None if self.listing.excluded_files else open_with_spark(self.spark, [self.name])
        # The manifest would not record a file that was created or filled after the listing.
        if scan is None or len(self._get_listed_files(scan)) < len(scan.files):
            scan = self._open_listed_files() or scan
        assert scan
        # A table's log determines which files are part of it.
        return scan, self._get_listed_files(scan), [] if self.table_format else self._list_skipped_files(scan)

    def _open_listed_files(self) -> ParquetScan | None:
        listed_files = self.list_data_files()
        if not listed_files:
            return None
        with translate_read_errors(f"{self.name} cannot be read as Parquet"):
            df = read_selected_files(self.spark, self.name, self.listing, self._omit_excluded(listed_files))
            return ParquetScan.from_frame(self.name, df)

    def _omit_excluded(self, files: list[InputFile]) -> list[InputFile]:
        excluded_paths = {file.path for file in self.listing.excluded_files}
        return [file for file in files if file.path not in excluded_paths]

    def _get_listed_files(self, scan: ParquetScan) -> list[InputFile]:
        scanned_paths = set(scan.files)
        return [file for file in self.listing.files if file.size and file.path in scanned_paths]

    def _list_skipped_files(self, scan: ParquetScan) -> list[SkippedFile]:
        selected, skipped = self.listing.select_files("parquet", TABULAR_EXTENSIONS["parquet"])
        for file in selected:
            skipped.append(SkippedFile(file.path, HIDDEN_FROM_SPARK_REASON if file.size else "it is empty"))
        scanned_paths = set(scan.files)
        return [file for file in skipped if file.path not in scanned_paths]
