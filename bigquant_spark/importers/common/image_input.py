"""Adds the preprocessing that the import options specify to a model that takes images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_ops.indexing import slice_axis
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, transpose_tensor
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.common.values import Value
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing

_LUMA_WEIGHTS = np.array([[0.299, 0.587, 0.114]], np.float32)  # ITU-R 601, as in Pillow and OpenCV


def add_image_input(
    builder: LayoutBuilder, spec: TensorSpec, options: ImportOptions
) -> tuple[Value, ImagePreprocessing]:
    """Adds a graph input of uint8 RGB pixels, and the nodes that convert them to the source model's input.

    Args:
        builder: The graph under construction.
        spec: The source model's input: NCHW or NHWC with 1 or 3 channels, with or without the batch axis.
        options: The image options.

    Returns:
        The value of the source model's input, and the preprocessor that decodes and resizes the images.

    Raises:
        InputError: The input is not an image, or the options are incomplete or do not match it.
    """
    axes = tuple(options.input_shapes.get(spec.name) or (spec.axes or ())[-3:])
    rank = len(spec.axes) if spec.axes else 4
    if len(axes) != 3 or not {axes[0], axes[2]} & {1, 3} or rank not in (3, 4):
        raise InputError(
            f"Input {spec.name!r} has shape {spec.axes}, which is not an image with 1 or 3 channels."
        )
    is_channels_first = axes[0] == 3 or (axes[0] == 1 and axes[2] != 3)
    channel_count = int(axes[0] if is_channels_first else axes[2])
    preprocessor = _create_preprocessor(axes[1:] if is_channels_first else axes[:2], options)

    pixels = builder.add_input(spec.name, "uint8", (*preprocessor.size, 3))
    x: Value = builder.from_graph_value(pixels, range(3), 3)
    if channel_count == 1:
        x = apply_linear(builder, cast_tensor(builder, x, np.float32), 2, _LUMA_WEIGHTS)
    elif options.channels == "BGR":
        x = slice_axis(builder, x, 2, range(3)[::-1])
    if spec.dtype is not None and spec.dtype.kind in "iu":
        if _has_normalization(options) or spec.dtype == np.int8:
            raise InputError(
                f"Input {spec.name!r} has dtype {spec.dtype}. An integer input takes pixels from 0 to 255, "
                "without rescale, mean or std."
            )
        if channel_count == 1:
            x = apply_elementwise(builder, "rint", x)
        x = cast_tensor(builder, x, spec.dtype)
    else:
        scale, shift = _compute_normalization(channel_count, options)
        x = apply_affine(builder, cast_tensor(builder, x, np.float32), scale, shift)
    if is_channels_first:
        x = transpose_tensor(builder, x, (2, 0, 1))
    if rank == 4:
        x = reshape_tensor(x, (1, *x.shape))
    return x, preprocessor


def _create_preprocessor(model_size: Sequence[int | str], options: ImportOptions) -> ImagePreprocessing:
    static_size: Any = tuple(model_size) if all(isinstance(side, int) for side in model_size) else None
    crop: Any = options.crop or (static_size if options.resize else None)
    resize: Any = options.resize or options.crop or static_size
    if resize is None:
        raise InputError(
            f"The model takes images of dynamic size {list(model_size)}. Pass resize=(height, width)."
        )
    if options.letterbox and isinstance(resize, int):
        resize = (resize, resize)
    preprocessor = ImagePreprocessing(resize, crop, options.interpolation or "bilinear")
    sides = zip(model_size, preprocessor.size, strict=True)
    if any(isinstance(expected, int) and expected != actual for expected, actual in sides):
        raise InputError(
            f"The model takes images of size {list(model_size)}, but resize={options.resize} and "
            f"crop={options.crop} give {list(preprocessor.size)}."
        )
    return preprocessor


def _has_normalization(options: ImportOptions) -> bool:
    return any(value is not None for value in (options.rescale, options.mean, options.std))


def _compute_normalization(channel_count: int, options: ImportOptions) -> tuple[np.ndarray, np.ndarray]:
    """Returns (pixel * rescale - mean) / std as a scale and a shift for each channel."""
    if not _has_normalization(options):
        raise InputError(
            "Pass rescale, mean or std to normalize the pixels as (pixel * rescale - mean) / std. "
            "rescale=1/255 gives 0 to 1, and torchvision's models take mean=(0.485, 0.456, 0.406), "
            "std=(0.229, 0.224, 0.225)."
        )
    rescale = _parse_per_channel("rescale", options.rescale, 1 / 255, channel_count)
    mean = _parse_per_channel("mean", options.mean, 0, channel_count)
    std = _parse_per_channel("std", options.std, 1, channel_count)
    if not (rescale.all() and std.all()):
        raise InputError(
            f"rescale and std must not be zero: got rescale={options.rescale}, std={options.std}."
        )
    if options.rescale is None and max(mean.max(), std.max()) > 1:
        raise InputError(
            f"mean={options.mean} and std={options.std} apply to pixels from 0 to 1. "
            "For pixels from 0 to 255, add rescale=1."
        )
    return rescale / std, -mean / std


def _parse_per_channel(name: str, value: Any, default: float, channel_count: int) -> np.ndarray:
    message = f"{name} must be a finite number, or {channel_count} of them, not {value!r}."
    try:
        array = np.broadcast_to(np.array(default if value is None else value, float), channel_count)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if not np.isfinite(array).all():
        raise InputError(message)
    return array
