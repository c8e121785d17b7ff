"""The `.bq` container: a safetensors file with a versioned, checksummed JSON document in its metadata."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import safetensors.numpy

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.model.model import FloatModel, Model, QuantizedModel
from bigquant_spark.model.serialization import Tensors, decode_model, encode_model
from bigquant_spark.model.source import ModelSource
from bigquant_spark.model.versions import FORMAT_VERSION, get_required_version
from bigquant_spark.storage import Location, get_local_path, open_file, write_file

_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
# One key, because safetensors writes several in any order, and equal models must give equal files.
_METADATA_KEY = "bigquant"


def compute_content_hash(model: Model) -> str:
    return _compute_checksum(*encode_model(model))


def write_model(path: Location, model: Model) -> str:
    """Saves `model`, and returns its content hash."""
    document, tensors = encode_model(model)
    checksum = _compute_checksum(document, tensors)
    version = get_required_version(document, model.graph)
    header = {"format_version": version, "checksum": checksum, "model": document}
    header |= _encode_source(model.source)
    content = safetensors.numpy.save(tensors, {_METADATA_KEY: _dump_json(header)})
    try:
        write_file(path, content)
    except OSError as error:
        raise ModelError(f"Cannot save the model to {path}: {error.strerror or error}.") from error
    return checksum


def read_model(path: Location) -> tuple[FloatModel | QuantizedModel, str]:
    """Returns the verified model, and its content hash."""
    with _convert_load_errors(path), _open_model_file(path) as (file, size):
        header = _read_header(file)
        file.seek(0)
        tensors = safetensors.numpy.load(file.read(size))
        if _compute_checksum(header["model"], tensors) != header["checksum"]:
            raise ModelError(
                "It is damaged: its checksum does not match. Copy it again, or save the model again."
            )
        model = decode_model(header["model"], tensors)
        model.source = _decode_source(header)
        return model, header["checksum"]


def _encode_source(source: ModelSource | None) -> dict[str, Any]:
    """Keys beside the model's document, so that they change no content hash, and earlier releases ignore them."""
    if source is None:
        return {}
    document = {"name": source.name, "revision": source.revision}
    return {"source": document, "source_checksum": _compute_checksum(document, {})}


def _decode_source(header: Mapping[str, Any]) -> ModelSource | None:
    if "source" not in header and "source_checksum" not in header:
        return None
    document = header["source"]
    name, revision = document["name"], document["revision"]
    has_valid_types = isinstance(name, str) and isinstance(revision, str | None)
    if not has_valid_types or _compute_checksum(document, {}) != header["source_checksum"]:
        raise ModelError("It is damaged: its source does not match its checksum. Copy it again.")
    return ModelSource(name, revision)


@contextmanager
def _open_model_file(path: Location) -> Iterator[tuple[BinaryIO, int]]:
    """Yields the file and its size."""
    local_path = get_local_path(path)
    if local_path is None:
        with open_file(path) as remote_file:
            yield remote_file, remote_file.size()
        return
    with open(local_path, "rb") as file:
        status = os.fstat(file.fileno())
        yield file, status.st_size
        if os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns:
            raise ModelError("It was written to while it was being read. Load it again.")


def _read_header(file: BinaryIO) -> dict[str, Any]:
    """Reads the JSON document before the tensors, so that a large file of another kind is not read in full.

    safetensors gives metadata only through `safe_open`, which maps the file, even with `backend="pread"`. A mapped
    file that is overwritten meanwhile, as by `cp`, kills the process with SIGBUS.
    """
    header_size = int.from_bytes(file.read(8), "little")
    try:
        entries = json.loads(file.read(min(header_size, _MAX_HEADER_BYTES)))
    except ValueError as error:
        raise safetensors.SafetensorError("its header is not valid JSON") from error
    metadata = entries.get("__metadata__") or {}
    if _METADATA_KEY not in metadata:
        raise ModelError("It holds tensors, but is not a .bq file. Make one with `bigquant quantize`.")
    header = json.loads(metadata[_METADATA_KEY])
    if header["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ModelError(
            f"It has format version {header['format_version']}, and this bigquant_spark reads up to "
            f"{FORMAT_VERSION}. Upgrade bigquant_spark."
        )
    return header


@contextmanager
def _convert_load_errors(path: Location) -> Iterator[None]:
    """Converts whatever reading an untrusted file raises to a ModelError that names `path`."""
    try:
        yield
    except (ModelError, InputError) as error:
        raise ModelError(f"Cannot load {path}. {error}") from error
    except OSError as error:
        raise ModelError(f"Cannot load {path}. {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"Cannot load {path}. It is truncated, damaged or not a .bq file ({error}). "
            "Copy it again, or make one with `bigquant quantize`."
        ) from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"Cannot load {path}. It is damaged ({type(error).__name__}: {error}).") from error


def _compute_checksum(document: Mapping[str, Any], tensors: Tensors) -> str:
    digest = hashlib.sha256(_dump_json(document).encode())
    for name, array in sorted(tensors.items()):
        digest.update(_dump_json([name, array.dtype.name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _dump_json(value: Any) -> str:
    def convert_numpy(item: Any) -> Any:
        if not hasattr(item, "tolist"):
            raise ModelError(f"A model file holds only JSON values, not the {type(item).__name__} {item!r}.")
        return item.tolist()

    return json.dumps(value, separators=(",", ":"), default=convert_numpy)
