"""Scores Parquet files that the workers read directly."""

import logging
import os
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.spark.column_selection import ColumnNames, select_model_inputs
from bigquant_spark.spark.errors import translate_read_errors
from bigquant_spark.spark.io.parquet.dataset import ParquetDataset
from bigquant_spark.spark.io.parquet.filtered_scan import score_matching_rows
from bigquant_spark.spark.io.parquet.scan import open_parquet
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.scoring import score_columns
from bigquant_spark.spark.session import is_connect

_log = logging.getLogger(__name__)


def score_files(
    spark: SparkSession,
    model: Model,
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    columns: ColumnNames,
    *,
    filter: str | Column | None = None,
    keep: Sequence[str] | None = None,
    top_k: int | None = None,
    output_column: str = "prediction",
    truncated_column: str | None = None,
) -> DataFrame:
    """Like `score` on `spark.read.parquet(path).where(filter)`, but the model's inputs do not pass through the JVM.

    If the workers cannot read the files exactly as Spark would, this logs a warning and uses Spark's reader.

    Args:
        spark: The session.
        model: A float or quantized model.
        path: A Parquet file, a directory or a glob, or a list of them.
        columns: The input column's name, a list of names, or a dict from the model's input names to column names.
        filter: A deterministic condition on the input's columns, as SQL or as a Column. It is evaluated at once,
            from its own columns alone. The workers then skip the files and row groups that have no matching row.
        keep: The columns to return. The default is all columns except the inputs that are not strings.
        top_k: If set, the prediction lists this many of the most probable labels.
        output_column: The name of the prediction column. The error column has this name followed by `_error`.
        truncated_column: If set, the name of a further column, which is true where a text was truncated.

    Returns:
        The `keep` columns, the prediction column and the error column.

    Raises:
        InputError: `path` is not readable as Parquet, a column is missing or unsupported, or an option is invalid.
        SetupError: `path` is a Delta, Iceberg or Hudi table, and Spark lacks its connector.
    """
    request = ScoringRequest(
        model,
        columns,
        keep,
        top_k,
        output_column=output_column,
        truncated_column=truncated_column,
        # Classic Spark can collect a disabled TIME column, so there it retains the type from Spark's reader.
        casts_time_to_string=is_connect(spark),
    )
    paths = [path] if isinstance(path, str | os.PathLike) else path
    if not paths:
        raise InputError("path is an empty list. Pass at least one file, directory or glob.")
    scan = open_parquet(spark, list(dict.fromkeys(os.fspath(entry) for entry in paths)))
    df = scan.df if filter is None else _apply_filter(scan.df, filter)
    try:
        if filter is None:
            return ParquetDataset(scan, request).score_rows()
        return score_matching_rows(scan, request, filter)
    except SparkReaderRequired as reason:
        _log.warning("score_files uses Spark's reader, since %s.", reason)
        inputs = select_model_inputs(df, model, columns)
        return score_columns(df, request, inputs, request.select_kept_columns(df, inputs))


def _apply_filter(df: DataFrame, condition: str | Column) -> DataFrame:
    with translate_read_errors("filter is not a condition on the input's columns"):
        filtered = df.where(condition)
        _ = filtered.schema  # Spark Connect analyzes lazily
    return filtered
