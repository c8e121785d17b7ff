"""Resize and Upsample, as a table of source indices and weights for each resized axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import cast_tensor
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import (
    UnsupportedError,
    Value,
    format_shape,
    normalize_axis,
    require_constant,
    require_ints,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.registry import register_converter
from bigquant_spark.passes.verifier import MAX_ROW_ELEMENTS

_MAX_AXIS_SIZE = 1 << 20
_ROUNDING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_FILTER_RADII = {"linear": 1, "bilinear": 1, "cubic": 2}
_ASPECT_RATIO_POLICIES = {"not_larger": np.min, "not_smaller": np.max}


def _get_choice[T](attribute: str, value: str, choices: dict[str, T]) -> T:
    if value not in choices:
        raise ValueError(f"{attribute}={value!r} must be one of {list(choices)}")
    return choices[value]


@dataclass(frozen=True)
class _Interpolation:
    """The attributes of Resize that determine how an output is computed from the inputs."""

    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    def build_table(
        self, input_size: int, output_size: int, scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the input indices that each output reads along one axis, and their weights."""
        if scale == 1 and input_size == output_size:
            return np.arange(output_size, dtype=np.int32)[:, None], np.ones((output_size, 1))
        centers = self._compute_centers(input_size, output_size, scale)[:, None].astype(np.float64)
        if self.mode == "nearest":
            indices = _get_choice("nearest_mode", self.nearest_mode, _ROUNDING_FUNCTIONS)(centers)
            weights = np.ones((output_size, 1))
        else:
            filter_scale = min(float(scale), 1) if self.antialias else 1
            radius = math.ceil(_get_choice("mode", self.mode, _FILTER_RADII) / filter_scale)
            indices = np.floor(centers) + np.arange(1 - radius, radius + 1)
            weights = self._evaluate_filter(np.abs(indices - centers) * filter_scale)
            if self.exclude_outside:
                weights *= (indices >= 0) & (indices < input_size)
        return np.clip(indices, 0, input_size - 1).astype(np.int32), weights / weights.sum(
            axis=1, keepdims=True
        )

    def _compute_centers(self, input_size: int, output_size: int, scale: np.float32) -> np.ndarray:
        """Returns each output's input coordinate, in float32 so that ties round as in ONNX Runtime."""
        positions = np.arange(output_size, dtype=np.float32)
        half_pixel = (positions + 0.5) / scale - 0.5
        centers_by_mode = {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": half_pixel + input_size / 2 * (1 - output_size / (scale * input_size)),
            "pytorch_half_pixel": half_pixel if output_size > 1 else np.zeros_like(positions),
            "align_corners": positions * (input_size - 1) / max(output_size - 1, 1),
            "asymmetric": positions / scale,
            "tf_half_pixel_for_nn": (positions + 0.5) / scale,
        }
        return _get_choice(
            "coordinate_transformation_mode", self.coordinate_transformation_mode, centers_by_mode
        )

    def _evaluate_filter(self, distance: np.ndarray) -> np.ndarray:
        if self.mode != "cubic":
            return np.maximum(1 - distance, 0)
        a = self.cubic_coeff_a
        inner = ((a + 2) * distance - a - 3) * distance * distance + 1
        outer = a * (((distance - 5) * distance + 8) * distance - 4)
        # Multiplying by the mask, instead of selecting 0, keeps the sign of the zeros that content hashes cover.
        return np.where(distance <= 1, inner, outer * (distance < 2))


def _resize_tensor(
    builder: OnnxBuilder, x: Value, interpolation: _Interpolation, scales: np.ndarray, sizes: Sequence[int]
) -> Value:
    """Resizes up to two axes of `x` to `sizes`, as the height and width of a channels-last image."""
    rank = len(x.shape)
    resized_axes = [axis for axis in range(rank) if scales[axis] != 1 or sizes[axis] != x.shape[axis]]
    if not resized_axes:
        return x
    if (
        TOKENS in x.shape
        or len(resized_axes) > 2
        or (x.dtype != np.float32 and interpolation.mode != "nearest")
    ):
        raise UnsupportedError(
            f"mode={interpolation.mode!r} along axes {resized_axes} of {x.dtype} {format_shape(x.shape)} "
            "is not supported"
        )
    if not 0 < min(sizes) <= max(sizes) <= _MAX_AXIS_SIZE or math.prod(sizes) > MAX_ROW_ELEMENTS:
        raise ValueError(f"its output shape {tuple(sizes)} is empty or too large")

    # An extra axis of size 1 serves as the height if only one axis is resized.
    input_shape = (*x.shape, 1)
    output_shape = (*sizes, 1)
    scales = np.append(scales, np.float32(1))
    is_image = rank == 4 and resized_axes[0] >= 2  # it stays channels-last even if only one side changes
    spatial_axes = [2, 3] if is_image else [rank, *resized_axes][-2:]
    channel_axes = [axis for axis in range(rank + 1) if axis not in spatial_axes]
    axes = spatial_axes + channel_axes

    image = builder.to_graph_value(reshape_tensor(cast_tensor(builder, x, np.float32), input_shape), axes)
    weights: dict[str, np.ndarray] = {}
    for name, axis in zip(("rows", "columns"), spatial_axes, strict=True):
        indices, coefficients = interpolation.build_table(input_shape[axis], output_shape[axis], scales[axis])
        weights |= {f"{name}_index": indices, f"{name}_weight": coefficients}
    channel_count = math.prod(input_shape[axis] for axis in channel_axes)
    image = builder.reshape_value(image, (*(input_shape[axis] for axis in spatial_axes), channel_count))
    output = builder.add_node("resize", image, weights=weights)
    output = builder.reshape_value(output, [output_shape[axis] for axis in axes])
    y = reshape_tensor(builder.from_graph_value(output, axes, rank + 1), sizes)
    return cast_tensor(builder, y, x.dtype)


def _compute_scaled_sizes(x: Value, scales: np.ndarray) -> list[int]:
    return [int(np.float32(size) * scale) for size, scale in zip(x.shape, scales, strict=True)]


@register_converter("Upsample")
def convert_upsample(builder: OnnxBuilder, x: Value, scales: Any, *, mode: str = "nearest") -> Value:
    scales = require_constant(scales).astype(np.float32)
    if mode == "nearest" and scales.min() < 1 < scales.max():
        raise UnsupportedError(
            f"with mode='nearest', scales={scales.tolist()} cannot both enlarge and shrink"
        )
    interpolation = _Interpolation(mode, "asymmetric", "ceil" if scales.min() < 1 else "floor")
    return _resize_tensor(builder, x, interpolation, scales, _compute_scaled_sizes(x, scales))


@register_converter("Resize")
def convert_resize(
    builder: OnnxBuilder,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if builder.node.opset < 11:  # the second input is the scales
        return convert_upsample(builder, x, roi, mode=mode)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        raise UnsupportedError("coordinate_transformation_mode='tf_crop_and_resize' is not supported")
    interpolation = _Interpolation(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside
    )
    axes = [normalize_axis(x, axis) for axis in axes or range(len(x.shape))]
    if sizes is None or not require_constant(sizes).size:
        all_scales = np.ones(len(x.shape), np.float32)
        all_scales[axes] = require_constant(scales)
        return _resize_tensor(builder, x, interpolation, all_scales, _compute_scaled_sizes(x, all_scales))

    output_shape = np.array(x.shape)
    output_shape[axes] = require_ints(sizes)
    if output_shape[0] == builder.static_batch_size and x.shape[0] == 1:
        output_shape[0] = 1
    all_scales = output_shape.astype(np.float32) / np.array(x.shape, np.float32)
    if keep_aspect_ratio_policy != "stretch":
        select_scale = _get_choice(
            "keep_aspect_ratio_policy", keep_aspect_ratio_policy, _ASPECT_RATIO_POLICIES
        )
        all_scales[axes] = select_scale(all_scales[axes])
        output_shape = np.floor(all_scales * x.shape + 0.5).astype(int)
    return _resize_tensor(builder, x, interpolation, all_scales, output_shape.tolist())
