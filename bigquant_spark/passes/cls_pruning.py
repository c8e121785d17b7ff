"""Computes only the first (CLS) token of the values whose other tokens no consumer uses.

This pass changes the types of existing values, which a `Rewriter` rule must not do, so it has its own loop.
"""

import dataclasses

from bigquant_spark.graph import Graph, Node
from bigquant_spark.ops import get_operator, infer_types
from bigquant_spark.passes.rewriter import collect_names, copy_node


def prune_to_cls_token(graph: Graph) -> Graph:
    """A copy of `graph` with first-token pooling hoisted: in an encoder, into the last layer's attention."""
    prunable_nodes = _find_prunable_nodes(graph)
    pruned_values = {node.output for node in prunable_nodes}
    used_names = collect_names(graph)
    first_tokens: dict[str, str] = {}  # for an unpruned value, the inserted pooling's output
    substitutions: dict[str, str] = {}  # for the output of a removed pooling, its input
    nodes: list[Node] = []

    def select_first_token(value: str) -> str:
        if value in pruned_values:
            return value
        if value not in first_tokens:
            name = f"{value}.first"
            while name in used_names:
                name += "_"
            used_names.add(name)
            first_tokens[value] = name
            nodes.append(Node("global_pool", name, (value,), (name,), {"kind": "first"}))
        return first_tokens[value]

    for node in graph.nodes:
        inputs = [substitutions.get(value, value) for value in node.inputs]
        if _is_first_token_pooling(node) and inputs[0] in pruned_values:
            substitutions[node.output] = inputs[0]
        elif node not in prunable_nodes:
            nodes.append(copy_node(node, inputs))
        elif node.op == "attention":
            nodes.append(copy_node(node, inputs, first_only=True))
        else:
            nodes.append(copy_node(node, [select_first_token(value) for value in inputs]))
    return dataclasses.replace(
        graph,
        nodes=nodes,
        outputs={name: substitutions.get(value, value) for name, value in graph.outputs.items()},
        static_qparams={
            value: qparams for value, qparams in graph.static_qparams.items() if value not in substitutions
        },
    )


def _find_prunable_nodes(graph: Graph) -> set[Node]:
    """The nodes whose consumers all use only the first token, and that can compute that token alone."""
    if not any(map(_is_first_token_pooling, graph.nodes)):
        return set()
    types = infer_types(graph)
    fully_used_values = set(graph.outputs.values())
    prunable_nodes = set()
    for node in reversed(graph.nodes):
        is_candidate = len(types[node.output].shape) == 2 and node.output not in fully_used_values
        if is_candidate and node.op == "attention":
            prunable_nodes.add(node)
            fully_used_values.update(node.inputs)  # it needs every token's key and value
        elif is_candidate and get_operator(node).is_tokenwise(node):
            prunable_nodes.add(node)
        elif not (_is_first_token_pooling(node) and len(types[node.inputs[0]].shape) == 2):
            fully_used_values.update(node.inputs)
    return prunable_nodes


def _is_first_token_pooling(node: Node) -> bool:
    return node.op == "global_pool" and node.attrs["kind"] == "first"
