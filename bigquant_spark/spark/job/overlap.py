"""Detects a path that the job would write and also reads."""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from bigquant_spark.errors import InputError
from bigquant_spark.storage import Location, get_local_path, normalize_s3_scheme


def check_overlap(output_uri: str, summary_path: Path | None, input_uris: list[str]) -> None:
    if uri := find_overlap(output_uri, input_uris):
        raise InputError(
            f"The output {output_uri} overlaps the input {uri}. Choose another output directory."
        )
    if summary_path:
        _check_summary_overlap(summary_path, "output", [output_uri])
        _check_summary_overlap(summary_path, "input", input_uris)


def check_summary_file(path: Path, protected_files: Mapping[str, Location | None]) -> None:
    """Runs before the job starts, because the job writes the summary only after its commit.

    `protected_files` has the paths or URIs that `path` must not be, by their descriptions.
    """
    directory = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise InputError(f"--summary {path} is a directory. Give the path of a file.")
    if not (path.parent.is_dir() and directory.is_dir()):
        raise InputError(f"There is no directory {directory} for --summary {path}.")
    if not os.access(path if path.exists() else directory, os.W_OK):
        raise InputError(f"--summary {path} is not writable.")
    for description, file in protected_files.items():
        if file and (local_path := get_local_path(file)):
            _check_summary_overlap(path, description, [f"file:{os.path.realpath(local_path)}"])


def _check_summary_overlap(summary_path: Path, description: str, protected_uris: Iterable[str]) -> None:
    if uri := find_overlap(f"file:{os.path.realpath(summary_path)}", protected_uris):
        raise InputError(f"--summary {summary_path} overlaps the {description} {uri}. Choose another path.")


def find_overlap(target: str, uris: Iterable[str]) -> str | None:
    """The first of `uris` that is `target`, contains it or is inside it. A local URI starts with `file:`.

    Local paths are compared by inode, which covers symbolic links, hard links and bind mounts.
    """

    @functools.cache  # many files share each ancestor
    def list_identities(uri: str) -> tuple[object, ...]:
        """The identity of `uri`, followed by that of each ancestor."""
        parent, separator, _ = uri.rpartition("/")
        return _get_identity(uri), *(list_identities(parent) if separator else ())

    target_identities = list_identities(_resolve_links(target))
    for uri in uris:
        identities = list_identities(_resolve_links(uri))
        if identities[0] in target_identities or target_identities[0] in identities:
            return uri
    return None


def _resolve_links(uri: str) -> str:
    if uri.startswith("file:"):
        uri = "file:" + os.path.realpath(uri.removeprefix("file:"))
    return normalize_s3_scheme(uri).rstrip("/")


def _get_identity(uri: str) -> object:
    if not uri.startswith("file:"):
        return uri
    try:
        status = os.stat(uri.removeprefix("file:") or "/")
    except OSError:
        return uri
    return (status.st_dev, status.st_ino) if status.st_ino else uri  # some FUSE mounts have no inode numbers
