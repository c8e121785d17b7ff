"""Matches what a model applies to Q, K and V that the attention kernel can do itself: rotary position embeddings,
and the repetition of grouped key-value heads. Each tensor is [..., heads, tokens, head size].
"""

import math
from typing import NamedTuple, TypeGuard

import numpy as np
from onnx import TensorProto

from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, transpose_tensor
from bigquant_spark.importers.common.values import Tensor, Value, get_layout_ending_in, pad_shape
from bigquant_spark.importers.onnx.builder import OnnxBuilder, OnnxNode

ROTATION_OP = "Rotation"  # the source node of a RotaryEmbedding operator's result, with separate heads

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


class ScaledTensor(NamedTuple):
    tensor: Value
    scale: float = 1.0


class RotaryEmbedding(NamedTuple):
    """`table` is the weight "rotary" of an attention node, which rotates `source`.

    With `is_interleaved`, a pair is two adjacent channels, and not one channel from each half.
    """

    source: Value
    table: np.ndarray
    is_interleaved: bool = False

    def has_same_angles(self, other: RotaryEmbedding) -> bool:
        return self.is_interleaved == other.is_interleaved and np.array_equal(self.table, other.table)

    def deinterleave_source(self, builder: OnnxBuilder) -> Value:
        """Returns `source` in the kernel's channel order. Permuting both Q and K changes no score."""
        if not self.is_interleaved:
            return self.source
        shape = self.source.shape
        channels = np.arange(shape[-1])
        pairs, rest = np.split(channels, [2 * self.table.shape[-1]])
        weights = {"indices": np.concatenate([pairs[::2], pairs[1::2], rest])}
        axes = get_layout_ending_in(shape, len(shape) - 1)
        return builder.apply_op("take", self.source, axes, weights=weights, axis=-1)


def split_heads(builder: OnnxBuilder, x: Value, head_count: int) -> Value:
    """From [batch, tokens, heads * head size] to [batch, heads, tokens, head size]."""
    by_head = reshape_tensor(x, (*x.shape[:2], head_count, x.shape[2] // head_count))
    return _swap_heads_and_tokens(builder, _record_source(builder, by_head, OnnxNode("Reshape", inputs=[x])))


def merge_heads(builder: OnnxBuilder, x: Value) -> Value:
    """The inverse of `split_heads`."""
    batch_size, head_count, length, head_size = x.shape
    by_head = _swap_heads_and_tokens(builder, x)
    merged = reshape_tensor(by_head, (batch_size, length, head_count * head_size))
    return _record_source(builder, merged, OnnxNode("Reshape", inputs=[by_head]))


def _swap_heads_and_tokens(builder: OnnxBuilder, x: Value) -> Value:
    return _record_source(builder, transpose_tensor(builder, x, _SWAP_HEADS_AND_TOKENS), _create_swap_node(x))


def _create_swap_node(x: Value) -> OnnxNode:
    return OnnxNode("Transpose", inputs=[x], attrs={"perm": _SWAP_HEADS_AND_TOKENS})


def _record_source(builder: OnnxBuilder, x: Value, node: OnnxNode) -> Value:
    """Lets the matchers see a step within one ONNX operator as if it were a node of the file."""
    if isinstance(x, Tensor):
        builder.source_nodes[x] = node
    return x


def swaps_last_axes(node: OnnxNode) -> bool:
    rank = len(node.inputs[0].shape) if node.op == "Transpose" else 0
    return rank > 0 and list(node.attrs.get("perm", ())) == [*range(rank - 2), rank - 1, rank - 2]


def match_scalar_product(node: OnnxNode) -> ScaledTensor | None:
    """Matches a tensor that is multiplied or divided by a scalar."""
    if (product := _match_constant_product(node)) and _is_scalar(product[1]):
        return ScaledTensor(product[0], product[1].item())
    if node.op == "Div" and _is_float_tensor(node.inputs[0]) and _is_scalar(node.inputs[1]):
        divisor = node.inputs[1].item()
        return ScaledTensor(node.inputs[0], 1 / divisor) if divisor else None
    return None


def find_source_node(builder: OnnxBuilder, x: Value) -> OnnxNode | None:
    """Returns the node that produced `x`, skipping float casts and reshapes that preserve the last two axes."""
    node = builder.get_source_node(x)
    while node and node.op in ("Reshape", "Cast") and node.inputs[0].shape[-2:] == x.shape[-2:]:
        if node.inputs[0].dtype != np.float32 or node.attrs.get("to", TensorProto.FLOAT) not in _FLOAT_TYPES:
            return None
        node = builder.get_source_node(node.inputs[0])
    return node


def strip_scaling(builder: OnnxBuilder, x: Value, is_transposed: bool = False) -> ScaledTensor | None:
    """Traces `x` back through products with a scalar, and through transposes of the last two axes.

    Returns None if `x` `is_transposed`, and does not come from such a transpose.
    """
    result = None if is_transposed else ScaledTensor(x)
    scale = 1.0
    while node := find_source_node(builder, x):
        if swaps_last_axes(node):
            x = node.inputs[0]
            is_transposed = not is_transposed
        elif scaled := match_scalar_product(node):
            x = scaled.tensor
            scale *= scaled.scale
        elif result is None and node.op == "Transpose" and node.attrs.get("perm") == [0, 2, 3, 1]:
            # The file merged two transposes. This placeholder for the tensor between them is only matched.
            batch_size, length, head_count, head_size = node.inputs[0].shape
            keys = Tensor("", (batch_size, head_count, length, head_size), x.dtype)
            return ScaledTensor(_record_source(builder, keys, _create_swap_node(node.inputs[0])), scale)
        else:
            break
        if not is_transposed:
            result = ScaledTensor(x, scale)
    return result


def match_repeated_heads(builder: OnnxBuilder, x: Value) -> Value | None:
    """Returns the tensor whose heads `x` repeats, each several times in a row."""
    node = find_source_node(builder, x)
    if not node or node.op != "Expand" or not isinstance(node.inputs[0], Tensor):
        return None
    source = node.inputs[0]
    rank = max(len(source.shape), builder.get_samples(node.inputs[1])[0].size)
    if rank < 3 or source.shape[-2:] != x.shape[-2:]:
        return None
    *outer_shape, group_size = pad_shape(source.shape, rank)[:-2]
    target_shape = pad_shape(tuple(builder.get_samples(node.inputs[1])[0].tolist()), rank)
    if group_size != 1 or math.prod(outer_shape) * target_shape[-3] != math.prod(x.shape[:-2]):
        return None
    unsqueeze = builder.get_source_node(source)
    if unsqueeze and unsqueeze.op == "Unsqueeze" and unsqueeze.inputs[0].shape[-2:] == x.shape[-2:]:
        return unsqueeze.inputs[0]
    return source


def match_rotary_embedding(builder: OnnxBuilder, x: Value, token_axis: int = -2) -> RotaryEmbedding | None:
    """Matches a rotation of all channels or of the first ones. `token_axis` is -3 if the heads follow the tokens."""
    node = find_source_node(builder, x)
    if not node:
        return None
    match node.op:
        case "Add":
            first, second = node.inputs
            return _match_rotation(builder, first, second, token_axis) or _match_rotation(
                builder, second, first, token_axis
            )
        case "Concat":
            return _match_partial_rotation(builder, x, token_axis)
        case "Transpose" if node.attrs.get("perm") == _SWAP_HEADS_AND_TOKENS:
            rotation = match_rotary_embedding(builder, node.inputs[0], -3 if token_axis == -2 else -2)
            if rotation and rotation.source.shape == node.inputs[0].shape:
                return rotation._replace(source=_swap_heads_and_tokens(builder, rotation.source))
        case "Reshape":
            merge = builder.get_source_node(node.inputs[0])
            if merge and merge.op == "Reshape" and merge.inputs[0].shape == x.shape:
                return match_rotary_embedding(builder, merge.inputs[0], token_axis)
    return node.attrs["rotation"] if node.op == ROTATION_OP and token_axis == -2 else None


def _match_partial_rotation(builder: OnnxBuilder, x: Value, token_axis: int) -> RotaryEmbedding | None:
    parts = _match_channel_concat(builder, x)
    rotation = match_rotary_embedding(builder, parts[0], token_axis) if parts else None
    if not (parts and rotation):
        return None
    rotated_size = parts[0].shape[-1]
    source = _match_channel_slice(builder, rotation.source, range(rotated_size))
    rest_source = _match_channel_slice(builder, parts[1], range(rotated_size, x.shape[-1]))
    if source is None or not is_same_tensor(source, rest_source) or source.shape[-1] != x.shape[-1]:
        return None
    return rotation._replace(source=source)


def _match_rotation(
    builder: OnnxBuilder, cosine_term: Value, sine_term: Value, token_axis: int
) -> RotaryEmbedding | None:
    """Matches `source * cos + swapped * sin`, where `swapped` has (-b, a) for each pair of channels (a, b)."""
    cosine_product = _match_constant_product(find_source_node(builder, cosine_term))
    sine_product = _match_constant_product(find_source_node(builder, sine_term))
    if not (cosine_product and sine_product):
        return None
    source, cosines = cosine_product
    swapped, sines = sine_product
    stacked_halves = _match_channel_stack(builder, swapped)
    halves = stacked_halves or _match_channel_concat(builder, swapped)
    negation = find_source_node(builder, halves[0]) if halves else None
    if not (halves and negation and negation.op == "Neg"):
        return None
    channels = range(source.shape[-1])
    if len(channels) % 2 or source.shape[token_axis:] != cosine_term.shape[token_axis:]:
        return None
    pair_count = len(channels) // 2
    firsts, seconds = (
        (channels[::2], channels[1::2]) if stacked_halves else (channels[:pair_count], channels[pair_count:])
    )
    half_sources = (
        _match_channel_slice(builder, negation.inputs[0], seconds),
        _match_channel_slice(builder, halves[1], firsts),
    )
    if not all(is_same_tensor(source, half_source) for half_source in half_sources):
        return None
    tables = []
    for constant in (cosines, sines):
        table = build_position_table(builder, constant, source.shape[token_axis], token_axis)
        if table is None or table.shape[1] != len(channels) or (table[:, firsts] != table[:, seconds]).any():
            return None
        tables.append(table[:, firsts])
    return RotaryEmbedding(source, np.stack(tables, axis=1), is_interleaved=bool(stacked_halves))


def build_position_table(builder: OnnxBuilder, x: Value, length: int, token_axis: int) -> np.ndarray | None:
    """Returns [positions, channels], if `x` depends on those alone: not on the row, the head or the token count."""
    if isinstance(x, Tensor) or len(x.shape) < -token_axis:
        return None
    if not x.shape[token_axis] == math.prod(x.shape[:-1]) == length:
        return None
    samples = [sample.reshape(-1, sample.shape[-1]) for sample in builder.get_samples(x)]
    table = samples[-1]
    return table if all(np.array_equal(sample, table[: len(sample)]) for sample in samples) else None


def _match_channel_stack(builder: OnnxBuilder, x: Value) -> list[Value] | None:
    """Returns the two tensors whose channels alternate in `x`."""
    node = find_source_node(builder, x)
    if not node or node.op != "Reshape" or node.inputs[0].shape != (*x.shape[:-1], x.shape[-1] // 2, 2):
        return None
    halves = []
    for column in _match_channel_concat(builder, node.inputs[0]) or ():
        unsqueeze = builder.get_source_node(column)
        if not unsqueeze or unsqueeze.op != "Unsqueeze" or column.shape != (*unsqueeze.inputs[0].shape, 1):
            return None
        halves.append(unsqueeze.inputs[0])
    return halves or None


def _match_constant_product(node: OnnxNode | None) -> tuple[Tensor, Value] | None:
    """Returns the float32 tensor and the constant that `node` multiplies."""
    if node and node.op == "Mul":
        for tensor, constant in (node.inputs, node.inputs[::-1]):
            if _is_float_tensor(tensor) and not isinstance(constant, Tensor):
                return tensor, constant
    return None


def _match_channel_concat(builder: OnnxBuilder, x: Value) -> list[Value] | None:
    node = find_source_node(builder, x)
    if not node or node.op != "Concat" or len(node.inputs) != 2:
        return None
    return node.inputs if node.attrs["axis"] in (-1, len(node.inputs[0].shape) - 1) else None


def _match_channel_slice(builder: OnnxBuilder, x: Value, channels: range) -> Value | None:
    """Returns the tensor of which `x` is `channels`. The graph's node has the range for both Slice and Split."""
    node = builder.get_source_node(x)
    if not node or node.op not in ("Slice", "Split") or not isinstance(x, Tensor):
        return None
    source = node.inputs[0]
    producer = builder.find_producer(x)
    if x.shape != (*source.shape[:-1], len(channels)) or not producer or producer.op != "slice":
        return None
    *outer_ranges, channel_range = producer.attrs["ranges"]
    is_single_slice = builder.find_producer(source) is builder.find_producer(
        Tensor(producer.inputs[0], source.shape, source.dtype)
    )
    if any(outer_ranges) or not channel_range or not is_single_slice:
        return None
    return source if range(source.shape[-1])[slice(*channel_range)] == channels else None


def is_same_tensor(a: Value, b: Value | None) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and (a.value, a.shape) == (b.value, b.shape)


def _is_float_tensor(x: Value) -> bool:
    return isinstance(x, Tensor) and x.dtype == np.float32


def _is_scalar(constant: Value) -> TypeGuard[np.ndarray]:
    return isinstance(constant, np.ndarray) and constant.size == 1
