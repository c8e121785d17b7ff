"""The flags that compare, inspect and profile share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bigquant_spark.cli import argument_types, import_options, input_options
from bigquant_spark.errors import InputError

if TYPE_CHECKING:
    from bigquant_spark.model import Model
    from bigquant_spark.reports.report import Report


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--html", type=Path, metavar="FILE.html", help="also write an HTML page with plots")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing HTML file")


def add_rows_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    rows = "rows, in a .npy file or anything that `score` reads"
    parser.add_argument(
        "--input", required=required, help=rows if required else f"{rows} (default: synthetic)"
    )
    parser.add_argument(
        "--sample-size",
        type=argument_types.parse_positive_integer,
        metavar="ROWS",
        help="the number of rows to sample",
    )
    input_options.add_input_arguments(parser)


def read_rows(model: Model, options: argparse.Namespace) -> Any:
    return (
        input_options.read_sample(options.input, model, options, options.sample_size)
        if options.input
        else None
    )


def open_model(options: argparse.Namespace) -> Model:
    """Imports `options.source`, or loads it if it is a .bq file."""
    from bigquant_spark.model import load

    if not options.source.endswith(".bq"):
        return import_options.import_source(options)
    if names := import_options.get_import_options(options):
        raise InputError(f"{', '.join(names)} applies on import, and {options.source} is already imported.")
    return load(options.source)


def validate_html_path(options: argparse.Namespace) -> None:
    """Rejects an invalid --html path before the report is computed."""
    path = options.html
    if path and path.exists() and not (options.overwrite and path.suffix in (".html", ".htm")):
        raise InputError(
            f"--html {path} already exists. Choose another name; --overwrite replaces an .html file."
        )
    if path and not path.parent.is_dir():
        raise InputError(f"There is no directory {path.parent} for --html {path}.")


def print_report(report: Report, options: argparse.Namespace) -> int:
    from rich.console import Console

    if options.html:
        options.html.write_text(report.to_html(), "utf-8")
    if options.json:
        print(report.to_json())
    elif (console := Console()).is_terminal:
        console.print(report)
    else:
        print(report)
    return 0
