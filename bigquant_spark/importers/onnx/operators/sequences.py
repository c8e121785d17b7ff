"""Sequence operators. A sequence exists only at import time, as a Python list of values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors
from bigquant_spark.importers.common.tensor_ops.shapes import (
    squeeze_axes,
    unsqueeze_axes,
)
from bigquant_spark.importers.common.values import Value, require_constant, require_ints, require_scalar
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.indexing import compute_chunk_sizes, split_axis
from bigquant_spark.importers.onnx.registry import register_converter


@register_converter("SplitToSequence", folds_constants=True)
def convert_split_to_sequence(
    builder: OnnxBuilder, x: Value, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if split is not None and require_constant(split).ndim:
        return split_axis(builder, x, axis, require_ints(split))
    chunk_size = 1 if split is None else int(require_scalar(split))
    sizes = compute_chunk_sizes(x.shape[axis], chunk_size, math.ceil(x.shape[axis] / chunk_size))
    parts = split_axis(builder, x, axis, sizes)
    if split is None and not keepdims:
        return [squeeze_axes(builder, part, axis) for part in parts]
    return parts


@register_converter("SequenceConstruct", folds_constants=True)
def convert_sequence_construct(builder: OnnxBuilder, *inputs: Value) -> list[Value]:
    return list(inputs)


@register_converter("SequenceEmpty", folds_constants=True)
def convert_sequence_empty(builder: OnnxBuilder, *, dtype: int = 1) -> list[Value]:
    return []


@register_converter("SequenceInsert", folds_constants=True)
def convert_sequence_insert(
    builder: OnnxBuilder, sequence: list[Value], x: Value, position: Any = None
) -> list[Value]:
    index = len(sequence) if position is None else int(require_scalar(position))
    return [*sequence[:index], x, *sequence[index:]]


@register_converter("SequenceLength", folds_constants=True)
def convert_sequence_length(builder: OnnxBuilder, sequence: list[Value]) -> Value:
    return np.array(len(sequence), np.int64)


@register_converter("SequenceAt", folds_constants=True)
def convert_sequence_at(builder: OnnxBuilder, sequence: list[Value], position: Value) -> Value:
    index = int(require_scalar(position))
    if not -len(sequence) <= index < len(sequence):
        raise IndexError(f"position={index} is out of range for a sequence of length {len(sequence)}")
    return sequence[index]


@register_converter("ConcatFromSequence", folds_constants=True)
def convert_concat_from_sequence(
    builder: OnnxBuilder, sequence: Sequence[Value], *, axis: int, new_axis: int = 0
) -> Value:
    if new_axis:
        sequence = [unsqueeze_axes(builder, x, axis) for x in sequence]
    return concat_tensors(builder, *sequence, axis=axis)
