"""The vision transformer."""

from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.image_processor import add_processor_input
from bigquant_spark.importers.huggingface.model_config import has_classifier_head
from bigquant_spark.importers.huggingface.patch_embeddings import (
    add_image_tokens,
    add_patch_projection,
    fold_class_token,
    require_image_size,
)
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

_LAYER_NAMES = LayerNames(
    query_key_value=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    attention_norm="layernorm_before",
    feed_forward_norm="layernorm_after",
)


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(num_channels=3)
    is_classifier = has_classifier_head(config, "ForImageClassification", "Model")
    transformer = Transformer.from_config(
        config,
        _LAYER_NAMES,
        is_pre_norm=True,
        final_norm="layernorm",
        has_qkv_bias=config.get("qkv_bias", True),
    )
    builder = CheckpointBuilder(checkpoint.weights)
    pixels, preprocessor = add_processor_input(builder, checkpoint, default_processor="ViT")
    require_image_size(builder, pixels, config)
    patches = add_patch_projection(builder, pixels, "embeddings.patch_embeddings.projection", config)
    position_table = builder.weights["embeddings.position_embeddings"][0]
    constant_terms = fold_class_token(position_table, builder.weights["embeddings.cls_token"])
    x = transformer.add_layers(builder, add_image_tokens(builder, patches, constant_terms))
    class_token = builder.add_global_pool(x, "first")
    if is_classifier:
        return builder.build_classifier(builder.add_linear(class_token, "classifier"), preprocessor, config)
    return builder.build_embedder(class_token, preprocessor)
