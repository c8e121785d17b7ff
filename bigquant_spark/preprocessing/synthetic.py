"""Seeded random inputs for a graph, chosen from its input types.

The quantizer derives weights from them, so any change to the values changes models' `content_hash`.
"""

import math

import numpy as np

from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.graph.analysis import count_items_per_row
from bigquant_spark.ops.analysis import find_id_limits
from bigquant_spark.runtime import Batch

_ELLIPSES_PER_IMAGE = 60
_MIN_IMAGE_SIDE = 8
_IMAGENET_MEAN = 0.45
_IMAGENET_STD = 0.225


def has_image_shape(tensor_type: TensorType) -> bool:
    shape = sorted(tensor_type.shape)
    return len(shape) == 3 and shape[0] in (1, 3) and shape[1] >= _MIN_IMAGE_SIDE


def is_image(tensor_type: TensorType) -> bool:
    """Excludes a non-square float input with one channel, which is as likely a window of a time series."""
    if not has_image_shape(tensor_type):
        return False
    channels, height, width = sorted(tensor_type.shape)
    return tensor_type.dtype == "uint8" or channels == 3 or height == width


def make_random_batch(graph: Graph, row_count: int) -> Batch:
    """Uniform ids, textured images, and standard normal floats."""
    rng = np.random.default_rng(0)
    id_limits = find_id_limits(graph)
    arrays = {}
    array: np.ndarray
    for name, input_type in graph.inputs.items():
        shape = (row_count * count_items_per_row(graph, input_type), *input_type.item_shape)
        if name in id_limits:
            array = rng.integers(0, id_limits[name], shape)
        elif has_image_shape(input_type):
            array = np.stack([_make_image(rng, input_type.shape) for _ in range(row_count)])
            array = array * 255 if input_type.dtype == "uint8" else (array - _IMAGENET_MEAN) / _IMAGENET_STD
        elif input_type.dtype.startswith("float"):
            array = rng.standard_normal(shape)
        else:
            array = rng.integers(0, 256 if input_type.dtype == "uint8" else 2, shape)
        arrays[name] = array.astype(input_type.dtype)
    if any(input_type.is_ragged for input_type in graph.inputs.values()):
        return Batch(arrays, np.arange(row_count + 1) * graph.typical_token_count)
    return Batch(arrays)


def _make_image(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A dead leaves image in [0, 1]: overlapping textured ellipses, with natural image statistics."""
    channel_axis = int(np.argmin(shape))
    height, width = np.delete(shape, channel_axis)
    y, x = np.mgrid[:height, :width].astype(np.float32) / max(height, width)
    image = np.empty((height, width, shape[channel_axis]), np.float32)
    for radius in (math.inf, *np.geomspace(0.4, 0.015, _ELLIPSES_PER_IMAGE)):
        center_y, center_x, angle, eccentricity, log_frequency = rng.random(5).tolist()
        projection = (x - center_x) * math.cos(angle * math.pi) + (y - center_y) * math.sin(angle * math.pi)
        is_inside = (x - center_x) ** 2 + (
            y - center_y
        ) ** 2 + 8 * eccentricity**2 * projection**2 < radius**2
        color = rng.uniform(0.05, 0.9) + rng.normal(0, 0.1, image.shape[-1])
        stripes = np.sin(projection[is_inside] * 300**log_frequency) * rng.exponential(0.05)
        texture = stripes + rng.normal(0, rng.exponential(0.03), len(stripes))
        image[is_inside] = color + texture[:, None]
    return np.moveaxis(image.clip(0, 1), -1, channel_axis)
