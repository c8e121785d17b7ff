import pytest
from support.onnx_oracle import write_onnx_nodes

import bigquant_spark as bq


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("y = Sigmoid(z)", "probabilities"),
        ("a = LogSoftmax(z); y = Exp(a)", "probabilities"),
        ("a = Softmax(z); n = Neg(z); b = Softmax(n); y = Mean(a, b)", "probabilities"),
        ("a = Sigmoid(z); n = Add(z, two); b = Sigmoid(n); y = Mean(a, b)", "probabilities"),
        ("y = LogSoftmax(z)", "logits"),
        ("y = Clip(z, zero, one)", "logits"),
        ("a = Sigmoid(z); y = Mul(a, two)", "logits"),
        ("a = Sigmoid(z); y = Div(a, two)", "logits"),
        ("a = Sigmoid(z); y = Div(a, z)", "logits"),
        ("a = Sigmoid(z); y = MatMul(a, w)", "logits"),
        ("a = Sigmoid(z); y = Concat<axis = 1>(z, a)", "logits"),
    ],
)
def test_score_kind_is_inferred_from_the_last_layers(head, expected, rng, tmp_path):
    weights = {"w": rng.normal(size=(3, 3)), "zero": 0.0, "one": 1.0, "two": 2.0}
    path = write_onnx_nodes(tmp_path, "float[N, 3] x", f"z = MatMul(x, w); {head}", **weights)
    assert bq.import_model(path).scores == expected
