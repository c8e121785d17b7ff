"""Starts a Spark session, and reads and changes its settings, also over Spark Connect."""

import contextlib
import os
import shutil
import sys
import warnings
import weakref
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from bigquant_spark.errors import SetupError

MIN_JAVA_VERSION = 17

# The values that `lower_size_limit` has set, which distinguishes them from the user's.
_applied_limits: weakref.WeakKeyDictionary[SparkSession, dict[str, int]] = weakref.WeakKeyDictionary()


def find_java() -> str:
    """The path of the executable that Spark's launcher will run. Raises SetupError if there is none."""
    java_home = os.environ.get("JAVA_HOME")
    if java := shutil.which(os.path.join(java_home, "bin", "java") if java_home else "java"):
        return java
    cause = f"JAVA_HOME is {java_home}, which has no bin/java" if java_home else "`java` is not on the PATH"
    raise SetupError(
        f"Spark needs Java {MIN_JAVA_VERSION} or newer, and {cause}. Install it (`apt install "
        "default-jre-headless`, `brew install openjdk@17`), or set JAVA_HOME to its directory."
    )


def start_session(app_name: str, master: str | None = None, enable_catalog: bool = False) -> SparkSession:
    """Returns the active session, or else starts one.

    Args:
        app_name: The application's name in Spark's UI and logs.
        master: The master URL. The default is spark-submit's, or else `local[*]`.
        enable_catalog: Whether to enable Hive support, for reading catalog tables.
    """
    if active_session := SparkSession.getActiveSession():
        return active_session
    warnings.filterwarnings("ignore", ".*not yet fully support pandas", FutureWarning)  # tested on pandas 3
    builder = SparkSession.builder.appName(app_name).config("spark.ui.showConsoleProgress", "false")
    # Otherwise a source tree in the working directory shadows the installed package on the workers.
    builder = builder.config("spark.executorEnv.PYTHONSAFEPATH", "1")
    if enable_catalog:
        builder = builder.enableHiveSupport()
    if master:
        builder = builder.master(master)
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # not under spark-submit, so PySpark launches the JVM
        find_java()
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if not master or master.startswith("local"):
            builder = builder.master(master or "local[*]").config("spark.ui.enabled", "false")
            builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.log.level", "ERROR")
    return builder.getOrCreate()


def is_connect(spark: SparkSession) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def is_local(spark: SparkSession) -> bool:
    """Whether the workers run on the driver's host, and so see the same storage."""
    return not is_connect(spark) and str(spark.sparkContext.master).split("[")[0] == "local"


def get_java_class(spark: SparkSession, qualified_name: str) -> Any:
    """One Py4J round trip. Attribute access would make one, with a failed class lookup, for each package."""
    return getattr(spark.sparkContext._jvm, qualified_name)


def create_hadoop_configuration(spark: SparkSession) -> Any:
    """The Hadoop `Configuration` that Spark's readers and writers use, including the session's settings."""
    return spark._jsparkSession.sessionState().newHadoopConf()


def get_setting(spark: SparkSession, key: str, if_unreadable: str | None = None) -> str | None:
    """The explicit value of a setting, or None. Serverless platforms deny access to most settings."""
    try:
        return spark.conf.get(key, None)
    except PySparkException:
        return if_unreadable


def lower_size_limit(spark: SparkSession, key: str, limit: int) -> None:
    """Lowers a session setting to `limit`, unless the user set it or the platform locks it."""
    applied_limits = _applied_limits.setdefault(spark, {})
    value = get_setting(spark, key, if_unreadable="locked")
    is_applied_limit = key in applied_limits and value == str(applied_limits[key])
    if value is None or (is_applied_limit and limit < applied_limits[key]):
        with contextlib.suppress(PySparkException):
            spark.conf.set(key, str(limit))
            applied_limits[key] = limit


def set_default(spark: SparkSession, key: str, value: str) -> None:
    """Sets a session setting, unless the user set it or the platform locks it."""
    if get_setting(spark, key, if_unreadable="locked") is None:
        with contextlib.suppress(PySparkException):
            spark.conf.set(key, value)


def count_task_slots(spark: SparkSession) -> int:
    """The number of concurrent tasks, including those of requested executors that have not yet started."""

    def get_number(key: str, default: float) -> float:
        return float(get_setting(spark, key) or default)

    if is_connect(spark):  # a range has `defaultParallelism` partitions
        partition_ids = spark.range(1 << 16).select(F.spark_partition_id())
        core_count = 1 + partition_ids.tail(1)[0][0]
    else:
        core_count = spark.sparkContext.defaultParallelism
    if not is_local(spark):
        requested_count = get_number("spark.executor.instances", 0) * get_number("spark.executor.cores", 1)
        core_count = max(core_count, requested_count, get_number("spark.cores.max", 0))
    return max(1, int(core_count // get_number("spark.task.cpus", 1)))
