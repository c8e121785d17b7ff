"""NomicBERT: post-norm layers with rotary positions and SwiGLU."""

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families.bert import BERT_HEAD
from bigquant_spark.importers.huggingface.rotary import Rotary
from bigquant_spark.importers.huggingface.text_encoder import EmbeddingNames, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import AttentionPattern, LayerNames, Transformer

# `auto_map` names the original implementation, which is never run. The `fused_*` keys select its GPU kernels.
CONFIG_KEYS = (
    "activation_function attn_pdrop auto_map fused_bias_fc layer_norm_epsilon rope_parameters rope_scaling "
    "rope_theta rotary_emb_base rotary_emb_fraction rotary_scaling_factor scale_attn_weights"
)

# The original implementation's config keys, by the transformers key with the same meaning.
_ORIGINAL_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_LAYER_NAMES = LayerNames(
    layer="encoder.layers.{}",
    query_key_value=("attn.Wqkv",),
    attention_output="attn.out_proj",
    attention_norm="norm1",
    up_projection="mlp.fc11",
    gate_projection="mlp.fc12",
    down_projection="mlp.fc2",
    feed_forward_norm="norm2",
)
_DEFAULT_POSITION_COUNT = 2048


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(activation_function="swiglu", rotary_emb_fraction=1, scale_attn_weights=True)
    config.reject_enabled("parallel_block", "moe_every_n_layers")
    for key, original_key in _ORIGINAL_KEYS.items():
        if original_key in config:
            config.setdefault(key, config[original_key])
    config.setdefault("hidden_act", "silu")
    parameters = config.get_section("rope_scaling") or config.get_section("rope_parameters")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rotary = Rotary.from_parameters(parameters, head_size, config.get("rope_theta", 1000))
    transformer = Transformer.from_config(
        config,
        _LAYER_NAMES,
        is_gated=True,
        has_qkv_bias=False,
        has_attention_output_bias=False,
        has_feed_forward_bias=False,
        patterns=[AttentionPattern(rotary)] * config["num_hidden_layers"],
    )
    encoder = TextEncoder(
        transformer,
        BERT_HEAD,
        embeddings=EmbeddingNames(positions=None, norm="emb_ln"),
        position_count=_count_positions(config, parameters),
    )
    return build_text_model(checkpoint, encoder)


def _count_positions(config: Config, rope_parameters: Config) -> int:
    """Dynamic scaling of the frequencies is not implemented, so such a model is limited to its trained length."""
    trained_count = config.get("max_position_embeddings") or config.get("max_trained_positions")
    rope_type = rope_parameters.get("rope_type", rope_parameters.get("type"))
    if config.get("rotary_scaling_factor") or rope_type == "dynamic":
        return trained_count or _DEFAULT_POSITION_COUNT
    return config.get("n_positions") or trained_count or _DEFAULT_POSITION_COUNT
