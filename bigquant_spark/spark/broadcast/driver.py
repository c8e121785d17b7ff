"""The driver's side of the model broadcast, which sends a model once for each Spark session."""

import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from bigquant_spark.errors import SetupError
from bigquant_spark.model import Model
from bigquant_spark.spark.broadcast.model_handle import MAX_CACHED_MODELS, ModelHandle, get_artifact_path
from bigquant_spark.spark.broadcast.serialization import (
    compute_cache_key,
    serialize_model,
    serialize_processors,
)
from bigquant_spark.spark.session import get_setting, is_connect

_MIN_ARTIFACT_BYTES = 1 << 20  # a smaller model adds little to each task's closure
_MAX_CLOSURE_BYTES = 120 << 20  # Spark Connect rejects messages over 128 MiB

# An LRU cache for each SparkContext or Connect session. Spark frees a broadcast once neither this nor a
# DataFrame refers to it.
_handles: weakref.WeakKeyDictionary[object, OrderedDict[str, ModelHandle]] = weakref.WeakKeyDictionary()


def broadcast_model(spark: SparkSession, model: Model) -> ModelHandle:
    """Makes `model` available to the workers, unless a recent call did.

    Raises:
        SetupError: The model exceeds Spark Connect's message limit, and the workers cannot read artifacts.
    """
    handles = _handles.setdefault(spark if is_connect(spark) else spark.sparkContext, OrderedDict())
    cache_key = compute_cache_key(model)
    handle = handles.pop(cache_key, None) or _send_model(spark, model, cache_key, handles.values())
    handles[cache_key] = handle
    if len(handles) > MAX_CACHED_MODELS:
        handles.popitem(last=False)
    return handle


def _send_model(
    spark: SparkSession, model: Model, cache_key: str, sent: Iterable[ModelHandle]
) -> ModelHandle:
    """Sends only the processors of a model whose weights a handle in `sent` has."""
    base = next((handle.base or handle for handle in sent if handle.graph_id == model.graph_id), None)
    serialized = serialize_processors(model) if base else serialize_model(model)
    encryption = get_setting(spark, "spark.io.encryption.enabled", if_unreadable="true") or "false"
    is_encrypted = encryption.lower() == "true"
    payload: object
    if is_connect(spark):
        payload = _create_connect_payload(spark, cache_key, serialized, is_encrypted)
    else:
        payload = spark.sparkContext.broadcast(serialized)
    return ModelHandle(cache_key, payload, can_use_disk=not is_encrypted, graph_id=model.graph_id, base=base)


def _create_connect_payload(
    spark: SparkSession, cache_key: str, serialized: bytes, is_encrypted: bool
) -> bytes | str:
    """Spark Connect has no broadcast. A closure is sent with every task, and an artifact is not encrypted."""
    if len(serialized) > (_MAX_CLOSURE_BYTES if is_encrypted else _MIN_ARTIFACT_BYTES):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / f"{Path(directory).name}-{cache_key}"
            if _try_upload_artifact(spark, path, serialized):
                return path.name
    if len(serialized) > _MAX_CLOSURE_BYTES:
        raise SetupError(
            f"The model has {len(serialized) >> 20} MiB, and the limit is {_MAX_CLOSURE_BYTES >> 20} MiB because "
            "the workers of this Spark Connect service cannot read artifacts. Use a classic cluster."
        )
    return serialized


def _try_upload_artifact(spark: SparkSession, path: Path, content: bytes) -> bool:
    """Returns whether a worker can read the uploaded artifact. On some serverless platforms, none can."""
    name = path.name
    try:
        path.write_bytes(content)
        spark.addArtifact(str(path), file=True)
        is_visible = F.udf(lambda: get_artifact_path(name).exists(), "boolean")
        return spark.range(1).select(is_visible()).collect()[0][0]
    except OSError, PySparkException:
        return False
