"""Applies the filter of `score_files` to a scan, before any row is scored."""

import dataclasses

import pyarrow as pa
from pyspark.sql import Column, DataFrame

from bigquant_spark.spark.io.parquet import row_filter
from bigquant_spark.spark.io.parquet.dataset import ParquetDataset
from bigquant_spark.spark.io.parquet.partitions import cast_partition_columns
from bigquant_spark.spark.io.parquet.scan import ParquetScan
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired
from bigquant_spark.spark.request import ScoringRequest

_INDEX_COLUMN = "bigquant_partition_index"
_UNUSED_OUTPUT_COLUMN = "bigquant_prediction"


def score_matching_rows(scan: ParquetScan, request: ScoringRequest, condition: str | Column) -> DataFrame:
    """Raises SparkReaderRequired."""
    scan.check_readable()
    if row_filter.has_star_argument(condition):  # it would expand to other columns in the queries below
        raise SparkReaderRequired("filter has the argument *")
    names = row_filter.list_mentioned_columns(scan.df, condition)
    if pruned_scan := _prune_partitions(scan, names, condition):
        return ParquetDataset(pruned_scan, request).score_rows()
    if (rows := row_filter.add_row_positions(scan.df)) is not None:
        # Spark's scan skips the partitions, row groups and pages that their values and statistics exclude.
        bitmaps = row_filter.collect_row_bitmaps(rows.where(condition), has_encoded_paths=True)
    else:
        # The condition may read a stored column that has the name of a result column.
        filter_request = dataclasses.replace(
            request, keep=names, output_column=_UNUSED_OUTPUT_COLUMN, truncated_column=None
        )
        rows = ParquetDataset(scan, filter_request).read_with_positions()
        bitmaps = row_filter.collect_row_bitmaps(rows.where(condition), has_encoded_paths=False)
    matching_paths = {path for path, _ in bitmaps}
    scan = scan.select_files([path in matching_paths for path in scan.files])
    return ParquetDataset(scan, request).score_selected_rows(bitmaps)


def _prune_partitions(scan: ParquetScan, names: list[str], condition: str | Column) -> ParquetScan | None:
    """The files that satisfy `condition`, if it is a function of their partition values alone. Reads no file."""
    file_values = scan.get_partition_values(names)
    # Spark need not reject a missing column: it would resolve `user` to the function of that name.
    if not names or not file_values or any(len(values) < len(names) for values in file_values):
        return None
    keys = [tuple(values[name] for name in names) for values in file_values]
    distinct_keys = list(dict.fromkeys(keys))
    columns = [pa.array(values, pa.string()) for values in zip(*distinct_keys, strict=True)]
    table = pa.table([*columns, pa.array(range(len(distinct_keys)))], [*names, _INDEX_COLUMN])
    partitions = scan.df.sparkSession.createDataFrame(table)
    partitions = cast_partition_columns(partitions, [scan.df.schema[name] for name in names])
    matching = row_filter.apply_condition(partitions, condition)
    if matching is None:
        return None
    matching_keys = {distinct_keys[row[0]] for row in matching.select(_INDEX_COLUMN).collect()}
    return scan.select_files([key in matching_keys for key in keys])
