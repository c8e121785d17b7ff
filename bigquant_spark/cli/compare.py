"""Measure a quantized model against its float source, output by output and layer by layer."""

import argparse
import sys

from bigquant_spark.cli import QUALITY_CHECK_FAILED, import_options, report_options
from bigquant_spark.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    import_options.add_import_arguments(parser)
    parser.add_argument("model", metavar="MODEL.bq", help="the quantized model")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help=f"exit with {QUALITY_CHECK_FAILED} if the error is larger",
    )
    report_options.add_rows_arguments(parser, required=True)
    report_options.add_report_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.model import load
    from bigquant_spark.reports.comparison import compare

    tolerance = options.tolerance
    if tolerance is not None and not 0 < tolerance < float("inf"):
        raise InputError(f"--tolerance must be a positive number, not {tolerance}; 5% is 0.05.")
    report_options.validate_html_path(options)
    model = load(options.model)
    float_model = report_options.open_model(options)
    comparison = compare(float_model, model, report_options.read_rows(model, options), tolerance=tolerance)
    report_options.print_report(comparison, options)
    if tolerance is None or comparison.relative_error <= tolerance:
        return 0
    print(
        f"bigquant: The error is {comparison.relative_error:.2%}, over --tolerance {tolerance}.",
        file=sys.stderr,
    )
    return QUALITY_CHECK_FAILED
