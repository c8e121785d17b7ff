"""SmoothQuant (Xiao et al. 2023): migrates outlier channels from a layer's activations into its weights.

The migration strength is chosen for each layer by the noise model, and the input is also centered where possible.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.native import QuantParams
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.calibration.statistics import ChannelStatistics
from bigquant_spark.quantization.cost_model import compute_mac_fractions
from bigquant_spark.quantization.input_analysis import find_pixel_values
from bigquant_spark.quantization.precision_rules import can_quantize
from bigquant_spark.quantization.transforms.channel_rescaling import (
    ChannelRescaler,
    ChannelRescaling,
    can_rescale_input,
)
from bigquant_spark.quantization.transforms.noise_model import NoiseModel


@dataclass(frozen=True)
class SmoothQuantResult:
    """The smoothed float graph, with its layers' input statistics and predicted int8 errors by name."""

    graph: Graph
    statistics: dict[str, ChannelStatistics]
    predicted_errors: dict[str, float]


def apply_smoothquant(
    graph: Graph,
    statistics: Mapping[str, ChannelStatistics],
    excluded_layers: Collection[str],
    error_threshold: float,
    is_synthetic: bool,
    predicts_spans: bool = False,
) -> SmoothQuantResult:
    """Smooths the layers whose predicted error is high, and is reduced enough by smoothing.

    Args:
        graph: A float graph.
        statistics: The input statistics of its dense layers, by name.
        excluded_layers: The names of the layers that will stay in float.
        error_threshold: The predicted error above which a layer is considered. `config` has the exceptions.
        is_synthetic: Whether `statistics` come from synthetic rows.
        predicts_spans: Whether to use the thresholds for entities and answers instead of `error_threshold`.
    """
    rescaler = ChannelRescaler(graph)
    pixel_values = find_pixel_values(graph)
    producers = graph.find_producers()
    mac_fractions = compute_mac_fractions(graph)
    preceding_mac_fractions = dict(
        zip(mac_fractions, itertools.accumulate(mac_fractions.values(), initial=0), strict=False)
    )
    has_synthetic_tokens = is_synthetic and graph.max_tokens > 0
    smoothed_statistics = dict(statistics)
    predicted_errors = {}
    rescalings = {}
    reasons = {}
    for node in filter(can_quantize, graph.nodes):
        if node.name not in statistics or node.name in excluded_layers or node.inputs[0] in pixel_values:
            continue
        noise_model = NoiseModel(node)
        input_statistics = statistics[node.name]
        error_before = noise_model.predict_error(input_statistics, graph.quant_params)
        predicted_errors[node.name] = error_before

        producer = producers.get(node.inputs[0])
        follows_layer_norm = producer is not None and producer.op == "layer_norm"
        layer_threshold = error_threshold
        if predicts_spans and follows_layer_norm:
            layer_threshold = config.SMOOTHQUANT_SPAN_NORMALIZED_ERROR_THRESHOLD
        elif predicts_spans:
            layer_threshold = config.SMOOTHQUANT_SPAN_ERROR_THRESHOLD
        elif has_synthetic_tokens and node.op == "linear" and not follows_layer_norm:
            ordinary_statistics = _remove_massive_tokens(input_statistics)
            if ordinary_statistics is not None:
                ordinary_error = noise_model.predict_error(ordinary_statistics, graph.quant_params)
                if ordinary_error <= config.MAX_LAYER_ERROR:
                    predicted_errors[node.name] = ordinary_error
                    continue
        if not is_synthetic and mac_fractions[node.name] < config.SMOOTHQUANT_CHEAP_LAYER_MAC_FRACTION:
            layer_threshold = min(layer_threshold, config.SMOOTHQUANT_CHEAP_LAYER_ERROR_THRESHOLD)
        is_early_convolution = (
            is_synthetic
            and node.op == "conv"
            and preceding_mac_fractions[node.name] < config.SMOOTHQUANT_EARLY_MAC_FRACTION
        )
        if (error_before <= layer_threshold and not is_early_convolution) or not can_rescale_input(node):
            continue

        if is_synthetic and not is_early_convolution and not follows_layer_norm:
            min_magnitude_ratio = config.MIN_SYNTHETIC_CHANNEL_MAGNITUDE_RATIO
        else:
            min_magnitude_ratio = config.MIN_CHANNEL_MAGNITUDE_RATIO
        # A ReLU's zeros are quantized exactly. Shifted, they would all round the same way, which biases the output.
        has_exact_zeros = producer is not None and input_statistics.minima.min() == 0
        should_center = rescaler.can_center_input(node) and not has_exact_zeros
        rescaling, error_after = _search_migration_strength(
            noise_model, input_statistics, graph.quant_params, should_center, min_magnitude_ratio
        )
        if error_after * config.SMOOTHQUANT_MIN_ERROR_RATIO < error_before:
            rescalings[node.name] = rescaling
            predicted_errors[node.name] = error_after
            smoothed_statistics[node.name] = input_statistics.rescale_channels(
                rescaling.center, rescaling.scale
            )
            reasons[node.name] = precision_reasons.SMOOTHQUANT.format(
                error_before=error_before, error_after=error_after
            )
    smoothed_graph = precision_reasons.append_reasons(rescaler.rescale_inputs(rescalings), reasons)
    return SmoothQuantResult(smoothed_graph, smoothed_statistics, predicted_errors)


def _remove_massive_tokens(statistics: ChannelStatistics) -> ChannelStatistics | None:
    """Returns a linear layer's `statistics` without the tokens that have massive activations, or None if none has."""
    tokens = statistics.maxima  # each sample of a linear layer is one vector
    ranges = np.ptp(tokens, axis=1)
    ordinary_tokens = tokens[ranges <= config.MASSIVE_TOKEN_RANGE_RATIO * np.median(ranges)]
    if len(ordinary_tokens) == len(tokens):
        return None
    return dataclasses.replace(
        statistics,
        mean=ordinary_tokens.mean(axis=0, dtype=np.float64),
        variance=ordinary_tokens.var(axis=0, dtype=np.float64),
        minima=ordinary_tokens,
        maxima=ordinary_tokens,
    )


def _search_migration_strength(
    noise_model: NoiseModel,
    statistics: ChannelStatistics,
    params: QuantParams,
    should_center: bool,
    min_magnitude_ratio: float,
) -> tuple[ChannelRescaling, float]:
    """Returns the rescaling with the lowest predicted error, and that error."""
    # The signs of the zeros reach the file, and so `content_hash`.
    center = statistics.mean if should_center else 0 * statistics.mean
    column_norms = noise_model.compute_column_norms()
    abs_max = np.maximum(statistics.maxima - center, center - statistics.minima)
    # The fourth-power mean lies between a channel's typical magnitude and its extreme, which one sample may set.
    magnitudes = np.sqrt(np.sqrt(np.mean(abs_max**4, axis=0)) + statistics.variance) * column_norms
    magnitudes = np.maximum(magnitudes, min_magnitude_ratio * magnitudes.mean() or 1)
    scales = [magnitudes**strength / column_norms for strength in config.SMOOTHQUANT_MIGRATION_STRENGTHS]
    scales = [scale / np.median(scale) for scale in scales]
    errors = [noise_model.predict_error(statistics, params, center, scale) for scale in scales]
    return ChannelRescaling(center, scales[np.argmin(errors)]), min(errors)
