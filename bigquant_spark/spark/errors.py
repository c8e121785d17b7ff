"""Extracts short messages from Spark's exceptions."""

import contextlib
from collections.abc import Iterator

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from bigquant_spark.errors import InputError

# PySpark converts only some JVM exceptions to its own classes.
SPARK_ERRORS = PySparkException, Py4JJavaError


def get_error_message(error: BaseException) -> str:
    """The root cause of `error` in one line, without the Java or Python stack trace."""
    if isinstance(error, Py4JJavaError):
        cause = error.java_exception
        while cause.getCause():
            cause = cause.getCause()
        text = cause.getMessage() or cause.toString()
    else:
        text = str(error)
    lines = [line for line in text.split("JVM stacktrace:")[0].splitlines() if line.strip()] or [repr(error)]
    if any("Traceback (most recent call last)" in line for line in lines):
        last_line = next(line for line in reversed(lines) if not line.startswith("\t"))
        return last_line.strip().removeprefix(f"{InputError.__module__}.{InputError.__name__}: ")
    return lines[0].strip()


@contextlib.contextmanager
def translate_read_errors(context: str) -> Iterator[None]:
    """Converts a Spark error to an InputError whose message starts with `context`."""
    try:
        yield
    except SPARK_ERRORS as error:
        raise InputError(f"{context}: {get_error_message(error)}") from error
