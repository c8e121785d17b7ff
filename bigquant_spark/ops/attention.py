"""Multi-head self-attention within each row."""

import math
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import MIN_INT8_TOKENS, Node, TensorType
from bigquant_spark.native import MAX_DEPTH, Precision
from bigquant_spark.native.steps import Extent, KernelParams, Pointer, Step
from bigquant_spark.ops.attention_positions import (
    POSITION_KEYS,
    POSITION_QUERIES,
    PositionTable,
    build_position_table,
    compute_position_scores,
    validate_position_weights,
)
from bigquant_spark.ops.base import REQUIRED, Operator, register_operator, split_sequences
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.normalization import compute_softmax
from bigquant_spark.ops.validation import require_condition, require_floats, require_integer, require_weight

_WORKSPACE_PER_KEY = 128  # elements: a panel of scores and a panel of values
_MAX_TOKEN_ATTR = 1 << 24  # the kernel compares token distances in float32
_WINDOW_ATTRS = ("keys_before", "keys_after")


class AttentionBias(KernelParams):
    tables: Pointer = None
    table_count: int = 1
    table_stride: int = 0
    key_stride: int = 0
    origin: int = 0


class AttentionStep(Step):
    kernel = "attention"
    source: Pointer
    target: Pointer
    bias: AttentionBias
    position_keys: PositionTable
    position_queries: PositionTable
    rotary: Pointer
    rotary_pair_count: int
    head_count: int
    key_value_head_count: int
    head_size: int
    sequence_length: int
    max_sequence_length: int
    keys_before: int
    keys_after: int
    min_int8_tokens: int
    first_token_only: bool

    def get_precision(self) -> Precision:
        return "int8" if self.max_sequence_length >= self.min_int8_tokens else "float32"


@register_operator("attention")
class Attention(Operator):
    """softmax(Q K' / sqrt(head size) + bias) V, from packed Q, K and V [tokens, packed width] to [tokens, width].

    An input [windows, tokens, packed width] has independent sequences, such as the windows of an image. With
    `first_only`, the output is that of the first token alone: [width].

    Optional attributes:
        key_value_heads: The heads of K and V, each shared by consecutive heads of Q. By default, `heads`.
        keys_before: A query attends to at most this many earlier tokens.
        keys_after: Likewise for later tokens. 0 is a causal mask.
        min_int8_tokens: A sequence of at least this many tokens has 8-bit products.

    Optional weights:
        relative_bias: [heads, 2 * max_distance + 1], indexed by key position minus query position plus
            max_distance. Greater distances are clamped.
        score_bias: [1, heads or windows * heads, queries, keys], in place of `relative_bias`, for a fixed length.
        rotary: [positions, 2, pairs], the cosines and sines of the angles by which channel i of each head of Q
            and K is rotated with channel i + pairs.
        position_keys: [heads, entries, head size]. Each query times one entry is added to Q K'.
        position_queries: Likewise, for each key.
        position_indices: int32[2 * max_distance + 1], the entry of both, indexed like `relative_bias`.
    """

    attrs: ClassVar[dict[str, Any]] = {"heads": REQUIRED, "first_only": False}
    optional_attrs = frozenset({"key_value_heads", *_WINDOW_ATTRS, MIN_INT8_TOKENS})

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_integer(node, "heads", 1, x.item_size)
        for key in sorted(self.optional_attrs & node.attrs.keys()):
            require_integer(node, key, 0 if key in _WINDOW_ATTRS else 1, _MAX_TOKEN_ATTR)
        head_count, key_value_head_count = _get_head_counts(node)
        require_condition(
            head_count % key_value_head_count == 0,
            node,
            f"key_value_heads={key_value_head_count} must divide heads={head_count}",
        )
        packed_heads = head_count + 2 * key_value_head_count
        has_windows = len(x.shape) == 3 and not x.is_ragged and not node.attrs["first_only"]
        require_condition(
            (len(x.shape) == 2 or has_windows) and x.shape[-1] % packed_heads == 0,
            node,
            f"with heads={head_count}, the input must be [tokens, a multiple of {packed_heads}], not {x}",
        )
        head_size = get_head_size(node, x)
        require_condition(
            MIN_INT8_TOKENS not in node.attrs or head_size <= MAX_DEPTH,
            node,
            f"with {MIN_INT8_TOKENS}, the head size must be at most {MAX_DEPTH}, not {head_size}",
        )
        _validate_weights(node, x)
        validate_position_weights(node, head_size)
        width = head_count * head_size
        return TensorType("float32", (width,) if node.attrs["first_only"] else (*x.shape[:-1], width))

    def estimate_workspace(self, node: Node, input_type: TensorType) -> int:
        return 0 if input_type.is_ragged else _WORKSPACE_PER_KEY * input_type.shape[-2]

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        rows = [_compute_attention(node, row) for row in split_sequences(x, token_offsets)]
        if node.attrs["first_only"]:
            return np.stack([row[:1].sum(axis=0) for row in rows])  # zeros for a row with no tokens
        return np.concatenate(rows).reshape(*x.shape[:-1], rows[0].shape[-1])

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        head_count, key_value_head_count = _get_head_counts(node)
        max_length = plan.max_tokens if x.is_ragged else x.shape[-2]
        rotary = _get_rotary_table(node, max_length) if "rotary" in node.weights else None
        plan.emit_step(
            AttentionStep(
                extent=Extent(math.prod(x.shape[:-2]) * head_count),
                source=plan.read_floats(node.inputs[0]),
                target=plan.allocate_buffer(node.output),
                bias=_build_bias(node, plan, max_length),
                position_keys=build_position_table(node, POSITION_KEYS, plan, max_length),
                position_queries=build_position_table(node, POSITION_QUERIES, plan, max_length),
                rotary=None if rotary is None else plan.add_constant(rotary),
                rotary_pair_count=0 if rotary is None else rotary.shape[-1],
                head_count=head_count,
                key_value_head_count=key_value_head_count,
                head_size=get_head_size(node, x),
                sequence_length=0 if x.is_ragged else max_length,
                max_sequence_length=max_length,
                keys_before=node.attrs.get("keys_before", max_length),
                keys_after=node.attrs.get("keys_after", max_length),
                min_int8_tokens=node.attrs.get(MIN_INT8_TOKENS, max_length + 1),
                first_token_only=node.attrs["first_only"],
            )
        )


def get_head_size(node: Node, input_type: TensorType) -> int:
    """The channels of each head of an attention `node` whose input has `input_type`."""
    head_count, key_value_head_count = _get_head_counts(node)
    return input_type.shape[-1] // (head_count + 2 * key_value_head_count)


def _get_head_counts(node: Node) -> tuple[int, int]:
    return node.attrs["heads"], node.attrs.get("key_value_heads", node.attrs["heads"])


def _validate_weights(node: Node, x: TensorType) -> None:
    head_count = node.attrs["heads"]
    if "relative_bias" in node.weights:
        odd_length = node.weights["relative_bias"].shape[-1] | 1
        require_weight(node, "relative_bias", (head_count, odd_length))
    if "score_bias" in node.weights:
        require_condition(
            not x.is_ragged and "relative_bias" not in node.weights,
            node,
            f"weight 'score_bias' needs a fixed length and no 'relative_bias', but the input is {x}",
        )
        table_count = node.weights["score_bias"].shape[0]
        if table_count not in (1, head_count):
            table_count = math.prod(x.shape[:-2]) * head_count
        require_weight(node, "score_bias", (table_count, x.shape[-2], x.shape[-2]))
    if "rotary" in node.weights:
        shape = node.weights["rotary"].shape
        require_weight(node, "rotary", (shape[0], 2, shape[-1]))
        max_pairs = get_head_size(node, x) // 2
        require_condition(
            1 <= shape[-1] <= max_pairs,
            node,
            f"weight 'rotary' must have 1 to {max_pairs} pairs, not {shape[-1]}",
        )


def _get_rotary_table(node: Node, token_count: int) -> np.ndarray:
    table = node.get_array("rotary")
    require_condition(
        len(table) >= token_count,
        node,
        f"weight 'rotary' must have at least {token_count} positions, not {len(table)}",
    )
    return table[:token_count]


def _build_bias(node: Node, plan: Lowering, max_length: int) -> AttentionBias:
    """The kernel's vector lanes are queries, so consecutive entries are for consecutive queries."""
    if "relative_bias" in node.weights:
        tables = _gather_relative_bias(node, np.arange(max_length - 1, -max_length, -1))
        key_stride = -1
        origin = max_length - 1
    elif "score_bias" in node.weights:
        tables = node.get_array("score_bias").transpose(0, 2, 1)
        key_stride = max_length
        origin = 0
    else:
        return AttentionBias()
    return AttentionBias(
        tables=plan.add_constant(np.ascontiguousarray(tables)),
        table_count=len(tables),
        table_stride=tables[0].size,
        key_stride=key_stride,
        origin=origin,
    )


def _compute_attention(node: Node, row: np.ndarray) -> np.ndarray:
    """`row` is [tokens, packed width] or [windows, tokens, packed width]."""
    head_count, key_value_head_count = _get_head_counts(node)
    *window_shape, token_count, packed_width = row.shape
    head_size = packed_width // (head_count + 2 * key_value_head_count)
    if not token_count:
        return np.empty((0, head_count * head_size), row.dtype)
    heads = row.reshape(*row.shape[:-1], -1, head_size).swapaxes(-2, -3)
    queries, keys, values = np.split(heads, [head_count, head_count + key_value_head_count], axis=-3)
    keys, values = (x.repeat(head_count // key_value_head_count, axis=-3) for x in (keys, values))
    if "rotary" in node.weights:
        table = _get_rotary_table(node, token_count)
        queries, keys = (_apply_rotary_embedding(x, table) for x in (queries, keys))
    scores = (
        queries @ keys.swapaxes(-1, -2) + compute_position_scores(node, queries, keys)
    ) * head_size**-0.5
    positions = np.arange(token_count)
    key_minus_query = positions - positions[:, None]
    if "relative_bias" in node.weights:
        scores += _gather_relative_bias(node, key_minus_query)
    if "score_bias" in node.weights:
        bias = node.get_array("score_bias")
        scores += bias if len(bias) in (1, head_count) else bias.reshape(scores.shape)
    if "keys_before" in node.attrs:
        scores[..., key_minus_query < -node.attrs["keys_before"]] = -np.inf
    if "keys_after" in node.attrs:
        scores[..., key_minus_query > node.attrs["keys_after"]] = -np.inf
    return (compute_softmax(scores) @ values).swapaxes(-2, -3).reshape(*window_shape, token_count, -1)


def _apply_rotary_embedding(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    cosines, sines = table.swapaxes(0, 1)
    pair_count = table.shape[-1]
    first, second, rest = np.split(x, [pair_count, 2 * pair_count], axis=-1)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines, rest], axis=-1)


def _gather_relative_bias(node: Node, key_minus_query: np.ndarray) -> np.ndarray:
    table = node.get_array("relative_bias")
    max_distance = table.shape[1] // 2
    return table[:, np.clip(key_minus_query, -max_distance, max_distance) + max_distance]
