"""Reads the image files that a column of paths or URIs names.

A failure that depends only on the path is a row error. Any other raises OSError, so that Spark retries the task.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from bigquant_spark import storage
from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError

MAX_FILE_BYTES = 256 << 20
MAX_CONCURRENT_READS = 32
_MAX_PREFETCHED_BYTES = 16 << 20  # a larger file is read when it is decoded, which bounds the memory
_MAX_KEY_BYTES = 1024  # the limit of S3, Google Cloud Storage and Azure

_PERMANENT_ERRNOS = {
    *(errno.EACCES, errno.EINVAL, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT),
    *(errno.ENOTDIR, errno.ENXIO, errno.EPERM),
}
# pyarrow gives these errors of remote file systems no errno.
_PERMANENT_MESSAGES = {
    re.compile(r"ACCESS_DENIED|PERMISSION_DENIED|AuthorizationPermissionMismatch"): "permission denied",
    re.compile(r"^Not a regular file|^Cannot open for reading: path .* is a directory"): "not a regular file",
    re.compile(r"^Bucket '.*' not found|NO_SUCH_BUCKET"): "no such bucket",
}


@contextmanager
def prefetch_files(locations: list[Any]) -> Iterator[list[Callable[[], bytes]]]:
    """Starts the reads of remote files, and yields a function for each location that returns its file's bytes.

    The functions raise InvalidRowError, or OSError if a retry might succeed.
    """
    executor = ThreadPoolExecutor(MAX_CONCURRENT_READS, "bigquant-read")  # which starts threads on demand

    def create_reader(location: Any) -> Callable[[], bytes]:
        if isinstance(location, str) and storage.get_local_path(location) is None:
            return partial(_finish_read, location, executor.submit(_read_remote_file, location, True))
        return partial(_read_local_file, location)

    try:
        yield list(map(create_reader, locations))
    finally:
        executor.shutdown(cancel_futures=True)


def _read_local_file(location: Any) -> bytes:
    if location is None:
        raise InvalidRowError(ErrorCause.NULL)
    path = storage.get_local_path(location) if isinstance(location, str | os.PathLike) else None
    if path is None:
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, f"expected a path, found {type(location).__name__}")
    with _convert_read_errors(path):
        _check_file_status(os.stat(path))  # opening a device can have side effects
        # If a FIFO has replaced the file since, O_NONBLOCK keeps the call from waiting for a writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            _check_file_status(status)
            return file.read(status.st_size)


def _check_file_status(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        detail = "it is a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, detail)
    _check_file_size(status.st_size)


def _check_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        detail = f"the file has {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}"
        raise InvalidRowError(ErrorCause.IMAGE_TOO_LARGE, detail)


def _finish_read(uri: str, prefetch: Future[bytes]) -> bytes:
    return prefetch.result() or _read_remote_file(uri, is_prefetch=False)


def _read_remote_file(uri: str, is_prefetch: bool) -> bytes:
    """With `is_prefetch`, returns no bytes for a large file."""
    try:
        _, _, key = storage.parse_remote_uri(uri)
    except InputError:  # its message has the URI, whose query may be a credential
        detail = "expected a local path, or a file, s3, s3a, gs, abfs, abfss or hdfs URI without credentials"
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, detail) from None
    if len(key.removeprefix("/").encode(errors="replace")) > _MAX_KEY_BYTES or re.search(r"[\x00-\x1f]", key):
        detail = f"the path has a control character, or more than {_MAX_KEY_BYTES} bytes"
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, detail)
    with _convert_read_errors(uri), storage.open_file(uri) as file:
        byte_count = file.size()
        _check_file_size(byte_count)
        return b"" if is_prefetch and byte_count > _MAX_PREFETCHED_BYTES else file.read(byte_count)


@contextmanager
def _convert_read_errors(location: str) -> Iterator[None]:
    """A row error omits `location`: the row has it, and it may hold a credential."""
    try:
        yield
    except InputError:  # the environment's settings are invalid, for every row
        raise
    except FileNotFoundError:
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, "no such file") from None
    except ValueError:
        raise InvalidRowError(ErrorCause.UNREADABLE_FILE, "the path is malformed") from None
    except OSError as error:
        if error.errno in _PERMANENT_ERRNOS:
            raise InvalidRowError(ErrorCause.UNREADABLE_FILE, os.strerror(error.errno).lower()) from None
        for pattern, detail in _PERMANENT_MESSAGES.items():
            if pattern.search(str(error)):
                raise InvalidRowError(ErrorCause.UNREADABLE_FILE, detail) from None
        raise OSError(redact_credentials(f"Cannot read {location}: {error}")) from None
