"""Embeddings with fewer dimensions, or in a smaller type."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, Self, get_args

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph, freeze_attr
from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.features import find_embedding_output, remove_head
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.preprocessing import arrow, register_processor
from bigquant_spark.preprocessing.lazy_arrow import pa

EmbeddingDtype = Literal["float32", "float16", "int8", "binary"]

_UNIT_NORM_TOLERANCE = 1e-3
# The int8 range, as a multiple of the largest magnitude that was observed.
_CALIBRATED_RANGE_SCALE = 1.25
_SYNTHETIC_RANGE_SCALE = 2.0
_INT8_MAX = 127
_FLOAT16_MAX = np.finfo(np.float16).max


@register_processor("Embedding", keys=("dimensions", "dtype", "normalize", "ranges", "has_default_ranges"))
@dataclass(frozen=True, kw_only=True)
class Embedding(Postprocessor):
    """Gives a model's embedding. For a classifier, that is the features that its last layer reads.

    Attributes:
        dimensions: The number of leading dimensions to keep. The default is all.
        dtype: "float32" gives `array<float>`, and "int8" gives `array<tinyint>`. "float16" gives little-endian
            `binary`, and "binary" gives the bytes of `np.packbits(x > 0)`.
        normalize: Whether to L2-normalize the kept dimensions. By default, a normalized output that is truncated
            is normalized again.
        ranges: For int8, `(low, high)`, each a number or one for each dimension, as sentence-transformers'
            `quantize_embeddings` takes them. The default is one range that maps 0 to 0, so that the integers' dot
            products and cosines approximate the floats'. `quantize` calibrates it if it has calibration rows.
            Without those, a model that neither takes text nor normalizes has no ranges: each vector is then
            scaled to fill the int8 range, which preserves only cosines.
        has_default_ranges: Whether `ranges` was chosen without calibration rows, so that `quantize` may replace it.
    """

    dimensions: int | None = None
    dtype: EmbeddingDtype = "float32"
    normalize: bool | None = None
    ranges: Any = None
    has_default_ranges: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            if (
                not isinstance(self.dimensions, Integral)
                or isinstance(self.dimensions, bool)
                or self.dimensions < 1
            ):
                raise InputError(f"dimensions must be a positive integer, not {self.dimensions!r}.")
            object.__setattr__(self, "dimensions", int(self.dimensions))
        if not isinstance(self.dtype, str) or self.dtype not in get_args(EmbeddingDtype):
            raise InputError(f"dtype must be one of {get_args(EmbeddingDtype)}, not {self.dtype!r}.")
        if not isinstance(self.normalize, bool | None):
            raise InputError(f"normalize must be True, False or None, not {self.normalize!r}.")
        if self.ranges is not None:
            if self.dtype != "int8":
                raise InputError(f"ranges applies to dtype='int8', not to {self.dtype!r}.")
            object.__setattr__(self, "ranges", freeze_attr(self._range_array))

    @cached_property
    def _range_array(self) -> np.ndarray:
        """float32 [2] or [2, dimensions]."""
        message = (
            "ranges must be (low, high): two finite numbers, or two rows of them, with low at most high."
        )
        try:
            ranges = np.array(self.ranges, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(message) from error
        has_valid_shape = ranges.ndim in (1, 2) and len(ranges) == 2
        if not has_valid_shape or not np.isfinite(ranges).all() or np.any(ranges[0] > ranges[1]):
            raise InputError(message)
        return ranges

    def adapt_graph(self, graph: Graph, signature: OutputSignature) -> Graph:
        return remove_head(graph, signature)

    def resolve_defaults(self, signature: OutputSignature, outputs: Iterable[OutputBatch]) -> Self:
        if self.normalize is not None and (self.dtype != "int8" or self.ranges or self.has_default_ranges):
            return self
        batches = list(outputs)
        vectors = np.concatenate([_get_vectors(signature, batch) for batch in batches])
        norms = np.linalg.norm(vectors[vectors.any(axis=1)], axis=1)
        is_normalized = bool(len(norms)) and np.allclose(norms, 1, rtol=0, atol=_UNIT_NORM_TOLERANCE)
        resolved = self
        if self.normalize is None:
            is_truncated = self.dimensions not in (None, vectors.shape[1])
            resolved = dataclasses.replace(self, normalize=is_normalized and is_truncated)
        if self.dtype != "int8" or self.ranges:
            return resolved
        ranges = None
        if signature.max_tokens:  # synthetic texts resemble real ones, unlike synthetic images and tables
            ranges = resolved._measure_ranges(signature, batches, _SYNTHETIC_RANGE_SCALE)
        elif is_normalized or resolved.normalize:
            ranges = _build_symmetric_ranges(1)
        return dataclasses.replace(resolved, ranges=ranges, has_default_ranges=True)

    def calibrate(self, signature: OutputSignature, outputs: Iterable[OutputBatch]) -> Self:
        if not self.has_default_ranges:
            return self
        ranges = self._measure_ranges(signature, outputs, _CALIBRATED_RANGE_SCALE)
        return dataclasses.replace(self, ranges=ranges, has_default_ranges=False)

    def _measure_ranges(
        self, signature: OutputSignature, outputs: Iterable[OutputBatch], range_scale: float
    ) -> tuple[float, float]:
        abs_max = max(np.abs(self._select_dimensions(signature, batch)).max(initial=0) for batch in outputs)
        return _build_symmetric_ranges(range_scale * float(abs_max) or 1)

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        output_type = signature.types[_select_output(signature)]
        dimensions = self.dimensions or output_type.item_size
        if dimensions > output_type.item_size:
            raise InputError(f"dimensions is {dimensions}, but the embedding has {output_type.item_size}.")
        if self.ranges and self._range_array.shape[1:] not in ((), (dimensions,)):
            raise InputError(
                f"ranges has {self._range_array.shape[1]} dimensions, but the embedding has {dimensions}."
            )
        element_type = {"float32": pa.float32(), "int8": pa.int8()}.get(self.dtype)
        vector_type = pa.binary() if element_type is None else pa.list_(element_type)
        return pa.list_(vector_type) if output_type.is_ragged else vector_type

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        vectors = self._select_dimensions(signature, outputs)
        match self.dtype:
            case "float32":
                predictions = arrow.build_nested_array(vectors)
            case "int8":
                predictions = arrow.build_nested_array(self._quantize_vectors(vectors))
            case "float16":
                predictions = _build_binary_array(vectors.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype("<f2"))
            case "binary":
                predictions = _build_binary_array(np.packbits(vectors > 0, axis=1))
        if signature.types[_select_output(signature)].is_ragged and outputs.token_offsets is not None:
            return arrow.build_list_array(np.diff(outputs.token_offsets), predictions)
        return predictions

    def _select_dimensions(self, signature: OutputSignature, outputs: OutputBatch) -> np.ndarray:
        """The float32 vectors after truncation and normalization."""
        vectors = _get_vectors(signature, outputs)[:, : self.dimensions]
        return signature.normalize_vectors(np.ascontiguousarray(vectors)) if self.normalize else vectors

    def _quantize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        if self.ranges is None:
            abs_max = np.abs(vectors).max(axis=1, keepdims=True)
            return np.rint(vectors / np.where(abs_max == 0, 1, abs_max) * _INT8_MAX).astype(np.int8)
        low, high = self._range_array
        step = (high - low) / np.float32(255)
        with np.errstate(over="ignore"):
            buckets = np.floor((vectors - low) / np.where(step == 0, np.float32(1), step))
        return (buckets.clip(0, 255) - 128).astype(np.int8)

    def estimate_row_bytes(self, signature: OutputSignature) -> int:
        output_type = signature.types[_select_output(signature)]
        vector_count = signature.max_tokens if output_type.is_ragged else 1
        element_bytes = {"float32": 4, "float16": 2}.get(self.dtype, 1)
        return vector_count * (self.dimensions or output_type.item_size) * element_bytes


def _select_output(signature: OutputSignature) -> str:
    name = find_embedding_output(signature)
    if name is not None:
        return name
    actual = ", ".join(f"{name!r} ({output_type})" for name, output_type in signature.types.items())
    if signature.labels is not None:
        raise InputError(
            f"Embedding needs features, but the model gives class scores: {actual}. If its last layer is linear, "
            "pass postprocessor=Embedding() to import_model, quantize or with_options, which remove that layer."
        )
    raise InputError(f"Embedding needs one output that is a float vector; the model has {actual}.")


def _get_vectors(signature: OutputSignature, outputs: OutputBatch) -> np.ndarray:
    name = _select_output(signature)
    return outputs.arrays[name].reshape(-1, signature.types[name].item_size)


def _build_symmetric_ranges(limit: float) -> tuple[float, float]:
    """The 255 steps in which 0 is the center of a step, and whose integers reach `limit` on both sides."""
    step = limit / _INT8_MAX
    return -128.5 * step, 126.5 * step


def _build_binary_array(rows: np.ndarray) -> pa.Array:
    """A binary array with the bytes of each row."""
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * (rows.shape[1] * rows.itemsize)
    buffers = [
        None,
        pa.py_buffer(offsets),
        pa.py_buffer(np.ascontiguousarray(rows).reshape(-1).view(np.uint8)),
    ]
    return pa.Array.from_buffers(pa.binary(), len(rows), buffers)
