"""Detects table formats, whose directories also hold replaced, deleted or uncommitted data files."""

import posixpath

from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.spark.errors import SPARK_ERRORS
from bigquant_spark.spark.io.paths import open_path, requires_arrow
from bigquant_spark.spark.session import is_connect

STREAMING_SINK = "streaming sink"

# The glob, relative to a table's root directory, that identifies each format.
_MARKERS = {
    "delta": "_delta_log",
    "iceberg": "metadata/*.metadata.json",
    "hudi": ".hoodie",
    STREAMING_SINK: "_spark_metadata",
}


def detect_table_format(spark: SparkSession, path: str) -> str | None:
    """The format of the table whose root is `path`, or None. Raises InputError if `path` is inside a table."""
    opened_path = None if is_connect(spark) and not requires_arrow(spark, path) else open_path(spark, path)

    def has_match(glob: str) -> bool:
        try:
            if opened_path is None:
                return bool(spark.read.format("binaryFile").load(glob).columns)
            return bool(opened_path.with_path(glob).expand_glob())
        except SPARK_ERRORS:  # no match, or an ancestor directory that this user cannot list
            return False
        except OSError as error:
            if "ACCESS_DENIED" in str(error):
                return False
            raise InputError(f"{path} cannot be opened: {error}") from error

    path = str(opened_path or path).rstrip("/")
    any_marker = "{" + ",".join(_MARKERS.values()) + "}"
    directory = path
    while posixpath.basename(directory) and not directory.endswith(":"):
        if has_match(f"{directory}/{any_marker}"):
            table_format = next(
                name for name, marker in _MARKERS.items() if has_match(f"{directory}/{marker}")
            )
            if directory != path:
                raise InputError(
                    f"{path} is inside the {table_format} table {directory}, whose files may include deleted or "
                    "uncommitted rows. Pass the table's root directory, or filter the table and call score."
                )
            return table_format
        directory = posixpath.dirname(directory)
    return None
