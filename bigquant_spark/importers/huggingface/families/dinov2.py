"""DINOv2, with or without registers."""

import dataclasses
import math

import numpy as np

from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.image_processor import add_processor_input
from bigquant_spark.importers.huggingface.model_config import has_classifier_head
from bigquant_spark.importers.huggingface.patch_embeddings import (
    add_image_tokens,
    add_patch_projection,
    fold_class_token,
)
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

# Only the backbone class reads this key.
CONFIG_KEYS = "apply_layernorm"

_LAYER_NAMES = LayerNames(
    query_key_value=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    attention_norm="norm1",
    up_projection="mlp.fc1",
    down_projection="mlp.fc2",
    feed_forward_norm="norm2",
    output_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
_SWIGLU_LAYER_NAMES = dataclasses.replace(
    _LAYER_NAMES, up_projection="mlp.weights_in", down_projection="mlp.weights_out"
)


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(num_channels=3)
    config.setdefault("layer_norm_eps", 1e-6)
    is_classifier = has_classifier_head(config, "ForImageClassification", "Model")
    transformer = Transformer.from_config(
        config,
        _LAYER_NAMES,
        is_pre_norm=True,
        final_norm="layernorm",
        has_qkv_bias=config.get("qkv_bias", True),
    )
    if config.get("use_swiglu_ffn"):
        transformer = dataclasses.replace(
            transformer, names=_SWIGLU_LAYER_NAMES, is_gated=True, activation="silu"
        )
    builder = CheckpointBuilder(checkpoint.weights)
    pixels, preprocessor = add_processor_input(builder, checkpoint, default_processor="Bit")
    patches = add_patch_projection(builder, pixels, "embeddings.patch_embeddings.projection", config)
    height, width, _ = builder.types[patches].shape
    constant_terms = _load_constant_terms(checkpoint, height, width)
    x = transformer.add_layers(builder, add_image_tokens(builder, patches, constant_terms))
    class_token = builder.add_global_pool(x, "first")
    if not is_classifier:
        return builder.build_embedder(class_token, preprocessor)
    patch_range = (len(constant_terms) - height * width, len(constant_terms), 1)
    patch_tokens = builder.add_node("slice", x, name="patch_tokens", ranges=[patch_range, None])
    patch_mean = builder.add_global_pool(patch_tokens, "mean")
    features = builder.add_node("concat", class_token, patch_mean, name="features", axis=-1)
    return builder.build_classifier(builder.add_linear(features, "classifier"), preprocessor, config)


def _load_constant_terms(checkpoint: Checkpoint, height: int, width: int) -> np.ndarray:
    """Returns the class token, any registers, and the position embeddings of `height` x `width` patches."""
    weights = checkpoint.weights
    has_registers = checkpoint.config["model_type"] == "dinov2_with_registers"
    table = fold_class_token(weights["embeddings.position_embeddings"][0], weights["embeddings.cls_token"])
    side = math.isqrt(len(table) - 1)
    grid = table[1:].reshape(side, side, table.shape[1])
    # einsum does not call BLAS, whose sums, and so `content_hash`, would depend on the CPU.
    grid = np.einsum("iy,yxc->ixc", _compute_bicubic_weights(side, height, antialias=has_registers), grid)
    grid = np.einsum("jx,ixc->ijc", _compute_bicubic_weights(side, width, antialias=has_registers), grid)
    registers = [weights["embeddings.register_tokens"][0]] if has_registers else []
    return np.concatenate([table[:1], *registers, grid.reshape(height * width, -1)])


def _compute_bicubic_weights(input_size: int, output_size: int, antialias: bool) -> np.ndarray:
    """Returns the [output_size, input_size] matrix of PyTorch's bicubic `interpolate`, with unaligned corners."""
    scale = input_size / output_size
    centers = (np.arange(output_size)[:, None] + 0.5) * scale - 0.5
    if antialias:  # the kernel widens with the scale, and is normalized at the borders
        weights = _evaluate_cubic_kernel((np.arange(input_size) - centers) / max(scale, 1), slope=-0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.arange(-2, input_size + 2)
    clamped_taps = np.eye(input_size)[np.clip(taps, 0, input_size - 1)]
    return np.einsum("ot,ti->oi", _evaluate_cubic_kernel(taps - centers, slope=-0.75), clamped_taps)


def _evaluate_cubic_kernel(offsets: np.ndarray, slope: float) -> np.ndarray:
    """Keys' kernel, whose derivative at an offset of 1 is `slope`."""
    x = np.abs(offsets)
    inner = ((slope + 2) * x - (slope + 3)) * x * x + 1
    outer = slope * (((x - 5) * x + 8) * x - 4)
    return np.select([x < 1, x < 2], [inner, outer])
