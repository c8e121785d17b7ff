"""Reads Recurrent. A standard cell maps to the recurrent kernel, and any other is unrolled from its own graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bigquant_spark.importers.bigdl.layers import Unrolled
from bigquant_spark.importers.bigdl.registry import read_layer, register_reader
from bigquant_spark.importers.bigdl.serialized_module import SerializedModule
from bigquant_spark.importers.bigdl.storage import concatenate_weights
from bigquant_spark.nn.layers.containers import Sequential, TimeDistributed
from bigquant_spark.nn.layers.linear import Linear
from bigquant_spark.nn.layers.normalization import BatchNormalization
from bigquant_spark.nn.layers.recurrent import GRU, LSTM, RNN
from bigquant_spark.nn.module import Module

# The number of state tensors of each supported cell class.
_STATE_COUNTS = {"RnnCell": 1, "GRU": 1, "LSTM": 2, "LSTMPeephole": 2}
# The layers that run on the kernel, by the classes of the cell, its activation and its inner activation.
_STANDARD_CELLS: dict[tuple[str, str, str], Callable[..., Module]] = {
    ("RnnCell", "Tanh", "Sigmoid"): partial(RNN, activation="tanh"),
    ("RnnCell", "ReLU", "Sigmoid"): partial(RNN, activation="relu"),
    ("GRU", "Tanh", "Sigmoid"): GRU,
    ("LSTM", "Tanh", "Sigmoid"): LSTM,
}


def is_supported_cell(module: SerializedModule) -> bool:
    """A cell has no reader of its own, and is supported only inside a recurrent layer."""
    is_in_recurrent = module.parent is not None and module.parent.class_name.startswith("Recurrent")
    return is_in_recurrent and module.class_name in _STATE_COUNTS


@register_reader("Recurrent")
def _read_recurrent(module: SerializedModule) -> Module:
    cell = module["topology"]
    input_size = cell["inputSize"]
    hidden_size = cell.get("hiddenSize") or cell["outputSize"]
    pre_topology = module.get("preTopology")
    projection = read_layer(pre_topology) if pre_topology else Sequential()
    # Recurrent's own maskZero is not saved, but it passes the same flag to its projection.
    mask_zero = any(isinstance(layer, TimeDistributed) and layer.mask_zero for layer in projection.walk())
    activation = _get_activation_class(cell, "activation", "Tanh")
    inner_activation = _get_activation_class(cell, "innerActivation", "Sigmoid")
    create_layer = _STANDARD_CELLS.get((cell.class_name, activation, inner_activation))
    if mask_zero or create_layer is None:
        state_count = _STATE_COUNTS[cell.class_name]
        return Unrolled(projection, read_layer(cell["cell"]), input_size, hidden_size, state_count, mask_zero)
    input_layers, hidden_layers = _read_gate_layers(cell["cell"], hidden_size)
    input_weight, bias = _fold_projection(projection) if pre_topology else _concatenate_linears(input_layers)
    hidden_weight, hidden_bias = _concatenate_linears(hidden_layers)
    return create_layer(
        input_size,
        hidden_size,
        input_weight=input_weight,
        hidden_weight=hidden_weight,
        bias=bias,
        hidden_bias=hidden_bias,
    )


def _get_activation_class(cell: SerializedModule, key: str, default: str) -> str:
    activation = cell.get(key)
    return activation.class_name if activation else default


def _fold_projection(projection: Module) -> tuple[Any, Any]:
    """Returns the weight and bias of a Linear, with any batch normalization after it folded in."""
    linear, *later_layers = (layer for layer in projection.walk() if not layer.children)
    norms = [layer for layer in later_layers if isinstance(layer, BatchNormalization)]
    if not isinstance(linear, Linear) or len(norms) < len(later_layers):
        raise ValueError(f"preTopology must be a Linear with optional batch normalization, not {projection}")
    weight, bias = _concatenate_linears([linear])
    for norm in norms:
        scale, shift = norm.compute_scale_and_shift()
        weight = weight * scale[:, None]
        bias = (0 if bias is None else bias) * scale + shift
    return weight, bias


def _concatenate_linears(layers: list[Any]) -> tuple[Any, Any]:
    """Returns the concatenated weight and bias. A bias of zeros becomes None."""
    weight = concatenate_weights([layer.weight for layer in layers])
    biases = [layer.bias for layer in layers if layer.with_bias]
    return weight, np.concatenate(biases) if any(bias.any() for bias in biases) else None


def _iterate_graphs(module: SerializedModule) -> Iterator[SerializedModule]:
    if module.class_name.endswith("Graph"):
        yield module
    for child in module.children:
        yield from _iterate_graphs(child)


def _read_gate_layers(cell: SerializedModule, hidden_size: int) -> tuple[list[Module], list[Module]]:
    """Returns the Linears on the step's input and those on the hidden state, both in gate order.

    A cell with dropout has a Linear for each gate, and a JoinTable that takes them in order. The Linear of a
    GRU's candidate is not joined, and comes last.
    """
    (graph,) = _iterate_graphs(cell)
    predecessors = {node.node_name: node.message.predecessors for node in graph.children}
    step_input = graph["inputNames"][0]
    join_indices = {
        name: index
        for node in graph.children
        if node.class_name == "JoinTable"
        for index, name in enumerate(node.message.predecessors)
    }

    def get_sort_key(node: SerializedModule) -> tuple[bool, int]:
        is_candidate = node.node_name not in join_indices and node["outputSize"] == hidden_size
        return is_candidate, join_indices.get(node.node_name, 0)

    input_layers = []
    hidden_layers = []
    for node in sorted(
        (node for node in graph.children if node.class_name.endswith("Linear")), key=get_sort_key
    ):
        # A Dropout may lie between the input and the Linear.
        if any(step_input in (name, *predecessors[name]) for name in node.message.predecessors):
            input_layers.append(read_layer(node))
        else:
            hidden_layers.append(read_layer(node))
    return input_layers, hidden_layers
