"""The options that select a model's inputs, outputs and batch axis."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.onnx_oracle import (
    assert_close,
    assert_matches_onnx_runtime,
    make_random_rows,
    write_onnx_model,
    write_onnx_nodes,
)

import bigquant_spark as bq


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis=axis, keepdims=True)


@pytest.mark.parametrize(
    ("tensor_type", "options", "message"),
    [
        ("float[N, 3, H, W]", {}, "input_shapes="),
        (
            "float[N, 3, H]",
            {"input_shapes": {"x": (4, 5)}},
            r"input_shapes\['x'\] is \(4, 5\), which does not match",
        ),
        (
            "float[N, 3]",
            {"constants": {"z": 1}},
            r"constants names \['z'\], but the model's inputs are \['x'\]",
        ),
        ("float[N, 3]", {"outputs": ["z"]}, r"outputs names \['z'\], which the model does not compute"),
        ("float[N, T]", {"max_length": 2}, "max_length must be .*, not 2"),
        ("float[N, T]", {"prefix": "query: "}, "need a tokenizer"),
    ],
)
def test_import_rejects_options_that_do_not_match_the_model(tensor_type, options, message, tmp_path):
    with pytest.raises(bq.InputError, match=message):
        bq.import_model(write_onnx_nodes(tmp_path, f"{tensor_type} x", "y = Identity(x)"), **options)


def test_graph_that_mixes_rows_scores_each_row_alone(tmp_path, rng):
    nodes = """
        maximum = ReduceMax<keepdims = 0>(x)
        mean = ReduceMean<axes = [0]>(x)
        scaled = Div(x, maximum)
        y = Add(scaled, mean)
    """
    path = write_onnx_nodes(tmp_path, "float[N, 3] x", nodes)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 5, rng))


def test_scalar_input_is_a_column_or_a_constant(tmp_path):
    path = write_onnx_nodes(tmp_path, "float[N, 2] x, float gain", "y = Mul(x, gain)")
    rows = np.ones((2, 2))
    assert bq.import_model(path).predict({"x": rows, "gain": [2, 3]}).tolist() == [[2, 2], [3, 3]]
    assert bq.import_model(path, constants={"gain": 4}).predict(rows).tolist() == [[4, 4], [4, 4]]


def test_named_batch_axis_can_be_the_second_axis(tmp_path, rng):
    text = "g (float[T, batch, 2] x) => (float[T, batch, 2] y) { y = Softmax<axis = 0>(x) }"
    model = bq.import_model(write_onnx_model(tmp_path, text), input_shapes={"x": (4, 2)})
    rows = rng.normal(size=(3, 4, 2))
    assert_close(model.predict(rows), compute_softmax(rows, axis=1))


def test_wrongly_guessed_static_batch_axis_is_detected(tmp_path, rng):
    text = """g (float[2, 4, 6] x) => (float[2, 4, 6] y) {
        a = Transpose<perm = [1, 0, 2]>(x)
        b = Reshape(a, by_head)
        c = Softmax<axis = 0>(b)
        d = Reshape(c, merged)
        y = Transpose<perm = [1, 0, 2]>(d)
    }"""
    path = write_onnx_model(tmp_path, text, by_head=[4, 4, 3], merged=[4, 2, 6])
    rows = rng.normal(size=(3, 2, 4, 6))
    assert_close(bq.import_model(path).predict(rows), compute_softmax(rows, axis=2))
    with pytest.raises(bq.ModelError, match="tied to batches of 2"):
        bq.import_model(path, batch_axis=0)


def test_scoring_an_imported_model_does_not_import_onnx(tmp_path):
    model = bq.import_model(
        write_onnx_nodes(tmp_path, "float[N, 3] x", "y = MatMul(x, w)", w=np.ones((3, 2)))
    )
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).predict([[1, 2, 3]]); print('onnx' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(model)).strip() == b"False"
    )
