"""Decides whether pyarrow, given a Hadoop URI, would reach the same storage as Hadoop."""

import re
from collections.abc import Callable
from typing import NamedTuple

from bigquant_spark.storage import get_s3_endpoint

# Takes the key of a Hadoop setting, and returns its value or None.
SettingGetter = Callable[[str], str | None]


class _Scheme(NamedTuple):
    arrow_scheme: str
    hadoop_classes: tuple[str, ...]  # any other value of fs.SCHEME.impl may access other storage
    endpoint_keys: tuple[str, ...] = ()
    public_endpoint: str = ""  # a pattern for the endpoints that pyarrow uses by default


_S3 = _Scheme(
    "s3",
    ("S3AFileSystem", "EmrFileSystem"),
    (
        "fs.s3.endpoint",
        "fs.s3a.endpoint",
        "fs.s3a.bucket.{authority}.endpoint",
        "fs.s3a.bucket.{authority}.accesspoint.arn",
    ),
    r"(https?://)?s3([.-](dualstack\.)?[a-z]{2}-[a-z]+-\d)?\.amazonaws\.com(:443)?/?",
)
_AZURE_CLASSES = "AzureBlobFileSystem", "SecureAzureBlobFileSystem"
_AZURE_KEYS = "fs.azure.abfs.endpoint", "fs.azure.abfs.endpoint.{host}"
_SCHEMES = {
    "hdfs": _Scheme("hdfs", ("DistributedFileSystem",)),
    "s3": _S3,
    "s3a": _S3,
    "gs": _Scheme(
        "gs", ("GoogleHadoopFileSystem",), ("fs.gs.storage.root.url",), r"https://storage\.googleapis\.com/?"
    ),
    "abfs": _Scheme("abfs", _AZURE_CLASSES, _AZURE_KEYS),
    "abfss": _Scheme("abfss", _AZURE_CLASSES, _AZURE_KEYS),
}
# With any other host, pyarrow takes the container for the account.
_AZURE_AUTHORITY = r"[^@]+@[^.]+\.dfs\.core\.windows\.net"


def split_uri(uri: str) -> tuple[str, str, str]:
    """The scheme, authority and path. Hadoop's paths are not percent-encoded, so `?` and `#` belong to the path."""
    scheme, _, path = uri.partition(":")
    if not path.startswith("//"):
        return scheme, "", path
    authority, slash, path = path[2:].partition("/")
    return scheme, authority, slash + path


def resolve_arrow_root(scheme: str, authority: str, get_setting: SettingGetter) -> str | None:
    """The prefix that makes a path on this file system a pyarrow location, or None if there is none."""
    if scheme == "file":
        return None if authority else ""
    rules = _SCHEMES.get(scheme)
    if not rules:
        return None
    if not authority:  # as in hdfs:/path
        default_scheme, authority, _ = split_uri(get_setting("fs.defaultFS") or "")
        if default_scheme != scheme or not authority:
            return None
    if scheme.startswith("abfs") and not re.fullmatch(_AZURE_AUTHORITY, authority):
        return None
    hadoop_class = get_setting(f"fs.{scheme}.impl")
    if hadoop_class and hadoop_class.strip().rpartition(".")[2] not in rules.hadoop_classes:
        return None
    arrow_endpoint = rules.public_endpoint
    if rules is _S3 and (custom_endpoint := get_s3_endpoint()):
        arrow_endpoint = f"(https?://)?{re.escape(custom_endpoint.rpartition('://')[2].rstrip('/'))}/?"
    for key in rules.endpoint_keys:
        endpoint = get_setting(key.format(authority=authority, host=authority.rpartition("@")[2]))
        if not re.fullmatch(f"({arrow_endpoint})?", (endpoint or "").strip()):
            return None
    return f"{rules.arrow_scheme}://{authority}"
