"""Models whose logits for a token depend on that token alone, so that a test can state the expected spans."""

import numpy as np
from support import checkpoints
from support.tiny_tokenizers import build_word_piece_tokenizer

import bigquant_spark as bq
from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

BIO_LABELS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def build_lookup_model(logits_by_token, default_logits, postprocessor, labels=None, max_length=32, **options):
    tokenizer = options.pop("tokenizer", None) or build_word_piece_tokenizer()
    table = np.tile(np.float32(default_logits), (tokenizer.get_vocab_size(), 1))
    for token, logits in logits_by_token.items():
        table[tokenizer.get_vocab()[token]] = logits
    builder = GraphBuilder()
    ids = builder.add_input("input_ids", "int32", (TOKENS,))
    logits = builder.add_node("embedding", ids, weights={"weight": table})
    preprocessor = Tokenization(tokenizer.to_str(), max_length, **options)
    graph = builder.build_graph({"logits": logits}, max_length)
    return bq.FloatModel(graph, preprocessor, labels, postprocessor=postprocessor)


def build_tagger(tags_by_token, labels=BIO_LABELS, postprocessor=None, **options):
    """Every other token has the first of `labels`."""
    logits = 8 * np.eye(len(labels))
    logits_by_token = {token: logits[labels.index(tag)] for token, tag in tags_by_token.items()}
    return build_lookup_model(logits_by_token, logits[0], postprocessor or bq.Entities(), labels, **options)


def write_token_classifier(directory, labels=BIO_LABELS):
    return checkpoints.write_bert(directory, labels, architectures=["BertForTokenClassification"])
