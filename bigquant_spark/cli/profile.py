"""Time each step of the execution plan of a .bq file or a source, on one thread."""

import argparse

from bigquant_spark.cli import import_options, report_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    import_options.add_import_arguments(parser)
    report_options.add_rows_arguments(parser, required=False)
    report_options.add_report_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.reports.profiling import profile

    report_options.validate_html_path(options)
    model = report_options.open_model(options)
    return report_options.print_report(profile(model, report_options.read_rows(model, options)), options)
