"""The softmax of a vector that is masked entirely with minus infinity.

That softmax is NaN, which PyTorch's exports of attention replace with 0. But a graph's constants are finite: minus
infinity becomes the lowest float32, whose softmax is uniform. So the NaN is computed separately where it can occur.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.values import Value
from bigquant_spark.importers.onnx.builder import OnnxBuilder

_MAX_MASK_OPERATIONS = 8  # from the constant to the softmax
_OVERFLOW_FACTOR = 1e8  # it makes the lowest float32 overflow, even if the model has scaled that down


def restore_nan_of_masked_vectors(
    builder: OnnxBuilder, logits: Value, y: Value, axes: Sequence[int]
) -> Value:
    """Returns `y`, the softmax of `logits` over `axes`, with NaN where all the logits stand for minus infinity."""
    may_be_masked = _find_maskable_elements(builder, logits, _MAX_MASK_OPERATIONS)
    if not np.any(may_be_masked) or not np.broadcast_to(may_be_masked, logits.shape).all(tuple(axes)).any():
        return y
    overflowed = apply_affine(builder, reduce_axes(builder, "max", logits, axes), _OVERFLOW_FACTOR)
    return apply_binary(builder, "add", y, apply_binary(builder, "sub", overflowed, overflowed))


def _find_maskable_elements(builder: OnnxBuilder, x: Value, max_depth: int) -> Any:
    """Returns a mask that broadcasts to `x`, of the elements that a constant can set to minus infinity."""
    if isinstance(x, np.ndarray):
        return x == -np.inf
    node = builder.get_source_node(x)
    if node is None or max_depth == 0 or TOKENS in x.shape:
        return False

    def trace_input(index: int) -> Any:
        return _find_maskable_elements(builder, node.inputs[index], max_depth - 1)

    match node.op:
        case "Add" | "Mul":
            return trace_input(0) | trace_input(1)
        case "Where" if isinstance(node.inputs[0], np.ndarray):
            return np.where(node.inputs[0], trace_input(1), trace_input(2))
        case "Where":
            return trace_input(1) | trace_input(2)
        case "Cast" | "Div" | "Expand" | "Sub":
            return trace_input(0)
        case "Flatten" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze" if np.any(mask := trace_input(0)):
            mask = np.broadcast_to(mask, node.inputs[0].shape)
            return mask.transpose(node.attrs.get("perm")) if node.op == "Transpose" else mask.reshape(x.shape)
    return False
