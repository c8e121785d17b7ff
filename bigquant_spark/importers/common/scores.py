"""Infers whether a graph's class scores are probabilities, by running its last layers on seeded random values."""

from collections.abc import Callable, Sequence

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.ops import DataMovement, evaluate_node, infer_types
from bigquant_spark.ops.activations import apply_activation
from bigquant_spark.ops.analysis import is_data_movement
from bigquant_spark.postprocessing import ScoreKind
from bigquant_spark.postprocessing.top_k import find_class_outputs

_PROBE_MAGNITUDES = np.geomspace(0.1, 100, 32)  # one for each probe row
_MAX_PROBED_ELEMENTS = 1 << 18  # in one row of a value
_TOLERANCE = 1e-3
_MIN_TOP_PROBABILITY = 0.99  # below this, a sigmoid has been scaled to the range of a regression target


def infer_score_kind(graph: Graph, labels: Sequence[str] | None) -> ScoreKind:
    """Returns "probabilities" if every candidate output for `top_k` holds probabilities, or else "logits"."""
    values = find_score_values(graph, labels)
    if values and all(_has_probabilities(graph, value) for value in values):
        return "probabilities"
    return "logits"


def find_score_values(graph: Graph, labels: Sequence[str] | None) -> list[str]:
    """Returns the graph values of the outputs that could hold one score for each of `labels`."""
    types = infer_types(graph)
    names = find_class_outputs({name: types[value] for name, value in graph.outputs.items()}, labels)
    return [graph.outputs[name] for name in names]


def has_binary_margins(graph: Graph, labels: Sequence[str]) -> bool:
    """Whether the scores are [-z, z]. Their probabilities are sigmoids, because a softmax would double z."""
    values = find_score_values(graph, labels)
    if len(labels) != 2 or not values:
        return False
    rows, _ = _probe_value(graph, values[0], is_replaced=lambda node: False)
    return rows.size > 0 and np.allclose(rows[:, 0], -rows[:, 1], rtol=_TOLERANCE, atol=_TOLERANCE)


def _has_probabilities(graph: Graph, value: str) -> bool:
    """Whether the layers after the last weights produce probabilities for any input."""
    if _has_softmax_or_sigmoid_head(graph, value):
        return True
    rows, nodes = _probe_value(
        graph, value, is_replaced=lambda node: "weight" in node.weights and node.op != "embedding"
    )
    if not rows.size or rows.min() < -_TOLERANCE or rows.max() > 1 + _TOLERANCE:
        return False
    # The median, because exp(x - logsumexp(x)) loses precision on inputs far from the training data.
    if np.median(np.abs(rows.sum(axis=1) - 1)) < _TOLERANCE:
        return True
    return any(map(_is_softmax_or_sigmoid, nodes)) and bool(rows.max() > _MIN_TOP_PROBABILITY)


def _is_softmax_or_sigmoid(node: Node) -> bool:
    if node.op == "softmax":
        return not node.attrs["log"]
    return node.attrs.get("activation") == ("sigmoid",)


def _is_probability_preserving(node: Node) -> bool:
    if node.op == "activation":
        kind, *bounds = node.attrs["activation"]
        return kind == "clip" and bounds[0] < 0.5 < bounds[1]
    return is_data_movement(node, DataMovement.COPY | DataMovement.MASK) or node.op == "round_to_steps"


def _get_data_inputs(node: Node) -> tuple[str, ...]:
    return node.inputs[:1] if is_data_movement(node, DataMovement.MASK) else node.inputs


def _has_softmax_or_sigmoid_head(graph: Graph, value: str) -> bool:
    pending = {value}
    for node in reversed(graph.nodes):
        if node.output not in pending:
            continue
        if _is_probability_preserving(node):
            pending.update(_get_data_inputs(node))
        elif not _is_softmax_or_sigmoid(node):
            return False
        pending.remove(node.output)
    return not pending


def _probe_value(
    graph: Graph, value: str, is_replaced: Callable[[Node], bool]
) -> tuple[np.ndarray, list[Node]]:
    """Evaluates `value` on random rows. Returns its finite rows, and the nodes that it depends on.

    Random numbers replace the graph's inputs, and the pre-activation outputs of the nodes that satisfy
    `is_replaced` or are too large to evaluate.
    """
    types = infer_types(graph)
    rng = np.random.default_rng(0)

    def is_evaluated(node: Node) -> bool:
        input_types = (types[name] for name in node.inputs)
        return not is_replaced(node) and all(
            not input_type.is_ragged and input_type.item_size <= _MAX_PROBED_ELEMENTS
            for input_type in input_types
        )

    nodes = []
    required = {value}
    for node in reversed(graph.nodes):
        if not required.isdisjoint(node.outputs):
            nodes.append(node)
            if is_evaluated(node):
                required.update(_get_data_inputs(node))
    if any(types[name].item_size > _MAX_PROBED_ELEMENTS for name in required):
        return np.empty((0, 1)), nodes

    arrays = {name: _sample_rows(rng, types[name]) for name in graph.inputs if name in required}
    for node in reversed(nodes):
        if not is_evaluated(node):
            results = [_sample_rows(rng, types[name]) for name in node.outputs]
            if activation := node.attrs.get("activation"):
                with np.errstate(all="ignore"):
                    results[0] = apply_activation(results[0], activation)
        elif is_data_movement(node, DataMovement.MASK):  # random categories would make every row invalid
            results = [arrays[node.inputs[0]]]
        else:
            results = list(evaluate_node(node, [arrays[name] for name in node.inputs]))
        arrays |= dict(zip(node.outputs, results, strict=True))
    rows = arrays[value].reshape(len(_PROBE_MAGNITUDES), -1)
    return rows[np.isfinite(rows).all(axis=1)], nodes


def _sample_rows(rng: np.random.Generator, tensor_type: TensorType) -> np.ndarray:
    shape = (len(_PROBE_MAGNITUDES), tensor_type.item_size)
    rows: np.ndarray
    if np.dtype(tensor_type.dtype).kind == "f":
        # Each row has its own offset, so that a mean over its elements is not always near zero.
        rows = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) * _PROBE_MAGNITUDES[:, None]
    else:
        rows = rng.integers(2, size=shape)
    return rows.astype(tensor_type.dtype).reshape(-1, *tensor_type.item_shape)
