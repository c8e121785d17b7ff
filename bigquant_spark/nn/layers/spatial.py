"""The base class and the geometry of layers that take images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.importers.common.tensor_ops.shapes import transpose_tensor
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.module import Module

# One integer for both axes, or (height, width).
type Size = int | Sequence[int]


class SpatialModule(Module):
    """A layer whose input is [batch, channels, height, width], or channels-last if `format` is "NHWC"."""

    format: str

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        x = require_tensor(x, rank=4)
        if not is_channels_last(self.format):
            return self.build_nchw(builder, x)
        y = self.build_nchw(builder, transpose_tensor(builder, x, (0, 3, 1, 2)))
        return transpose_tensor(builder, y, (0, 2, 3, 1))

    def build_nchw(self, builder: LayerBuilder, x: Tensor) -> Any:
        """As `build`, with the input and the output in NCHW."""
        raise NotImplementedError

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        channels: int | str = "channels"
        if len(output_shapes) == 1 and len(output_shapes[0]) == 3:
            channels = output_shapes[0][2 if self.format == "NHWC" else 0]
        return [create_image_shape(channels, self.format)]


def is_channels_last(data_format: str) -> bool:
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"format must be NCHW or NHWC, not {data_format!r}")
    return data_format == "NHWC"


def create_image_shape(channels: int | str, data_format: str) -> PartialShape:
    return ("height", "width", channels) if data_format == "NHWC" else (channels, "height", "width")


def expand_size(size: Size) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


def convert_padding(padding: Size | str) -> dict[str, Any]:
    """Returns a layer's `padding` as ONNX's `pads` and `auto_pad`."""
    if not isinstance(padding, str):
        return {"pads": expand_size(padding) * 2, "auto_pad": "NOTSET"}
    if padding.lower() != "same":
        raise ValueError(f'padding must be an integer, a pair or "same", not {padding!r}')
    return {"pads": None, "auto_pad": "SAME_UPPER"}
