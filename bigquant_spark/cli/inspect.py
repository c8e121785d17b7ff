"""List the layers of a .bq file or a source: their precision, its reason, and their size."""

import argparse

from bigquant_spark.cli import import_options, report_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    import_options.add_import_arguments(parser)
    report_options.add_report_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.reports.inspection import inspect

    report_options.validate_html_path(options)
    return report_options.print_report(inspect(report_options.open_model(options)), options)
