"""Rules that keep a layer in float because of its shape, whatever the data."""

from bigquant_spark.graph import Graph, Node
from bigquant_spark.graph.analysis import count_parameters, is_depthwise
from bigquant_spark.native import MAX_DEPTH, QuantParams
from bigquant_spark.ops import get_operator, infer_types
from bigquant_spark.ops.analysis import count_macs_per_row
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.cost_model import compute_mac_fractions, compute_parameter_fractions
from bigquant_spark.quantization.dense_layers import is_dense
from bigquant_spark.quantization.input_analysis import find_pixel_values, find_raw_features


def can_quantize(node: Node) -> bool:
    """Returns whether `node` has float weights and an operator with an integer form."""
    return get_operator(node).is_quantizable and node.precision == "float32"


def find_float_layers(graph: Graph) -> dict[str, str]:
    """Returns the reason for each layer that int8 does not suit, by layer name."""
    parameter_fractions = compute_parameter_fractions(graph)
    mac_fractions = compute_mac_fractions(graph)
    raw_features = find_raw_features(graph)
    narrow_layers = _find_narrow_layers(graph)

    def find_reason(node: Node) -> str | None:
        output_count = node.weights["weight"].shape[0]
        depth = node.weights["weight"].size // output_count
        if node.op == "embedding":
            is_small = parameter_fractions[node.name] < config.MIN_EMBEDDING_PARAMETER_FRACTION
            return (
                precision_reasons.SMALL_EMBEDDING if is_small or depth < config.MIN_EMBEDDING_WIDTH else None
            )
        if depth > MAX_DEPTH:
            return precision_reasons.ACCUMULATOR_OVERFLOW.format(depth=depth)
        if is_depthwise(node):
            return precision_reasons.DEPTHWISE
        if (
            node.inputs[0] in raw_features
            and depth <= config.SMALL_INPUT_MAX_FEATURES
            and mac_fractions[node.name] <= config.SMALL_INPUT_MAX_MAC_FRACTION
        ):
            return precision_reasons.SMALL_INPUT
        if (
            node.op == "linear"
            and output_count <= config.SMALL_HEAD_MAX_OUTPUTS
            and parameter_fractions[node.name] <= config.SMALL_HEAD_MAX_PARAMETER_FRACTION
        ):
            return precision_reasons.SMALL_HEAD
        if node.name in narrow_layers:
            return precision_reasons.NARROW_LAYER
        return None

    reasons = {node.name: find_reason(node) for node in graph.nodes if can_quantize(node)}
    return {name: reason for name, reason in reasons.items() if reason}


def _find_narrow_layers(graph: Graph) -> set[str]:
    """Returns the linear layers of a small model that take less time in float than quantizing their inputs does.

    Feature maps have a rule of their own, `find_memory_bound_layers`. Non-default `quant_params` request int8.
    """
    is_small_model = sum(count_macs_per_row(graph).values()) <= config.NARROW_LAYER_MAX_MODEL_MACS
    if not is_small_model or graph.quant_params != QuantParams():
        return set()
    types = infer_types(graph)
    names = set()
    transposed_values = set()  # the columnar kernel computes these, so a narrow consumer needs no transpose
    for node in graph.nodes:
        is_transposed = node.inputs[0] in transposed_values
        if node.op == "linear" and len(types[node.output].shape) == 1:
            output_count, input_count = node.weights["weight"].shape
            macs_per_input = output_count + (0 if is_transposed else config.NARROW_LAYER_MACS_PER_TRANSPOSE)
            if input_count * macs_per_input <= config.NARROW_LAYER_MAX_WEIGHTS:
                names.add(node.name)
                transposed_values.add(node.output)
        elif is_transposed and not get_operator(node).is_quantizable:
            transposed_values.add(node.output)
    return names


def find_all_memory_bound_layers(graph: Graph) -> dict[str, Node]:
    """Returns the layers on feature maps for which quantizing a float input costs more than it saves, by name."""
    types = infer_types(graph)
    macs = count_macs_per_row(graph)
    pixel_values = find_pixel_values(graph)  # already u8

    def is_memory_bound(node: Node) -> bool:
        input_type = types[node.inputs[0]]
        output_type = types[node.output]
        break_even_macs = (
            config.MEMORY_BOUND_MACS_PER_INPUT * input_type.item_size
            + config.MEMORY_BOUND_MACS_PER_OUTPUT * output_type.item_size
        )
        is_feature_map = len(output_type.shape) == 3 and not output_type.is_ragged
        return is_feature_map and node.inputs[0] not in pixel_values and macs[node.name] < break_even_macs

    return {
        node.name: node
        for node in graph.nodes
        if is_dense(node) and not is_depthwise(node) and can_quantize(node) and is_memory_bound(node)
    }


def find_memory_bound_layers(graph: Graph) -> dict[str, Node]:
    """Like `find_all_memory_bound_layers`, but none if they are a large part of the model, since int8 was requested."""
    layers = find_all_memory_bound_layers(graph)
    macs = count_macs_per_row(graph)
    max_parameters = config.MEMORY_BOUND_MAX_PARAMETER_FRACTION * sum(map(count_parameters, graph.nodes))
    max_macs = config.MEMORY_BOUND_MAX_MAC_FRACTION * sum(macs.values())
    has_few_parameters = sum(map(count_parameters, layers.values())) <= max_parameters
    has_few_macs = sum(macs[name] for name in layers) <= max_macs
    return layers if has_few_parameters and has_few_macs else {}
