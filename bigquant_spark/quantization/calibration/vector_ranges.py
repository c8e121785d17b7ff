"""Static quantization of vectors by percentile calibration, for models that are mostly linear or recurrent layers.

Every range has a saturation check: a row that saturates it is scored again with dynamic quantization. So a range
needs to cover only the typical rows.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.native import WEIGHT_QMAX, QuantizedTensor, StaticQuantParams
from bigquant_spark.native.params import WeightParams
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.activations import is_non_negative
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.quantization.cost_model import compute_mac_fractions
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.instrumentation import InstrumentedSession, ValueReader


class _VectorRange(NamedTuple):
    value: str
    low: float
    high: float
    mean: float


def apply_static_quantization_to_vectors(
    graph: Graph, batches: Iterable[Batch], validator: AccuracyValidator, max_error: float
) -> Graph:
    """Quantizes statically as many vectors as `max_error` allows. The earliest are the first to be left dynamic.

    Args:
        graph: A quantized graph that meets `max_error`.
        batches: The calibration rows.
        validator: Measures the error of each attempt.
        max_error: The largest error that the result may have.
    """
    ranges = _calibrate_ranges(graph, batches)
    if not ranges:
        return graph
    wide_graph = _apply_ranges(graph, ranges, config.WIDE_VECTOR_RANGE_SCALE)
    if validator.measure_error(wide_graph) <= config.WIDE_VECTOR_RANGE_ERROR_FRACTION * max_error:
        return wide_graph
    for skipped_count in sorted({0, 1, len(ranges) // 2} - {len(ranges)}):
        static_graph = _apply_ranges(graph, ranges[skipped_count:], range_scale=1)
        if validator.measure_error(static_graph) <= max_error:
            return static_graph
    return graph


def _is_int8_linear(node: Node) -> bool:
    return node.op == "linear" and node.precision == "int8"


def _apply_ranges(graph: Graph, ranges: Sequence[_VectorRange], range_scale: float) -> Graph:
    qmax = graph.quant_params.threshold
    qparams = {
        value: StaticQuantParams.from_bounds(
            range_scale * low, range_scale * high, qmax, has_saturation_check=True
        )
        for value, low, high, _ in ranges
    }
    means = {vector_range.value: vector_range.mean for vector_range in ranges}

    def convert_node(node: Node) -> Node:
        if _is_int8_linear(node) and node.inputs[0] in means:
            return _fold_mean_into_bias(node, means[node.inputs[0]])
        return node

    nodes = list(map(convert_node, graph.nodes))
    return dataclasses.replace(graph, nodes=nodes, static_qparams=graph.static_qparams | qparams)


def _fold_mean_into_bias(node: Node, input_mean: float) -> Node:
    """Bias correction for a linear layer whose input becomes static.

    With dynamic quantization, each row's mean is multiplied by the sum of the float weights. Static quantization
    does not center rows, so the bias takes over that correction, for the calibrated mean.
    """
    weight = cast(QuantizedTensor, node.weights["weight"])
    params = cast(WeightParams, weight.params)
    if params.quant.weight_threshold != WEIGHT_QMAX:
        return node  # the stored weights are requantized when they are packed
    stored = weight.stored
    quantized_sums = stored.data.sum(axis=1, dtype=np.int64) * stored.compute_row_scales().astype(np.float64)
    bias = (node.weights.get("bias", 0) + input_mean * (stored.sum_of_row - quantized_sums)).astype(
        np.float32
    )
    weight = QuantizedTensor.from_bytes(
        stored.data, stored.max_of_row, stored.min_of_row, quantized_sums, params
    )
    return dataclasses.replace(node, weights=node.weights | {"weight": weight, "bias": bias})


def _find_eligible_values(graph: Graph) -> set[str]:
    """Returns the vectors and sequences that only int8 linear layers read, and int8 recurrent layers' states."""
    if graph.max_tokens or any(node.op == "attention" for node in graph.nodes):
        return set()  # a transformer's tokens differ too much in magnitude
    types = infer_types(graph)
    mac_fractions = compute_mac_fractions(graph)
    # For each eligible value, the fraction of the MACs that would use its range.
    value_fractions = {
        value: sum(mac_fractions[node.name] for node in consumers)
        for value, consumers in graph.find_consumers().items()
        if len(types[value].shape) <= 2
        and value not in (*graph.static_qparams, *graph.outputs.values())
        and all(_is_int8_linear(node) and node.inputs[0] == value for node in consumers)
    }
    for node in graph.nodes:
        if node.op == "recurrent" and node.precision == "int8" and len(node.inputs) == 1:
            value_fractions[node.output] = value_fractions.get(node.output, 0) + mac_fractions[node.name]
    if sum(value_fractions.values()) < config.VECTOR_RANGE_MIN_MAC_FRACTION:
        return set()
    return set(value_fractions)


def _calibrate_ranges(graph: Graph, batches: Iterable[Batch]) -> list[_VectorRange]:
    """Returns the bounds that nearly all rows stay within, for each eligible value in execution order."""
    eligible_values = _find_eligible_values(graph)
    if not eligible_values:
        return []
    # For each value, arrays of [rows, 3]: the extent below zero, the extent above zero, and the mean.
    observations: defaultdict[str, list[np.ndarray]] = defaultdict(list)

    def observe_node(node: Node, read_value: ValueReader) -> None:
        if node.op == "recurrent":
            value = node.output
        elif node.op == "linear":
            value = node.inputs[0]
        else:
            return
        if value in eligible_values:
            activations = read_value(value)
            rows = activations.reshape(len(activations), -1)
            observations[value].append(
                np.stack([-rows.min(axis=1), rows.max(axis=1), rows.mean(axis=1)], axis=1)
            )

    row_count = 0
    with InstrumentedSession(graph) as session:
        for batch in batches:
            session.run(batch, observe_node)
            row_count += batch.row_count

    producers = graph.find_producers()
    ranges = []
    for value, arrays in observations.items():
        row_statistics = np.concatenate(arrays)
        below, above = (
            np.quantile(row_statistics[:, :2], config.VECTOR_RANGE_QUANTILE, axis=0).clip(0).tolist()
        )
        # Reaching an end of the range counts as saturation, so each end gets a margin.
        margin = 2 * (below + above) / graph.quant_params.threshold
        if not 0 < margin < np.inf:
            continue
        activation = producers[value].attrs.get("activation") if value in producers else None
        low = 0 if is_non_negative(activation) else -below - margin
        ranges.append(_VectorRange(value, low, above + margin, float(row_statistics[:, 2].mean())))
    return ranges if row_count >= config.MIN_ROWS_PER_VECTOR_RANGE * len(ranges) else []
