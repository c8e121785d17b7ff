"""Quantization parameters, and the layer geometries from which descriptors are created."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from bigquant_spark.errors import ModelError

# The maximum depth of a dot product: 65,536 products of 255 x 128 cannot overflow int32.
MAX_DEPTH = 65_536
# The largest stored int8 weight. Packing requantizes it to `QuantParams.weight_threshold`.
WEIGHT_QMAX = 127

UINT8_MAX = 255
INT16_MAX = 32_767

Layout = Literal["NCHW", "NHWC"]
# The NumPy dtype name of a layer's weights.
Precision = Literal["int8", "int16", "float32"]


@dataclass(frozen=True)
class QuantParams:
    """The largest quantized values that the int8 GEMM multiplies. The field names are BigDL's.

    Attributes:
        weight_threshold: The largest weight magnitude, from 1 to 127.
        threshold: The largest activation, from 1 to 255.
    """

    weight_threshold: int = WEIGHT_QMAX
    threshold: int = UINT8_MAX

    def __post_init__(self) -> None:
        if not (1 <= self.weight_threshold <= WEIGHT_QMAX and 1 <= self.threshold <= UINT8_MAX):
            raise ModelError(
                f"{self} is out of range: weight_threshold must be from 1 to {WEIGHT_QMAX}, "
                f"and threshold from 1 to {UINT8_MAX}."
            )

    @classmethod
    def bigquant(cls) -> Self:
        """Returns the 7-bit ranges of BigDL's BigQuant."""
        return cls(weight_threshold=64, threshold=127)


@dataclass(frozen=True)
class StaticQuantParams:
    """Calibrated quantization of an activation: the u8 value `q` stands for `(q - zero_point) * scale`.

    With `has_saturation_check`, a row is never clipped: see `runtime.saturation_retry`.
    """

    scale: float
    zero_point: int
    has_saturation_check: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.scale < np.inf and 0 <= self.zero_point <= UINT8_MAX):
            raise ModelError(
                f"{self} is invalid: scale must be positive and finite, and zero_point from 0 to {UINT8_MAX}."
            )

    @classmethod
    def from_bounds(
        cls, low: float, high: float, qmax: int = UINT8_MAX, has_saturation_check: bool = False
    ) -> Self:
        """Returns the parameters that map [`low`, `high`], extended to include an exact zero, to [0, `qmax`]."""
        low = min(low, 0.0)
        high = max(high, 0.0)
        scale = float(np.float32(max((high - low) / qmax, 1e-30)))
        return cls(scale, round(-low / scale), has_saturation_check)


@dataclass(frozen=True)
class LinearWeightParams:
    """The geometry of a linear layer's weights, [output_size, input_size]."""

    output_size: int
    input_size: int
    quant: QuantParams = QuantParams()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output_size, self.input_size

    def as_convolution(self) -> ConvWeightParams:
        """Returns the equivalent 1 x 1 convolution."""
        return ConvWeightParams(self.output_size, self.input_size, (1, 1), quant=self.quant)


@dataclass(frozen=True)
class ConvWeightParams:
    """The geometry of a convolution's weights. Pairs are (height, width).

    The weights are [out, height, width, in / groups] for NHWC, and [out, in / groups, height, width] for NCHW.
    """

    out_channels: int
    in_channels: int
    kernel: tuple[int, int]
    groups: int = 1
    dilation: tuple[int, int] = (1, 1)
    layout: Layout = "NHWC"
    quant: QuantParams = QuantParams()

    def __post_init__(self) -> None:
        if self.groups < 1 or self.in_channels % self.groups or self.out_channels % self.groups:
            raise ModelError(
                f"groups={self.groups} must be positive, and divide in_channels={self.in_channels} "
                f"and out_channels={self.out_channels}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        group_channels = self.in_channels // self.groups
        if self.layout == "NHWC":
            return self.out_channels, *self.kernel, group_channels
        return self.out_channels, group_channels, *self.kernel

    @property
    def runs(self) -> tuple[int, int]:
        """The count and the length of the contiguous runs that a patch covers in a channels-last image."""
        height, width = self.kernel
        if self.groups == 1 and self.dilation[1] == 1:
            return height, width * self.in_channels
        return height * width, self.in_channels // self.groups

    def as_convolution(self) -> Self:
        return self


@dataclass(frozen=True)
class LinearDataParams:
    """A linear layer's input: up to `batch_size` rows of `input_size` features.

    Dynamic per-row quantization uses at most `row_bits` bits.
    """

    batch_size: int
    input_size: int
    quant: QuantParams = QuantParams()
    row_bits: int = 8

    def as_convolution(self) -> ConvDataParams:
        """Returns the equivalent batch of single-pixel images."""
        return ConvDataParams(self.batch_size, self.input_size, (1, 1), (1, 1), quant=self.quant)


@dataclass(frozen=True)
class ConvDataParams:
    """A convolution's input: up to `batch_size` images.

    Pairs are (height, width), and `padding` is (top, left, bottom, right).
    """

    batch_size: int
    channels: int
    size: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    layout: Layout = "NHWC"
    quant: QuantParams = QuantParams()

    def __post_init__(self) -> None:
        sizes = (self.batch_size, self.channels, self.groups, *self.size, *self.kernel)
        if min(*sizes, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ModelError(f"{self} is invalid: sizes must be positive, and padding must not be negative.")
        if min(self.output_size) < 1:
            raise ModelError(
                f"kernel={self.kernel} with dilation={self.dilation} is larger than the padded input, "
                f"{self.padded_size}."
            )

    @property
    def padded_size(self) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return self.size[0] + top + bottom, self.size[1] + left + right

    @property
    def output_size(self) -> tuple[int, int]:
        height, width = (
            (size - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, dilation in zip(
                self.padded_size, self.kernel, self.stride, self.dilation, strict=True
            )
        )
        return height, width

    def as_convolution(self) -> Self:
        return self


WeightParams = LinearWeightParams | ConvWeightParams
DataParams = LinearDataParams | ConvDataParams
