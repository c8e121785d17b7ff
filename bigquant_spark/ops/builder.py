"""Type inference, and a builder that validates each node as it is added."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType, Weight, freeze_attr
from bigquant_spark.ops.base import OPERATORS, get_operator
from bigquant_spark.ops.validation import create_node_error, node_error_context, require_condition


def infer_node_types(node: Node, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """Validates a node, and applies its operator's shape rule.

    Args:
        node: The node.
        types: The types of the values that are defined before it.

    Returns:
        The type of each of its outputs.

    Raises:
        ModelError: If the node is invalid.
    """
    _check_signature(node)
    for value in node.inputs:
        require_condition(value in types, node, f"input {value!r} is not defined before it")
    input_types = [types[value] for value in node.inputs]
    with node_error_context(node):
        inferred = get_operator(node).infer_output_types(node, *input_types)
    output_types = inferred if isinstance(inferred, tuple) else (inferred,)
    require_condition(
        len(node.outputs) == len(output_types),
        node,
        f"the number of outputs must be {len(output_types)}, not {len(node.outputs)}",
    )
    has_ragged_input = any(input_type.is_ragged for input_type in input_types)
    for output_type in output_types:
        # Without a ragged input, a first length of -1 is a miscalculated size and not a token axis.
        lengths = output_type.item_shape if has_ragged_input else output_type.shape
        require_condition(
            all(type(length) is int and length > 0 for length in lengths),
            node,
            f"the output would have shape {output_type.shape}, but every length must be a positive integer",
        )
    return dict(zip(node.outputs, output_types, strict=True))


def _check_signature(node: Node) -> None:
    require_condition(node.op in OPERATORS, node, "this version of bigquant_spark has no such operator")
    operator = get_operator(node)
    if node.attrs.keys() - operator.optional_attrs != operator.attrs.keys():
        message = f"the attributes must be {list(operator.attrs)}, not {list(node.attrs)}"
        raise create_node_error(node, message)
    input_count = len(node.inputs)
    require_condition(
        operator.min_inputs <= input_count <= operator.max_inputs,
        node,
        f"the number of inputs must be from {operator.min_inputs} to {operator.max_inputs}, not {input_count}",
    )


def infer_types(graph: Graph) -> dict[str, TensorType]:
    """The type of every value of `graph`. Raises `ModelError` if a node is invalid."""
    types = dict(graph.inputs)
    for node in graph.nodes:
        types |= infer_node_types(node, types)
    return types


class GraphBuilder:
    """Builds a graph in execution order. Its methods refer to values by name.

    Attributes:
        types: The type of every value so far.
    """

    def __init__(self) -> None:
        self.types: dict[str, TensorType] = {}
        self._inputs: dict[str, TensorType] = {}
        self._nodes: list[Node] = []

    def add_input(self, name: str, dtype: str, shape: tuple[int, ...]) -> str:
        """Adds a graph input whose rows have `dtype` and `shape`, and returns its `name`."""
        self._inputs[name] = self.types[name] = TensorType(dtype, tuple(shape))
        return name

    def add_node(
        self,
        op: str,
        *inputs: str,
        name: str = "",
        weights: Mapping[str, Weight | None] | None = None,
        **attrs: Any,
    ) -> str:
        """As `add_multi_output_node`, for a node with one output, which it returns."""
        return self.add_multi_output_node(op, inputs, 1, name, weights, attrs)[0]

    def add_multi_output_node(
        self,
        op: str,
        inputs: tuple[str, ...],
        output_count: int,
        name: str = "",
        weights: Mapping[str, Weight | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        """Adds a node.

        Args:
            op: The operator's name.
            inputs: The values that the node consumes.
            output_count: The number of its outputs.
            name: The name of the node and its first output; `op` by default. A duplicate gets a suffix.
            weights: Its weights. Floats are converted to float32, and None is omitted.
            attrs: The attributes that differ from the operator's defaults.

        Returns:
            Its outputs.

        Raises:
            ModelError: If the node is invalid.
        """
        name = self._create_unique_name(name or op)
        extra_outputs = [self._create_unique_name(f"{name}:{index}") for index in range(1, output_count)]
        node = Node(op, name, inputs, (name, *extra_outputs), OPERATORS[op].default_attrs)
        node.attrs |= {key: freeze_attr(value) for key, value in (attrs or {}).items()}
        node.weights = {
            key: _convert_weight(weight) for key, weight in (weights or {}).items() if weight is not None
        }
        self.types |= infer_node_types(node, self.types)
        self._nodes.append(node)
        return node.outputs

    def build_graph(self, outputs: Mapping[str, str], max_tokens: int = 0) -> Graph:
        """Returns the graph.

        Args:
            outputs: Maps each user-visible output name to a value.
            max_tokens: The maximum token count of a row, if any value is ragged.
        """
        return Graph(self._inputs, self._nodes, dict(outputs), max_tokens)

    def _create_unique_name(self, name: str) -> str:
        while name in self.types:
            name = f"{name}_{len(self._nodes)}"
        return name


def _convert_weight(weight: Weight) -> Weight:
    if not isinstance(weight, np.ndarray | np.generic):
        return weight
    return np.asarray(weight, np.float32 if weight.dtype.kind == "f" else None, order="C")
