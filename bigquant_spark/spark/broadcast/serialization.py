"""A model's wire format: a pickle with aligned out-of-band buffers, which a worker can memory-map.

It starts with the section count and each section's size, as little-endian uint64. The sections follow: first the
pickle, then its buffers.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import struct
import sys
import threading
from typing import Any

from pyspark import cloudpickle

from bigquant_spark.model import Model
from bigquant_spark.native.memory import EXTRA_BYTES
from bigquant_spark.runtime.shared_weight_cache import MIN_SHARED_BYTES

_ALIGNMENT = 64
_UINT64_BYTES = 8

_by_value_lock = threading.Lock()  # cloudpickle's registry of by-value modules is global


class _Pickler(cloudpickle.Pickler):
    """Also pickles by value the `functools.cache` functions of by-value modules, which cloudpickle does not."""

    def reducer_override(self, obj: Any) -> Any:
        is_cached_function = isinstance(obj, functools._lru_cache_wrapper)
        if is_cached_function and obj.__module__ in cloudpickle.list_registry_pickle_by_value():
            return _cache_function, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _cache_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def compute_cache_key(model: Model) -> str:
    """The content hash, combined with the code of any custom processor, which a notebook may redefine."""
    classes = model.custom_processor_classes
    if not classes:
        return model.content_hash
    return hashlib.sha256(model.content_hash.encode() + _pickle_by_value(classes, classes)).hexdigest()


def _pickle_by_value(value: object, classes: list[type], **options: Any) -> bytes:
    """Pickles `value` with the code of `classes`, since the workers may be unable to import their modules."""
    with _by_value_lock, contextlib.ExitStack() as stack:
        module_names = {cls.__module__ for cls in classes if cls.__module__ in sys.modules}
        for name in module_names - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        stream = io.BytesIO()
        _Pickler(stream, protocol=5, **options).dump(value)
        return stream.getvalue()


def serialize_processors(model: Model) -> bytes:
    """All that distinguishes `model` from another with its `graph_id`."""
    arguments = {name: getattr(model, name) for name in ("preprocessor", "postprocessor", "column_names")}
    return _pickle_by_value(arguments, model.custom_processor_classes)


def deserialize_variant(serialized: bytes, base_model: Model) -> Model:
    """The model that `serialize_processors` was given, with the weights of `base_model`."""
    return base_model.create_variant(**pickle.loads(serialized))


def serialize_model(model: Model) -> bytes:
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < MIN_SHARED_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    pickled = _pickle_by_value(model, model.custom_processor_classes, buffer_callback=keep_in_band)
    sections = [memoryview(pickled), *buffers]
    stream = io.BytesIO()
    stream.write(struct.pack(f"<{1 + len(sections)}Q", len(sections), *(s.nbytes for s in sections)))
    for section in sections:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        stream.write(section)
    stream.write(bytes(EXTRA_BYTES))  # kernels may read past the end of the last buffer
    return stream.getvalue()


def deserialize_model(serialized: memoryview) -> Model:
    """The model, whose large arrays are views of `serialized`."""
    (section_count,) = struct.unpack_from("<Q", serialized)
    offset = _UINT64_BYTES * (1 + section_count)
    sections = []
    for size in struct.unpack_from(f"<{section_count}Q", serialized, _UINT64_BYTES):
        offset += -offset % _ALIGNMENT
        sections.append(serialized[offset : offset + size])
        offset += size
    return pickle.loads(sections[0], buffers=sections[1:])
