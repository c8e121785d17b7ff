"""Turns the failure of a Spark job into a short message."""

import contextlib
import re
import time
from collections.abc import Iterator

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import BigQuantError, InputError
from bigquant_spark.spark.errors import SPARK_ERRORS, get_error_message
from bigquant_spark.spark.job.summary import Summary
from bigquant_spark.spark.session import get_setting, is_local

_CANCELLATION_TIMEOUT_SECONDS = 10

# The last line of a worker's traceback, and any further lines of its message.
_WORKER_INPUT_ERROR = re.compile(r"^bigquant_spark\.errors\.InputError: (.+(?:\n(?!\tat ).+)*)", re.MULTILINE)


class QualityError(BigQuantError):
    """A job ran to its end, but its result failed a quality check. `summary` describes that result."""

    summary: Summary

    @classmethod
    def from_summary(cls, message: str, summary: Summary) -> QualityError:
        error = cls(message)
        error.summary = summary
        return error


@contextlib.contextmanager
def translate_job_errors(spark: SparkSession, output: str) -> Iterator[None]:
    """Raises only BigQuantError for a failed task or file operation, with no credentials in its message."""
    try:
        with _suppress_task_logs(spark):
            yield
    except BigQuantError as error:
        error.args = (redact_credentials(str(error)),)
        raise
    except (*SPARK_ERRORS, OSError) as error:
        if messages := _WORKER_INPUT_ERROR.findall(str(error)):
            raise InputError(redact_credentials(f"{messages[-1]}\n{output} is unchanged.")) from error
        message = f"The job failed, and {output} is unchanged: {get_error_message(error)}"
        if not isinstance(error, OSError):
            message += "\nTo check the executors, run `bigquant doctor`."
        raise BigQuantError(redact_credentials(message)) from error


@contextlib.contextmanager
def wait_for_cancelled_tasks(spark: SparkSession) -> Iterator[None]:
    """Spark raises a task's error while the other tasks still run, and they may yet create files and log."""
    try:
        yield
    except SPARK_ERRORS:
        deadline = time.monotonic() + _CANCELLATION_TIMEOUT_SECONDS
        with contextlib.suppress(Py4JError):  # the error may have stopped the SparkContext
            while _has_running_tasks(spark) and time.monotonic() < deadline:
                time.sleep(0.1)
        raise


def _has_running_tasks(spark: SparkSession) -> bool:
    executors = spark.sparkContext.statusTracker()._jtracker.getExecutorInfos()
    return any(executor.numRunningTasks() for executor in executors)


@contextlib.contextmanager
def _suppress_task_logs(spark: SparkSession) -> Iterator[None]:
    """In local mode, Spark logs each task failure to the user's terminal several times, with Java traces.

    ERROR is the level that the command and conf/local.conf set. Any other level is not changed.
    """
    if not is_local(spark) or get_setting(spark, "spark.log.level") != "ERROR":
        yield
        return
    spark.sparkContext.setLogLevel("FATAL")
    try:
        yield
    finally:
        spark.sparkContext.setLogLevel("ERROR")
