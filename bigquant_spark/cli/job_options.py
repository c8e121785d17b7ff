"""The flags of `score` for the output format and the audit."""

import argparse
from typing import Any

from bigquant_spark.cli import argument_types
from bigquant_spark.errors import InputError


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-format", choices=["parquet", "delta"], default="parquet", help="default: parquet")
    table = "write this table through Spark's catalog; --output is then an optional staging directory"
    add("--output-table", metavar="NAME", help=table)
    audit = "the float model; if a sample of the rows is past the tolerance, exit with 3 and keep any earlier output"
    add("--audit-model", metavar="FILE.bq", help=audit)
    fraction = "the fraction of the rows to audit (default: 0.001)"
    add("--audit-fraction", type=argument_types.parse_fraction, metavar="FRACTION", help=fraction)
    tolerance = "the maximum error in the audit (default: the tolerance that the model was quantized with)"
    add("--audit-tolerance", type=float, metavar="ERROR", help=tolerance)


def get_job_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `run_job` that these flags set."""
    if options.audit_model is None and (options.audit_fraction, options.audit_tolerance) != (None, None):
        raise InputError("--audit-fraction and --audit-tolerance apply to --audit-model, which is missing.")
    names = "output_format", "output_table", "audit_model", "audit_fraction", "audit_tolerance"
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def format_audit(audit: dict[str, Any]) -> list[str]:
    """The lines that `score` prints for the `audit` entry of a summary."""
    if not audit["rows"]:
        lines = ["Audit: no valid row to compare"]
    else:
        error = "non-finite" if audit["relative_error"] is None else f"{audit['relative_error']:.2%}"
        lines = [
            f"Audit: {error} error against float on {audit['rows']:,} rows, tolerance {audit['tolerance']:.2%}"
        ]
    if fraction := audit["out_of_range_fraction"]:
        lines.append(f"  outside the calibrated ranges: {100 * fraction:.3g}% of the rows")
    counts = audit["unknown_categories"]
    return lines + [f"  unknown categories in {name}: {count:,}" for name, count in counts.items() if count]
