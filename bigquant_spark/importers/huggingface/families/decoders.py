"""Qwen3 and Gemma 3, as embedders and classifiers: pre-norm layers with RMSNorm, rotary positions and gates."""

import dataclasses
import math
from typing import Any

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts, Norm
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.model_config import get_class_name
from bigquant_spark.importers.huggingface.rotary import Rotary, get_layer_parameters
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, EmbeddingNames, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import (
    GATE_ACTIVATIONS,
    AttentionPattern,
    LayerNames,
    Transformer,
    read_layer_patterns,
)

_COMMON_KEYS = (
    "attention_bias is_causal layer_types rms_norm_eps rope_parameters rope_scaling rope_theta sliding_window"
)
QWEN3_CONFIG_KEYS = f"{_COMMON_KEYS} max_window_layers use_sliding_window"
# `final_logit_softcapping` applies only to the language-modeling head.
GEMMA3_CONFIG_KEYS = (
    f"{_COMMON_KEYS} final_logit_softcapping hidden_activation query_pre_attn_scalar rope_local_base_freq "
    "sliding_window_pattern use_bidirectional_attention"
)

_QWEN3_LAYER_NAMES = LayerNames(
    layer="layers.{}",
    query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    query_key_norms=("self_attn.q_norm", "self_attn.k_norm"),
    attention_output="self_attn.o_proj",
    attention_norm="input_layernorm",
    up_projection="mlp.up_proj",
    gate_projection="mlp.gate_proj",
    down_projection="mlp.down_proj",
    feed_forward_norm="post_attention_layernorm",
)
_GEMMA3_LAYER_NAMES = dataclasses.replace(
    _QWEN3_LAYER_NAMES,
    feed_forward_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_EMBEDDING_NAMES = EmbeddingNames("embed_tokens", positions=None, norm=None)
_HEAD = ClassifierHead(None, None, "score", pooling="last", has_output_bias=False)


class _Decoder(TextEncoder):
    def add_token_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        return builder.add_linear(hidden_states, "score")


def build_qwen3(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    parameters = config.get_section("rope_scaling") or config.get_section("rope_parameters")
    rotary = Rotary.from_parameters(parameters, config.get("head_dim", 128), config.get("rope_theta", 10_000))
    patterns = {"full_attention": AttentionPattern(rotary, keys_after=0)}
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    if window:
        patterns["sliding_attention"] = AttentionPattern(rotary, window - 1, 0)
    first_sliding_index = config.get("max_window_layers", 28) if window else math.inf
    transformer = _create_transformer(
        config,
        _QWEN3_LAYER_NAMES,
        activation=config.get_choice("hidden_act", GATE_ACTIVATIONS, "silu"),
        norm=Norm(config.get("rms_norm_eps", 1e-6), has_bias=False, is_rms=True),
        patterns=read_layer_patterns(config, patterns, lambda index: index >= first_sliding_index),
    )
    return _build_decoder(checkpoint, transformer)


def build_gemma3(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.setdefault("pad_token_id", 0)
    head_size = config.get("head_dim", 256)
    transformer = _create_transformer(
        config,
        _GEMMA3_LAYER_NAMES,
        activation=config.get_choice("hidden_activation", GATE_ACTIVATIONS, "gelu_pytorch_tanh"),
        norm=Norm(config.get("rms_norm_eps", 1e-6), has_bias=False, is_rms=True, scale_offset=1),
        query_gain=math.sqrt(head_size / config.get("query_pre_attn_scalar", 256)),
        patterns=_read_gemma3_patterns(config, head_size),
    )
    return _build_decoder(checkpoint, transformer, word_scale=math.sqrt(config["hidden_size"]))


def _read_gemma3_patterns(config: Config, head_size: int) -> list[AttentionPattern]:
    global_rotary = Rotary.from_parameters(
        get_layer_parameters(config, "full_attention", is_scaled=True),
        head_size,
        config.get("rope_theta", 1_000_000),
    )
    local_rotary = Rotary.from_parameters(
        get_layer_parameters(config, "sliding_attention", is_scaled=False),
        head_size,
        config.get("rope_local_base_freq", 10_000),
    )
    window = config.get("sliding_window", 4096)
    if config.get("use_bidirectional_attention"):
        full = AttentionPattern(global_rotary)
        sliding = AttentionPattern(local_rotary, window // 2, window // 2)
    else:
        full = AttentionPattern(global_rotary, keys_after=0)
        sliding = AttentionPattern(local_rotary, window - 1, 0)
    period = config.get("sliding_window_pattern", 6)
    patterns = {"full_attention": full, "sliding_attention": sliding}
    return read_layer_patterns(config, patterns, lambda index: (index + 1) % period != 0)


def _create_transformer(config: Config, names: LayerNames, **other_fields: Any) -> Transformer:
    config.require_values(is_causal=not config.get("use_bidirectional_attention"))
    return Transformer(
        names,
        layer_count=config["num_hidden_layers"],
        head_count=config["num_attention_heads"],
        key_value_head_count=config["num_key_value_heads"],
        is_pre_norm=True,
        final_norm="norm",
        is_gated=True,
        has_qkv_bias=config.get("attention_bias", False),
        has_attention_output_bias=config.get("attention_bias", False),
        has_feed_forward_bias=False,
        **other_fields,
    )


def _build_decoder(checkpoint: Checkpoint, transformer: Transformer, word_scale: float = 1) -> ModelParts:
    _validate_head(checkpoint)
    decoder = _Decoder(
        transformer,
        _HEAD,
        has_token_types=False,
        embeddings=_EMBEDDING_NAMES,
        position_count=checkpoint.config["max_position_embeddings"],
        word_scale=word_scale,
    )
    return build_text_model(checkpoint, decoder)


def _validate_head(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    class_name = get_class_name(config)
    if class_name.endswith("ForQuestionAnswering"):
        config.raise_unsupported("architectures")
    if class_name.endswith("ForSequenceClassification"):
        # transformers reads the last token that is not `pad_token_id`, and the graph reads the last token.
        last_id = checkpoint.read_tokenizer().encode_text("a")[-1]
        if last_id == config.get("pad_token_id"):
            raise ModelError(
                f"{config.origin}: pad_token_id = {last_id} is not supported in a sequence classifier, because "
                "the tokenizer ends every text with that token."
            )
