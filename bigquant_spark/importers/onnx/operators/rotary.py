"""The RotaryEmbedding operators. They are converted as arithmetic, which is dead if an attention node fuses them."""

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_binary
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors, slice_axis
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, unsqueeze_axes
from bigquant_spark.importers.common.values import Tensor, UnsupportedError, Value, format_shape
from bigquant_spark.importers.onnx.builder import OnnxBuilder, OnnxNode
from bigquant_spark.importers.onnx.operators.attention_inputs import (
    ROTATION_OP,
    RotaryEmbedding,
    build_position_table,
    merge_heads,
    split_heads,
)
from bigquant_spark.importers.onnx.operators.indexing import look_up_rows
from bigquant_spark.importers.onnx.registry import register_converter


def apply_rotary_embedding(
    builder: OnnxBuilder, x: Value, cosines: Value, sines: Value, is_interleaved: bool
) -> Value:
    """Rotates the first channels of [batch, heads, tokens, head size], by angles of shape [batch, tokens, pairs]."""
    pair_count = cosines.shape[-1]
    rotated_size = 2 * pair_count
    if rotated_size > x.shape[-1] or len(cosines.shape) != 3:
        raise ValueError(
            f"cos_cache of shape {format_shape(cosines.shape)} does not match {format_shape(x.shape)}"
        )
    channels = range(rotated_size)
    halves = (
        (channels[::2], channels[1::2]) if is_interleaved else (channels[:pair_count], channels[pair_count:])
    )
    first, second = (slice_axis(builder, x, 3, half) for half in halves)
    cosines, sines = (builder.insert_axis(table, 1) for table in (cosines, sines))

    def multiply(a: Value, b: Value) -> Value:
        return apply_binary(builder, "mul", a, b)

    parts = [
        apply_binary(builder, "sub", multiply(first, cosines), multiply(second, sines)),
        apply_binary(builder, "add", multiply(second, cosines), multiply(first, sines)),
    ]
    if is_interleaved:
        pairs = concat_tensors(builder, *(unsqueeze_axes(builder, part, 4) for part in parts), axis=4)
        parts = [reshape_tensor(pairs, (*x.shape[:3], rotated_size))]
    if rotated_size < x.shape[3]:
        parts.append(slice_axis(builder, x, 3, range(rotated_size, x.shape[3])))
    y = concat_tensors(builder, *parts, axis=3)

    cosine_table, sine_table = (
        build_position_table(builder, table, x.shape[2], -2) for table in (cosines, sines)
    )
    if isinstance(y, Tensor) and cosine_table is not None and sine_table is not None:
        rotation = RotaryEmbedding(x, np.stack([cosine_table, sine_table], axis=1), is_interleaved)
        builder.source_nodes[y] = OnnxNode(ROTATION_OP, inputs=[x], attrs={"rotation": rotation})
    return y


@register_converter("RotaryEmbedding")
def convert_rotary_embedding(
    builder: OnnxBuilder,
    x: Value,
    cosines: Value,
    sines: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if position_ids is not None:
        cosines, sines = (look_up_rows(builder, cache, position_ids) for cache in (cosines, sines))
    has_merged_heads = len(x.shape) == 3
    if has_merged_heads:
        x = split_heads(builder, x, num_heads)
    rotated_size = rotary_embedding_dim or x.shape[-1]
    if 2 * cosines.shape[-1] != rotated_size:
        raise ValueError(
            f"cos_cache has {cosines.shape[-1]} columns, but {rotated_size} channels are rotated"
        )
    y = apply_rotary_embedding(builder, x, cosines, sines, bool(interleaved))
    return merge_heads(builder, y) if has_merged_heads else y


@register_converter("com.microsoft.RotaryEmbedding")
def convert_microsoft_rotary_embedding(
    builder: OnnxBuilder,
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    if is_packed_batching or scale != 1:
        raise UnsupportedError(
            f"is_packed_batching={is_packed_batching} must be 0, and scale={scale} must be 1"
        )
    if len(position_ids.shape) < 2:  # the position of the first token
        position_ids = builder.apply_function("add", builder.enumerate_positions(x.shape[-2]), position_ids)
    return convert_rotary_embedding(
        builder,
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cosines.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
