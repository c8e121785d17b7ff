"""Predicts a dense layer's quantization error from its weights and its input statistics, without running it."""

import math

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.native import QuantParams
from bigquant_spark.quantization import config
from bigquant_spark.quantization.calibration.statistics import ChannelStatistics
from bigquant_spark.quantization.dense_layers import get_grouped_weight


class NoiseModel:
    """Models rounding as uniform noise of variance step² / 12. Every output channel has equal importance.

    Args:
        node: A dense layer with float weights.
    """

    def __init__(self, node: Node) -> None:
        weight = get_grouped_weight(node)
        output_stride = math.ceil(weight.shape[1] / config.NOISE_MODEL_MAX_OUTPUTS)
        squared_weight = np.square(weight[:, ::output_stride].astype(np.float64))
        squared_weight /= np.maximum(squared_weight.sum(axis=(2, 3), keepdims=True), 1e-60)
        self._max_squared_weight = squared_weight.max(axis=2)
        self._tap_count = weight.shape[2]
        self._is_convolution = node.op == "conv"
        # For each input channel, its fraction of an average output channel's squared weights.
        self._channel_importance = squared_weight.sum(axis=2).mean(axis=1).ravel() / len(weight)

    def compute_column_norms(self) -> np.ndarray:
        """Returns the norm of each input channel's weights, with every output normalized. None is zero."""
        norms = np.sqrt(self._channel_importance)
        return np.maximum(norms, 1e-9 * norms.max() or 1)

    def predict_error(
        self,
        statistics: ChannelStatistics,
        params: QuantParams,
        center: np.ndarray | float = 0,
        scale: np.ndarray | float = 1,
    ) -> float:
        """Returns the output's noise-to-signal ratio under dynamic quantization and bias correction.

        Args:
            statistics: Those of the layer's input `x`.
            params: The largest quantized weight and activation values.
            center: The layer is assumed to read `(x - center) / scale`, with its weights adjusted to match.
            scale: See `center`.
        """
        squared_scale = np.broadcast_to(np.square(scale), statistics.mean.shape)
        low = ((statistics.minima - center) / scale).min(axis=1)
        high = ((statistics.maxima - center) / scale).max(axis=1)
        # A convolution's range includes zero.
        range_width = np.maximum(high, 0) - np.minimum(low, 0) if self._is_convolution else high - low
        squared_activation_step = np.mean(np.square(range_width / params.threshold))
        activation_noise = squared_activation_step * (self._channel_importance * squared_scale).sum()

        group_count = len(self._max_squared_weight)
        scaled_weight = self._max_squared_weight * squared_scale.reshape(group_count, 1, -1)
        squared_weight_range = scaled_weight.max(axis=2).mean(axis=1)
        input_power = self._tap_count * (statistics.variance / squared_scale).reshape(group_count, -1).sum(
            axis=1
        )
        weight_noise = np.mean(squared_weight_range * input_power) / params.weight_threshold**2

        signal_power = (self._channel_importance * statistics.variance).sum()
        if not signal_power:
            return 0.0
        return float(np.sqrt((activation_noise + weight_noise) / 12 / signal_power))
