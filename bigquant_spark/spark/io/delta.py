"""Opens a Delta table's log with the `deltalake` package. Only the driver needs it, as the data files are Parquet."""

import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.io.parquet.arrow_schema import convert_field
from bigquant_spark.spark.io.paths import open_path, requires_arrow, resolve_arrow_location
from bigquant_spark.spark.session import is_connect
from bigquant_spark.storage import S3_SCHEMES, get_s3_endpoint, parse_remote_uri, resolve_location

if TYPE_CHECKING:
    from deltalake import DeltaTable

# With these features, the live Parquet files hold exactly the table's rows, provided that the last two are unused.
_READER_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "columnMapping", "deletionVectors"}

_log = logging.getLogger(__name__)


class DeltaSnapshot(NamedTuple):
    schema: StructType
    partition_columns: list[str]
    files: list[InputFile]
    partition_values: list[dict[str, str | None]]


def has_deltalake() -> bool:
    return importlib.util.find_spec("deltalake") is not None


def get_table_uri(location: str) -> str:
    """`location` in the form that `deltalake` parses, which is percent-encoded."""
    if location.startswith("/"):
        return Path(location).as_uri()
    scheme, authority, path = parse_remote_uri(location)
    return f"{scheme}://{authority}{quote(path)}"


def get_storage_options(location: str) -> dict[str, str]:
    """The options with which `deltalake` uses pyarrow's S3 endpoint and region. It finds the keys by itself."""
    if location.partition("://")[0] not in S3_SCHEMES:
        return {}
    file_system, _ = resolve_location(location)
    options = {"AWS_REGION": file_system.region}
    if endpoint := get_s3_endpoint():
        options["AWS_ENDPOINT_URL"] = endpoint if "://" in endpoint else f"https://{endpoint}"
        options["AWS_ALLOW_HTTP"] = str(endpoint.startswith("http://")).lower()
    return options


def open_delta_table(location: str) -> DeltaTable:
    from deltalake import DeltaTable

    return DeltaTable(get_table_uri(location), storage_options=get_storage_options(location))


def has_column_mapping(table: DeltaTable) -> bool:
    return table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"


def read_delta_snapshot(spark: SparkSession, path: str) -> DeltaSnapshot | None:
    """The latest version of the table at `path`, or None if the table requires Spark's connector."""
    # A Spark Connect client's local files may not be the server's.
    if not has_deltalake() or (is_connect(spark) and not requires_arrow(spark, path)):
        return None
    from deltalake.exceptions import DeltaError

    uri = str(open_path(spark, path)).rstrip("/")
    location = resolve_arrow_location(spark, uri)
    if location is None:
        return None
    try:
        table = open_delta_table(location)
        actions = pa.table(table.get_add_actions())
        reason = _find_unsupported_feature(table, actions)
    except (DeltaError, OSError) as error:
        reason = f"deltalake cannot open it: {error}"
    if reason:
        _log.warning(
            "%s", redact_credentials(f"The table {uri} requires Spark's Delta connector, since {reason}.")
        )
        return None
    actions = actions.sort_by("path")
    file_fields = (actions[name].to_pylist() for name in ("path", "size_bytes", "modification_time"))
    files = [
        InputFile(f"{uri}/{unquote(name)}", size, time) for name, size, time in zip(*file_fields, strict=True)
    ]
    partition_columns = table.metadata().partition_columns
    partition_values: list[dict[str, str | None]] = [{} for _ in files]
    if files and partition_columns:
        string_struct = pa.struct([(name, pa.string()) for name in actions["partition"].type.names])
        partition_values = actions["partition"].cast(string_struct).to_pylist()
    schema = StructType(list(map(convert_field, pa.schema(table.schema().to_arrow()))))
    return DeltaSnapshot(schema, partition_columns, files, partition_values)


def _find_unsupported_feature(table: DeltaTable, actions: pa.Table) -> str | None:
    if features := set(table.protocol().reader_features or ()) - _READER_FEATURES:
        return f"it has the feature {min(features)}"
    if has_column_mapping(table):
        return "it has column mapping"
    if "deletion_vector" in actions.schema.names and actions["deletion_vector"].null_count < len(actions):
        return "it has deletion vectors"
    if any(path.startswith("/") or ":/" in path for path in actions["path"].to_pylist()):
        return "it refers to files outside its directory"
    return None
