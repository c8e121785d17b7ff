"""BERT."""

from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

BERT_HEAD = ClassifierHead("pooler.dense", "tanh", "classifier")


def build_model(checkpoint: Checkpoint) -> ModelParts:
    transformer = Transformer.from_config(checkpoint.config, LayerNames())
    return build_text_model(checkpoint, TextEncoder(transformer, BERT_HEAD))
