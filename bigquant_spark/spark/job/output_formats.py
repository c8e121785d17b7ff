"""Chooses where and how a job commits its rows."""

import hashlib
from typing import Literal, get_args

from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.paths import requires_arrow
from bigquant_spark.spark.job.delta_output import DeltaOutput
from bigquant_spark.spark.job.filesystem import open_file_system
from bigquant_spark.spark.job.output import Output
from bigquant_spark.spark.job.parquet_output import ParquetOutput
from bigquant_spark.spark.job.table_output import TableOutput, parse_table_name

OutputFormat = Literal["parquet", "delta"]


def open_output(
    spark: SparkSession, output: str | None, output_format: str, output_table: str | None
) -> Output:
    """The output at `output`, or the table `output_table`, for which `output` is an optional staging directory.

    Raises:
        InputError: The arguments name no output, or contradict each other.
        SetupError: The format needs a package that is not installed.
    """
    if output_format not in get_args(OutputFormat):
        raise InputError(
            f"output_format must be {' or '.join(get_args(OutputFormat))}, not {output_format!r}."
        )
    if output_table is not None:
        return _open_table(spark, output_table, output, output_format)
    if output is None:
        raise InputError("The job has no output. Pass --output or --output-table.")
    file_system = open_file_system(spark, output)
    return DeltaOutput(file_system) if output_format == "delta" else ParquetOutput(spark, file_system)


def _open_table(spark: SparkSession, name: str, directory: str | None, output_format: str) -> TableOutput:
    if directory is None:
        # Every spelling of the name must lead to one lock and one manifest.
        parts = parse_table_name(spark, name)
        implicit_parts = [spark.catalog.currentCatalog(), spark.catalog.currentDatabase()][
            : max(0, 3 - len(parts))
        ]
        digest = hashlib.sha256("\0".join(implicit_parts + parts).lower().encode()).hexdigest()[:16]
        directory = f"{spark.conf.get('spark.sql.warehouse.dir')}/.bigquant-table-{digest}"
    if requires_arrow(spark, directory):
        raise InputError(
            f"Spark reads the staged rows of --output-table, and cannot open {directory}. Pass a staging directory "
            "that it can as --output."
        )
    provider = "delta" if output_format == "delta" else None
    return TableOutput(spark, name, open_file_system(spark, directory), provider)
