"""Max and average pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_ops.arithmetic import cast_tensor
from bigquant_spark.importers.common.tensor_ops.general_pooling import (
    compute_window_maxima,
    compute_window_means,
    compute_windows,
)
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.windows import (
    MAX_IMAGES_PER_ROW,
    Sizes,
    apply_per_image,
    extend_to_2d,
)
from bigquant_spark.importers.common.values import Value


def apply_pooling(
    builder: LayoutBuilder,
    x: Value,
    *,
    kind: str,
    kernel_shape: Sequence[int],
    strides: Sizes = None,
    pads: Sizes = None,
    dilations: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    """Pools a channels-first tensor, with the `pool` operator if it is 1-D or 2-D and not dilated.

    `kind` is "max" or "mean". The parameters after it are ONNX's AveragePool attributes.
    """
    windows = compute_windows(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    floats = cast_tensor(builder, builder.materialize_tensor(x), np.float32)
    if len(windows) > 2 or x.shape[0] > MAX_IMAGES_PER_ROW or extend_to_2d(dilations) != (1, 1):
        if kind == "mean":
            return compute_window_means(builder, floats, windows, bool(count_include_pad))
        return cast_tensor(builder, compute_window_maxima(builder, floats, windows), x.dtype)

    leading = extend_to_2d([window.pads[0] for window in windows], 0)
    trailing = extend_to_2d([window.pads[1] for window in windows], 0)
    trailing_with_overhang = extend_to_2d([window.pads[1] + window.overhang for window in windows], 0)
    padding = leading + trailing_with_overhang
    kernel = extend_to_2d(kernel_shape)
    if kernel == extend_to_2d(x.shape[2:]) and not any(padding):
        y = reduce_axes(builder, kind, floats, range(2, len(x.shape)))
    else:
        y = apply_per_image(
            builder,
            "pool",
            floats,
            kind=kind,
            kernel=kernel,
            stride=extend_to_2d(strides),
            padding=padding,
            counted_padding=leading + trailing if count_include_pad else (0, 0, 0, 0),
        )
    return cast_tensor(builder, y, x.dtype)
