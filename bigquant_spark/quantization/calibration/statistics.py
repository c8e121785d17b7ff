"""Per-channel statistics of each dense layer's input, in memory that is independent of the number of rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.ops.windows import view_windows
from bigquant_spark.quantization import config
from bigquant_spark.quantization.dense_layers import is_dense
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.instrumentation import InstrumentedSession, ValueReader


@dataclass(frozen=True)
class ChannelStatistics:
    """Activation statistics of a layer's input.

    Attributes:
        mean: [channels].
        variance: [channels].
        minima: [samples, channels]. A sample is what dynamic quantization gives one scale: a vector, or for a
            convolution an image.
        maxima: [samples, channels].
        patches: [patches, kernel taps, channels], for GPTQ. It is empty if the layer is too large or has groups.
    """

    mean: np.ndarray
    variance: np.ndarray
    minima: np.ndarray
    maxima: np.ndarray
    patches: np.ndarray

    def rescale_channels(self, center: np.ndarray, scale: np.ndarray) -> ChannelStatistics:
        """Returns the statistics of `(x - center) / scale`."""

        def rescale_array(array: np.ndarray) -> np.ndarray:
            return ((array - center) / scale).astype(array.dtype)

        return ChannelStatistics(
            mean=rescale_array(self.mean),
            variance=self.variance / np.square(scale),
            minima=rescale_array(self.minima),
            maxima=rescale_array(self.maxima),
            patches=rescale_array(self.patches),
        )


def collect_channel_statistics(graph: Graph, batches: Iterable[Batch]) -> dict[str, ChannelStatistics]:
    """Runs `graph` on `batches`, and returns the input statistics of each dense layer by name.

    A layer whose input was always empty, or was not finite, is omitted.
    """
    accumulators: dict[str, _StatisticsAccumulator] = {}

    def observe_node(node: Node, read_value: ValueReader) -> None:
        if not is_dense(node):
            return
        activations = read_value(node.inputs[0])
        if not activations.size:
            return
        if node.attrs.get("input_layout") == "NCHW":
            activations = np.moveaxis(activations, 1, -1)
        if node.name not in accumulators:
            accumulators[node.name] = _StatisticsAccumulator(node, activations)
        accumulators[node.name].add_activations(activations)

    with InstrumentedSession(graph) as session, np.errstate(all="ignore"):
        for batch in batches:
            session.run(batch, observe_node)
        results = {name: accumulator.compute_statistics() for name, accumulator in accumulators.items()}
    return {
        name: statistics for name, statistics in results.items() if np.isfinite(statistics.variance).all()
    }


class _Reservoir:
    """Seeded reservoir sampling: each record draws a random priority, and those with the lowest are kept."""

    def __init__(self, capacity: int, record_shape: tuple[int, ...]) -> None:
        self._rng = np.random.default_rng(0)
        self._priorities = np.full(capacity, np.inf)
        self._records = np.empty((capacity, *record_shape), np.float32)

    def offer_records(self, record_count: int, fetch_records: Callable[[np.ndarray], np.ndarray]) -> None:
        """Calls `fetch_records` with the indices of only those new records that enter the sample."""
        capacity = len(self._priorities)
        priorities = np.concatenate([self._priorities, self._rng.random(record_count)])
        kept, dropped = np.split(np.argsort(priorities, kind="stable"), [capacity])
        admitted = kept[kept >= capacity]
        evicted = dropped[dropped < capacity]
        if len(admitted):
            self._records[evicted] = fetch_records(admitted - capacity)
            self._priorities[evicted] = priorities[admitted]

    def get_records(self) -> np.ndarray:
        is_filled = self._priorities < np.inf
        return self._records if is_filled.all() else self._records[is_filled]


class _StatisticsAccumulator:
    """Accumulates one layer's channels-last input."""

    def __init__(self, node: Node, first_activations: np.ndarray) -> None:
        weight = node.weights["weight"]
        channel_count = first_activations.shape[-1]
        depth = weight.size // weight.shape[0]
        self._node = node
        self._vector_count = 0
        # The sums are about a first estimate of the mean, which may be far larger than the standard deviation.
        self._origin = first_activations.reshape(-1, channel_count).mean(axis=0)
        self._sums = np.zeros(channel_count)
        self._squared_sums = np.zeros(channel_count)
        self._min_max = _Reservoir(config.MIN_MAX_RESERVOIR_SIZE, (2, channel_count))
        is_grouped = weight.shape[-1] != channel_count
        self._uses_gptq = (
            not is_grouped and weight.size <= config.GPTQ_MAX_WEIGHTS and depth <= config.GPTQ_MAX_DEPTH
        )
        patch_capacity = config.PATCH_RESERVOIR_SIZE if self._uses_gptq else 0
        self._patches = _Reservoir(patch_capacity, (depth // weight.shape[-1], channel_count))

    def add_activations(self, activations: np.ndarray) -> None:
        channel_count = activations.shape[-1]
        is_convolution = self._node.op == "conv"
        vectors = (activations - self._origin).reshape(-1, channel_count)
        self._vector_count += len(vectors)
        self._sums += vectors.sum(axis=0)
        self._squared_sums += np.einsum("vc,vc->c", vectors, vectors)

        sample_count = len(activations) if is_convolution else len(vectors)
        samples = activations.reshape(sample_count, -1, channel_count)

        def fetch_min_max(indices: np.ndarray) -> np.ndarray:
            selected = samples[indices]
            return np.stack([selected.min(axis=1), selected.max(axis=1)], axis=1)

        self._min_max.offer_records(sample_count, fetch_min_max)
        if self._uses_gptq:
            self._add_patches(self._view_patches(activations) if is_convolution else samples[:, None, None])

    def _add_patches(self, patches: np.ndarray) -> None:
        """`patches` is [samples, output height, output width, ..., channels]."""
        grid_shape = patches.shape[:3]

        def fetch_patches(indices: np.ndarray) -> np.ndarray:
            return patches[np.unravel_index(indices, grid_shape)].reshape(len(indices), -1, patches.shape[-1])

        if patches.size:
            self._patches.offer_records(math.prod(grid_shape), fetch_patches)

    def _view_patches(self, images: np.ndarray) -> np.ndarray:
        """Returns the convolution's windows that contain no padding."""
        attrs = self._node.attrs
        _, height, width, _ = self._node.weights["weight"].shape
        has_unpadded_window = (np.subtract((height, width), 1) * attrs["dilation"] < images.shape[1:3]).all()
        if not has_unpadded_window:
            return images[:0]
        return view_windows(images, (height, width), attrs["stride"], attrs["dilation"])

    def compute_statistics(self) -> ChannelStatistics:
        mean_offset = self._sums / self._vector_count
        variance = np.maximum(self._squared_sums / self._vector_count - mean_offset**2, 0)
        minima, maxima = self._min_max.get_records().swapaxes(0, 1)
        return ChannelStatistics(
            self._origin + mean_offset, variance, minima, maxima, self._patches.get_records()
        )
