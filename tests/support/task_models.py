"""Tiny models with random weights for each task, and rows for them."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from support import checkpoints

import bigquant_spark as bq
from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

LONG_TEXT = "The cat sat on the mat, café 中文 🙂 hello world. " * 12


def write_embedder(directory):
    pooling = checkpoints.create_pooling_module(pooling_mode="mean")
    return checkpoints.write_modules(checkpoints.write_bert(directory), pooling, ("Normalize", {}))


def _import_checkpoint(write_checkpoint, **options):
    with tempfile.TemporaryDirectory() as directory:
        return bq.import_model(write_checkpoint(Path(directory)), **options)


def import_embedder(**options):
    return _import_checkpoint(write_embedder, **options)


def import_classifier(labels=("ant", "bee", "crane"), **options):
    return _import_checkpoint(functools.partial(checkpoints.write_bert, labels=labels), **options)


def import_token_model(architecture, head_name, labels):
    """A BERT whose head, `head_name` in the checkpoint, gives a score for each token and label."""

    def write_checkpoint(directory):
        checkpoints.write_bert(directory, labels, architectures=[architecture])
        checkpoints.rewrite_weights(
            directory,
            lambda tensors: {
                name.replace("classifier", head_name): tensor for name, tensor in tensors.items()
            },
        )
        return directory

    return _import_checkpoint(write_checkpoint)


def build_id_model(tokenizer, max_length, **options):
    """A model whose prediction is its token ids."""
    builder = GraphBuilder()
    graph = builder.build_graph({"ids": builder.add_input("input_ids", "int32", (TOKENS,))}, max_length)
    return bq.FloatModel(graph, Tokenization(tokenizer.to_str(), max_length, **options))


def make_sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    words = ["the", "cat", "sat", "on", "mat", "query", "passage", "hello", "world", "ab", "7", "x"]
    return [" ".join(rng.choice(words, rng.integers(2, 12))) for _ in range(count)]
