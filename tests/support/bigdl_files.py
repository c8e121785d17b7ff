"""Writes BigDL files byte by byte, without the importer's schema, and locates the files that BigDL wrote."""

import functools
import hashlib
import itertools
import struct
from pathlib import Path

import numpy as np

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "data" / "bigdl"

_VARINT, _FIXED64, _LENGTH_DELIMITED = range(3)  # protobuf's wire types


class Tensor(bytes):
    """An encoded BigDLTensor message."""


class Module(bytes):
    """An encoded BigDLModule message."""


class DataFormat(int):
    """A value of BigDL's InputDataFormat enum."""


NHWC = DataFormat(1)

# The field numbers of the AttrValue message.
_ATTRIBUTE_FIELDS = {int: 3, float: 6, str: 7, bool: 8, Tensor: 10, Module: 13, DataFormat: 16}


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def _encode_varint(value):
    value %= 2**64
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def encode_field(number, value):
    if isinstance(value, int):
        return _encode_varint(number << 3 | _VARINT) + _encode_varint(value)
    if isinstance(value, float):
        return _encode_varint(number << 3 | _FIXED64) + struct.pack("<d", value)
    payload = value.encode() if isinstance(value, str) else value
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload


def _encode_packed_ints(number, values):
    return encode_field(number, b"".join(_encode_varint(int(value)) for value in values))


def _encode_repeated(number, values):
    return b"".join(encode_field(number, value) for value in values)


def _encode_map(number, attributes):
    entries = (
        encode_field(1, key) + encode_field(2, _encode_attribute(value)) for key, value in attributes.items()
    )
    return _encode_repeated(number, entries)


def _encode_attribute(value):
    if value is None:
        return b""
    if isinstance(value, dict):
        return encode_field(14, _encode_map(2, value))
    if not isinstance(value, list):
        return encode_field(_ATTRIBUTE_FIELDS[type(value)], value)
    if isinstance(value[0], str | Tensor):
        return encode_field(15, _encode_repeated(_ATTRIBUTE_FIELDS[type(value[0])], value))
    return encode_field(15, _encode_packed_ints(3, value))


class BigDLWriter:
    """`writer.Linear(*children, parameters=[arrays], attribute=value)` encodes a module of that class."""

    def __init__(self, directory, package="com.intel.analytics.bigdl.nn."):
        self.directory = directory
        self.package = package
        self._rng = np.random.default_rng(0)
        self._storage_ids = itertools.count(1)
        self._global_storage = {}
        self._arrays = {}

    def __getattr__(self, class_name):
        if not class_name[0].isupper():
            raise AttributeError(class_name)
        return functools.partial(self.encode_module, class_name)

    def create_random_array(self, *shape):
        return (self._rng.normal(size=shape) / 2).astype(np.float32)

    def encode_tensor(self, array, shape=None, strides=None, offset=1, inline=False, float64=False):
        """`array` is the storage. By default the tensor covers all of it, and it is in the global storage."""
        storage_id = next(self._storage_ids)
        array = np.asarray(array, "<f8" if float64 else "<f4", order="C")
        storage = encode_field(9, storage_id) + encode_field(3 if float64 else 2, array.tobytes())
        if not inline:
            self._add_global_storage(storage_id, storage)
            self._arrays[storage_id] = array
            storage = encode_field(9, storage_id)
        if strides is None:
            strides = [stride // array.itemsize for stride in array.strides]
        layout = _encode_packed_ints(2, shape or array.shape) + _encode_packed_ints(3, strides)
        return Tensor(layout + encode_field(4, offset) + encode_field(8, storage))

    def encode_int8_tensor(self, weight):
        """Returns the tensor, and its dequantized values."""
        storage_id = next(self._storage_ids)
        rows = weight.reshape(len(weight), -1)
        abs_max = np.abs(rows).max(axis=1, keepdims=True).astype(np.float64)
        quantized = np.floor(rows / abs_max * 127 + 0.5).astype(np.int8)
        statistics = np.concatenate([rows.max(axis=1), rows.min(axis=1), rows.sum(axis=1)]).astype("<f4")
        reference = encode_field(9, storage_id)
        self._add_global_storage(
            storage_id,
            reference + encode_field(2, statistics.tobytes()) + encode_field(8, quantized.tobytes()),
        )
        tensor = Tensor(
            _encode_packed_ints(2, weight.shape) + encode_field(10, 1) + encode_field(8, reference)
        )
        return tensor, (quantized * abs_max / 127).reshape(weight.shape).astype(np.float32)

    def _add_global_storage(self, storage_id, storage):
        tensor_id = storage_id + 1000  # the key is not the storage's id
        self._global_storage[str(tensor_id)] = Tensor(encode_field(8, storage))

    def encode_module(self, class_name, *children, parameters=(), name="", extra_fields=b"", **attributes):
        tensors = (value if isinstance(value, Tensor) else self.encode_tensor(value) for value in parameters)
        return Module(
            encode_field(1, name)
            + _encode_repeated(2, children)
            + encode_field(7, self.package + class_name)
            + _encode_map(8, attributes)
            + _encode_repeated(16, tensors)
            + extra_fields
        )

    def encode_linear(self, weight, bias=None):
        output_size, input_size = weight.shape
        parameters = [weight] if bias is None else [weight, bias]
        return self.Linear(
            parameters=parameters, outputSize=output_size, inputSize=input_size, withBias=bias is not None
        )

    def encode_graph(self, input_names, output_names, **nodes):
        """Each node is a module, then its predecessors: a name, or (name, 1-based index in its output table)."""
        children = []
        edges = {}
        for name, (module, *sources) in reversed(nodes.items()):
            indexed_sources = [source if isinstance(source, tuple) else (source, -1) for source in sources]
            predecessors = _encode_repeated(5, [source for source, _ in indexed_sources])
            children.append(module + encode_field(1, name) + predecessors)
            edges[f"{name}_edges"] = dict(indexed_sources)
        return self.StaticGraph(*children, inputNames=input_names, outputNames=output_names, **edges)

    def save(self, root):
        path = self.directory / "saved.model"
        path.write_bytes(root + _encode_map(8, {"global_storage": self._global_storage}))
        return path

    def save_split(self, root):
        """Returns the paths of the model and of its separate weight file."""
        body = struct.pack(">ii", 3721, len(self._arrays))
        for storage_id, array in self._arrays.items():
            type_code = 1 if array.dtype == np.float64 else 0
            body += struct.pack(">iii", storage_id, type_code, array.size) + array.byteswap().tobytes()
        model_path = self.directory / "saved.model"
        weights_path = self.directory / "saved.bin"
        model_path.write_bytes(root)
        weights_path.write_bytes(body + struct.pack(">i", 16) + hashlib.md5(body).digest())
        return model_path, weights_path
