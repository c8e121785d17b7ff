"""The sliding-window geometry that convolutions and pools share. A 1-D input is an image of height 1.

`pads` and `auto_pad` have ONNX's meanings: `pads` lists the leading padding of every spatial axis, then the
trailing padding.
"""

import math
from collections.abc import Sequence
from typing import Any

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, slice_axis
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import Tensor, UnsupportedError, Value, format_shape
from bigquant_spark.passes.verifier import MAX_PADDING

MAX_IMAGES_PER_ROW = 256  # each image gets its own node

type Sizes = Sequence[int] | None


def extend_to_2d(sizes: Sizes, default: int = 1) -> tuple[int, int]:
    """Returns (height, width), with `default` for the leading axes that `sizes` lacks."""
    height, width = [default, default, *(sizes or ())][-2:]
    return height, width


def compute_dilated_kernel(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """Returns the number of input pixels that a dilated kernel spans along each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def extend_pads_to_2d(pads: Sizes) -> list[int]:
    """Returns (top, left, bottom, right)."""
    pads = pads or ()
    if max(pads, default=0) > MAX_PADDING:
        raise ValueError(f"pads={list(pads)} exceeds the limit of {MAX_PADDING}")
    rank = len(pads) // 2
    return [*extend_to_2d(pads[:rank], 0), *extend_to_2d(pads[rank:], 0)]


def split_padding(totals: Sequence[int], auto_pad: str) -> list[int]:
    """Splits each axis's total padding into `pads`. SAME_UPPER puts an odd pixel at the end."""
    smaller_halves = [total // 2 for total in totals]
    larger_halves = [total - total // 2 for total in totals]
    if auto_pad == "SAME_UPPER":
        return smaller_halves + larger_halves
    return larger_halves + smaller_halves


def compute_same_padding(
    sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], auto_pad: str
) -> list[int]:
    """Returns the `pads` that give ceil(size / stride) outputs, for dilated kernels of size `spans`."""
    totals = [
        max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return split_padding(totals, auto_pad)


def resolve_padding(
    x: Value, spans: Sequence[int], strides: Sequence[int], pads: Sizes, auto_pad: str
) -> list[int]:
    """Returns (top, left, bottom, right) for a 2-D dilated kernel of size `spans` that slides over `x`."""
    if auto_pad.startswith("SAME"):
        return compute_same_padding(extend_to_2d(x.shape[2:]), spans, strides, auto_pad)
    return extend_pads_to_2d(None if auto_pad == "VALID" else pads)


def require_image(x: Value) -> None:
    """Raises UnsupportedError unless `x` is an NCL or NCHW tensor of static shape."""
    if len(x.shape) not in (3, 4) or TOKENS in x.shape or x.shape[0] > MAX_IMAGES_PER_ROW:
        raise UnsupportedError(
            f"it takes up to {MAX_IMAGES_PER_ROW} 1-D or 2-D feature maps of static size, "
            f"not shape {format_shape(x.shape)}"
        )


def apply_per_image(builder: LayoutBuilder, op: str, x: Value, **arguments: Any) -> Tensor:
    """Applies an operator on [height, width, channels] to each image of an NCHW or NCL tensor."""
    images = reshape_tensor(builder.materialize_tensor(x), (*x.shape[:2], *extend_to_2d(x.shape[2:])))
    results = []
    for index in range(x.shape[0]):
        image = slice_axis(builder, images, 0, range(index, index + 1))
        results.append(builder.apply_op(op, image, (2, 3, 1), **arguments))
    y = concat_tensors(builder, *results, axis=0)
    spatial_rank = len(x.shape) - 2
    return reshape_tensor(y, (*y.shape[:2], *y.shape[-spatial_rank:]))
