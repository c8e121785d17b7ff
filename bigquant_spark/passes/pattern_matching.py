"""Recognizes operators that exporters decompose into arithmetic, by numerical probing.

Exporters order the steps of a GELU or a layer norm in many ways, so structural patterns would miss some.
Instead, a small subgraph with one input is evaluated on probe inputs, from tiny to huge, and is replaced if it
matches a known operator on all of them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import TOKENS, Node, TensorType
from bigquant_spark.ops import evaluate_node, get_operator
from bigquant_spark.ops.activations import apply_activation
from bigquant_spark.ops.normalization import compute_softmax
from bigquant_spark.passes.rewriter import Replacement, Rewriter, copy_node, define_rule
from bigquant_spark.passes.verifier import MAX_TOKENS

# The operators that the decompositions consist of, in addition to element-wise math.
_REDUCTION_OPS = ("global_pool", "reduce")
_POSITION_OPS = ("cast", "running_sum")
_SHAPE_OPS = ("expand", "reshape", "transpose")

_MAX_SUBGRAPH_NODES = 32
_MAX_ACTIVATION_NODES = 12
_MAX_NONLINEAR_NODES = 2  # in an activation
_MAX_REDUCTIONS = 3  # in a normalization
_MAX_EPSILON_CANDIDATES = 3
_MAX_PROBE_ELEMENTS = 1 << 20
_TOLERANCE = 2e-6  # constants such as 1 / sqrt(2) were rounded to float32
_PROBE_MAGNITUDES = np.concatenate([np.geomspace(1e-6, 1e9, 61), np.linspace(0, 8, 131)])
_ACTIVATION_PROBE = np.concatenate([-_PROBE_MAGNITUDES, _PROBE_MAGNITUDES])
_ACTIVATION_OUTPUTS = {
    kind: apply_activation(_ACTIVATION_PROBE, (kind,)) for kind in ("silu", "hard_swish", "gelu", "gelu_tanh")
}


@dataclass(frozen=True)
class _Subgraph:
    """Nodes in execution order that compute one value from `source` alone."""

    source: str
    nodes: tuple[Node, ...]

    def compute_output(self, x: np.ndarray, token_offsets: np.ndarray | None = None) -> np.ndarray:
        arrays = {self.source: x}
        for node in self.nodes:
            inputs = [arrays[value] for value in node.inputs]
            (arrays[node.output],) = evaluate_node(node, inputs, token_offsets)
        return arrays[self.nodes[-1].output]

    def find_epsilon_candidates(self) -> list[float]:
        """The small positive constants that are added, or that are lower bounds."""
        shifts = [node.get_array("shift") for node in self.nodes if node.op == "affine"]
        constants = [shift.item() for shift in shifts if shift.size == 1]
        for node in self.nodes:
            match node.attrs.get("activation"):
                case ("clip", low, _):
                    constants.append(low)
        return [constant for constant in constants if 0 < constant < 1][:_MAX_EPSILON_CANDIDATES]


def _can_be_probed(node: Node) -> bool:
    return get_operator(node).is_elementwise_math or node.op in (*_REDUCTION_OPS, *_POSITION_OPS, *_SHAPE_OPS)


def _iterate_subgraphs(rewriter: Rewriter, root: Node) -> Iterator[_Subgraph]:
    """The subgraphs that end in `root` and whose input has as many elements as its output, smallest first."""
    types = rewriter.types
    nodes = [root]
    frontier = set(root.inputs)
    while len(nodes) < _MAX_SUBGRAPH_NODES:
        latest = max(frontier, key=rewriter.get_position)
        if len(frontier) == 1 and len(nodes) > 1 and types[latest].item_size == types[root.output].item_size:
            yield _Subgraph(latest, tuple(reversed(nodes)))
        node = rewriter.get_producer(latest)
        if not node or not _can_be_probed(node):
            return
        if any(types[value].is_ragged != types[latest].is_ragged for value in node.inputs):
            return
        nodes.append(node)
        frontier.remove(latest)
        frontier.update(node.inputs)


def _is_close(actual: np.ndarray, expected: np.ndarray | float, scale: np.ndarray | float = 1) -> bool:
    return bool((np.abs(actual - expected) <= _TOLERANCE * scale).all())


def _match_activation(rewriter: Rewriter, subgraph: _Subgraph) -> Replacement:
    nodes = subgraph.nodes
    if len(nodes) > _MAX_ACTIVATION_NODES:
        return None
    if not all(get_operator(node).is_elementwise_math for node in nodes):
        return None
    nonlinear_count = sum(node.op in ("activation", "formula") for node in nodes)
    has_scalar_weights = all(weight.size == 1 for node in nodes for weight in node.weights.values())
    if not (1 <= nonlinear_count <= _MAX_NONLINEAR_NODES and has_scalar_weights):
        return None
    actual = subgraph.compute_output(_ACTIVATION_PROBE).ravel()
    for kind, expected in _ACTIVATION_OUTPUTS.items():
        if _is_close(actual, expected, np.abs(_ACTIVATION_PROBE)):
            return rewriter.create_replacement(nodes[-1], "activation", subgraph.source, activation=(kind,))
    return None


class _NormalizationMatcher:
    """Compares a subgraph with the normalizations along one axis of its output. Probes have that axis last."""

    def __init__(
        self, subgraph: _Subgraph, input_shape: tuple[int, ...], output_shape: tuple[int, ...], axis: int
    ) -> None:
        self._subgraph = subgraph
        self._input_shape = input_shape
        self._axis = axis
        self._probe = np.moveaxis(np.random.default_rng(0).normal(0.3, 1, (1, *output_shape)), axis, -1)
        self._probe_output = self._run_subgraph(self._probe)

    def find_match(self) -> Node | None:
        """The equivalent node, with no name, inputs or outputs yet."""
        return (
            self._match_softmax()
            or self._match_l2_normalize()
            or self._match_layer_norm(is_rms=False)
            or self._match_layer_norm(is_rms=True)
        )

    def _run_subgraph(self, x: np.ndarray) -> np.ndarray:
        y = self._subgraph.compute_output(np.moveaxis(x, -1, self._axis).reshape(1, *self._input_shape))
        return np.moveaxis(y, self._axis, -1)

    def _is_equivalent(
        self, node: Node, input_scales: Sequence[float], error_scale: np.ndarray | float = 1
    ) -> bool:
        for input_scale in input_scales:
            x = self._probe * input_scale
            (expected,) = evaluate_node(node, [x])
            if not _is_close(self._run_subgraph(x), expected, error_scale + np.abs(expected)):
                return False
        return True

    def _is_shift_invariant(self, shift: float) -> bool:
        """A clip or an epsilon shows only far from zero, where an unstabilized softmax gives NaN."""
        actual = self._run_subgraph(self._probe + shift)
        return bool(np.isnan(actual).all()) or _is_close(actual, self._probe_output)

    def _match_softmax(self) -> Node | None:
        node = Node("softmax", "", (), (), {"log": False})
        is_match = (
            _is_close(self._probe_output, compute_softmax(self._probe))
            and self._is_equivalent(node, [1e-3, 30])
            and self._is_shift_invariant(-1e8)
            and self._is_shift_invariant(1e8)
        )
        return node if is_match else None

    def _match_l2_normalize(self) -> Node | None:
        if not _is_close(np.square(self._probe_output).sum(axis=-1), 1, scale=100):
            return None
        for epsilon in self._subgraph.find_epsilon_candidates():
            node = Node("unit_length", "", (), (), {"epsilon": epsilon})
            if self._is_equivalent(node, [1, epsilon / 100, 1e6]):
                return node
        return None

    def _match_layer_norm(self, is_rms: bool) -> Node | None:
        width = self._probe.shape[-1]
        # Zeros reveal the shift. Alternating signs are far from their mean, so they reveal the scale.
        signs = np.broadcast_to(np.resize([1.0, -1.0], width), self._probe.shape)
        deviations = signs if is_rms else signs - signs.mean()
        variance = 1.0 if is_rms else signs.var()
        for epsilon in self._subgraph.find_epsilon_candidates():
            shifts = self._run_subgraph(signs * 0)
            scales = (self._run_subgraph(signs) - shifts) * np.sqrt(variance + epsilon)
            scales /= deviations
            scale, shift = (array.reshape(-1, width)[0] for array in (scales, shifts))
            node = Node("layer_norm", "", (), (), {"epsilon": epsilon})
            if is_rms:
                node.attrs["rms"] = True
            node.weights = {"scale": scale.astype(np.float32), "shift": shift.astype(np.float32)}
            if self._is_equivalent(node, [1, epsilon**0.5, 1e6], np.abs(scale) + np.abs(shift)):
                return node
        return None


def _match_normalization(rewriter: Rewriter, subgraph: _Subgraph) -> Replacement:
    """Matches a softmax, an L2 normalization, a layer norm or an RMSNorm along the axis that the subgraph reduces."""
    types = rewriter.types
    root = subgraph.nodes[-1]
    input_type, output_type = types[subgraph.source], types[root.output]
    reductions = [node for node in subgraph.nodes if node.op in _REDUCTION_OPS]
    if not 1 <= len(reductions) <= _MAX_REDUCTIONS:
        return None
    if output_type.is_ragged != input_type.is_ragged or output_type.item_size > _MAX_PROBE_ELEMENTS:
        return None
    reduced_length = types[reductions[0].inputs[0]].item_size // types[reductions[0].output].item_size
    if reduced_length <= 1:
        return None
    shape = output_type.item_shape
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] != reduced_length:
            continue
        normalization = _NormalizationMatcher(subgraph, input_type.item_shape, shape, axis).find_match()
        if normalization:
            axes = list(range(len(output_type.shape)))
            axes.append(axes.pop(axis))
            value = rewriter.insert_op("reshape", subgraph.source, shape=output_type.shape)
            value = rewriter.insert_op("transpose", value, axes=axes)
            node = dataclasses.replace(normalization, name=root.name, inputs=(value,), outputs=root.outputs)
            value = rewriter.insert_node(node)
            return rewriter.create_replacement(root, "transpose", value, axes=np.argsort(axes))
    return None


@define_rule("affine", "binary")
def _recognize_float_operator(rewriter: Rewriter, node: Node) -> Replacement:
    """Prefers the largest subgraph. Each known operator uses its input twice, so it has a binary node."""
    for subgraph in reversed(list(_iterate_subgraphs(rewriter, node))):
        ops = {member.op for member in subgraph.nodes}
        is_float32 = rewriter.types[subgraph.source].dtype == "float32"
        if "binary" in ops and ops.isdisjoint(_POSITION_OPS) and is_float32:
            replacement = _match_activation(rewriter, subgraph) or _match_normalization(rewriter, subgraph)
            if replacement:
                return replacement
    return None


@define_rule("cast", "formula")
def _recognize_position_ids(rewriter: Rewriter, node: Node) -> Replacement:
    """Matches RoBERTa's position ids, which count the tokens that are not padding."""
    output_type = rewriter.types[node.output]
    if output_type.shape != (TOKENS,) or "int" not in output_type.dtype:
        return None
    for subgraph in _iterate_subgraphs(rewriter, node):
        comparisons = [
            member for member in subgraph.nodes if member.attrs.get("function") == "equal" and member.weights
        ]
        if rewriter.types[subgraph.source] != TensorType("int32", (TOKENS,)) or len(comparisons) != 1:
            continue
        (key,) = comparisons[0].weights
        padding_id = int(comparisons[0].get_array(key).item())
        token_offsets = np.array([0, 3, 3 + MAX_TOKENS])  # a short row and one of the maximum length
        ids = np.resize([*range(5), padding_id, 70_000], token_offsets[-1]).astype(np.int32)
        positions = Node("positions", "positions", (subgraph.source,), (), {"padding_id": padding_id})
        (expected,) = evaluate_node(positions, [ids], token_offsets)
        if np.array_equal(subgraph.compute_output(ids, token_offsets), expected):
            value = rewriter.insert_node(positions)
            return rewriter.create_replacement(node, "cast", value, dtype=output_type.dtype)
    return None


@define_rule("embedding")
def _remove_id_cast(rewriter: Rewriter, node: Node) -> Replacement:
    """The embedding kernel reads int32 ids directly, so they need no cast to int64."""
    cast = rewriter.get_producer(node.inputs[0], "cast")
    if not cast or rewriter.types[cast.inputs[0]].dtype != "int32":
        return None
    return copy_node(node, (*cast.inputs, *node.inputs[1:]))


RULES = (_recognize_float_operator, _recognize_position_ids, _remove_id_cast)
