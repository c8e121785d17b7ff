"""MPNet: RoBERTa with a T5-style relative position bias, which all layers share."""

import numpy as np

from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families.roberta import ROBERTA_HEAD
from bigquant_spark.importers.huggingface.text_encoder import TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import LayerNames, Transformer
from bigquant_spark.importers.huggingface.weights import Weights

_LAYER_NAMES = LayerNames(
    query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)

# The minimum distance in each of a direction's 16 buckets: 0 to 7, then from 8 in factors of sqrt(2).
_BUCKET_STARTS = np.concatenate([np.arange(8), np.ceil(np.sqrt(64 * 2 ** np.arange(8))).astype(int)])


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(relative_attention_num_buckets=2 * len(_BUCKET_STARTS))
    transformer = Transformer.from_config(config, _LAYER_NAMES, load_relative_bias=_load_relative_bias)
    encoder = TextEncoder(transformer, ROBERTA_HEAD, padding_id=1, has_token_types=False)
    return build_text_model(checkpoint, encoder)


def _load_relative_bias(weights: Weights) -> np.ndarray:
    key_minus_query = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)
    buckets = np.digitize(abs(key_minus_query), _BUCKET_STARTS[1:])
    buckets[key_minus_query > 0] += len(_BUCKET_STARTS)
    return weights["encoder.relative_attention_bias.weight"][buckets].T
