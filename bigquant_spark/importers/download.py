"""Copies a source model from a URI to a temporary directory, as the importers read only local files."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator
from typing import Any

from bigquant_spark.errors import ModelError
from bigquant_spark.storage import get_file_info, get_local_path, resolve_location


@contextlib.contextmanager
def localize_source(source: Any) -> Iterator[Any]:
    """Yields a local path with the same base name if `source` is a URI, and otherwise `source`.

    Raises:
        ModelError: The URI cannot be read.
    """
    if not isinstance(source, str):
        yield source
    elif (local_path := get_local_path(source)) is not None:
        yield local_path
    else:
        uri = source.rstrip("/")
        with tempfile.TemporaryDirectory(prefix="bigquant-") as directory:
            try:
                local_path = _download_model(uri, directory)
            except OSError as error:
                raise ModelError(f"Cannot read {source}: {error.strerror or error}") from error
            yield local_path


def _download_model(uri: str, directory: str) -> str:
    import pyarrow.fs

    parent_uri, name = posixpath.split(uri)
    info = get_file_info(uri)
    if info.type == pyarrow.fs.FileType.NotFound:
        raise ModelError(f"There is no file or directory at {uri}.")
    if info.is_file:
        local_path = _download_file(parent_uri, name, directory)
        if name.lower().endswith(".onnx"):
            for relative_path in _list_external_data(local_path):
                _download_file(parent_uri, relative_path, directory)
        return local_path
    file_system, path = resolve_location(uri)
    local_directory = os.path.join(directory, name)
    os.makedirs(local_directory, exist_ok=True)
    for entry in file_system.get_file_info(pyarrow.fs.FileSelector(path, recursive=True)):
        if entry.is_file:
            _download_file(uri, entry.path.removeprefix(f"{path}/"), local_directory)
    return local_directory


def _download_file(base_uri: str, relative_path: str, directory: str) -> str:
    import pyarrow.fs

    if posixpath.isabs(relative_path) or ".." in relative_path.split("/"):
        raise ModelError(
            f"The model at {base_uri} refers to {relative_path}, which is outside its directory."
        )
    local_path = os.path.join(directory, relative_path)
    os.makedirs(os.path.dirname(local_path), exist_ok=True)
    file_system, path = resolve_location(f"{base_uri}/{posixpath.normpath(relative_path)}")
    pyarrow.fs.copy_files(
        path, local_path, source_filesystem=file_system, destination_filesystem=pyarrow.fs.LocalFileSystem()
    )
    return local_path


def _list_external_data(path: str) -> set[str]:
    """The files that hold the weights of an ONNX file. Empty for a damaged file, which the importer reports."""
    import onnx
    from google.protobuf.message import DecodeError

    from bigquant_spark.importers.onnx.external_data import iterate_external_tensors

    try:
        tensors = iterate_external_tensors(onnx.load(path, "protobuf", load_external_data=False))
    except DecodeError:
        return set()
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
