"""Two-dimensional convolutions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.windows import (
    apply_per_image,
    compute_dilated_kernel,
    require_image,
    resolve_padding,
)
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.native import ConvWeightParams, QuantizedTensor
from bigquant_spark.native.descriptors import StoredWeights
from bigquant_spark.nn.activity import (
    PartialShape,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.parameters import initialize_bias, initialize_parameter, validate_parameter
from bigquant_spark.nn.layers.spatial import (
    Size,
    SpatialModule,
    convert_padding,
    create_image_shape,
    expand_size,
)


@dataclass(eq=False, repr=False)
class SpatialConvolution(SpatialModule):
    """A 2-D convolution. Each size is one integer, or (height, width).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel: The kernel size.
        stride: The stride.
        padding: The zero padding on each side, or "same".
        groups: The number of channel groups.
        dilation: The spacing between kernel elements.
        with_bias: Whether the layer has a bias.
        format: The layout of the input and the output, "NCHW" or "NHWC".
        weight: An array of shape [out_channels, in_channels / groups, height, width] in either format, or in
            BigDL's five-axis layout for `format`. Random by default.
        bias: An array of shape [out_channels]. Random by default.
    """

    in_channels: int
    out_channels: int
    kernel: Size
    stride: Size = 1
    padding: Size | str = 0
    groups: int = 1
    dilation: Size = 1
    with_bias: bool = True
    format: str = "NCHW"
    _: KW_ONLY
    weight: Any = None
    bias: Any = None

    def __post_init__(self) -> None:
        _, channels_per_group, height, width = self._weight_shape
        fan_in = channels_per_group * height * width
        self.weight = initialize_parameter(self.weight, self._weight_shape, fan_in)
        self.bias = initialize_bias(self.bias, self.with_bias, self.out_channels, fan_in)
        if isinstance(self.weight, np.ndarray) and self.weight.ndim == 5:
            # BigDL has [groups, out / groups, in / groups, height, width], or [1, height, width, in, out] for NHWC.
            weight = self.weight.reshape(-1, *self.weight.shape[2:])
            self.weight = weight.transpose(3, 2, 0, 1) if self.format == "NHWC" else weight

    @property
    def _weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.in_channels // max(self.groups, 1), *expand_size(self.kernel)

    def build_nchw(self, builder: LayerBuilder, x: Tensor) -> Any:
        require_image(x)
        kernel, stride, dilation = map(expand_size, (self.kernel, self.stride, self.dilation))
        params = ConvWeightParams(self.out_channels, self.in_channels, kernel, self.groups, dilation)
        weight = validate_parameter("weight", self.weight, self._weight_shape)
        if isinstance(weight, StoredWeights):
            weight = QuantizedTensor.from_bytes(
                *weight._replace(data=weight.data.transpose(0, 2, 3, 1)), params
            )
        else:
            weight = weight.transpose(0, 2, 3, 1)
        dilated_kernel = compute_dilated_kernel(kernel, dilation)
        return apply_per_image(
            builder,
            "conv",
            x,
            weights={"weight": weight, "bias": validate_parameter("bias", self.bias, (self.out_channels,))},
            stride=stride,
            padding=resolve_padding(x, dilated_kernel, stride, **convert_padding(self.padding)),
            dilation=dilation,
            groups=self.groups,
        )

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [create_image_shape(self.in_channels, self.format)]

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return weight_gradients | {"weight": weight_gradients["weight"].transpose(0, 3, 1, 2)}


class SpatialDilatedConvolution(SpatialConvolution):
    """A SpatialConvolution whose sixth positional argument is `dilation`, as in BigDL.

    SpatialConvolution describes the arguments. Its others are passed by keyword.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride, padding, dilation=dilation, **kwargs)
