"""Opens a local path or a URI with pyarrow, on the driver and on the workers alike.

A location is a local path or a URI. Endpoints and credentials come from the environment, and are never part of a
location, so a location is safe to store and to print. pyarrow is imported on first use, as local models need none.
"""

import contextlib
import functools
import os
import re
from typing import TYPE_CHECKING

from bigquant_spark.atomic_write import write_atomically
from bigquant_spark.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.fs

type Location = str | os.PathLike[str]

S3_SCHEMES = "s3", "s3a"
OBJECT_STORE_SCHEMES = *S3_SCHEMES, "gs", "abfs", "abfss"
_REMOTE_SCHEMES = *OBJECT_STORE_SCHEMES, "hdfs"

_URI = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<authority>[^/]*)(?P<path>.*)", re.DOTALL)
_S3_OPTIONS = re.compile(r"[?&](endpoint_override|region|scheme|access_key|secret_key)=")
# The delay starts at 25 ms and doubles, so a request outlasts an outage of 25 s, such as a server's restart.
_DEFAULT_S3_RETRY_COUNT = 10
_S3_CONNECT_TIMEOUT_SECONDS = 5
_S3_REQUEST_TIMEOUT_SECONDS = 60  # the default of 3 s is too short for a server-side copy


def get_local_path(location: Location) -> str | None:
    """The local path that `location` names, or None if it is remote. Does not import pyarrow.

    `file:///a%20b` is percent-encoded, as `Path.as_uri` writes it. Hadoop's `file:/a b` is not.
    """
    text = os.fspath(location)
    match = _URI.fullmatch(text)
    if not match:
        return text.removeprefix("file:") if text.startswith("file:/") else text
    if match["scheme"].lower() == "file" and match["authority"] in ("", "localhost"):
        from urllib.parse import unquote  # its import would add to every model's start-up time

        return unquote(match["path"], errors="surrogateescape")
    return None


def resolve_location(location: Location) -> tuple[pyarrow.fs.FileSystem, str]:
    """The file system of `location`, and the path within it. A remote path is literal, with no escapes.

    Raises:
        InputError: The scheme is unsupported, or an S3 URI includes credentials or options.
        OSError: The file system cannot be opened.
    """
    import pyarrow.fs

    if (local_path := get_local_path(location)) is not None:
        directory = "/" if os.path.isabs(local_path) else os.getcwd()
        return pyarrow.fs.LocalFileSystem(), os.path.join(directory, local_path)
    scheme, authority, path = parse_remote_uri(os.fspath(location))
    if scheme in S3_SCHEMES:
        return _open_s3(
            authority, get_s3_endpoint(), _get_s3_region(), _get_s3_retry_count()
        ), authority + path
    file_system, root = _open_root(f"{scheme}://{authority}/")
    return file_system, root.rstrip("/") + path


def parse_remote_uri(uri: str) -> tuple[str, str, str]:
    """The scheme, authority and path. Raises InputError as `resolve_location` does."""
    match = _URI.fullmatch(uri)
    if not match or (scheme := match["scheme"].lower()) not in _REMOTE_SCHEMES:
        schemes = ", ".join(f"{scheme}://" for scheme in _REMOTE_SCHEMES)
        raise InputError(f"{uri} is not a local path, and does not start with file:///, {schemes}.")
    if scheme in S3_SCHEMES and (not re.fullmatch(r"[\w.-]+", match["authority"]) or _S3_OPTIONS.search(uri)):
        # The message omits the URI, as a malformed one may hold a secret in a form that is not redacted.
        raise InputError(
            f"An S3 URI has the form {scheme}://BUCKET/KEY, with no credentials, port or options. Set "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL and AWS_REGION instead."
        )
    return scheme, match["authority"], match["path"]


def normalize_s3_scheme(uri: str) -> str:
    """Replaces `s3a://` with `s3://`, so that two URIs of one object are equal."""
    return f"s3:{uri.removeprefix('s3a:')}" if uri.startswith("s3a://") else uri


def get_s3_endpoint() -> str | None:
    """The URL of the S3-compatible server, or None for AWS."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def _get_s3_region() -> str:
    """The region for a custom endpoint."""
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def _get_s3_retry_count() -> int:
    attempt_count = os.environ.get("AWS_MAX_ATTEMPTS")
    if not attempt_count:
        return _DEFAULT_S3_RETRY_COUNT
    if not attempt_count.isdecimal() or int(attempt_count) < 1:
        raise InputError(f"AWS_MAX_ATTEMPTS must be a positive integer, not {attempt_count!r}.")
    return int(attempt_count) - 1


@functools.lru_cache(64)
def _open_s3(bucket: str, endpoint: str | None, region: str, retry_count: int) -> pyarrow.fs.FileSystem:
    import pyarrow.fs

    return pyarrow.fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region if endpoint else pyarrow.fs.resolve_s3_region(bucket),
        connect_timeout=_S3_CONNECT_TIMEOUT_SECONDS,
        request_timeout=_S3_REQUEST_TIMEOUT_SECONDS,
        retry_strategy=pyarrow.fs.AwsDefaultS3RetryStrategy(retry_count),
        allow_delayed_open=True,  # a small file then takes one request instead of a multipart upload's three
    )


@functools.lru_cache(64)
def _open_root(uri: str) -> tuple[pyarrow.fs.FileSystem, str]:
    import pyarrow.fs

    return pyarrow.fs.FileSystem.from_uri(uri)


def open_file(location: Location) -> pa.NativeFile:
    """Opens a file for random access. Raises FileNotFoundError if there is none."""
    file_system, path = resolve_location(location)
    return file_system.open_input_file(path)


def get_file_info(location: Location) -> pyarrow.fs.FileInfo:
    file_system, path = resolve_location(location)
    return file_system.get_file_info(path)


def location_exists(location: Location) -> bool:
    """Whether there is a file or a directory at `location`."""
    import pyarrow.fs

    return get_file_info(location).type != pyarrow.fs.FileType.NotFound


def is_reachable(location: Location) -> bool:
    """Whether `location` is a file that this process can see. False on any storage error."""
    import pyarrow as pa

    try:
        return get_file_info(location).is_file
    except OSError, pa.ArrowException:
        return False


def create_file(location: Location) -> pa.NativeFile:
    """Opens a file for writing, and creates its parent directories if the storage has directories."""
    file_system, path = resolve_location(location)
    if file_system.type_name in ("local", "hdfs"):
        file_system.create_dir(os.path.dirname(path))
    return file_system.open_output_stream(path, compression=None)


def start_writeback(location: Location) -> None:
    """Makes Linux write a local file's dirty pages in the background, so that a later fsync has little to wait for."""
    if (path := get_local_path(location)) is not None and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:  # it is only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_file(location: Location, content: bytes) -> None:
    """Creates or replaces a file atomically."""
    if (local_path := get_local_path(location)) is not None:
        with write_atomically(local_path) as file:
            file.write(content)
        return
    file_system, path = resolve_location(location)
    # An object appears only when its upload is complete.
    temporary_path = f"{path}.{os.urandom(8).hex()}.part" if file_system.type_name == "hdfs" else path
    with file_system.open_output_stream(temporary_path, compression=None) as stream:
        stream.write(content)
    if temporary_path != path:
        file_system.move(temporary_path, path)
