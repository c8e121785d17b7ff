"""Runs of consecutive nodes that are lowered together, so that the values between them need no buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import find_last_uses
from bigquant_spark.native import TensorBuffer
from bigquant_spark.ops import get_operator
from bigquant_spark.ops.lowering import Lowering

MAX_GROUP_NODES = 64  # bounds the time of the search


class NodeGroup(NamedTuple):
    """`lower` emits the steps of `nodes`, and allocates the values that later nodes or the graph's outputs use."""

    nodes: list[Node]
    lower: Callable[[Lowering], None]


class GroupBoundary(NamedTuple):
    """The values that cross the boundary of a group.

    Attributes:
        inputs: The values that it reads and does not compute.
        outputs: The values that it must write.
        aliases: Its other results, each of which shares the buffer of an input or an output.
    """

    inputs: list[str]
    outputs: list[str]
    aliases: dict[str, str]

    def assign_aliases(self, plan: Lowering) -> None:
        for value, source in self.aliases.items():
            plan.alias_value(value, source)


class GroupFinder:
    """The base of the classes that find groups.

    Args:
        graph: The graph that is being lowered.
        types: The types of its values.
        buffers: The buffers of the values that have been produced so far.
    """

    def __init__(
        self, graph: Graph, types: Mapping[str, TensorType], buffers: Mapping[str, TensorBuffer]
    ) -> None:
        self._graph = graph
        self._types = types
        self._buffers = buffers
        self._last_uses = find_last_uses(graph)

    def _find_boundary(self, nodes: Sequence[Node]) -> GroupBoundary:
        members = set(nodes)
        boundary = GroupBoundary([], [], {})
        origins: dict[str, str] = {}  # the value that each one is a reshape of, or else itself
        stored_values: dict[str, str] = {}  # by origin
        for node in nodes:
            for value in node.inputs:
                if value not in origins:
                    boundary.inputs.append(value)
                    origins[value] = stored_values[value] = value
            origin = origins[node.inputs[0]] if get_operator(node).aliases_input else node.output
            origins[node.output] = origin
            if self._last_uses.get(node.output) in members:
                continue
            if origin in stored_values:
                boundary.aliases[node.output] = stored_values[origin]
            else:
                boundary.outputs.append(node.output)
                stored_values[origin] = node.output
        return boundary
