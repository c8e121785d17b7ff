"""Two-dimensional pooling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine
from bigquant_spark.importers.common.tensor_ops.pooling import apply_pooling
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.spatial import Size, SpatialModule, convert_padding, expand_size


@dataclass(eq=False, repr=False)
class _Pooling(SpatialModule):
    kernel: Size | None
    stride: Size | None = None
    padding: Size | str = 0
    ceil_mode: bool = False
    format: str = "NCHW"

    def _get_kernel_size(self, x: Tensor) -> tuple[int, int]:
        return expand_size(x.shape[2:] if self.kernel is None else self.kernel)

    def _apply_pooling(
        self, builder: LayerBuilder, x: Tensor, kind: Any, count_include_pad: bool = False
    ) -> Any:
        kernel_size = self._get_kernel_size(x)
        return apply_pooling(
            builder,
            x,
            kind=kind,
            kernel_shape=kernel_size,
            strides=kernel_size if self.stride is None else expand_size(self.stride),
            ceil_mode=self.ceil_mode and not isinstance(self.padding, str),
            count_include_pad=count_include_pad,
            **convert_padding(self.padding),
        )


class SpatialMaxPooling(_Pooling):
    """Max pooling. Each size is one integer, or (height, width).

    Args:
        kernel: The window size, or None for global pooling.
        stride: The stride. It defaults to the window size.
        padding: The padding on each side, or "same".
        ceil_mode: Whether the output size is rounded up.
        format: The layout of the input and the output, "NCHW" or "NHWC".
    """

    def build_nchw(self, builder: LayerBuilder, x: Tensor) -> Any:
        return self._apply_pooling(builder, x, "max")


@dataclass(eq=False, repr=False)
class SpatialAveragePooling(_Pooling):
    """Average pooling. Each size is one integer, or (height, width).

    Args:
        kernel: The window size, or None for global pooling.
        stride: The stride. It defaults to the window size.
        padding: The zero padding on each side, or "same".
        ceil_mode: Whether the output size is rounded up.
        format: The layout of the input and the output, "NCHW" or "NHWC".
        count_include_pad: Whether the padding counts in a window's divisor.
        divide: If False, each mean is multiplied by the window's area.
    """

    count_include_pad: bool = True
    divide: bool = True

    def build_nchw(self, builder: LayerBuilder, x: Tensor) -> Any:
        y = self._apply_pooling(builder, x, "mean", self.count_include_pad)
        return y if self.divide else apply_affine(builder, y, np.prod(self._get_kernel_size(x)))
