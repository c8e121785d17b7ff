"""ModernBERT: pre-norm layers with rotary positions and GeGLU, most of which have a sliding window."""

from dataclasses import dataclass

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import ACTIVATIONS, CheckpointBuilder, ModelParts, Norm
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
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

# transformers ignores `position_embedding_type` here, and published files have several values.
CONFIG_KEYS = (
    "attention_bias classifier_activation classifier_bias classifier_pooling global_attn_every_n_layers "
    "global_rope_theta hidden_activation layer_types local_attention local_rope_theta mlp_bias norm_bias norm_eps "
    "position_embedding_type rope_parameters rope_scaling"
)

_LAYER_NAMES = LayerNames(
    layer="layers.{}",
    query_key_value=("attn.Wqkv",),
    attention_output="attn.Wo",
    attention_norm="attn_norm",
    up_projection="mlp.Wi",
    down_projection="mlp.Wo",
    feed_forward_norm="mlp_norm",
)
_EMBEDDING_NAMES = EmbeddingNames("embeddings.tok_embeddings", positions=None, norm="embeddings.norm")


@dataclass(frozen=True)
class _ModernBertEncoder(TextEncoder):
    """All three heads have a hidden layer with a norm."""

    has_hidden_bias: bool = False

    def add_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        return self.add_token_logits(builder, builder.add_global_pool(hidden_states, self.head.pooling))

    def add_token_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        x = builder.add_linear(hidden_states, "head.dense", self.has_hidden_bias)
        x = builder.add_norm(
            builder.add_activation(x, self.head.activation), "head.norm", self.transformer.norm
        )
        return builder.add_linear(x, self.head.output_layer)

    def add_answer_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        return self.add_token_logits(builder, hidden_states)


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    transformer = Transformer(
        _LAYER_NAMES,
        layer_count=config["num_hidden_layers"],
        head_count=config["num_attention_heads"],
        activation=config.get_choice("hidden_activation", GATE_ACTIVATIONS, "gelu"),
        norm=Norm(config.get("norm_eps", 1e-5), has_bias=config.get("norm_bias", False)),
        is_pre_norm=True,
        has_first_norm=False,
        final_norm="final_norm",
        is_gated=True,
        has_qkv_bias=config.get("attention_bias", False),
        has_attention_output_bias=config.get("attention_bias", False),
        has_feed_forward_bias=config.get("mlp_bias", False),
        patterns=_read_patterns(config),
    )
    head = ClassifierHead(
        "head.dense",
        config.get_choice("classifier_activation", ACTIVATIONS, "gelu"),
        "classifier",
        config.get_choice("classifier_pooling", {"cls": "first", "mean": "mean"}, "cls"),
    )
    encoder = _ModernBertEncoder(
        transformer,
        head,
        has_token_types=False,
        embeddings=_EMBEDDING_NAMES,
        position_count=config.get("max_position_embeddings", 8192),
        has_hidden_bias=config.get("classifier_bias", False),
    )
    return build_text_model(checkpoint, encoder)


def _read_patterns(config: Config) -> list[AttentionPattern]:
    head_size = config["hidden_size"] // config["num_attention_heads"]
    global_theta = config.get("global_rope_theta", 160_000)
    local_theta = config.get("local_rope_theta", 10_000) or global_theta
    patterns = {}
    for layer_type, theta, radius in (
        ("full_attention", global_theta, None),
        ("sliding_attention", local_theta, config.get("local_attention", 128) // 2),
    ):
        rotary = Rotary.from_parameters(
            get_layer_parameters(config, layer_type, is_scaled=True), head_size, theta
        )
        patterns[layer_type] = AttentionPattern(rotary, radius, radius)
    period = config.get("global_attn_every_n_layers", 3)
    return read_layer_patterns(config, patterns, lambda index: index % period != 0)
