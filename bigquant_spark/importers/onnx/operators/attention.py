"""Self-attention, softmax(Q @ K.T * scale + mask) @ V: the Attention operator, and its unfused pattern.

The pattern is matched backward from the product with V. With a dynamic sequence length, the nodes before that
product only pass on a placeholder, because no graph value can have two token axes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary
from bigquant_spark.importers.common.tensor_ops.shapes import (
    reshape_tensor,
    transpose_matrices,
)
from bigquant_spark.importers.common.values import (
    Shape,
    Tensor,
    UnsupportedError,
    Value,
    bind_token_count,
    broadcast_shapes,
    format_shape,
    merge_samples,
    pad_shape,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder, OnnxNode
from bigquant_spark.importers.onnx.operators.attention_inputs import (
    ScaledTensor,
    find_source_node,
    match_repeated_heads,
    match_rotary_embedding,
    merge_heads,
    split_heads,
    strip_scaling,
)
from bigquant_spark.importers.onnx.operators.attention_positions import (
    PositionTerm,
    build_distance_table,
    convert_position_terms,
    match_position_terms,
)
from bigquant_spark.importers.onnx.operators.normalization import get_softmax_axis
from bigquant_spark.importers.onnx.registry import register_converter

_MASKED = -1e9  # a bias that gives a key zero weight in the softmax
_MAX_MASK_BIAS = -1e6  # a mask may be scaled along with the scores
_MAX_SCORE_OPERATIONS = 8  # from Q @ K.T to the softmax
_SCORE_OPS = ("Add", "Cast", "Div", "IsNaN", "Max", "Mul", "Softmax", "Sub", "Transpose", "Where")


class KeyWindow(NamedTuple):
    """The number of earlier and of later keys that a query attends to. None is all of them."""

    keys_before: int | None = None
    keys_after: int | None = None

    def build_bias(self, length: int) -> np.ndarray:
        key_minus_query = np.arange(length) - np.arange(length)[:, None]
        before, after = (length if count is None else count for count in self)
        return np.where((-before <= key_minus_query) & (key_minus_query <= after), 0, _MASKED).astype(
            np.float32
        )


class _Scores:
    """The expression `queries @ transposed_keys * scale + position terms + bias`, within a window.

    Attributes:
        biases: The bias at each sampled length: 0.0, or an array of shape [heads or 1, queries, keys].
            A finite mask is clamped to `_MASKED`, and minus infinity is kept.
        scaled_keys: The keys before they were scaled and transposed, if the model has such a tensor.
    """

    def __init__(
        self,
        queries: Value,
        transposed_keys: Value,
        scaled_keys: ScaledTensor | None,
        lengths: Sequence[int],
        scale: float = 1.0,
    ) -> None:
        self.queries = queries
        self.transposed_keys = transposed_keys
        self.scaled_keys = scaled_keys
        self.scale = scale
        self.biases: list[Any] = [0.0] * len(lengths)
        self.position_terms: list[PositionTerm] = []
        self.window = KeyWindow()
        self._lengths = lengths

    def add_bias(self, shape: Shape, samples: Sequence[np.ndarray]) -> None:
        """Adds a constant that broadcasts to the scores' `shape`, given its value at each sampled length."""
        for index, (length, sample) in enumerate(zip(self._lengths, samples, strict=True)):
            if sample.any():
                is_shared_by_heads = math.prod(sample.shape[:-2]) == 1
                bias_shape = pad_shape(shape[-2:], len(shape)) if is_shared_by_heads else shape
                clamped = np.where(np.isneginf(sample), sample, np.maximum(sample, _MASKED))
                bias = np.broadcast_to(clamped, bind_token_count(bias_shape, length))
                self.biases[index] = self.biases[index] + bias.reshape(-1, *bias.shape[-2:])

    def multiply_by(self, factor: float) -> None:
        self.scale *= factor
        self.biases = [bias * factor for bias in self.biases]
        self.position_terms = [term._replace(scale=term.scale * factor) for term in self.position_terms]

    def replace_infinities(self) -> None:
        self.biases = [np.where(np.isneginf(bias), _MASKED, bias) for bias in self.biases]

    def extract_query_mask(self, shape: Shape) -> Value | None:
        """Returns a factor that is 0 for a query whose scores, of `shape`, are all minus infinity, if any is.

        With a static length, it also clears the biases of those queries, so that the kernel accepts them.
        """
        is_masked = [np.isneginf(np.atleast_3d(bias)).all(axis=-1, keepdims=True) for bias in self.biases]
        if not any(mask.any() for mask in is_masked):
            return None
        if TOKENS not in shape:
            self.biases = [np.where(mask, 0, bias) for mask, bias in zip(is_masked, self.biases, strict=True)]
        samples = []
        for mask, length in zip(is_masked, self._lengths, strict=True):
            *head_shape, query_count, _ = bind_token_count(shape, length)
            factors = np.broadcast_to(~mask, (math.prod(head_shape), query_count, 1))
            samples.append(factors.reshape(*head_shape, query_count, 1).astype(np.float32))
        return merge_samples(samples, tuple(self._lengths))


def defer_score_operation(node: OnnxNode) -> Tensor | None:
    """Returns a placeholder for the output of `node`, if it is an operation on scores with two token axes."""
    inputs = [x for x in node.inputs if x is not None]
    if node.op not in _SCORE_OPS or not any(isinstance(x, Tensor) and not x.value for x in inputs):
        return None
    if node.op == "Transpose":
        (x,) = inputs
        permutation = node.attrs.get("perm", range(len(x.shape))[::-1])
        return Tensor("", tuple(x.shape[axis] for axis in permutation), x.dtype)
    return Tensor("", broadcast_shapes(*(x.shape for x in inputs)), np.dtype(np.float32))


def _match_scores(builder: OnnxBuilder, x: Value, max_depth: int = _MAX_SCORE_OPERATIONS) -> _Scores | None:
    """Matches a matrix product followed by scaling, position terms, constant biases and constant masks."""
    node = find_source_node(builder, x)
    if node is None or max_depth == 0:
        return None
    if node.op == "MatMul":
        queries, transposed_keys = node.inputs
        scaled_keys = strip_scaling(builder, transposed_keys, is_transposed=True)
        return _Scores(queries, transposed_keys, scaled_keys, builder.sampled_lengths)
    tensor_positions = [
        position for position, operand in enumerate(node.inputs) if isinstance(operand, Tensor)
    ]
    constants = [operand for operand in node.inputs if not isinstance(operand, Tensor)]
    if node.op == "Add" and not constants:
        for operand, addend in (node.inputs, node.inputs[::-1]):
            terms = match_position_terms(builder, addend) if operand.shape == addend.shape else None
            if terms and (scores := _match_scores(builder, operand, max_depth - 1)):
                scores.position_terms += terms
                return scores
    if len(tensor_positions) != 1 or not constants:
        return None
    (position,) = tensor_positions
    shape = node.inputs[position].shape
    scores = _match_scores(builder, node.inputs[position], max_depth - 1)
    if scores is None or math.prod(shape) != math.prod(x.shape):
        return None

    samples = builder.get_samples(constants[0])
    last_constant = constants[-1]
    is_scalar = isinstance(last_constant, np.ndarray) and last_constant.size == 1
    scalar = last_constant.item() if is_scalar else math.nan
    match node.op:
        case "Add":
            scores.add_bias(broadcast_shapes(shape, constants[0].shape), samples)
        case "Sub" if position == 0:
            scores.add_bias(broadcast_shapes(shape, constants[0].shape), [-sample for sample in samples])
        case "Mul" if scalar > 0:
            scores.multiply_by(scalar)
        case "Div" if scalar > 0 and position == 0:
            scores.multiply_by(1 / scalar)
        case "Where" if scalar <= _MASKED and position != 0:
            masking_condition = position == 2  # Where(condition, fill, scores)
            masks = [np.where(sample == masking_condition, scalar, 0) for sample in samples]
            scores.add_bias(broadcast_shapes(shape, constants[0].shape), masks)
        case "Max" if scalar <= _MASKED:
            if math.isfinite(scalar):  # it only clamps masked scores
                scores.replace_infinities()
        case _:
            return None
    return scores


def _has_nan_guard(builder: OnnxBuilder, probabilities: Value) -> bool:
    """PyTorch adds Where(IsNaN(p), 0, p) for queries whose keys are all masked."""
    node = find_source_node(builder, probabilities)
    if not node or node.op != "Where":
        return False
    mask, fill, source = node.inputs
    condition = builder.get_source_node(mask)
    is_zero_fill = not isinstance(fill, Tensor) and not any(map(np.any, builder.get_samples(fill)))
    return (
        is_zero_fill and condition is not None and condition.op == "IsNaN" and condition.inputs[0] is source
    )


def _match_softmax(builder: OnnxBuilder, probabilities: Value) -> Value | None:
    """Returns the input of the softmax over the last axis that produced `probabilities`."""
    node = find_source_node(builder, probabilities)
    if node and node.op == "Where":
        # Older exports of DeBERTa set the probabilities of padding to 0, and rows have no padding here.
        is_identity = not isinstance(node.inputs[0], Tensor) and not any(
            map(np.any, builder.get_samples(node.inputs[0]))
        )
        if not (is_identity or _has_nan_guard(builder, probabilities)):
            return None
        node = find_source_node(builder, node.inputs[2])
    if not node or node.op != "Softmax":
        return None
    logits = node.inputs[0]
    return logits if get_softmax_axis(node) in (-1, len(logits.shape) - 1) else None


def _convert_biases(biases: list[Any], head_count: int, length: int) -> dict[str, Any]:
    """Returns the attributes and the `weights` of an attention node that adds `biases` to its scores."""
    if not any(np.any(bias) for bias in biases):
        return {"weights": {}}
    table = build_distance_table(biases)
    if table is None:
        if length == TOKENS or (biases[-1] <= _MAX_MASK_BIAS).all(axis=-1).any():
            raise UnsupportedError(
                "its attention mask or bias does not depend on the key-query distance alone"
            )
        return {"weights": {"score_bias": biases[-1]}}

    # A mask of all the keys beyond some distance is a window, outside which the kernel computes nothing.
    arguments: dict[str, Any] = {"weights": {}}
    center = table.shape[1] // 2
    if (table[:, center] > _MAX_MASK_BIAS).all():
        first, last = np.flatnonzero((table > _MAX_MASK_BIAS).any(axis=0))[[0, -1]]
        if first > 0:
            arguments["keys_before"] = int(center - first)
        if last < 2 * center:
            arguments["keys_after"] = int(last - center)
        table[:, :first] = 0
        table[:, last + 1 :] = 0
    if table.any():
        arguments["weights"]["relative_bias"] = np.broadcast_to(table, (head_count, table.shape[1])).copy()
    return arguments


class _Operands(NamedTuple):
    """The inputs of an attention node, each [..., heads, tokens, head size], and the factor of its scores."""

    queries: Value
    keys: Value
    values: Value
    scale: float
    rotary: np.ndarray | None = None


def _trace_operands(builder: OnnxBuilder, operands: _Operands, scaled_keys: ScaledTensor | None) -> _Operands:
    """Removes repeated heads and a rotary embedding from `operands`, whose keys are `scaled_keys`."""
    if scaled_keys is None:
        return operands
    keys, key_scale = scaled_keys
    key_heads = match_repeated_heads(builder, keys)
    value_heads = match_repeated_heads(builder, operands.values)
    if key_heads and value_heads and math.prod(key_heads.shape[:-2]) == math.prod(value_heads.shape[:-2]):
        keys = key_heads
        operands = _Operands(operands.queries, keys, value_heads, operands.scale * key_scale)
        key_scale = 1.0
    queries, query_scale = strip_scaling(builder, operands.queries) or ScaledTensor(operands.queries)
    query_rotation = match_rotary_embedding(builder, queries)
    key_rotation = match_rotary_embedding(builder, keys)
    if query_rotation and key_rotation and query_rotation.has_same_angles(key_rotation):
        queries, keys = (rotation.deinterleave_source(builder) for rotation in (query_rotation, key_rotation))
        scale = operands.scale * query_scale * key_scale
        return _Operands(queries, keys, operands.values, scale, key_rotation.table)
    return operands


def _remove_scaling(builder: OnnxBuilder, operands: _Operands, scaled_keys: ScaledTensor | None) -> _Operands:
    """Returns the operands whose queries and keys are not scaled, as position terms use them."""
    queries, query_scale = strip_scaling(builder, operands.queries) or ScaledTensor(operands.queries)
    keys, key_scale = scaled_keys or ScaledTensor(operands.keys)
    return _Operands(queries, keys, operands.values, operands.scale * query_scale * key_scale)


def _add_attention(
    builder: OnnxBuilder, scores: _Scores, values: Value, allows_groups: bool = False
) -> Tensor:
    """Adds an `attention` node, whose input is Q, K and V concatenated for each token.

    With `allows_groups`, the number of heads of K and V may be any divisor of that of Q.
    """
    length, head_size = values.shape[-2:]
    queries = scores.queries
    keys = transpose_matrices(builder, builder.materialize_tensor(scores.transposed_keys))
    head_count = math.prod(queries.shape[:-2])
    key_head_count = math.prod(keys.shape[:-2])
    if allows_groups or key_head_count == 1:
        has_matching_heads = key_head_count > 0 and head_count % key_head_count == 0
    else:
        common_shape = broadcast_shapes(queries.shape, keys.shape)
        has_matching_heads = key_head_count == head_count and common_shape in (queries.shape, keys.shape)
    if not (
        has_matching_heads
        and head_count > 0
        and math.prod(values.shape[:-2]) == key_head_count
        and all(x.shape[-2:] == (length, head_size) for x in (queries, keys))
    ):
        shapes = ", ".join(format_shape(x.shape) for x in (queries, keys, values))
        raise UnsupportedError(f"its queries, keys and values have different shapes: {shapes}")
    output_shape = values.shape if key_head_count == head_count else queries.shape
    scores.replace_infinities()
    arguments = _convert_biases(scores.biases, head_count, length)

    for key, count in scores.window._asdict().items():
        if count is not None:
            bias_count = arguments.get(key)
            arguments[key] = count if bias_count is None else min(count, bias_count)

    operands = _Operands(queries, keys, values, scores.scale)
    if scores.position_terms:
        operands = _remove_scaling(builder, operands, scores.scaled_keys)
        arguments["weights"] |= convert_position_terms(
            builder, scores.position_terms, operands.queries, operands.keys, operands.scale
        )
    else:
        operands = _trace_operands(builder, operands, scores.scaled_keys)
    queries, keys, values, scale, arguments["weights"]["rotary"] = operands
    extra_scale = scale * math.sqrt(head_size)  # the operator divides by sqrt(head_size)
    if not math.isclose(extra_scale, 1, rel_tol=1e-6):
        queries = apply_affine(builder, queries, extra_scale)
    is_grouped = math.prod(keys.shape[:-2]) != head_count
    if is_grouped:
        arguments["key_value_heads"] = math.prod(keys.shape[:-2])

    # Image windows can stay a leading axis, which saves transposing them past the tokens.
    has_windows = len(output_shape) > 3 and math.prod(output_shape[:-3]) > 1 and not is_grouped
    if has_windows and "score_bias" in arguments["weights"]:
        window_shape: Shape = (math.prod(output_shape[:-3]),)
        head_count = output_shape[-3]
        axes: Shape = (0, 2, 1, 3)
    else:
        window_shape = ()
        axes = (1, 0, 2)
    token_major = []
    for x in (queries, keys, values):
        heads_per_window = math.prod(x.shape[:-2]) // math.prod(window_shape)
        head_major_shape = (*window_shape, heads_per_window, length, head_size)
        value = builder.to_graph_value(reshape_tensor(builder.materialize_tensor(x), head_major_shape), axes)
        token_major.append(
            builder.reshape_value(value, (*window_shape, length, heads_per_window * head_size))
        )
    qkv = builder.add_node("concat", *token_major, axis=-1, name=f"{builder.source_name}/qkv")
    output = builder.add_node("attention", qkv, heads=head_count, **arguments)
    output = builder.reshape_value(output, (*window_shape, length, head_count, head_size))
    return reshape_tensor(builder.from_graph_value(output, axes, len(axes)), output_shape)


def match_attention(builder: OnnxBuilder, probabilities: Value, values: Value) -> Tensor | None:
    """Converts `probabilities @ values` to one attention node, or returns None if it is not self-attention."""
    logits = _match_softmax(builder, probabilities)
    scores = None if logits is None else _match_scores(builder, logits)
    shape = probabilities.shape
    if scores is None or math.prod(shape[:-2]) <= 0:
        return None
    has_one_value_head = values.shape[:-1] == pad_shape(shape[-2:-1], len(shape) - 1)
    if shape[:-1] != values.shape[:-1] and not has_one_value_head:
        return None
    query_mask = scores.extract_query_mask(shape)
    try:
        if query_mask is not None and not _has_nan_guard(builder, probabilities):
            raise UnsupportedError("all the scores of a query are minus infinity, so its softmax is NaN")
        y = reshape_tensor(_add_attention(builder, scores, values), (*shape[:-1], values.shape[-1]))
        return y if query_mask is None else apply_binary(builder, "mul", y, query_mask)
    except UnsupportedError:
        if TOKENS in shape:  # the unfused nodes exist only for a static length
            raise
        return None


def _create_scores(builder: OnnxBuilder, queries: Value, keys: Value, scale: float) -> _Scores:
    scaled_keys = strip_scaling(builder, keys)
    return _Scores(queries, transpose_matrices(builder, keys), scaled_keys, builder.sampled_lengths, scale)


def apply_self_attention(
    builder: OnnxBuilder, operands: Sequence[Value], scale: float, biases: Sequence[Value], window: KeyWindow
) -> Tensor:
    """Adds one attention node, or raises UnsupportedError.

    Args:
        builder: The graph under construction.
        operands: Q, K and V, each [batch, heads, tokens, head size]. K and V may have fewer heads.
        scale: The factor of Q @ K.T.
        biases: Constants that broadcast to the scores.
        window: The keys that each query attends to.
    """
    queries, keys, values = operands
    if any(isinstance(bias, Tensor) for bias in biases):
        raise UnsupportedError("its mask or bias is computed at run time")
    scores = _create_scores(builder, queries, keys, scale)
    scores.window = window
    for bias in biases:
        scores.add_bias((*queries.shape[:3], keys.shape[2]), builder.get_samples(bias))
    return _add_attention(builder, scores, values, allows_groups=True)


@register_converter("Attention")
def convert_attention(
    builder: OnnxBuilder,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    *caches: Value | None,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Value:
    if softcap:
        raise UnsupportedError(f"softcap={softcap} must be 0")
    if isinstance(mask, Tensor) or any(cache is not None for cache in caches):
        raise UnsupportedError("it has a key-value cache, or an attn_mask that is computed at run time")
    has_merged_heads = len(queries.shape) == 3
    if has_merged_heads:
        queries = split_heads(builder, queries, q_num_heads)
        keys = split_heads(builder, keys, kv_num_heads)
        values = split_heads(builder, values, kv_num_heads)
    lengths = builder.sampled_lengths
    shape = (*queries.shape[:3], keys.shape[2])
    if scale is None:
        scale = queries.shape[3] ** -0.5
    scores = _create_scores(builder, queries, keys, scale)
    if mask is not None:
        samples = builder.get_samples(mask)
        biases = [np.where(sample, 0, _MASKED) if sample.dtype == bool else sample for sample in samples]
        if mask.shape[-1] != shape[-1] or any((bias <= _MASKED).all(axis=-1).any() for bias in biases):
            raise UnsupportedError(
                f"attn_mask of shape {format_shape(mask.shape)} is too short, or masks every key of a query"
            )
        scores.add_bias(shape, biases)
    if is_causal:
        biases = [np.triu(np.full(bind_token_count(shape, length)[2:], _MASKED), 1) for length in lengths]
        scores.add_bias(shape, biases)
    y = _add_attention(builder, scores, values, allows_groups=True)
    return merge_heads(builder, y) if has_merged_heads else y
