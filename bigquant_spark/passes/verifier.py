"""Verifies that a graph is well formed and within the limits. The graph may come from an untrusted file."""

import math
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import find_dead_values
from bigquant_spark.native import QuantizedTensor
from bigquant_spark.ops import get_operator, infer_node_types
from bigquant_spark.ops.elementwise import DTYPES
from bigquant_spark.ops.validation import require_condition

MAX_NODES = 100_000
MAX_AXES = 8
MAX_TOKENS = 32_768
MAX_PADDING = 4096
MAX_STRIDE = 1 << 20  # also the maximum dilation
MAX_ROW_ELEMENTS = 1 << 28  # in one row of one value
MAX_LIVE_ELEMENTS = 1 << 30  # in one row of all the values that are live at the same time

_WINDOW_ATTR_LIMITS = {"padding": MAX_PADDING, "stride": MAX_STRIDE, "dilation": MAX_STRIDE}
_FLOAT32_MAX = np.finfo(np.float32).max.item()


def verify_graph(graph: Graph) -> dict[str, TensorType]:
    """Checks everything that the planner and the kernels assume about a graph.

    Args:
        graph: The graph to verify.

    Returns:
        The type of every value.

    Raises:
        ModelError: If the graph is malformed or exceeds a limit.
    """
    _check_structure(graph)
    types = dict(graph.inputs)
    for name, input_type in graph.inputs.items():
        check_type(name, input_type, graph.max_tokens)
    for node in graph.nodes:
        _check_node_fields(node)
        for name, output_type in infer_node_types(node, types).items():
            check_type(name, output_type, graph.max_tokens)
            types[name] = output_type
        workspace_size = get_operator(node).estimate_workspace(node, types[node.inputs[0]])
        require_condition(
            workspace_size <= MAX_ROW_ELEMENTS,
            node,
            f"its workspace has {workspace_size:,} elements; the limit is {MAX_ROW_ELEMENTS:,}",
        )
    for name, value in graph.outputs.items():
        _check_condition(
            isinstance(value, str) and value in types,
            f"output {name!r} refers to the undefined value {value!r}",
        )
    _check_static_qparams(graph, types)
    _check_live_size(graph, types)
    return types


def check_type(name: str, tensor_type: TensorType, max_tokens: int) -> None:
    """Checks the type of one value.

    Args:
        name: The value's name, for the error message.
        tensor_type: The value's type.
        max_tokens: The graph's maximum token count.

    Raises:
        ModelError: If the type is malformed or too large.
    """
    dtype, shape = tensor_type.dtype, tensor_type.shape
    _check_condition(
        isinstance(dtype, str) and dtype in DTYPES,
        f"{name!r} has dtype {dtype}, not one of {sorted(DTYPES)}",
    )
    _check_condition(len(shape) <= MAX_AXES, f"{name!r} has {len(shape)} axes; the limit is {MAX_AXES}")
    _check_condition(
        all(_is_integer_between(length, 1, math.inf) for length in tensor_type.item_shape),
        f"{name!r} has shape {shape}, but every length must be a positive integer",
    )
    _check_condition(
        max_tokens or not tensor_type.is_ragged, f"{name!r} has a token axis, but max_tokens is 0"
    )
    size = tensor_type.get_max_row_size(max_tokens)
    _check_condition(
        size <= MAX_ROW_ELEMENTS,
        f"a row of {name!r} has {size:,} elements; the limit is {MAX_ROW_ELEMENTS:,}",
    )


def _check_condition(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(f"The model cannot be used: {message}.")


def _is_integer_between(value: Any, minimum: int, maximum: float) -> bool:
    return type(value) is int and minimum <= value <= maximum


def _check_structure(graph: Graph) -> None:
    node_count = len(graph.nodes)
    _check_condition(node_count <= MAX_NODES, f"it has {node_count:,} layers; the limit is {MAX_NODES:,}")
    _check_condition(graph.inputs, "it has no inputs")
    _check_condition(graph.outputs, "it has no outputs")
    _check_names([node.name for node in graph.nodes], "layer")
    _check_names([*graph.inputs, *(value for node in graph.nodes for value in node.outputs)], "value")
    _check_names(graph.outputs, "output")
    _check_condition(
        _is_integer_between(graph.max_tokens, 0, MAX_TOKENS),
        f"max_tokens must be an integer from 0 to {MAX_TOKENS:,}, not {graph.max_tokens!r}",
    )


def _check_names(names: Iterable[str], kind: str) -> None:
    used_names = set()
    for name in names:
        _check_condition(isinstance(name, str) and name, f"the {kind} name {name!r} is empty or not a string")
        _check_condition(name not in used_names, f"the {kind} name {name!r} is used twice")
        used_names.add(name)


def _is_valid_attr(attr: Any, depth: int = 0) -> bool:
    if isinstance(attr, tuple):
        return depth < MAX_AXES and all(_is_valid_attr(element, depth + 1) for element in attr)
    if isinstance(attr, int):
        return abs(attr) <= 1 << 63
    if isinstance(attr, float):
        return math.isfinite(attr)
    return attr is None or isinstance(attr, str)


def _check_node_fields(node: Node) -> None:
    """Checks what the shape rules assume: the Python types of the fields, and that all numbers are finite."""
    require_condition(node.inputs, node, "it has no inputs")
    require_condition(node.outputs, node, "it has no outputs")
    for field in (node.op, node.precision_reason, *node.inputs):
        require_condition(
            isinstance(field, str), node, f"its op, note and inputs must be strings, not {field!r}"
        )
    for key, attr in node.attrs.items():
        require_condition(
            _is_valid_attr(attr),
            node,
            f"{key} must be a string, a finite number or a list of those, not {reprlib.repr(attr)}",
        )
    for key, limit in _WINDOW_ATTR_LIMITS.items():
        sizes = node.attrs.get(key, ())
        require_condition(
            isinstance(sizes, tuple) and all(_is_integer_between(size, -limit, limit) for size in sizes),
            node,
            f"{key} must be a list of integers of magnitude up to {limit:,}, not {sizes!r}",
        )
    for key, weight in node.weights.items():
        if isinstance(weight, QuantizedTensor):
            require_condition(not weight.is_empty, node, f"weight {key!r} is empty")
        else:
            require_condition(
                weight.dtype.name in DTYPES, node, f"weight {key!r} has unsupported dtype {weight.dtype}"
            )
            require_condition(np.isfinite(weight).all(), node, f"weight {key!r} contains NaN or infinity")


def _check_static_qparams(graph: Graph, types: dict[str, TensorType]) -> None:
    for value, qparams in graph.static_qparams.items():
        _check_condition(
            value in types and types[value].dtype == "float32",
            f"{value!r} has static quantization parameters, but is not a float32 value",
        )
        _check_condition(
            0 < qparams.scale <= _FLOAT32_MAX and _is_integer_between(qparams.zero_point, 0, 255),
            f"{value!r} has invalid static quantization parameters: {qparams}",
        )
        _check_condition(
            not (qparams.has_saturation_check and graph.max_tokens),
            f"{value!r} has a saturation check, which needs max_tokens to be 0, not {graph.max_tokens}",
        )


def _check_live_size(graph: Graph, types: dict[str, TensorType]) -> None:
    sizes = {value: tensor_type.get_max_row_size(graph.max_tokens) for value, tensor_type in types.items()}
    live_size = peak_size = sum(sizes[value] for value in graph.inputs)
    for node, dead_values in find_dead_values(graph).items():
        live_size += sum(sizes[value] for value in node.outputs)
        peak_size = max(peak_size, live_size)
        live_size -= sum(sizes[value] for value in dead_values)
    _check_condition(
        peak_size <= MAX_LIVE_ELEMENTS,
        f"a row has {peak_size:,} live elements; the limit is {MAX_LIVE_ELEMENTS:,}",
    )
