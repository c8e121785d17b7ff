"""Without calibration rows, an embedder whose error on synthetic rows is too high gets int16 layers."""

import numpy as np
import pytest
from support.checkpoints import create_pooling_module, rewrite_weights, write_bert, write_modules

import bigquant_spark as bq

TEXTS = [
    "The cat sat on the mat.",
    "hello world, 2 queries",
    "A passage about nothing!",
    "Who wrote it, and why?",
]


def add_cancelling_channels(tensors):
    """Two channels of the first feed-forward block nearly cancel, so large weights amplify their rounding errors."""
    up_weight = tensors["encoder.layer.0.intermediate.dense.weight"]
    up_weight[1] = up_weight[0] + up_weight[1] / 50
    tensors["encoder.layer.0.intermediate.dense.bias"][:2] = 1
    down_weight = tensors["encoder.layer.0.output.dense.weight"]
    down_weight[:, :2] = np.outer(np.sign(down_weight[:, 0]), [16, -16])
    return tensors


def compute_mean_cosine(first, second):
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (np.vecdot(first, second) / norms).mean()


@pytest.mark.parametrize("is_sensitive", [False, True])
def test_only_sensitive_layer_moves_to_int16(tmp_path, is_sensitive):
    write_modules(write_bert(tmp_path), create_pooling_module(pooling_mode="cls"))
    if is_sensitive:
        rewrite_weights(tmp_path, add_cancelling_channels)
    float_model = bq.import_model(tmp_path)
    model = bq.quantize(float_model)
    int16_layers = [node.name for node in model.graph.nodes if node.precision == "int16"]
    assert int16_layers == (["encoder.layer.0.output.dense"] if is_sensitive else [])
    assert compute_mean_cosine(model.predict(TEXTS), float_model.predict(TEXTS)) >= 0.998
