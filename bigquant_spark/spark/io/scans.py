"""Finds the file scans in a DataFrame's physical plan, also over Spark Connect."""

import re
from dataclasses import dataclass

from pyspark.sql import DataFrame

from bigquant_spark.spark.session import get_java_class, is_connect

# A node of a formatted plan: "(1) Scan parquet", then a line for each property.
_SCAN_NODE = re.compile(r"^\(\d+\) (?:Batch)?Scan (parquet|orc)\b.*\n((?:.+\n?)+)", re.MULTILINE)
_FIRST_LOCATION = re.compile(r"^Location: [^\[]*\[(.*?)(?:, \.\.\. \d+ entries)?\]$", re.MULTILINE)


@dataclass(frozen=True)
class FileScan:
    """`read_schema` has the columns that are read from the files, and so no partition column."""

    format: str
    first_location: str | None
    read_schema: str

    def reads_column(self, name: str) -> bool:
        """Also true for a nested field of this name."""
        return any(f"{start}{name}:".lower() in self.read_schema.lower() for start in "<,")


def find_file_scans(df: DataFrame) -> list[FileScan]:
    """The Parquet and ORC scans, after column pruning."""
    scans = []
    for file_format, properties in _SCAN_NODE.findall(explain_plan(df, "formatted")):
        location = _FIRST_LOCATION.search(properties)
        scans.append(FileScan(file_format, location and location[1], properties.partition("ReadSchema: ")[2]))
    return scans


def explain_plan(df: DataFrame, mode: str) -> str:
    """The text that `df.explain(mode)` prints."""
    if is_connect(df.sparkSession):
        return df._explain_string(mode=mode)  # type: ignore[operator]
    sql_utils = get_java_class(df.sparkSession, "org.apache.spark.sql.api.python.PythonSQLUtils")
    return sql_utils.explainString(df._jdf.queryExecution(), mode)
