"""Inputs in which no axis is named as the batch."""

import numpy as np
import pytest
from support.onnx_oracle import assert_close, create_session, write_onnx_nodes

import bigquant_spark as bq

GRU = "states, last = GRU<hidden_size = 4>({}, w, r); y = Squeeze(last, first)"
TIME_MAJOR = GRU.format("x")
BATCH_MAJOR = "t = Transpose<perm = [1, 0, 2]>(x); " + GRU.format("t")


def write_model(directory, rng, inputs, nodes):
    shapes = {"w": (1, 12, 8), "r": (1, 12, 4), "table": (9, 8)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return write_onnx_nodes(directory, inputs, nodes, first=[0], **weights)


@pytest.mark.parametrize(
    ("axes", "nodes", "batch_axis"),
    [
        ("10, N, 8", TIME_MAJOR, 1),
        ("10, ?, 8", TIME_MAJOR, 1),
        ("T, N, 8", TIME_MAJOR, 1),
        ("N, T, 8", BATCH_MAJOR, 0),
        ("10, T, 8", BATCH_MAJOR, 0),
    ],
)
def test_import_finds_the_independent_axis(axes, nodes, batch_axis, tmp_path, rng):
    path = write_model(tmp_path, rng, f"float[{axes}] x", nodes)
    rows = rng.normal(size=(10, 10, 8)).astype(np.float32)
    (expected,) = create_session(path).run(None, {"x": np.moveaxis(rows, 0, batch_axis)})
    assert_close(bq.import_model(path, input_shapes={"x": (10, 8)}).predict(rows), expected)


def test_import_matches_the_batch_axis_of_other_inputs_by_name(tmp_path, rng):
    nodes = TIME_MAJOR.replace("y =", "h =") + "; y = Add(h, z)"
    path = write_model(tmp_path, rng, "float[10, N, 8] x, float[N, 4] z", nodes)
    x, z = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 10, 8), (3, 4)))
    (expected,) = create_session(path).run(None, {"x": x.swapaxes(0, 1), "z": z})
    assert_close(bq.import_model(path, input_shapes={"x": (10, 8)}).predict({"x": x, "z": z}), expected)


@pytest.mark.parametrize(
    ("axes", "input_shapes"),
    [("T, 1, 8", {}), ("T, 4, 8", {}), ("10, 4, 8", {"x": (4, 8)}), ("10, N, 8", {"x": (5, 8)})],
)
def test_import_requires_batch_axis_if_it_is_ambiguous(axes, input_shapes, tmp_path, rng):
    path = write_model(tmp_path, rng, f"float[{axes}] x", TIME_MAJOR)
    with pytest.raises(bq.InputError, match="batch_axis=1"):
        bq.import_model(path, input_shapes=input_shapes)


def test_import_finds_the_batch_axis_of_time_major_token_ids(tmp_path, rng):
    nodes = "e = Gather(table, x); y = ReduceMean<axes = [0], keepdims = 0>(e)"
    path = write_model(tmp_path, rng, "int64[T, N] x", nodes)
    (expected,) = create_session(path).run(None, {"x": np.array([[1], [7], [3]])})
    assert_close(bq.import_model(path, max_length=8).predict([[1, 7, 3]]), expected)


def test_only_dynamic_axis_is_the_batch_even_if_the_model_mixes_it(tmp_path, rng):
    path = write_model(tmp_path, rng, "float[N, 4, 8] x", "m = ReduceMax(x); y = Sub(x, m)")
    rows = rng.normal(size=(3, 4, 8))
    assert_close(bq.import_model(path).predict(rows), rows - rows.max(axis=(1, 2), keepdims=True))
