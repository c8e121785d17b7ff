"""Batch normalization, local response normalization and softmax."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine
from bigquant_spark.importers.common.values import Tensor, get_layout_ending_in
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    normalize_row_axis,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.elementwise import ShapePreservingModule
from bigquant_spark.nn.layers.parameters import validate_parameter
from bigquant_spark.nn.layers.spatial import SpatialModule, create_image_shape, is_channels_last
from bigquant_spark.nn.module import Module


@dataclass(eq=False, repr=False)
class BatchNormalization(Module):
    """Computes `(x - running_mean) / sqrt(running_var + eps) * weight + bias` for each channel.

    Args:
        channels: The number of channels, which is the length of the four arrays.
        eps: The value that is added to the variance.
        format: "NCHW" if the channels are axis 1, or "NHWC" if they are the last axis.
        weight: The scale. Ones by default.
        bias: The shift. Zeros by default.
        running_mean: The mean. Zeros by default.
        running_var: The variance. Ones by default.
    """

    channels: int
    eps: float = 1e-5
    format: str = "NCHW"
    _: KW_ONLY
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None

    def __post_init__(self) -> None:
        self.weight = self._initialize_array(self.weight, 1)
        self.bias = self._initialize_array(self.bias, 0)
        self.running_mean = self._initialize_array(self.running_mean, 0)
        self.running_var = self._initialize_array(self.running_var, 1)

    def _initialize_array(self, value: Any, default: float) -> np.ndarray:
        return np.full(self.channels, default, np.float32) if value is None else np.asarray(value)

    def _compute_std(self) -> np.ndarray:
        running_var = validate_parameter("running_var", self.running_var, (self.channels,))
        variance = running_var.astype(np.float64) + self.eps
        if not (variance > 0).all():
            raise ValueError(f"running_var + eps must be positive, but its minimum is {variance.min()}")
        return np.sqrt(variance)

    def compute_scale_and_shift(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the equivalent per-channel affine transform."""
        shape = (self.channels,)
        scale = validate_parameter("weight", self.weight, shape) / self._compute_std()
        mean = validate_parameter("running_mean", self.running_mean, shape)
        return scale, validate_parameter("bias", self.bias, shape) - mean * scale

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        axis = normalize_row_axis(x, -1 if is_channels_last(self.format) else 1)
        if x.shape[axis] != self.channels:
            raise ValueError(f"expected {self.channels} channels in axis {axis}")
        shape = (-1,) + (1,) * (len(x.shape) - 1 - axis)
        scale, shift = self.compute_scale_and_shift()
        return apply_affine(builder, x, scale.reshape(shape), shift.reshape(shape))

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [(self.channels,)]

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        dscale = weight_gradients["scale"].ravel()
        dshift = weight_gradients["shift"].ravel()
        return {"weight": (dscale - self.running_mean * dshift) / self._compute_std(), "bias": dshift}


class SpatialBatchNormalization(BatchNormalization):
    """BatchNormalization for images, with the same arguments."""

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [create_image_shape(self.channels, self.format)]


@dataclass(eq=False, repr=False)
class SpatialCrossMapLRN(SpatialModule):
    """Local response normalization: `x * (k + alpha * mean(x ** 2)) ** -beta`.

    Args:
        size: The number of neighboring channels in the mean.
        alpha: The scale of the mean.
        beta: The exponent.
        k: The additive constant.
        format: The layout of the input and the output, "NCHW" or "NHWC".
    """

    size: int = 5
    alpha: float = 1.0
    beta: float = 0.75
    k: float = 1.0
    format: str = "NCHW"

    def build_nchw(self, builder: LayerBuilder, x: Tensor) -> Any:
        axes = get_layout_ending_in(x.shape, 1)
        return builder.apply_op("lrn", x, axes, size=self.size, alpha=self.alpha, beta=self.beta, bias=self.k)


@dataclass(eq=False, repr=False)
class SoftMax(ShapePreservingModule):
    """The softmax function.

    Args:
        axis: The axis to normalize. It defaults to 1 for an input with four axes, and otherwise to the last.
    """

    _is_log: ClassVar[bool] = False

    axis: int | None = None

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        default_axis = 1 if len(require_tensor(x).shape) == 4 else -1
        axis = normalize_row_axis(x, default_axis if self.axis is None else self.axis)
        return builder.apply_op("softmax", x, get_layout_ending_in(x.shape, axis), log=self._is_log)


class LogSoftMax(SoftMax):
    """The logarithm of SoftMax, with the same `axis` argument."""

    _is_log = True
