"""Calibration on the preprocessor's synthetic rows, which show outlier channels and sensitive layers."""

import dataclasses

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.model import Model
from bigquant_spark.quantization import config
from bigquant_spark.quantization.calibration.statistics import ChannelStatistics, collect_channel_statistics
from bigquant_spark.quantization.cost_model import count_rows_in_budget
from bigquant_spark.quantization.input_analysis import (
    find_first_layers,
    find_large_bias_layers,
    find_raw_features,
)
from bigquant_spark.runtime import Batch


def make_calibration_batch(model: Model, graph: Graph) -> Batch:
    """Returns as many of `model`'s synthetic rows as the budget allows for `graph`, a transformed copy of its own."""
    has_convolutions = any(node.op == "conv" for node in graph.nodes)
    max_rows = config.MAX_SYNTHETIC_ROWS_WITH_CONVOLUTIONS if has_convolutions else config.MAX_SYNTHETIC_ROWS
    row_count = count_rows_in_budget(graph, config.SYNTHETIC_MAC_BUDGET, config.MIN_SYNTHETIC_ROWS, max_rows)
    return model.preprocessor.make_synthetic_batch(model.graph, row_count)


def remove_input_scalers(graph: Graph) -> Graph:
    """Returns `graph` without the scaling and centering of its raw features, as synthetic ones are standardized."""
    raw_features = find_raw_features(graph)
    large_bias_layers = find_large_bias_layers(graph)

    def convert_node(node: Node) -> Node:
        if node.op == "affine" and node.output in raw_features:
            return dataclasses.replace(
                node, weights={"scale": np.ones((), np.float32), "shift": np.zeros((), np.float32)}
            )
        if node.name in large_bias_layers:
            return dataclasses.replace(node, weights={"weight": node.weights["weight"]})
        return node

    return dataclasses.replace(graph, nodes=list(map(convert_node, graph.nodes)))


def collect_synthetic_statistics(model: Model, graph: Graph, batch: Batch) -> dict[str, ChannelStatistics]:
    """Collects activation statistics, without those that only reflect how the synthetic rows were generated.

    Args:
        model: The float model.
        graph: A transformed copy of its graph.
        batch: Synthetic rows.

    Returns:
        The input statistics of the dense layers, by name.
    """
    results = collect_channel_statistics(remove_input_scalers(graph), [batch])
    for node in find_first_layers(graph):
        results.pop(node.name, None)
    has_bounded_inputs = model.preprocessor.has_bounded_inputs(graph)
    producers = graph.find_producers()
    for node in graph.nodes:
        statistics = results.get(node.name)
        if statistics is None:
            continue
        zero_mean = 0 * statistics.mean  # the signs of these zeros reach the file, and so `content_hash`
        if node.op == "linear" and len(statistics.minima) < config.MIN_VECTORS_FOR_MEAN:
            mean_square = statistics.variance + statistics.mean**2
            results[node.name] = dataclasses.replace(statistics, mean=zero_mean, variance=mean_square)
        elif not has_bounded_inputs and producers[node.inputs[0]].op != "layer_norm":
            # Real inputs may be far smaller, and the error that an overestimated mean causes is unbounded.
            results[node.name] = dataclasses.replace(statistics, mean=zero_mean)
    return results
