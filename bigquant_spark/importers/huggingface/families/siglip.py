"""SigLIP, and the SigLIP 2 models that have a fixed resolution."""

import numpy as np

from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder
from bigquant_spark.importers.huggingface.patch_embeddings import add_image_tokens
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead
from bigquant_spark.importers.huggingface.transformer import AttentionPattern
from bigquant_spark.importers.huggingface.two_towers import TwoTowerModel
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_LAYER_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_POOLING_HEAD = "vision_model.head"


class Siglip(TwoTowerModel):
    """The image tower pools by attention with a learned query. The text tower attends to its padding."""

    image_processor = "Siglip"
    text_defaults = _LAYER_DEFAULTS | {"max_position_embeddings": 64}
    vision_defaults = _LAYER_DEFAULTS | {"image_size": 224, "patch_size": 16}
    text_head = ClassifierHead(None, None, "text_model.head", pooling="last")
    text_pattern = AttentionPattern()
    score_kind = "sigmoid"

    def add_image_states(self, builder: CheckpointBuilder, patches: str) -> str:
        x = add_image_tokens(
            builder, patches, builder.weights["vision_model.embeddings.position_embedding.weight"]
        )
        x = self.vision_transformer.add_layers(builder, x)
        return builder.add_norm(x, "vision_model.post_layernorm", self.vision_transformer.norm)

    def add_image_head(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        self.vision_config.require_values(vision_use_head=True)
        transformer = self.vision_transformer
        name = f"{_POOLING_HEAD}.attention"
        weight = builder.weights[f"{name}.in_proj_weight"].copy()
        bias = builder.weights[f"{name}.in_proj_bias"].copy()
        # The query is a constant, so it becomes the bias of a projection whose weights are zero.
        probe = builder.weights[f"{_POOLING_HEAD}.probe"].reshape(-1)
        bias[: len(probe)] += np.einsum("oi,i->o", weight[: len(probe)], probe, dtype=np.float64)
        weight[: len(probe)] = 0
        x = builder.add_node(
            "linear", hidden_states, name=f"{name}.qkv", weights={"weight": weight, "bias": bias}
        )
        x = builder.add_node("attention", x, name=name, heads=transformer.head_count, first_only=True)
        x = builder.add_linear(x, f"{name}.out_proj")
        normalized = builder.add_norm(x, f"{_POOLING_HEAD}.layernorm", transformer.norm)
        return builder.add_residual(transformer.add_feed_forward(builder, normalized, _POOLING_HEAD), x)

    def create_tokenization(
        self, tokenizer: PretrainedTokenizer, max_length: int, prefix: str
    ) -> Tokenization:
        config = self.checkpoint.directory.read_config("tokenizer_config.json")
        # With an attention mask, transformers would hide the padding, which the model was trained to see.
        if config.get("model_input_names") != ["input_ids"]:
            config.raise_unsupported("model_input_names", [["input_ids"]])
        config.require_values(padding_side="right")
        if tokenizer.padding_id is None:
            config.raise_unsupported("pad_token")
        padded_length = self.text_config["max_position_embeddings"]
        return Tokenization(
            tokenizer.json, max_length, prefix, padded_length=padded_length, padding_id=tokenizer.padding_id
        )
