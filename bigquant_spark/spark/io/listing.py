"""Lists the files of an input, so that each is either read or reported as skipped."""

import copy
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs
from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.paths import (
    NULL_PARTITION_VALUE,
    HadoopPath,
    is_hidden_from_spark,
    requires_arrow,
    resolve_arrow_location,
)
from bigquant_spark.storage import resolve_location

# The value of --format for which each file is one row. The model's preprocessor supplies its extensions.
BINARY_FORMAT: Final = "images"
TABULAR_EXTENSIONS = {
    "parquet": (".parquet", ".parq", ".pq"),
    "csv": (".csv", ".tsv"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
}
HIDDEN_FROM_SPARK_REASON = "Spark's reader skips names that start with an underscore or a dot"

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|deflate|lz4|snappy|zst|zstd)$", re.IGNORECASE)
# The files that Hadoop, Spark, Databricks and the scoring job write beside their data files.
_MARKER = re.compile(
    r"_(SUCCESS|success|(common_)?metadata|(started|committed)_.*|(summary|manifest)\.json)|\..*\.crc"
)


class EmptyInputError(InputError):
    """The files hold only blank lines, so not even their columns are known."""


class InputFile(NamedTuple):
    path: str
    size: int
    modification_time: int  # milliseconds since the epoch


class SkippedFile(NamedTuple):
    path: str
    reason: str


class Listing:
    """Every file at or below `roots`, sorted by path, except markers such as `_SUCCESS`."""

    def __init__(self, spark: SparkSession, roots: list[str]) -> None:
        self.roots = roots
        self.excluded_files: frozenset[InputFile] = frozenset()
        self._relative_paths = {
            file: file.path.removeprefix(root).lstrip("/")
            for root in roots
            for file in _list_root(spark, root)
        }
        self.files = sorted(
            file
            for file in self._relative_paths
            if self._is_only_root(file) or not _MARKER.fullmatch(posixpath.basename(file.path))
        )

    def exclude_files(self, files: Iterable[InputFile]) -> Listing:
        """A copy whose `select_files` neither selects `files` nor reports them as skipped."""
        listing = copy.copy(self)
        listing.excluded_files = frozenset(files)
        return listing

    def get_root(self, file: InputFile) -> str:
        return file.path.removesuffix(self._relative_paths[file]).rstrip("/")

    def list_extensions(self) -> set[str]:
        """The extensions of the files that are not hidden."""
        return {get_extension(file.path) for file in self.files if not self._get_exclusion_reason(file)}

    def select_files(
        self, format: str, extensions: Sequence[str]
    ) -> tuple[list[InputFile], list[SkippedFile]]:
        """The files to read as `format`, which has `extensions`, and the other files with the reason for each."""
        is_binary = format == BINARY_FORMAT
        files = self.files
        if is_binary:  # hidden directories hold thumbnails and caches, and are not part of the input
            files = [
                file for file in files if not any(d.startswith(".") for d in self._get_directories(file))
            ]
        reasons = {file: self._get_exclusion_reason(file, allows_underscore=is_binary) for file in files}
        candidates = [file.path for file in files if not reasons[file]]
        matching_paths = set(filter_by_extension(candidates, extensions, is_strict=is_binary))
        selected = []
        skipped = []
        for file, reason in reasons.items():
            if file in self.excluded_files:
                continue
            if not reason and (file.path in matching_paths or self._is_only_root(file)):
                selected.append(file)
            else:
                printable = os.fsencode(file.path).decode(errors="backslashreplace")
                skipped.append(SkippedFile(printable, reason or f"its extension is not one for {format}"))
        return selected, skipped

    def get_partition_values(self, file: InputFile) -> dict[str, str | None]:
        """The values in the names of the `column=value` directories between the root and `file`."""
        pairs = (directory.partition("=") for directory in self._get_directories(file))
        return {
            unquote(name): None if value == NULL_PARTITION_VALUE else unquote(value)
            for name, equals, value in pairs
            if name and equals
        }

    def _get_directories(self, file: InputFile) -> list[str]:
        return self._relative_paths[file].split("/")[:-1]

    def _is_only_root(self, file: InputFile) -> bool:
        return len(self.roots) == 1 and file.path == self.roots[0]

    def _get_exclusion_reason(self, file: InputFile, allows_underscore: bool = False) -> str | None:
        if self._is_only_root(file):
            return None
        directories = self._get_directories(file)
        root_name = posixpath.basename(self.get_root(file))
        if len(self.roots) > 1 and not allows_underscore and re.match(r"\.|_temporary$", root_name):
            directories = [root_name, *directories]  # matched by a glob such as `events/*`
        if any(name.startswith(".") for name in (*directories, posixpath.basename(file.path))):
            return "it is hidden"
        # Writers keep uncommitted files and logs in such directories, as in `_temporary`.
        if not allows_underscore and any(map(is_hidden_from_spark, directories)):
            return "its directory's name starts with an underscore"
        if re.search("[\udc80-\udcff]", file.path):  # the surrogate escapes of `os.fsdecode`
            return "its name is not UTF-8"
        return None


def get_compression_suffix(path: str) -> str:
    """In lower case, or empty if `path` has none."""
    match = _COMPRESSION_SUFFIX.search(path)
    return match[0].lower() if match else ""


def get_extension(path: str) -> str:
    """In lower case, and ignoring the suffix of a compression codec."""
    return posixpath.splitext(_COMPRESSION_SUFFIX.sub("", path))[1].lower()


def filter_by_extension(
    paths: Sequence[str], extensions: Sequence[str], is_strict: bool = False
) -> list[str]:
    """The paths with one of `extensions` or with none. Unless `is_strict`, all paths if none has one of them."""
    path_extensions = list(map(get_extension, paths))
    if not is_strict and set(path_extensions).isdisjoint(extensions):
        return list(paths)
    accepted = {"", *extensions}
    return [path for path, extension in zip(paths, path_extensions, strict=True) if extension in accepted]


def _list_root(spark: SparkSession, root: str) -> list[InputFile]:
    location = resolve_arrow_location(spark, root)
    if location and location.startswith("/"):
        try:
            return list(_list_local(root, location))
        except OSError as error:
            raise InputError(f"{error.filename} cannot be listed: {error.strerror}.") from error
    if location:
        try:
            return _list_with_arrow(root, location)
        except (OSError, pa.ArrowException) as error:
            if requires_arrow(spark, root):
                raise InputError(f"{root} cannot be listed: {error}") from error
    # Storage that only Hadoop can open. Hadoop lists far more slowly.
    return list(_list_with_hadoop(HadoopPath(spark, root)))


def _list_local(path: str, location: str, ancestors: tuple[str, ...] = ()) -> Iterator[InputFile]:
    """Unlike pyarrow and Hadoop, `os` lists names that are not UTF-8, and broken symbolic links."""
    if not os.path.isdir(location):
        status = os.stat(location, follow_symlinks=os.path.exists(location))
        yield InputFile(path, status.st_size, status.st_mtime_ns // 1_000_000)
        return
    real_path = os.path.realpath(location)
    if real_path in ancestors:  # a symbolic link cycle
        return
    for name in os.listdir(location):
        child_location = os.path.join(location, name)
        if not name.startswith(".") or os.access(child_location, os.R_OK):
            yield from _list_local(posixpath.join(path, name), child_location, (*ancestors, real_path))


def _list_with_arrow(root: str, location: str) -> list[InputFile]:
    file_system, path = resolve_location(location)
    entries = [file_system.get_file_info(path)]
    if not entries[0].is_file:
        entries = file_system.get_file_info(pyarrow.fs.FileSelector(path, recursive=True))
    return [
        InputFile(root + entry.path.removeprefix(path), entry.size, (entry.mtime_ns or 0) // 1_000_000)
        for entry in entries
        if entry.is_file
    ]


def _list_with_hadoop(root: HadoopPath) -> Iterator[InputFile]:
    pending = [root.java_path]
    while pending:
        for status in root.java_file_system.listStatus(pending.pop()):
            if status.isFile():
                yield InputFile(status.getPath().toString(), status.getLen(), status.getModificationTime())
            else:
                pending.append(status.getPath())
