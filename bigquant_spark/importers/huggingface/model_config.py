"""Reads config.json, and applies the checks that all model families share."""

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config, KeyFilter
from bigquant_spark.importers.common.pretrained.repository import Repository

_KEY_FILTER = KeyFilter(
    computation_words="act activation alibi attention attn bias causal eps epsilon experts layernorm "
    "multiplier norm normalize pool pooling position positional prenorm quantization residual rmsnorm rope "
    "rotary scale scaling softcap softcapping softmax window",
    known_keys="activation add_pooling_layer do_pooling global_pool hidden_act layer_norm_eps "
    "max_position_embeddings num_attention_heads pool_size position_embedding_type qkv_bias "
    "relative_attention_num_buckets sbert_ce_default_activation_function",
)


def read_model_config(repository: Repository, optional: bool = False) -> Config:
    """Reads config.json. timm writes no `model_type`, so its files get the one that transformers assigns."""
    config = repository.read_config("config.json", optional)
    if "architecture" in config:
        config.setdefault("model_type", "timm_wrapper")
    return config


def get_class_name(config: Config) -> str:
    """Returns the transformers class that saved the model, or "" if the config names none."""
    return (config.get("architectures") or [""])[0]


def reject_adapter(repository: Repository) -> None:
    """Raises ModelError if the directory has a PEFT adapter, which transformers would apply to the weights."""
    if repository.find_file("adapter_config.json"):
        raise ModelError(
            f"{repository.name} has a PEFT adapter (adapter_config.json), which is not supported. Merge it "
            "into the weights with peft's merge_and_unload(), and save the result to a new directory."
        )


def validate_model_config(config: Config, family_keys: str = "") -> None:
    """Raises ModelError for a setting that may change the output, and that the model's family does not implement.

    Args:
        config: The content of config.json, or its section for one tower.
        family_keys: Space-separated keys that the family implements or checks itself.
    """
    config = Config(config.origin, {key: config[key] for key in config if key not in family_keys.split()})
    config.require_values(position_embedding_type="absolute", is_decoder=False, is_causal=False)
    config.reject_enabled(
        "add_cross_attention",
        "auto_map",
        "configuration_files",
        "fusion_config",
        "layer_types",
        "per_layer_config",
        "pruned_heads",
        "quantization_config",
    )
    config.require_values(transformers_weights="model.safetensors")
    _KEY_FILTER.reject_unknown(config)


def has_classifier_head(config: Config, classifier_suffix: str, *headless_suffixes: str) -> bool:
    """Whether the class name in `architectures` ends in `classifier_suffix`.

    Raises:
        ModelError: If the config names a class that ends in none of the suffixes.
    """
    class_names = config.get("architectures")
    if not class_names:
        return False
    suffixes = (classifier_suffix, *headless_suffixes)
    if not class_names[0].endswith(suffixes):
        config.raise_unsupported("architectures", [f"*{suffix}" for suffix in suffixes])
    return class_names[0].endswith(classifier_suffix)
