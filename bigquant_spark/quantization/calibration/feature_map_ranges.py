"""Static quantization of feature maps by min/max calibration, which keeps them in u8 between convolutions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.graph.analysis import is_depthwise
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import get_operator
from bigquant_spark.quantization import config
from bigquant_spark.quantization.calibration.statistics import ChannelStatistics
from bigquant_spark.quantization.dense_layers import get_grouped_weight
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.instrumentation import InstrumentedSession, ValueReader

_MIN_USED_CLIP_FRACTION = 0.5  # which costs at most one bit


@dataclass(frozen=True)
class StaticQuantizationGroup:
    """Feature maps that are concatenated, pooled or rearranged into each other, so they share their parameters."""

    values: tuple[str, ...]
    qparams: StaticQuantParams


def calibrate_static_quantization_groups(
    graph: Graph, batches: Iterable[Batch], statistics: Mapping[str, ChannelStatistics], allow_clipping: bool
) -> list[StaticQuantizationGroup]:
    """Finds the feature maps that can stay in u8, and parameters that cover their observed extremes.

    Args:
        graph: A graph with int8 weights and dynamic quantization.
        batches: The calibration rows.
        statistics: The input statistics of its dense layers, by name.
        allow_clipping: If false, the ranges are wider and have a saturation check.
    """
    value_groups = [
        values for values in _find_value_groups(graph) if graph.static_qparams.keys().isdisjoint(values)
    ]
    if not value_groups:
        return []
    # For each value, how far it extends below zero and above zero.
    extents = {value: np.zeros(2) for values in value_groups for value in values}

    def observe_node(node: Node, read_value: ValueReader) -> None:
        if node.op == "conv" and node.output in extents:
            output = read_value(node.output)
            extents[node.output] = np.maximum(extents[node.output], (-output.min(), output.max()))

    with InstrumentedSession(graph) as session:
        for batch in batches:
            session.run(batch, observe_node)

    range_scale = 1 if allow_clipping else config.SATURATION_CHECK_RANGE_SCALE
    consumers = graph.find_consumers()
    groups = []
    for values in value_groups:
        below, above = np.max([extents[value] for value in values], axis=0)
        if not 0 < below + above < np.inf:
            continue
        qparams = StaticQuantParams.from_bounds(
            -range_scale * below,
            range_scale * above,
            graph.quant_params.threshold,
            has_saturation_check=not allow_clipping,
        )
        group_consumers = (node for value in values for node in consumers[value])
        if not any(_exceeds_noise_limit(node, qparams, statistics) for node in group_consumers):
            groups.append(StaticQuantizationGroup(tuple(values), qparams))
    return groups


def find_clipped_groups(
    graph: Graph, batch: Batch, statistics: Mapping[str, ChannelStatistics]
) -> list[StaticQuantizationGroup]:
    """Finds the feature maps that can stay in u8 without calibration data, because a clip such as ReLU6 bounds them.

    Args:
        graph: A graph with int8 weights and dynamic quantization.
        batch: Synthetic rows. They must span much of the clip's range, or it would be too coarse.
        statistics: The input statistics of its dense layers, by name.
    """
    clipped_qparams = {
        node.output: StaticQuantParams.from_bounds(activation[1], activation[2], graph.quant_params.threshold)
        for node in graph.nodes
        if node.op == "conv" and (activation := node.attrs["activation"]) and activation[0] == "clip"
    }
    if not clipped_qparams:
        return []
    convolution_outputs = {node.output for node in graph.nodes if node.op == "conv"}
    groups = []
    for group in calibrate_static_quantization_groups(graph, [batch], statistics, allow_clipping=True):
        qparams, *others = {
            clipped_qparams.get(value) for value in convolution_outputs.intersection(group.values)
        }
        if qparams and not others and group.qparams.scale >= _MIN_USED_CLIP_FRACTION * qparams.scale:
            groups.append(StaticQuantizationGroup(group.values, qparams))
    return groups


def _preserves_quantization(node: Node) -> bool:
    return get_operator(node).preserves_quantization(node)


def _is_faster_on_u8(node: Node) -> bool:
    return node.op == "conv" and (node.precision == "int8" or is_depthwise(node))


def _find_value_groups(graph: Graph) -> list[list[str]]:
    """Returns the sets of values that could stay in u8 from the convolutions that write them to their consumers."""
    group_by_value = {node.output: [node.output] for node in graph.nodes}
    for node in filter(_preserves_quantization, graph.nodes):
        for value in node.inputs:
            output_group = group_by_value[node.output]
            input_group = group_by_value.setdefault(value, [value])
            if output_group is not input_group:
                input_group += output_group
                group_by_value |= dict.fromkeys(output_group, input_group)
    producers = graph.find_producers()
    consumers = graph.find_consumers()
    graph_outputs = set(graph.outputs.values())

    def can_stay_in_u8(values: list[str]) -> bool:
        group_producers = [producers.get(value) for value in values]
        group_consumers = [
            node for value in values for node in consumers[value] if not _preserves_quantization(node)
        ]
        return (
            all(node and (node.op == "conv" or _preserves_quantization(node)) for node in group_producers)
            and graph_outputs.isdisjoint(values)
            and any(map(_is_faster_on_u8, group_consumers))
            and all(_is_faster_on_u8(node) or get_operator(node).is_pooling for node in group_consumers)
        )

    distinct_groups = {id(values): values for values in group_by_value.values()}
    return list(filter(can_stay_in_u8, distinct_groups.values()))


def _exceeds_noise_limit(
    consumer: Node, qparams: StaticQuantParams, statistics: Mapping[str, ChannelStatistics]
) -> bool:
    """A depthwise layer can amplify a channel that spans only a few of its feature map's quantized values."""
    if not is_depthwise(consumer) or consumer.name not in statistics:
        return False
    channel_gains = np.square(get_grouped_weight(consumer)).sum(axis=(1, 2, 3))
    noise_power = qparams.scale**2 / 12 * channel_gains.sum()
    signal_power = (channel_gains * statistics[consumer.name].variance).sum()
    return noise_power > config.MAX_DEPTHWISE_ERROR**2 * signal_power
