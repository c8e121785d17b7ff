"""DistilBERT."""

from bigquant_spark.importers.huggingface.builder import ACTIVATIONS, ModelParts, Norm
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

_LAYER_NAMES = LayerNames(
    layer="transformer.layer.{}",
    query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up_projection="ffn.lin1",
    down_projection="ffn.lin2",
    feed_forward_norm="output_layer_norm",
)
_HEAD = ClassifierHead("pre_classifier", "relu", "classifier")


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    transformer = Transformer(
        _LAYER_NAMES,
        # transformers accepts BERT's keys too, and they take precedence.
        layer_count=config.get("num_hidden_layers") or config["n_layers"],
        head_count=config.get("num_attention_heads") or config["n_heads"],
        activation=config.get_choice("activation", ACTIVATIONS, "gelu"),
        norm=Norm(1e-12),
    )
    return build_text_model(checkpoint, TextEncoder(transformer, _HEAD, has_token_types=False))
