"""The Threshold layer, whose `forward` and `backward` have their own native kernel."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.builder import FLOAT32_MAX
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_activation, apply_clip
from bigquant_spark.native.threshold import floor_to_float32, select_above
from bigquant_spark.nn.activity import (
    Activity,
    require_tensor,
)
from bigquant_spark.nn.autograd.tape import Tape
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.elementwise import ShapePreservingModule

_KERNEL_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


@dataclass(eq=False, repr=False)
class Threshold(ShapePreservingModule):
    """Computes `x` where `x > threshold`, and otherwise `value`. Layers with equal arguments compare equal.

    Args:
        threshold: The threshold. The comparison is in float64.
        value: The replacement.
        inplace: Whether `forward` overwrites its input. As in BigDL, NaN stays NaN in place, and otherwise
            becomes `value`.

    Raises:
        ModelError: If `threshold` is NaN, or if `inplace` is set and `value` exceeds `threshold`.
    """

    threshold: float = 1e-6
    value: float = 0.0
    inplace: bool = False

    def __post_init__(self) -> None:
        self.threshold = float(self.threshold)
        self.value = float(self.value)
        self.inplace = bool(self.inplace)
        if math.isnan(self.threshold):
            raise ModelError("threshold is NaN.")
        if self.inplace and not self.value <= self.threshold:
            raise ModelError(
                f"With inplace=True, value ({self.value}) must be at most threshold ({self.threshold}), so that "
                "backward can identify the replaced elements."
            )

    def __eq__(self, other: object) -> bool:
        return self._arguments == other._arguments if isinstance(other, Threshold) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._arguments)

    @property
    def _arguments(self) -> tuple[float, float, bool]:
        return self.threshold, self.value, self.inplace

    def forward(self, x: Any) -> np.ndarray:
        """Computes the output for an array of any shape and strides. With `inplace`, modifies and returns `x`."""
        if self.inplace and not _is_writable(x):
            raise InputError("With inplace=True, x must be a writable float32 or float64 array.")
        y = self._compute_output(x, self.inplace)
        if self.inplace and y is not x:
            x[...] = y
            y = x
        self.output = y
        self.known_shapes = [y.shape[1:] or y.shape]
        return y

    def backward(self, x: Any, grad_output: Any) -> np.ndarray:
        """Returns `grad_output` with 0 where `x <= threshold`. With `inplace`, modifies it if it is writable."""
        inplace = self.inplace and _is_writable(grad_output)
        grad_input = self._compute_gradient(x, grad_output, inplace)
        if inplace and grad_input is not grad_output:
            grad_output[...] = grad_input
            grad_input = grad_output
        self.grad_input = grad_input
        return grad_input

    def output_shape(self, input_shape: Any) -> tuple[int, ...]:
        return tuple(input_shape)

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        x = require_tensor(x)
        if isinstance(builder, Tape):  # never in place, since other layers may read the same array
            return builder.apply_custom_function(x, self._compute_output, self._compute_gradient)
        threshold = min(max(floor_to_float32(self.threshold), -FLOAT32_MAX), FLOAT32_MAX)
        if threshold == self.value:
            return apply_clip(builder, x, low=threshold)
        return apply_activation(builder, x, "threshold", threshold, float(self.value))

    def _compute_output(self, x: Any, overwrite: bool = False) -> np.ndarray:
        x = _convert_for_kernel(x)
        y = x if overwrite else np.empty(x.shape, x.dtype)
        select_above(x, x, y, self.threshold, self.value, self.inplace)
        return y

    def _compute_gradient(self, x: Any, grad_output: Any, overwrite: bool = False) -> np.ndarray:
        x = _convert_for_kernel(x)
        grad_output = _convert_for_kernel(grad_output, x.dtype)
        if grad_output.shape != x.shape:
            raise InputError(f"grad_output has shape {grad_output.shape}, but x has {x.shape}.")
        grad_input = grad_output if overwrite else np.empty(x.shape, x.dtype)
        select_above(x, grad_output, grad_input, self.threshold, 0.0, True)
        return grad_input


def _convert_for_kernel(x: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """Returns an aligned, C-contiguous float32 or float64 array, without a copy if `x` is one."""
    x = np.asarray(x)
    if x.dtype in _KERNEL_DTYPES and (dtype is None or x.dtype == dtype) and x.flags.carray:
        return x
    if x.dtype.kind not in "biuf":
        raise InputError(f"Threshold takes numbers, not {x.dtype}.")
    if dtype is None:
        dtype = np.dtype(np.float64 if x.dtype.itemsize > 4 else np.float32)
    return np.require(x, dtype, ("C_CONTIGUOUS", "ALIGNED"))


def _is_writable(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in _KERNEL_DTYPES and x.flags.writeable
