"""Hadoop paths, which Spark and the driver use, and their translation to the pyarrow locations of the workers."""

import copy
import functools
import itertools
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import unquote

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from bigquant_spark.errors import InputError, SetupError
from bigquant_spark.spark.errors import SPARK_ERRORS
from bigquant_spark.spark.io.arrow_path import ArrowPath
from bigquant_spark.spark.io.endpoints import resolve_arrow_root, split_uri
from bigquant_spark.spark.io.worker_environment import forward_s3_environment
from bigquant_spark.spark.session import create_hadoop_configuration, get_java_class, get_setting, is_connect
from bigquant_spark.storage import OBJECT_STORE_SCHEMES, S3_SCHEMES, get_s3_endpoint, parse_remote_uri

# The directory name that Spark and Hive use for a null partition value.
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


class HadoopPath:
    """A path on any file system that the driver's JVM supports. `str` gives it qualified and unescaped."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        if is_connect(spark):
            raise SetupError("The jobs need spark-submit. Over Spark Connect, call score or score_files.")
        if not path:
            raise InputError(
                "An input or output path is the empty string. Use '.' for the working directory."
            )
        self._path_class = get_java_class(spark, "org.apache.hadoop.fs.Path")
        unqualified_path = self._path_class(path)
        self.java_file_system = unqualified_path.getFileSystem(create_hadoop_configuration(spark))
        self.java_path = self.java_file_system.makeQualified(unqualified_path)

    def __str__(self) -> str:
        return self.java_path.toString()

    def with_path(self, qualified_path: str) -> HadoopPath:
        """Another path on the same file system, which saves the Py4J round trips of the constructor."""
        other = copy.copy(self)
        other.java_path = self._path_class(qualified_path)
        return other

    def exists(self) -> bool:
        return self.java_file_system.exists(self.java_path)

    def expand_glob(self) -> list[str]:
        statuses = self.java_file_system.globStatus(self.java_path) or ()
        return [status.getPath().toString() for status in statuses]


def open_path(spark: SparkSession, path: str) -> HadoopPath | ArrowPath:
    return ArrowPath.from_uri(path) if requires_arrow(spark, path) else HadoopPath(spark, path)


def requires_arrow(spark: SparkSession, path: str) -> bool:
    """Whether only pyarrow opens `path`: the environment names an S3 endpoint, or Spark lacks the store's jar.

    Raises:
        InputError: `path` is an S3 URI with credentials.
        SetupError: Hadoop's settings name an endpoint that pyarrow would not use, and Spark lacks the jar.
    """
    scheme, authority, _ = split_uri(path)
    if scheme not in OBJECT_STORE_SCHEMES or not authority:
        return False
    parse_remote_uri(path)
    has_arrow_location = resolve_arrow_location(spark, path) is not None
    if has_arrow_location and scheme in S3_SCHEMES and get_s3_endpoint():
        return True
    if _has_hadoop_connector(spark, scheme, path):
        return False
    if not has_arrow_location:
        raise SetupError(
            f"Hadoop's settings name a custom endpoint or class for {path}, but Spark has no jar for {scheme}://. "
            "Add the jar (--packages), or for S3 set AWS_ENDPOINT_URL to the same endpoint, and the keys in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return True


def _has_hadoop_connector(spark: SparkSession, scheme: str, path: str) -> bool:
    try:
        if is_connect(spark):  # with a connector, this fails because the path does not exist
            _ = spark.read.format("binaryFile").load(f"{path.rstrip('/')}/_probe").schema
        else:
            file_system_class = get_java_class(spark, "org.apache.hadoop.fs.FileSystem")
            file_system_class.getFileSystemClass(scheme, create_hadoop_configuration(spark))
    except SPARK_ERRORS as error:
        return not re.search(
            "ClassNotFoundException|NoClassDefFoundError|No FileSystem for scheme", str(error)
        )
    return True


def escape_glob(path: str) -> str:
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def unescape_glob(pattern: str) -> str:
    return re.sub(r"\\(.)", r"\1", pattern)


def normalize_uri(uri: str) -> str:
    """Converts a percent-encoded URI from Spark to the form of `str(HadoopPath)`."""
    return re.sub(r"^([^/]+:)///", r"\1/", unquote(uri))


def list_input_files(df: DataFrame) -> list[str]:
    """The sorted, normalized URIs of the files that `df` scans."""
    return sorted(map(normalize_uri, df.inputFiles()))


def is_hidden_from_spark(path: str) -> bool:
    """Whether Spark's file sources skip the file or directory at `path` because of its name."""
    name = posixpath.basename(path)
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


def find_common_directory(uris: Sequence[str]) -> str:
    """Has no trailing slash. `posixpath.commonpath` would merge the two slashes after a scheme."""
    levels = zip(*(uri.split("/")[:-1] for uri in uris), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def resolve_arrow_location(spark: SparkSession, path: str) -> str | None:
    """The pyarrow location of a Hadoop path, or None if only Hadoop's settings can locate the file."""
    locations = resolve_arrow_locations(spark, [path])
    return locations[0] if locations else None


def resolve_arrow_locations(spark: SparkSession, paths: Sequence[str]) -> list[str] | None:
    """The pyarrow location of each path, or None if any has none. Each file system is resolved once."""
    get_hadoop_setting = functools.partial(_get_hadoop_setting, spark)
    uris = [split_uri(path) for path in paths]
    file_systems = {(scheme, authority) for scheme, authority, _ in uris}
    roots = {key: resolve_arrow_root(*key, get_hadoop_setting) for key in file_systems}
    if None in roots.values():
        return None
    if any(scheme in S3_SCHEMES for scheme, _ in file_systems):
        forward_s3_environment(spark)
    return [f"{roots[scheme, authority]}{path}" for scheme, authority, path in uris]


def _get_hadoop_setting(spark: SparkSession, key: str) -> str | None:
    if not is_connect(spark):
        return create_hadoop_configuration(spark).get(key)
    try:
        # Unlike `spark.conf`, SET also sees the server's core-site.xml.
        value = spark.sql(f"SET `{key.replace('`', '``')}`").collect()[0].value
    except PySparkException:
        return "unknown"
    if value.endswith("(redacted)"):  # as for any key that contains "url", even one that is not set
        return get_setting(spark, key, "unknown") or get_setting(spark, f"spark.hadoop.{key}", "unknown")
    return None if value == "<undefined>" else value
