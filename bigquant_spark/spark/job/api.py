"""`run_job`, the scoring job of `bigquant score` as a function."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError, SetupError
from bigquant_spark.model import Model, load
from bigquant_spark.spark.column_selection import ColumnNames
from bigquant_spark.spark.io.source import InputFormat, InputSource, get_default_columns
from bigquant_spark.spark.io.text.options import Quoting, TextOptions
from bigquant_spark.spark.job.audit import DEFAULT_AUDIT_FRACTION, Audit
from bigquant_spark.spark.job.errors import QualityError, translate_job_errors
from bigquant_spark.spark.job.options import JobOptions
from bigquant_spark.spark.job.output_formats import OutputFormat, open_output
from bigquant_spark.spark.job.overlap import check_summary_file
from bigquant_spark.spark.job.runner import JobRunner
from bigquant_spark.spark.job.summary import Summary
from bigquant_spark.spark.request import ScoringRequest, UdfType, check_model
from bigquant_spark.spark.session import is_connect


def run_job(
    spark: SparkSession,
    model: Model | str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    columns: ColumnNames | None = None,
    keep: Sequence[str] | None = None,
    top_k: int | None = None,
    output_column: str = "prediction",
    truncated_column: str | None = None,
    udf: UdfType | None = None,
    overwrite: bool = False,
    incremental: bool = False,
    allow_deleted_files: bool = False,
    partition_by: str | Sequence[str] | None = None,
    max_error_rate: float | None = None,
    allow_empty: bool = False,
    output_format: OutputFormat = "parquet",
    output_table: str | None = None,
    audit_model: Model | str | os.PathLike[str] | None = None,
    audit_fraction: float = DEFAULT_AUDIT_FRACTION,
    audit_tolerance: float | None = None,
    summary_path: str | os.PathLike[str] | None = None,
    show: int | None = None,
    format: InputFormat | None = None,
    encoding: str = "utf-8",
    separator: str | None = None,
    quoting: Quoting | None = None,
    decimal: Literal[".", ","] | None = None,
    header_line: int | None = None,
) -> Summary:
    """Scores files or a table, and commits the rows with a summary and a manifest. Resumes an interrupted run.

    Args:
        spark: A classic session.
        model: A model, or the path or URI of a saved one.
        input: A file, a directory, a glob, or with `format="table"` the name of a catalog table.
        output: The output directory. With `output_table`, an optional staging directory.
        columns: The model's input columns, as for `score`. The default is those that it was calibrated on, or else
            its input names, or `content` for images.
        keep: The columns to copy to the output. The default is all columns except the inputs that are not strings.
        top_k: If set, the prediction lists this many of the most probable labels.
        output_column: The name of the prediction column. The error column has this name followed by `_error`.
        truncated_column: If set, the name of a further column, which is true where a text was truncated.
        udf: If set, Spark reads the input and scores it through this type of UDF.
        overwrite: Whether to replace an earlier output, once this run has succeeded.
        incremental: Whether to score only the input files that the output's manifest lacks, and append their rows.
        allow_deleted_files: Whether `incremental` appends new files that may have replaced scored ones.
        partition_by: The columns that become `column=value` directories of the output.
        max_error_rate: The largest acceptable fraction of invalid rows. With 1, the job also accepts an input whose
            rows are all invalid.
        allow_empty: Whether an empty result replaces an output that has rows.
        output_format: "parquet" or "delta".
        output_table: The name of a table to write through Spark's catalog.
        audit_model: The float model, or its path or URI. If set, a sample of the rows is also scored with it.
        audit_fraction: The fraction of the rows to audit.
        audit_tolerance: The largest error that passes the audit. The default is the one of the model's quantization.
        summary_path: A file on the driver for a copy of the summary.
        show: If set, prints this many of the scored rows.
        format: "parquet", "csv", "jsonl", "images" or "table". The default follows from the files' extensions.
        encoding: That of CSV and JSON Lines files.
        separator: That of CSV values. This and the next three options are inferred from each file by default.
        quoting: How a CSV value escapes a quote: "double", "backslash", "escape" or "none".
        decimal: The decimal mark.
        header_line: The line number of a CSV file's header.

    Returns:
        The summary, whose attributes are the keys of `_summary.json`.

    Raises:
        QualityError: The job ran, but its result failed a quality check. The error has the `summary`.
        BigQuantError: The job failed. The message states the cause and the state of the output.
    """
    if is_connect(spark):
        raise SetupError("run_job needs a classic session. Over Spark Connect, call score or score_files.")
    if not isinstance(input, str | os.PathLike):
        raise InputError(f"input must be one path, glob or table name, not a {type(input).__name__}.")
    options = JobOptions(
        overwrite,
        incremental,
        allow_deleted_files,
        [partition_by] if isinstance(partition_by, str) else list(partition_by or ()),
        max_error_rate,
        allow_empty,
        None if summary_path is None else Path(summary_path),
        show,
    )
    if options.summary_path:
        models = {"model": model, "audit model": audit_model}
        paths = {name: value for name, value in models.items() if isinstance(value, str | os.PathLike)}
        check_summary_file(options.summary_path, paths)
    loaded_model = load(model) if isinstance(model, str | os.PathLike) else model
    check_model(loaded_model)
    request = ScoringRequest(
        loaded_model,
        get_default_columns(loaded_model) if columns is None else columns,
        keep,
        top_k,
        udf,
        output_column,
        truncated_column=truncated_column,
    )
    audit = None if audit_model is None else Audit(loaded_model, audit_model, audit_fraction, audit_tolerance)
    text_options = TextOptions(encoding, separator, quoting, decimal, header_line)
    output_path = None if output is None else os.fspath(output)
    output_name = output_table or output_path or "the output"
    with translate_job_errors(spark, output_name):
        source = InputSource.from_name(spark, os.fspath(input), loaded_model, format, text_options)
        opened_output = open_output(spark, output_path, output_format, output_table)
        summary, failure = JobRunner(source, request, opened_output, options, audit).run()
    if options.summary_path:
        options.summary_path.write_text(summary.to_json())
    if summary.rejected:
        message = f"The earlier output in {output_name} is unchanged, and the rejected output is in {summary.output}"
        raise QualityError.from_summary(f"{failure}. {message}", summary)
    if failure:
        raise QualityError.from_summary(
            f"{failure}. The output is kept, as no earlier one had rows.", summary
        )
    return summary
