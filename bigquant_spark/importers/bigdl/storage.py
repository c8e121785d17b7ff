"""The data of a file's tensors, which is in its global storage, inline, or in a separate weight file."""

import hashlib
import math
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.bigdl.schema import iterate_modules
from bigquant_spark.native.descriptors import StoredWeights
from bigquant_spark.native.params import WEIGHT_QMAX
from bigquant_spark.passes.verifier import MAX_AXES

# A weight file is a header, then each storage's header and elements, then the digest's length and an MD5 digest.
_MAGIC = struct.pack(">i", 3721)
_FILE_HEADER = struct.Struct(">4sI")  # the magic number, the storage count
_STORAGE_HEADER = struct.Struct(">iiI")  # the id, the element type, the element count
_DIGEST_BYTES = 16
_TRAILER_BYTES = 4 + _DIGEST_BYTES
# The element types by code. Strings and byte strings hold no weights.
_DTYPES = {0: ">f4", 1: ">f8", 2: ">u2", 3: "?", 5: ">i4", 6: ">i2", 7: ">i8", 9: "i1"}

# Layers may share a storage, but a small file must not expand into a huge model.
_MAX_EXPANSION_FACTOR = 64
_BASE_ELEMENT_BUDGET = 1 << 20


class TensorReader:
    """Reads Tensor messages, which refer to their storages by id.

    Args:
        root: The file's root Module message.
        weights_path: The separate weight file, if there is one.
    """

    def __init__(self, root: Any, weights_path: str | os.PathLike[str] | None) -> None:
        self._arrays = {} if weights_path is None else _read_weight_file(weights_path)
        self._blobs: dict[int, bytes] = {}
        self._has_weight_file = weights_path is not None
        for tensor in _iterate_tensor_messages(root):
            storage = tensor.storage
            if storage.floats:
                self._arrays[storage.id] = np.asarray(storage.floats, np.float32)
            elif storage.doubles:
                self._arrays[storage.id] = np.asarray(storage.doubles, np.float64)
            if storage.blobs:
                self._blobs[storage.id] = storage.blobs[0]
        element_count = sum(map(len, self._arrays.values())) + sum(map(len, self._blobs.values()))
        self._remaining_elements = _BASE_ELEMENT_BUDGET + _MAX_EXPANSION_FACTOR * element_count

    def read(self, tensor: Any) -> np.ndarray | StoredWeights:
        """Returns a float32 array, or the int8 weights of a quantized tensor.

        Raises:
            InputError: If the storage is in a weight file that was not passed.
            ValueError: If the tensor is malformed, or exceeds the bounds of its storage.
        """
        shape = tuple(tensor.size)
        storage_id = tensor.storage.id
        if not 0 < len(shape) <= MAX_AXES or min(shape) < 1:
            raise ValueError(f"a tensor has shape {shape[: MAX_AXES + 1]}")
        if storage_id not in self._arrays:
            if self._has_weight_file:
                raise InputError(
                    f"The weight file does not belong to this BigDL model: it lacks storage {storage_id}."
                )
            if self._arrays:
                raise ValueError(f"the file lacks storage {storage_id}, which a tensor refers to")
            raise InputError(
                "This BigDL model does not contain its weights. Pass its weight file as weights=... "
                "(--weights on the command line)."
            )
        storage = self._arrays[storage_id]
        result: np.ndarray | StoredWeights
        if tensor.is_quantized:
            result = _read_int8_tensor(self._blobs.get(storage_id, b""), storage, shape)
        else:
            result = _read_float_tensor(storage, shape, tuple(tensor.stride), tensor.offset - 1)
        self._remaining_elements -= math.prod(shape)
        if self._remaining_elements < 0:
            raise ValueError(f"the file's layers use its weights more than {_MAX_EXPANSION_FACTOR} times")
        return result


def concatenate_weights(parts: Sequence[Any]) -> Any:
    """Concatenates the rows of several weights, which are all float or all int8."""
    if all(isinstance(part, StoredWeights) for part in parts):
        return StoredWeights(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
    return np.concatenate(parts)


def _read_float_tensor(
    storage: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> np.ndarray:
    if len(strides) != len(shape) or min(start, *strides) < 0:
        raise ValueError(f"a tensor of shape {shape} has offset {start + 1} and strides {strides[:MAX_AXES]}")
    last_index = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last_index >= len(storage) or math.prod(shape) > len(storage):
        raise ValueError(f"a tensor of shape {shape} exceeds its storage of {len(storage)} elements")
    byte_strides = [stride * storage.itemsize for stride in strides]
    with np.errstate(over="ignore"):
        return np.lib.stride_tricks.as_strided(storage[start:], shape, byte_strides).astype(
            np.float32, order="C"
        )


def _read_int8_tensor(blob: bytes, row_statistics: np.ndarray, shape: tuple[int, ...]) -> StoredWeights:
    """`row_statistics` holds the maxima of the float rows, then their minima, then their sums."""
    if len(blob) != math.prod(shape) or len(row_statistics) != 3 * shape[0]:
        raise ValueError(
            f"an int8 tensor of shape {shape} has {len(blob)} bytes and {len(row_statistics)} floats"
        )
    data = np.frombuffer(blob, np.int8).reshape(shape)
    if data.min() < -WEIGHT_QMAX:
        raise ValueError("an int8 tensor contains -128, which BigDL never stores")
    return StoredWeights(data, *row_statistics.astype(np.float32).reshape(3, -1))


def _iterate_tensor_messages(root: Any) -> Iterator[Any]:
    for module in iterate_modules(root):
        yield from (module.weight, module.bias, *module.parameters)
        for attribute in module.attrs:
            yield attribute.value.tensor
            yield from attribute.value.array.tensors
            yield from (entry.value.tensor for entry in attribute.value.table.attrs)


def _read_weight_file(path: str | os.PathLike[str]) -> dict[int, np.ndarray]:
    try:
        content = memoryview(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the weight file: {error}.") from error
    if content[: len(_MAGIC)] != _MAGIC:
        raise ModelError(f"{path} is not a BigDL weight file.")
    body = content[:-_TRAILER_BYTES]
    if hashlib.md5(body, usedforsecurity=False).digest() != content[-_DIGEST_BYTES:]:
        raise ModelError(f"The weight file {path} is corrupt or truncated: its checksum does not match.")
    storages = {}
    try:
        _, storage_count = _FILE_HEADER.unpack_from(body)
        offset = _FILE_HEADER.size
        for _ in range(storage_count):
            storage_id, type_code, element_count = _STORAGE_HEADER.unpack_from(body, offset)
            if type_code not in _DTYPES:
                raise ValueError(f"a storage has the element type {type_code}, which is not numeric")
            offset += _STORAGE_HEADER.size
            storages[storage_id] = np.frombuffer(body, _DTYPES[type_code], element_count, offset)
            offset += storages[storage_id].nbytes
    except (struct.error, ValueError) as error:
        raise ModelError(f"The weight file {path} is malformed: {error}.") from error
    return storages
