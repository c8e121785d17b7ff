"""Prints the first scored rows."""

import itertools
from typing import Any

import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bigquant_spark.errors import escape_unprintable
from bigquant_spark.spark.io.paths import escape_glob, requires_arrow
from bigquant_spark.storage import open_file

_MAX_PRINTED_NUMBERS = 6
_MAX_CELL_LENGTH = 200


def read_first_rows(spark: SparkSession, uris: list[str], row_count: int) -> list[dict[str, Any]]:
    """The first `row_count` rows of the Parquet files at `uris`."""
    rows: list[dict[str, Any]] = []
    for uri in uris:
        if len(rows) >= row_count:
            break
        if requires_arrow(spark, uri):
            with open_file(uri) as source:
                batches = pq.ParquetFile(source).iter_batches(row_count)
                rows += [row for batch in itertools.islice(batches, 1) for row in batch.to_pylist()]
        else:
            rows += [
                row.asDict(recursive=True) for row in spark.read.parquet(escape_glob(uri)).head(row_count)
            ]
    return rows[:row_count]


def print_rows(rows: list[dict[str, Any]]) -> None:
    names = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    table = Table(*(Column(Text(escape_unprintable(name))) for name in names), box=None)
    for row in rows:
        table.add_row(*(Text(_format_cell(name, row[name])) for name in names))
    Console().print(table)


def _format_cell(name: str, value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "probability" in value[0]:
        text = ", ".join(f"{entry['label'].partition(',')[0]} {entry['probability']:.0%}" for entry in value)
    elif isinstance(value, list) and value and isinstance(value[0], float):
        text = ", ".join(f"{number:.4g}" for number in value[:_MAX_PRINTED_NUMBERS])
        if len(value) > _MAX_PRINTED_NUMBERS:
            text += ", ..."
    elif value is None:
        text = ""
    else:
        text = str(value).rpartition("/")[2] if name == "path" else str(value)
    return escape_unprintable(text[:_MAX_CELL_LENGTH])
