"""CLIP."""

from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder
from bigquant_spark.importers.huggingface.patch_embeddings import add_image_tokens, fold_class_token
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead
from bigquant_spark.importers.huggingface.transformer import AttentionPattern
from bigquant_spark.importers.huggingface.two_towers import TwoTowerModel
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_LAYER_DEFAULTS = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
# Old files have this wrong `eos_token_id`. transformers then pools at the largest id, which is the real one.
_LEGACY_END_ID = 2


class Clip(TwoTowerModel):
    """The image tower pools its class token, and the causal text tower its end-of-text token."""

    image_processor = "CLIP"
    text_defaults = _LAYER_DEFAULTS | {
        "num_attention_heads": 8,
        "max_position_embeddings": 77,
        "eos_token_id": 49407,
    }
    vision_defaults = _LAYER_DEFAULTS | {"num_attention_heads": 12, "image_size": 224, "patch_size": 32}
    text_head = ClassifierHead(None, None, "text_projection", pooling="last", has_output_bias=False)
    text_pattern = AttentionPattern(keys_after=0)
    score_kind = "logits"

    def add_image_states(self, builder: CheckpointBuilder, patches: str) -> str:
        constant_terms = fold_class_token(
            builder.weights["vision_model.embeddings.position_embedding.weight"],
            builder.weights["vision_model.embeddings.class_embedding"],
        )
        x = add_image_tokens(builder, patches, constant_terms)
        x = builder.add_norm(x, "vision_model.pre_layrnorm", self.vision_transformer.norm)  # sic
        return self.vision_transformer.add_layers(builder, x)

    def add_image_head(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        class_token = builder.add_global_pool(hidden_states, "first")
        x = builder.add_norm(class_token, "vision_model.post_layernorm", self.vision_transformer.norm)
        return builder.add_linear(x, "visual_projection", has_bias=False)

    def create_tokenization(
        self, tokenizer: PretrainedTokenizer, max_length: int, prefix: str
    ) -> Tokenization:
        end_id = tokenizer.encode_text("a")[-1]
        if self.text_config["eos_token_id"] not in (end_id, _LEGACY_END_ID):
            self.text_config.raise_unsupported("eos_token_id", [end_id])
        return Tokenization(tokenizer.json, max_length, prefix)
