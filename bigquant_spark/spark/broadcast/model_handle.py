"""The worker's side of the model broadcast: a handle that each task carries, and an LRU cache of models."""

import contextlib
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bigquant_spark.model import Model
from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache
from bigquant_spark.spark.broadcast.serialization import deserialize_model, deserialize_variant

MAX_CACHED_MODELS = 4

_models_by_key: OrderedDict[str, Model] = OrderedDict()
_cache_lock = threading.RLock()


@dataclass(frozen=True)
class ModelHandle:
    """A reference to a broadcast model. Spark unpickles a UDF's closure for every task, so it holds only this.

    Attributes:
        cache_key: The result of `compute_cache_key`.
        payload: The serialized model, a Broadcast of it, or the name of a Spark Connect artifact.
        can_use_disk: Whether the worker may write the model to local disk, unencrypted.
        graph_id: The driver's `Model.graph_id`.
        base: If set, the model shares this one's weights, and `payload` has only its serialized processors.
    """

    cache_key: str
    payload: Any
    can_use_disk: bool
    graph_id: bytes = b""
    base: ModelHandle | None = None

    def get_model(self) -> Model:
        """The cached model, which is deserialized on this process's first call."""
        with _cache_lock:
            if self.cache_key not in _models_by_key:
                base_model = self.base.get_model() if self.base else None
                while len(_models_by_key) >= MAX_CACHED_MODELS:
                    _models_by_key.popitem(last=False)  # not released: a running task may still use it
                _models_by_key[self.cache_key] = self._load_model(base_model)
            _models_by_key.move_to_end(self.cache_key)
            return _models_by_key[self.cache_key]

    def _load_model(self, base_model: Model | None) -> Model:
        if base_model:
            return deserialize_variant(self._read_payload(), base_model)
        cache = self._open_shared_cache()
        if cache is None:
            return deserialize_model(memoryview(self._read_payload()))
        model = deserialize_model(cache.serialized_model)
        model.use_weight_cache(cache)
        return model

    def _open_shared_cache(self) -> SharedWeightCache | None:
        # Spark deletes this directory with the executor.
        scratch_directory = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
        if self.can_use_disk and scratch_directory:
            with contextlib.suppress(OSError):  # a read-only or full disk
                return SharedWeightCache(self.cache_key, self._read_payload, Path(scratch_directory))
        return None

    def _read_payload(self) -> bytes:
        if isinstance(self.payload, bytes):
            return self.payload
        if isinstance(self.payload, str):
            return get_artifact_path(self.payload).read_bytes()
        # `Broadcast.value` retains the bytes for the worker's lifetime. With I/O encryption there is no file.
        path = getattr(self.payload, "_path", None)
        return self.payload.load_from_path(path) if path else self.payload.value


def get_artifact_path(name: str) -> Path:
    from pyspark import SparkFiles  # absent from the Connect-only client, which also imports this module

    return Path(SparkFiles.get(name))
