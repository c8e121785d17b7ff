"""Score Parquet, CSV, JSON Lines, a directory of images or a catalog table, and write Parquet."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from bigquant_spark.cli import QUALITY_CHECK_FAILED, argument_types, input_options, job_options
from bigquant_spark.errors import InputError, sanitize_message

if TYPE_CHECKING:
    from bigquant_spark.spark.job.summary import Summary

_MAX_PRINTED_SKIPPED_FILES = 10
# The flags that are keyword arguments of `run_job` under the same names.
_FORWARDED_OPTIONS = (
    *("input", "output", "keep", "top_k", "output_column", "truncated_column", "udf"),
    *("overwrite", "incremental", "allow_deleted_files", "partition_by"),
    *("max_error_rate", "allow_empty", "show"),
    *("format", "encoding", "separator", "quoting", "decimal", "header_line"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="FILE.bq", help="a path on the driver, or a URI")
    add("--input", required=True, help="a file, a directory, a glob or a table's name")
    add("--output", "-o", metavar="DIRECTORY", help="a path or a URI")
    input_options.add_input_arguments(parser)
    keep = "the columns to copy to the output (default: all but the model's inputs, of which text stays)"
    add("--keep", nargs="*", action=argument_types.AppendNames, metavar="NAME", help=keep)
    add(
        "--top-k",
        type=argument_types.parse_positive_integer,
        metavar="K",
        help="list the K most probable labels, not the raw output",
    )
    add("--output-column", default="prediction", metavar="NAME", help="default: prediction")
    add("--truncated-column", metavar="NAME", help="add a column that is true where a text was truncated")
    add("--udf", choices=["pandas", "arrow"], help="read with Spark and score through this kind of UDF")
    add("--overwrite", action="store_true", help="replace an earlier output, once this run has succeeded")
    add("--incremental", action="store_true", help="append the rows of the input files that the output lacks")
    deleted = "with --incremental, append new files even where files that were scored have been deleted"
    add("--allow-deleted-files", action="store_true", help=deleted)
    add(
        "--partition-by",
        nargs="+",
        action=argument_types.AppendNames,
        metavar="NAME",
        help="write a `column=value` directory for each value of these columns",
    )
    add("--allow-empty", action="store_true", help="let a result of 0 rows replace an earlier output")
    rate = (
        f"above this fraction of invalid rows, exit with {QUALITY_CHECK_FAILED} and keep any earlier output"
    )
    add("--max-error-rate", type=argument_types.parse_fraction, metavar="FRACTION", help=rate)
    add("--summary", type=Path, metavar="FILE.json", help="also write the summary here, on the driver")
    add(
        "--show",
        type=argument_types.parse_positive_integer,
        metavar="ROWS",
        help="print the first rows of the output",
    )
    job_options.add_job_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.model import load
    from bigquant_spark.spark.job.api import run_job
    from bigquant_spark.spark.job.errors import QualityError
    from bigquant_spark.spark.job.overlap import check_summary_file
    from bigquant_spark.spark.request import ScoringRequest

    # These checks fail before Spark starts.
    if options.output is None and options.output_table is None:
        raise InputError("The job has no output. Pass --output or --output-table.")
    if options.summary:
        check_summary_file(options.summary, {"model": options.model, "config file": options.config})
    model = load(options.model)
    columns = input_options.get_input_columns(model, options)
    ScoringRequest(model, columns, top_k=options.top_k).get_result_type()
    arguments = {name: getattr(options, name) for name in _FORWARDED_OPTIONS}
    arguments |= job_options.get_job_arguments(options)
    spark = input_options.start_command_session(options, writes_table=options.output_table is not None)
    try:
        summary = run_job(spark, model, columns=columns, summary_path=options.summary, **arguments)
    except QualityError as error:
        _print_text(_format_summary(error.summary), sys.stdout)
        _print_text(f"bigquant: {error}", sys.stderr)
        return QUALITY_CHECK_FAILED
    _print_text(_format_summary(summary), sys.stdout)
    return 0


def _format_summary(summary: Summary) -> str:
    if summary.writer is None:
        return f"0 rows: {summary.output} already has the rows of every input file"
    lines = [f"Wrote {summary.output} (read by: {summary.reader}; kernels: {', '.join(summary.kernel_sets)})"]
    if summary.resumed_rows:
        lines.append(f"Resumed an interrupted run, which had scored {summary.resumed_rows:,} rows")
    if summary.skipped:
        lines.append(f"Skipped files: {summary.skipped_files:,} (_summary.json lists them all)")
        lines += [
            f"  {file['path']}: {file['reason']}" for file in summary.skipped[:_MAX_PRINTED_SKIPPED_FILES]
        ]
    if summary.skipped_lines:
        lines.append(
            f"Skipped lines: {summary.skipped_lines:,} (above a header, or only spaces and separators)"
        )
    if summary.errors_by_cause:
        lines.append("Errors by cause:")
        lines += [f"  {cause}: {count:,}" for cause, count in summary.errors_by_cause.items()]
    if summary.audit:
        lines += job_options.format_audit(summary.audit)
    lines.append(
        f"{summary.rows:,} rows, {summary.errors:,} errors, {summary.truncated:,} cut to the length limit, "
        f"{summary.rows_per_second:,} rows a second"
    )
    return "\n".join(lines)


def _print_text(text: str, stream: TextIO) -> None:
    print(sanitize_message(text), file=stream)
