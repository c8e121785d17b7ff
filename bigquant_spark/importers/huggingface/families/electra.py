"""ELECTRA: BERT whose embeddings may be narrower than its layers."""

from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, EmbeddingNames, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer

_HEAD = ClassifierHead("classifier.dense", "gelu", "classifier.out_proj")


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    has_projection = config.get("embedding_size", 128) != config.get("hidden_size", 256)
    embeddings = EmbeddingNames(projection="embeddings_project" if has_projection else None)
    transformer = Transformer.from_config(config, LayerNames())
    return build_text_model(checkpoint, TextEncoder(transformer, _HEAD, embeddings=embeddings))
