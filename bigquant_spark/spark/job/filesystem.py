"""The file operations that the commit protocol needs, on local storage, through Hadoop and through pyarrow."""

import contextlib
import errno
import os
import posixpath
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.fs
from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from bigquant_spark.spark.io.paths import HadoopPath, open_path, resolve_arrow_location
from bigquant_spark.storage import open_file, resolve_location, write_file

_REMOTE_THREAD_COUNT = 16


class FileStatus(NamedTuple):
    is_directory: bool
    size: int
    modification_time: int  # in a unit that depends on the file system


class FileSystem(ABC):
    """A directory tree. Paths are relative to `uri`, and the empty path is the root of the tree."""

    uri: str

    def get_uri(self, path: str) -> str:
        return f"{self.uri.rstrip('/')}/{path}"

    def map_files[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Applies independent file operations, in any order."""
        return list(map(function, items))

    def list_files(self, path: str) -> dict[str, FileStatus]:
        """The files at any depth below the directory `path`, by their paths relative to it."""
        files: dict[str, FileStatus] = {}
        for name, status in self.list_directory(path).items():
            if status.is_directory:
                children = self.list_files(posixpath.join(path, name))
                files |= {f"{name}/{child}": child_status for child, child_status in children.items()}
            else:
                files[name] = status
        return files

    def replace_file(self, path: str, content: bytes) -> None:
        """Creates or replaces a file durably. A reader never sees a part of `content`."""
        temporary_path = f"{path}.part"
        self.write_bytes(temporary_path, content)
        self.sync(temporary_path)
        self.move_path(temporary_path, path)
        self.sync(posixpath.dirname(path))

    @abstractmethod
    def get_location(self, path: str) -> str | None:
        """The location at which workers open `path` with pyarrow, or None if only Hadoop can open it."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def list_directory(self, path: str = "") -> dict[str, FileStatus]:
        """The entries by name, or none if `path` does not exist. Raises NotADirectoryError for a file."""

    @abstractmethod
    def create_directory(self, path: str) -> None:
        """Also creates missing parents, and accepts an existing directory."""

    @abstractmethod
    def read_bytes(self, path: str) -> bytes: ...

    @abstractmethod
    def write_bytes(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def move_path(self, source: str, destination: str) -> None:
        """Replaces a file at `destination`. On an object store, an interrupted move may leave both files."""

    @abstractmethod
    def delete_path(self, path: str) -> None:
        """Recursive. Accepts a missing `path`."""

    @abstractmethod
    def delete_directory_if_empty(self, path: str) -> None: ...

    @abstractmethod
    def sync(self, path: str) -> None:
        """Makes a file's content, or a directory's entries, survive a power failure."""


class LocalFileSystem(FileSystem):
    """Hadoop's local file system has no fsync, and its rename of a file and its checksum is not atomic."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(os.path.realpath(root))
        self.uri = f"file:{self._root}"

    def get_location(self, path: str) -> str:
        return str(self._root / path)

    def exists(self, path: str) -> bool:
        return os.path.lexists(self._root / path)

    def list_directory(self, path: str = "") -> dict[str, FileStatus]:
        statuses = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another run deleted it
                    status = entry.stat(follow_symlinks=False)
                    statuses[entry.name] = FileStatus(entry.is_dir(), status.st_size, status.st_mtime_ns)
        return statuses

    def create_directory(self, path: str) -> None:
        (self._root / path).mkdir(parents=True, exist_ok=True)

    def read_bytes(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def write_bytes(self, path: str, content: bytes) -> None:
        (self._root / path).write_bytes(content)

    def move_path(self, source: str, destination: str) -> None:
        (self._root / source).replace(self._root / destination)

    def delete_path(self, path: str) -> None:
        if (self._root / path).is_dir(follow_symlinks=False):
            shutil.rmtree(self._root / path)
        else:
            (self._root / path).unlink(missing_ok=True)

    def delete_directory_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            (self._root / path).rmdir()

    def sync(self, path: str) -> None:
        try:
            descriptor = os.open(self._root / path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # FUSE mounts without fsync
                raise


class RemoteFileSystem(FileSystem):
    def map_files[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """In parallel: each operation is a round trip, and on an object store a move is a copy."""
        with ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as executor:
            return list(executor.map(function, items))

    def sync(self, path: str) -> None:
        """HDFS and object stores replicate a file before `close` returns."""


class HadoopFileSystem(RemoteFileSystem):
    def __init__(self, spark: SparkSession, uri: str) -> None:
        self.uri = uri
        self._spark = spark
        self._root = HadoopPath(spark, uri)
        self._java_file_system = self._root.java_file_system

    def _get_path(self, path: str) -> Any:
        return self._root.with_path(self.get_uri(path)).java_path

    def get_location(self, path: str) -> str | None:
        return resolve_arrow_location(self._spark, self.get_uri(path))

    def exists(self, path: str) -> bool:
        return self._java_file_system.exists(self._get_path(path))

    def list_directory(self, path: str = "") -> dict[str, FileStatus]:
        if not self.exists(path):
            return {}
        if not self._java_file_system.getFileStatus(self._get_path(path)).isDirectory():
            raise NotADirectoryError(self.get_uri(path))
        return {
            status.getPath().getName(): FileStatus(
                status.isDirectory(), status.getLen(), status.getModificationTime()
            )
            for status in self._java_file_system.listStatus(self._get_path(path))
        }

    def create_directory(self, path: str) -> None:
        if not self._java_file_system.mkdirs(self._get_path(path)):
            raise OSError(f"Cannot create the directory {self.get_uri(path)}")

    def read_bytes(self, path: str) -> bytes:
        with contextlib.closing(self._java_file_system.open(self._get_path(path))) as stream:
            return bytes(stream.readAllBytes())

    def write_bytes(self, path: str, content: bytes) -> None:
        with contextlib.closing(self._java_file_system.create(self._get_path(path), True)) as stream:
            stream.write(bytearray(content))

    def move_path(self, source: str, destination: str) -> None:
        if self.exists(destination) and self.exists(source):  # Hadoop's rename does not replace
            self.delete_path(destination)
        if not self._java_file_system.rename(self._get_path(source), self._get_path(destination)):
            raise OSError(f"Cannot move {self.get_uri(source)} to {self.get_uri(destination)}")

    def delete_path(self, path: str) -> None:
        if not self._java_file_system.delete(self._get_path(path), True) and self.exists(path):
            raise OSError(f"Cannot delete {self.get_uri(path)}")

    def delete_directory_if_empty(self, path: str) -> None:
        with contextlib.suppress(Py4JJavaError):
            self._java_file_system.delete(self._get_path(path), False)


class ArrowFileSystem(RemoteFileSystem):
    """An object store that the JVM cannot open. A directory exists only as the prefix of its objects."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._file_system, self._root = resolve_location(uri)

    def _get_path(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _get_type(self, path: str) -> pyarrow.fs.FileType:
        return self._file_system.get_file_info(self._get_path(path)).type

    def _list_entries(self, path: str, recursive: bool) -> dict[str, FileStatus]:
        directory = self._get_path(path)
        selector = pyarrow.fs.FileSelector(directory, allow_not_found=True, recursive=recursive)
        return {
            entry.path.removeprefix(f"{directory}/"): FileStatus(
                not entry.is_file, entry.size or 0, entry.mtime_ns or 0
            )
            for entry in self._file_system.get_file_info(selector)
        }

    def get_location(self, path: str) -> str:
        return self.get_uri(path)

    def exists(self, path: str) -> bool:
        return self._get_type(path) != pyarrow.fs.FileType.NotFound

    def list_directory(self, path: str = "") -> dict[str, FileStatus]:
        entries = self._list_entries(path, recursive=False)
        if not entries and self._get_type(path) == pyarrow.fs.FileType.File:
            raise NotADirectoryError(self.get_uri(path))
        return entries

    def list_files(self, path: str) -> dict[str, FileStatus]:
        entries = self._list_entries(path, recursive=True)
        return {name: status for name, status in entries.items() if not status.is_directory}

    def create_directory(self, path: str) -> None:
        """Writing an object creates its prefix."""

    def read_bytes(self, path: str) -> bytes:
        with open_file(self.get_uri(path)) as file:
            return file.read()

    def write_bytes(self, path: str, content: bytes) -> None:
        write_file(self.get_uri(path), content)

    def move_path(self, source: str, destination: str) -> None:
        try:
            self._file_system.move(self._get_path(source), self._get_path(destination))
        except OSError:
            if self._get_type(source) != pyarrow.fs.FileType.Directory:
                raise
            names = self.list_files(source)
            self.map_files(lambda name: self.move_path(f"{source}/{name}", f"{destination}/{name}"), names)
            self.delete_path(source)

    def delete_path(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            match self._get_type(path):
                case pyarrow.fs.FileType.File:
                    self._file_system.delete_file(self._get_path(path))
                case pyarrow.fs.FileType.Directory:
                    self._file_system.delete_dir(self._get_path(path))

    def delete_directory_if_empty(self, path: str) -> None:
        """Deletes the marker object that pyarrow writes for a directory when it deletes a file in it.

        pyarrow does that only recursively. So the root stays, as a run that has just started may have a lock in it.
        """
        if path and not self._list_entries(path, recursive=False):
            self.delete_path(path)


def open_file_system(spark: SparkSession, path: str) -> FileSystem:
    """The tree at `path`, which is resolved as Spark resolves it."""
    opened_path = open_path(spark, path)
    uri = str(opened_path)
    if uri.startswith("file:"):
        return LocalFileSystem(uri.removeprefix("file:"))
    return HadoopFileSystem(spark, uri) if isinstance(opened_path, HadoopPath) else ArrowFileSystem(uri)
