"""Applies local rewrite rules to a graph in one forward sweep, in time linear in its size."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bigquant_spark.graph import Graph, Node, TensorType, Weight, freeze_attr
from bigquant_spark.ops import OPERATORS, infer_node_types

# The result of a rule: a node with the same outputs, an existing value that equals the node's output, or None
# if the rule does not match. So a value's name never changes its meaning.
Replacement = Node | str | None

# Inserted nodes are rewritten recursively. This depth limit bounds the work for one node.
_MAX_INSERTION_DEPTH = 6


@dataclass(frozen=True)
class Rule:
    """A local rewrite.

    Attributes:
        ops: The operators at the root of its pattern, which is the pattern's last node.
        apply: Returns the replacement for a root node.
    """

    ops: tuple[str, ...]
    apply: Callable[[Rewriter, Node], Replacement]


def define_rule(*ops: str) -> Callable[[Callable[[Rewriter, Node], Replacement]], Rule]:
    """A decorator that makes a function the `Rule` for nodes whose operator is in `ops`."""
    return lambda apply: Rule(ops, apply)


def rewrite_graph(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Rewrites each node, in execution order, until no rule matches it, and eliminates dead nodes.

    Args:
        graph: The graph to rewrite. It is not modified.
        rules: The rules in order of priority.
    """
    return Rewriter(graph, rules).run_sweep()


class Rewriter:
    """The state of one sweep. Rules inspect a node's producers, which are final, and never mutate a node.

    Attributes:
        types: The type of every value so far, the outputs of the node being rewritten included.
    """

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.types: dict[str, TensorType] = dict(graph.inputs)
        self._graph = graph
        self._rules_by_op: defaultdict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for op in rule.ops:
                self._rules_by_op[op].append(rule)
        self._positions: dict[Node, int] = {}  # the rewritten nodes, in execution order
        self._position_counter = itertools.count(1)
        self._producers: dict[str, Node] = {}
        self._use_counts = Counter(graph.outputs.values())
        self._substitutions: dict[str, str] = {}
        self._used_names = collect_names(graph)
        self._name_counter = itertools.count(1)
        self._insertion_depth = 0

    def run_sweep(self) -> Graph:
        """Returns the rewritten graph. A `Rewriter` runs only once."""
        graph = self._graph
        for node in self._count_live_uses():
            self._append_node(dataclasses.replace(node, inputs=tuple(map(self._resolve_value, node.inputs))))
        return dataclasses.replace(
            graph,
            nodes=list(self._positions),
            outputs={name: self._resolve_value(value) for name, value in graph.outputs.items()},
            static_qparams={
                value: qparams
                for value, qparams in graph.static_qparams.items()
                if value in self._producers or value in graph.inputs
            },
        )

    def get_producer(self, value: str, *ops: str) -> Node | None:
        """The producer of `value`, provided that its operator is in `ops` or that `ops` is empty."""
        node = self._producers.get(value)
        return node if node and (not ops or node.op in ops) else None

    def get_single_use_producer(self, value: str, *ops: str) -> Node | None:
        """As `get_producer`, provided that `value` has exactly one use."""
        return self.get_producer(value, *ops) if self._use_counts[value] == 1 else None

    def get_use_count(self, value: str) -> int:
        """The number of node inputs and graph outputs that refer to `value`."""
        return self._use_counts[value]

    def get_position(self, value: str) -> int:
        """A sort key for the order in which values are computed; 0 if `value` is a graph input."""
        return self._positions[self._producers[value]] if value in self._producers else 0

    def insert_node(self, node: Node, skip_rules: bool = False) -> str:
        """Inserts a node before the one being rewritten.

        Args:
            node: The node to insert. Its output gets a new name, which a node with no outputs also takes.
            skip_rules: Whether to insert it without rewriting it.

        Returns:
            The value that holds its result.
        """
        value = self._create_name(node.name)
        node = dataclasses.replace(node, name=node.name if node.outputs else value, outputs=(value,))
        self._use_counts.update(node.inputs)
        self._use_counts[value] += 1  # keeps the value live until the rule's replacement consumes it
        self._insertion_depth += 1
        self._append_node(node, skip_rules or self._insertion_depth > _MAX_INSERTION_DEPTH)
        self._insertion_depth -= 1
        value = self._resolve_value(value)
        self._use_counts[value] -= 1
        return value

    def insert_op(self, op: str, source: str, **attrs: Any) -> str:
        """As `insert_node`, for operator `op` with the one input `source`, `attrs` and no weights."""
        return self.insert_node(Node(op, op, (source,), (), _complete_attrs(op, attrs)))

    def create_replacement(self, node: Node, op: str, source: str, **attrs: Any) -> Node:
        """A node of operator `op`, with the one input `source` and `attrs`, that has the outputs of `node`."""
        return Node(op, self._create_name(op), (source,), node.outputs, _complete_attrs(op, attrs))

    def _resolve_value(self, value: str) -> str:
        return self._substitutions.get(value, value)

    def _create_name(self, prefix: str) -> str:
        candidates = (f"{prefix}~{number}" for number in self._name_counter)
        name = next(candidate for candidate in candidates if candidate not in self._used_names)
        self._used_names.add(name)
        return name

    def _count_live_uses(self) -> list[Node]:
        """Counts the uses by the nodes that an output depends on, and returns those nodes."""
        live_nodes = []
        for node in reversed(self._graph.nodes):
            if self._is_live(node):
                self._use_counts.update(node.inputs)
                live_nodes.append(node)
        return live_nodes[::-1]

    def _is_live(self, node: Node) -> bool:
        return any(self._use_counts[value] for value in node.outputs)

    def _append_node(self, node: Node, skip_rules: bool = False) -> None:
        self.types |= infer_node_types(node, self.types)
        while not skip_rules and (replacement := self._apply_rules(node)):
            if isinstance(replacement, str):
                self._substitutions[node.output] = replacement
                self._use_counts[replacement] += self._use_counts.pop(node.output)
                self._release_inputs(node)
                return
            self._use_counts.update(replacement.inputs)
            self._release_inputs(node)
            node = replacement
        self._positions[node] = next(self._position_counter)
        self._producers |= dict.fromkeys(node.outputs, node)

    def _apply_rules(self, node: Node) -> Replacement:
        for rule in self._rules_by_op[node.op]:
            if replacement := rule.apply(self, node):
                return replacement
        return None

    def _release_inputs(self, node: Node) -> None:
        """Decrements the use counts of the node's inputs, and removes the producers that become dead."""
        pending = list(node.inputs)
        while pending:
            value = pending.pop()
            self._use_counts[value] -= 1
            producer = self._producers.get(value)
            if producer and not self._is_live(producer):
                del self._positions[producer]
                for output in producer.outputs:
                    del self._producers[output]
                pending += producer.inputs


def collect_names(graph: Graph) -> set[str]:
    """The names of all nodes and values of `graph`, which a new name must avoid."""
    return {*graph.inputs, *(name for node in graph.nodes for name in (node.name, *node.outputs))}


def copy_node(
    node: Node, inputs: Sequence[str] | None = None, weights: Mapping[str, Weight] | None = None, **attrs: Any
) -> Node:
    """Copies a node, with changes.

    Args:
        node: The node to copy.
        inputs: Replaces its inputs, unless None.
        weights: The weights to add or replace.
        **attrs: The attributes to replace.
    """
    return dataclasses.replace(
        node,
        inputs=tuple(node.inputs if inputs is None else inputs),
        attrs=node.attrs | {key: freeze_attr(value) for key, value in attrs.items()},
        weights={**node.weights, **(weights or {})},
    )


def fuse_into_producer(
    node: Node,
    producer: Node,
    inputs: Sequence[str] | None = None,
    weights: Mapping[str, Weight] | None = None,
    **attrs: Any,
) -> Node:
    """A copy of `producer`, changed as in `copy_node`, that has the outputs of its consumer `node`."""
    return dataclasses.replace(copy_node(producer, inputs, weights, **attrs), outputs=node.outputs)


def _complete_attrs(op: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """Keeps the operator's order of attributes, which is part of the content hash."""
    return OPERATORS[op].attrs | {key: freeze_attr(value) for key, value in attrs.items()}
