"""The attention and embedding operators that ONNX Runtime's transformer optimizer writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary, cast_tensor
from bigquant_spark.importers.common.tensor_ops.linear import apply_linear
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, transpose_matrices
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    require_constant,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.attention import KeyWindow, apply_self_attention
from bigquant_spark.importers.onnx.operators.attention_inputs import merge_heads, split_heads
from bigquant_spark.importers.onnx.operators.indexing import look_up_rows, split_axis
from bigquant_spark.importers.onnx.operators.matmul import convert_matmul
from bigquant_spark.importers.onnx.operators.normalization import apply_softmax, convert_layer_norm
from bigquant_spark.importers.onnx.operators.quantized import convert_dequantize
from bigquant_spark.importers.onnx.operators.rotary import apply_rotary_embedding
from bigquant_spark.importers.onnx.registry import register_converter

_CAUSAL = KeyWindow(keys_after=0)
_DEFAULT_MASK_BIAS = -10000.0


def _reject_inputs(**inputs: Value | None) -> None:
    """An empty tensor, such as a key-value cache of length 0, counts as omitted."""
    if names := [name for name, x in inputs.items() if x is not None and 0 not in x.shape]:
        raise UnsupportedError(f"its optional inputs {names} are not supported")


def _reject_attributes(**attrs: float) -> None:
    if enabled := [f"{name}={value}" for name, value in attrs.items() if value]:
        raise UnsupportedError(f"{', '.join(enabled)} must be 0")


def _convert_key_mask(
    builder: OnnxBuilder, mask: Value | None, keys: Value, mask_bias: float
) -> Value | None:
    """Converts any of ONNX Runtime's forms of a padding mask to a bias that broadcasts to the scores."""
    if mask is None:
        return None
    batch_size, _, key_count, _ = keys.shape
    if mask.shape in ((batch_size,), (2 * batch_size,)):  # each sequence's end, and then its start
        positions = builder.enumerate_positions(key_count)
        bounds = builder.insert_axis(mask, 1)
        ends, *starts = (
            [bounds] if mask.shape == (batch_size,) else split_axis(builder, bounds, 0, [batch_size] * 2)
        )
        is_visible = builder.apply_function("less", positions, ends)
        for start in starts:
            is_after_start = builder.apply_function("greater_equal", positions, start)
            is_visible = builder.apply_function("logical_and", is_visible, is_after_start)
    elif len(mask.shape) in (2, 3):
        is_visible = builder.apply_function("greater", mask, np.zeros((), mask.dtype))
    else:
        raise UnsupportedError(f"its mask of shape {format_shape(mask.shape)} is not supported")
    while len(is_visible.shape) < 4:
        is_visible = builder.insert_axis(is_visible, 1)
    return builder.apply_function(
        "where", is_visible, np.zeros((), np.float32), np.array(mask_bias, np.float32)
    )


def _apply_attention(
    builder: OnnxBuilder,
    operands: Sequence[Value],
    scale: float,
    biases: Sequence[Value | None],
    window: KeyWindow,
) -> Value:
    """Takes Q, K and V of shape [batch, heads, tokens, head size], and returns the result with merged heads.

    With a static length, what the kernel cannot take, such as a computed mask, becomes separate layers.
    """
    queries, keys, values = operands
    scale = scale or queries.shape[-1] ** -0.5
    addends = [bias for bias in biases if bias is not None]
    try:
        return merge_heads(builder, apply_self_attention(builder, operands, scale, addends, window))
    except UnsupportedError:
        length = keys.shape[2]
        if TOKENS in (queries.shape[2], length) or (window != KeyWindow() and queries.shape[2] != length):
            raise
    if window != KeyWindow():
        addends.append(window.build_bias(length))
    scores = apply_affine(builder, convert_matmul(builder, queries, transpose_matrices(builder, keys)), scale)
    for addend in addends:
        scores = apply_binary(builder, "add", scores, addend)
    return merge_heads(builder, convert_matmul(builder, apply_softmax(builder, scores, -1), values))


@register_converter("com.microsoft.Attention")
def convert_projected_attention(
    builder: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _DEFAULT_MASK_BIAS,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> Value:
    _reject_inputs(past=past, past_sequence_length=past_sequence_length)
    _reject_attributes(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = apply_linear(builder, x, 2, require_constant(weight).T, bias)
    parts = split_axis(builder, projected, 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    operands = [split_heads(builder, part, num_heads) for part in parts]
    biases = [_convert_key_mask(builder, mask_index, operands[1], mask_filter_value), attention_bias]
    return _apply_attention(builder, operands, scale, biases, _CAUSAL if unidirectional else KeyWindow())


@register_converter("com.microsoft.QAttention")
def convert_quantized_attention(
    builder: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _DEFAULT_MASK_BIAS,
) -> Value:
    return convert_projected_attention(
        builder,
        convert_dequantize(builder, x, input_scale, input_zero_point),
        convert_dequantize(builder, weight, weight_scale, weight_zero_point),
        bias,
        mask_index,
        past,
        **builder.node.attrs,
    )


@register_converter("com.microsoft.MultiHeadAttention")
def convert_multi_head_attention(
    builder: OnnxBuilder,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    *caches: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _DEFAULT_MASK_BIAS,
) -> Value:
    names = ("past_key", "past_value", "past_sequence_length", "cache_indirection")
    _reject_inputs(**dict(zip(names, caches, strict=False)))
    if keys is None or values is None:
        raise UnsupportedError("its queries, keys and values must be separate inputs")
    operands = [queries, keys, values]
    if bias is not None:
        if len(keys.shape) != 3:
            raise UnsupportedError(f"it has a bias, and keys of shape {format_shape(keys.shape)}")
        shifts = split_axis(builder, require_constant(bias), 0, [x.shape[-1] for x in operands])
        operands = [apply_binary(builder, "add", x, shift) for x, shift in zip(operands, shifts, strict=True)]
    operands = [split_heads(builder, x, num_heads) if len(x.shape) == 3 else x for x in operands]
    biases = [_convert_key_mask(builder, key_padding_mask, operands[1], mask_filter_value), attention_bias]
    return _apply_attention(builder, operands, scale, biases, _CAUSAL if unidirectional else KeyWindow())


@register_converter("com.microsoft.GroupQueryAttention")
def convert_group_query_attention(
    builder: OnnxBuilder,
    queries: Value,
    keys: Value | None,
    values: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Any = None,
    sin_cache: Any = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    *other_inputs: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
) -> Value:
    names = ("head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    _reject_inputs(past_key=past_key, past_value=past_value, **dict(zip(names, other_inputs, strict=False)))
    _reject_attributes(softcap=softcap, smooth_softmax=max(smooth_softmax, 0))
    positions = builder.enumerate_positions(queries.shape[1])
    for last_index, total, sample in zip(
        *map(builder.get_samples, (seqlens_k, total_sequence_length, positions)), strict=True
    ):
        if (last_index != sample.size - 1).any() or total.item() != sample.size:
            raise UnsupportedError(f"seqlens_k={last_index.tolist()} does not cover its {sample.size} tokens")

    head_counts = (num_heads, kv_num_heads, kv_num_heads)
    if keys is None or values is None:
        head_size = queries.shape[2] // sum(head_counts)
        queries, keys, values = split_axis(builder, queries, 2, [count * head_size for count in head_counts])
    operands = [
        split_heads(builder, x, count) for x, count in zip((queries, keys, values), head_counts, strict=True)
    ]
    if do_rotary:
        ids = positions if position_ids is None else position_ids
        cosines, sines = (look_up_rows(builder, cache, ids) for cache in (cos_cache, sin_cache))
        operands[:2] = (
            apply_rotary_embedding(builder, x, cosines, sines, bool(rotary_interleaved)) for x in operands[:2]
        )
    window = KeyWindow(local_window_size - 1 if local_window_size > 0 else None, 0 if causal else None)
    return _apply_attention(builder, operands, scale, [attention_bias], window)


@register_converter("com.microsoft.EmbedLayerNormalization")
def convert_embed_layer_norm(
    builder: OnnxBuilder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    batch_size, length = input_ids.shape
    if position_ids is None:
        position_ids = builder.enumerate_positions(length)
    total = look_up_rows(builder, word_embedding, input_ids)
    addends = [look_up_rows(builder, position_embedding, position_ids)]
    if segment_embedding is not None and segment_ids is not None:
        addends.append(look_up_rows(builder, segment_embedding, segment_ids))
    if not any(isinstance(addend, Tensor) for addend in addends):  # they become one table
        addends = [builder.map_constants(lambda *samples: sum(samples), *addends)]
    for addend in addends:
        total = apply_binary(builder, "add", total, addend)
    normalized, *_ = convert_layer_norm(builder, total, gamma, beta, epsilon=epsilon)

    token_counts: Value = np.zeros(batch_size, np.int32)
    if isinstance(mask, Tensor):
        is_token = cast_tensor(
            builder, builder.apply_function("equal", mask, np.ones((), mask.dtype)), np.float32
        )
        counts = cast_tensor(builder, reduce_axes(builder, "sum", is_token, [1]), np.int32)
        token_counts = reshape_tensor(counts, (batch_size,))
    elif mask is not None:
        token_counts = builder.map_constants(lambda sample: (sample == 1).sum(axis=1, dtype=np.int32), mask)
    return normalized, token_counts, total


@register_converter("com.microsoft.QEmbedLayerNormalization")
def convert_quantized_embed_layer_norm(
    builder: OnnxBuilder,
    input_ids: Value,
    segment_ids: Value | None,
    *inputs: Any,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """`inputs` are the five weights of EmbedLayerNormalization, its mask, five scales and five zero points."""
    weights: list[Any] = [
        None if weight is None else convert_dequantize(builder, weight, scale, zero_point)
        for weight, scale, zero_point in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    weights_and_mask = [*weights, inputs[5]]
    return convert_embed_layer_norm(builder, input_ids, segment_ids, *weights_and_mask, epsilon=epsilon)
