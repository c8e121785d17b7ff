"""Calibrates `model.limits`: the input values beyond which a row is scored in float, or is invalid."""

from collections.abc import Iterable

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.ops.analysis import find_id_limits
from bigquant_spark.quantization import config
from bigquant_spark.quantization.input_analysis import find_category_inputs
from bigquant_spark.runtime import Batch


class _InputStatistics:
    """The minimum, the maximum and the number of non-zero values of each element of an input."""

    def __init__(self, item_shape: tuple[int, ...]) -> None:
        self.minimum = np.full(item_shape, np.inf)
        self.maximum = np.full(item_shape, -np.inf)
        self.nonzero_counts = np.zeros(item_shape)
        self.item_count = 0

    def add_items(self, items: np.ndarray) -> None:
        self.minimum = np.minimum(self.minimum, items.min(axis=0))
        self.maximum = np.maximum(self.maximum, items.max(axis=0))
        self.nonzero_counts += np.count_nonzero(items, axis=0)
        self.item_count += len(items)

    def reduce_to_channels(self) -> None:
        """Keeps one entry for each index of the shortest axis, or a single entry for a vector."""
        shape = self.minimum.shape
        channel_axis = np.argmin(shape) if len(shape) > 1 else None
        other_axes = tuple(axis for axis in range(len(shape)) if axis != channel_axis)
        self.minimum = self.minimum.min(other_axes, keepdims=True)
        self.maximum = self.maximum.max(other_axes, keepdims=True)
        self.nonzero_counts = self.nonzero_counts.max(other_axes, keepdims=True)


def calibrate_input_limits(
    graph: Graph, batches: Iterable[Batch], has_float_fallback: bool
) -> dict[str, dict[str, list]]:
    """Derives limits for the numeric inputs from their calibrated ranges.

    Args:
        graph: The quantized graph.
        batches: The calibration rows.
        has_float_fallback: Whether a row beyond the limits is scored in float. The limits are then tight.
            Otherwise such a row is invalid, and they are wide.

    Returns:
        By input name, `low` and `high` as nested lists that broadcast over one item of the input.
    """
    can_clip = any(not qparams.has_saturation_check for qparams in graph.static_qparams.values())
    limits = {}
    for name, statistics in _collect_input_statistics(graph, batches).items():
        is_large = statistics.minimum.size > config.INPUT_MAX_ELEMENT_LIMITS
        if is_large or (statistics.minimum.ndim > 1 and not has_float_fallback):
            statistics.reduce_to_channels()
        if has_float_fallback:
            margin = config.INPUT_FLOAT_FALLBACK_MARGIN * (statistics.maximum - statistics.minimum)
            low = statistics.minimum - margin
            high = statistics.maximum + margin
        elif statistics.nonzero_counts.any():
            low, high = _compute_validity_limits(statistics, can_clip)
        else:
            continue
        limits[name] = {"low": low.tolist(), "high": high.tolist()}
    return limits


def _collect_input_statistics(graph: Graph, batches: Iterable[Batch]) -> dict[str, _InputStatistics]:
    """Omits ids, categories, pixels and booleans, which need no limits."""
    id_inputs = find_id_limits(graph).keys() | find_category_inputs(graph)
    names = [
        name
        for name, input_type in graph.inputs.items()
        if name not in id_inputs and input_type.dtype not in ("uint8", "bool")
    ]
    if not names:
        return {}
    statistics: dict[str, _InputStatistics] = {}
    for batch in batches:
        for name in names:
            items = batch.arrays[name]
            if not len(items):
                continue
            if name not in statistics:
                statistics[name] = _InputStatistics(items.shape[1:])
            statistics[name].add_items(items)
    return statistics


def _compute_validity_limits(statistics: _InputStatistics, can_clip: bool) -> tuple[np.ndarray, np.ndarray]:
    minimum = statistics.minimum
    maximum = statistics.maximum
    abs_max = np.maximum(-minimum, maximum)
    is_sparse = statistics.nonzero_counts / statistics.item_count < config.INPUT_MIN_NONZERO_FRACTION
    abs_max = np.where(is_sparse, np.maximum(abs_max, np.median(abs_max[abs_max > 0])), abs_max)
    magnitude_limit = config.INPUT_MAX_MAGNITUDE_RATIO * abs_max
    if not can_clip:
        return -magnitude_limit, magnitude_limit
    if minimum.ndim < 2:  # a flattened feature map, which has one static range
        minimum = minimum.min()
        maximum = maximum.max()
    margin = config.INPUT_CLIPPING_MARGIN * np.where(maximum > minimum, maximum - minimum, abs_max)
    return np.maximum(-magnitude_limit, minimum - margin), np.minimum(magnitude_limit, maximum + margin)
