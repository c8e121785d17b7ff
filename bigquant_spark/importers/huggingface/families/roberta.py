"""RoBERTa and XLM-R, which differ only in their tokenizers."""

from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

ROBERTA_HEAD = ClassifierHead("classifier.dense", "tanh", "classifier.out_proj")


def build_model(checkpoint: Checkpoint) -> ModelParts:
    transformer = Transformer.from_config(checkpoint.config, LayerNames())
    padding_id = checkpoint.config.get("pad_token_id", 1)
    return build_text_model(checkpoint, TextEncoder(transformer, ROBERTA_HEAD, padding_id))
