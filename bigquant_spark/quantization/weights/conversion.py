"""Converts a graph's float weights to int8 or int16, with symmetric per-channel scales."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from bigquant_spark.graph import Graph, Node, Weight
from bigquant_spark.native import WEIGHT_QMAX, Precision, QuantizedTensor, QuantParams
from bigquant_spark.ops import get_operator
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.attention import quantize_attention
from bigquant_spark.quantization.calibration.statistics import ChannelStatistics
from bigquant_spark.quantization.dense_layers import compute_constant_response, get_grouped_weight
from bigquant_spark.quantization.input_analysis import find_unnormalized_values
from bigquant_spark.quantization.precision_reasons import set_reason
from bigquant_spark.quantization.precision_rules import can_quantize
from bigquant_spark.quantization.weights.gptq import ColumnRounder, round_to_int8, round_with_gptq
from bigquant_spark.quantization.weights.norm_limit import compute_scale_inflation
from bigquant_spark.quantization.weights.pair_limit import (
    compute_pair_inflation,
    create_pair_rounder,
    is_thin_convolution,
)

_MAX_INPUT_SCALE = 1e30  # keeps the attribute finite in float32


def quantize_to_int8(
    graph: Graph,
    float_layers: Mapping[str, str],
    statistics: Mapping[str, ChannelStatistics],
    limit_weight_norms: bool = True,
) -> Graph:
    """Returns a copy of `graph` with int8 weights and attention, which shares no `QuantizedTensor` with it.

    Args:
        graph: The graph to quantize.
        float_layers: The reason for each layer that stays in float, by name.
        statistics: Input statistics by layer name. The layers that have them get GPTQ and bias correction.
        limit_weight_norms: Whether to trade a little accuracy for speed on AVX2. See `norm_limit`.
    """

    def quantize_node(node: Node) -> Node:
        node = _quantize_per_channel_int8(
            node, graph.quant_params, statistics.get(node.name), limit_weight_norms
        )
        return set_reason(node, node.precision_reason or precision_reasons.DEFAULT)

    return quantize_attention(_quantize_layers(graph, float_layers, quantize_node))


def quantize_to_int16(graph: Graph, float_layers: Mapping[str, str], reason: str, is_tabular: bool) -> Graph:
    """Returns a copy of `graph` with int16 weights, which shares no `QuantizedTensor` with it.

    Args:
        graph: The graph to quantize.
        float_layers: The reason for each layer that stays in float, by name.
        reason: The `precision_reason` of the int16 layers.
        is_tabular: Whether hidden rows can have any magnitude, as the inputs can.
    """
    unnormalized_values = find_unnormalized_values(graph)

    def quantize_node(node: Node) -> Node:
        has_unnormalized_input = node.inputs[0] in unnormalized_values
        if node.op == "conv" and (has_unnormalized_input or "border" in node.weights):
            return set_reason(node, precision_reasons.CONVOLUTION_OF_RAW_INPUT)
        float_weight = node.get_array("weight")
        weight_params = get_operator(node).get_weight_params(node, graph.quant_params)
        node = _replace_weights(
            node, weight=QuantizedTensor.from_floats(float_weight, weight_params, precision="int16")
        )
        if node.op == "linear" and (has_unnormalized_input or is_tabular) and float_weight.any():
            node = _add_large_row_fallback(node, float_weight, has_unnormalized_input)
        return set_reason(node, reason)

    return _quantize_layers(graph, float_layers, quantize_node)


def add_float_fallback_weights(graph: Graph, float_graph: Graph) -> Graph:
    """Returns `graph` with the weights that it needs to score the rows outside `model.limits` in float.

    Args:
        graph: A quantized graph.
        float_graph: The graph that it was quantized from, with the same node names.
    """
    float_nodes = {node.name: node for node in float_graph.nodes}
    unnormalized_values = find_unnormalized_values(graph)

    def convert_node(node: Node) -> Node:
        float_node = float_nodes[node.name]
        if not get_operator(node).uses_gemm or node.precision == float_node.precision:
            return node
        float_weight = float_node.get_array("weight")
        float_bias = float_node.weights.get("bias", np.zeros(len(float_weight), np.float32))
        node = _add_weight_residual(node, float_weight, node.inputs[0] in unnormalized_values)
        return _replace_weights(node, float_bias=float_bias)

    return dataclasses.replace(graph, nodes=list(map(convert_node, graph.nodes)))


def _quantize_layers(
    graph: Graph, float_layers: Mapping[str, str], quantize_node: Callable[[Node], Node]
) -> Graph:
    def convert_node(node: Node) -> Node:
        if node.precision != "float32":
            copies = {
                key: QuantizedTensor().copy(weight)
                for key, weight in node.weights.items()
                if isinstance(weight, QuantizedTensor)
            }
            reason = precision_reasons.QUANTIZED_IN_SOURCE.format(precision=node.precision)
            return set_reason(_replace_weights(node, **copies), reason)
        if node.name in float_layers:
            return set_reason(node, float_layers[node.name])
        return quantize_node(node) if can_quantize(node) else node

    return dataclasses.replace(graph, nodes=list(map(convert_node, graph.nodes)))


def _quantize_per_channel_int8(
    node: Node, params: QuantParams, statistics: ChannelStatistics | None, limit_weight_norms: bool
) -> Node:
    float_weight = node.get_array("weight")
    weight_params = get_operator(node).get_weight_params(node, params)
    if params.weight_threshold != WEIGHT_QMAX:
        # The weights are requantized when they are packed, which would defeat every refinement below.
        return _replace_weights(node, weight=QuantizedTensor.from_floats(float_weight, weight_params))
    scale_inflation = compute_scale_inflation(float_weight) if limit_weight_norms and weight_params else 1
    round_column: ColumnRounder = round_to_int8
    if weight_params and is_thin_convolution(node, weight_params):
        round_column = create_pair_rounder(weight_params)
        scale_inflation = np.maximum(scale_inflation, compute_pair_inflation(float_weight, weight_params))
    weight = QuantizedTensor.from_floats(float_weight, weight_params, scale_inflation)
    if statistics is None:
        return _replace_weights(node, weight=weight)

    input_mean = statistics.mean
    patches = statistics.patches - input_mean.astype(np.float32)
    if node.op == "linear":
        # The kernel multiplies each row's own mean by the sum of the float weights, so that part has no error.
        input_mean = input_mean - input_mean.mean()
        patches = patches - patches.mean(axis=-1, keepdims=True)
    if len(patches) >= config.GPTQ_MIN_PATCHES:
        weight = round_with_gptq(weight, float_weight, patches.reshape(len(patches), -1), round_column)
    return _replace_weights(node, weight=weight, bias=_compute_bias_correction(node, weight, input_mean))


def _compute_bias_correction(float_node: Node, weight: QuantizedTensor, input_mean: np.ndarray) -> np.ndarray:
    """Returns the bias minus the mean output error that quantizing the weights causes."""
    float_weight = get_grouped_weight(float_node)
    weight_errors = weight.dequantize().reshape(float_weight.shape) - float_weight
    mean_error = compute_constant_response(weight_errors, input_mean)
    return (float_node.weights.get("bias", 0) - mean_error).astype(np.float32)


def _add_large_row_fallback(node: Node, float_weight: np.ndarray, has_unnormalized_input: bool) -> Node:
    """Makes an int16 linear layer multiply in float the rows that are too large for int16 to resolve."""
    max_step = config.INT16_MAX_FEATURE_STEP if has_unnormalized_input else config.INT16_MAX_HIDDEN_STEP
    # cumsum() adds from left to right, whereas sum() has no fixed order.
    row_norm = math.sqrt(np.square(float_weight, dtype=np.float64).cumsum()[-1] / len(float_weight))
    node = _add_weight_residual(node, float_weight, has_unnormalized_input)
    return dataclasses.replace(
        node, attrs=node.attrs | {"max_input_scale": min(max_step / row_norm, _MAX_INPUT_SCALE)}
    )


def _add_weight_residual(node: Node, float_weight: np.ndarray, has_unnormalized_input: bool) -> Node:
    """Stores the weights' quantization error, for 24 bits in total.

    An unnormalized feature of any magnitude may multiply a tiny weight, so there the residual is float32.
    """
    residual = float_weight - node.get_array("weight")
    if has_unnormalized_input:
        return _replace_weights(node, weight_residual=residual)
    precision: Precision = "int8" if node.precision == "int16" else "int16"
    return _replace_weights(node, weight_residual=QuantizedTensor.from_floats(residual, precision=precision))


def _replace_weights(node: Node, **weights: Weight) -> Node:
    return dataclasses.replace(node, weights=node.weights | weights)
