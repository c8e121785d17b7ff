"""Operators that index along a dynamic token axis, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, write_onnx_nodes

import bigquant_spark as bq

ROWS = [[4], [3, 8, 8, 1, 5], [2, 6, 7, 1, 0, 0], [1, 2, 3, 4, 5, 6, 7, 8] * 2]
PREAMBLE = """
    x = Gather(table, ids); shape = Shape(ids); length = Gather(shape, second); flat = Flatten<axis = 2>(x)
    is_padding = Equal(ids, zero); padding = Cast<to = 6>(is_padding); last = Sub(length, one)
"""
GATHER = "y = Gather(flat, index)"


def write_token_model(directory, rng, nodes):
    constants = {"zero": 0, "one": 1, "second": [1], "origin": [[0]], "vector_shape": [1, 1, 3]}
    constants |= {"right": [0, 2, 0, -2], "left": [0, -1, 0, 0, 1, 0], "longer": [0, 1, 0, 0]}
    constants |= {"table": rng.normal(size=(9, 3)), "w": rng.normal(size=(5, 3, 3)), "b": rng.normal(size=5)}
    return write_onnx_nodes(directory, "int64[batch, T] ids", f"{PREAMBLE}; {nodes}", **constants)


@pytest.mark.parametrize(
    "nodes",
    [
        f"index = ArgMax<axis = -1, keepdims = 0>(ids); {GATHER}",
        f"index = ArgMin<axis = 1, keepdims = 0>(ids); {GATHER}",
        f"s = ReduceMax<axes = [2], keepdims = 0>(x); index = ArgMin<axis = 1, keepdims = 0>(s); {GATHER}",
        f"end = ArgMax<axis = 1, keepdims = 0>(padding); index = Sub(end, one); {GATHER}",
        f"end = ArgMax<axis = 1, keepdims = 0>(padding); i = Sub(end, one); index = Mod(i, length); {GATHER}",
        "n = Not(is_padding); m = Cast<to = 7>(n); c = ReduceSum<keepdims = 0>(m, second); "
        f"index = Sub(c, one); {GATHER}",
        "i = ArgMax<axis = 1>(ids); pair = Concat<axis = -1>(origin, i); y = GatherND(x, pair)",
        "i = ArgMax<axis = 1>(ids); pair = Pad(i, longer); y = GatherND(x, pair)",
        "i = ArgMax<axis = 1>(ids); y = GatherND<batch_dims = 1>(x, i)",
        "i = ArgMax<axis = 1>(ids); e = Expand(i, vector_shape); y = GatherElements<axis = 1>(x, e)",
    ],
)
def test_token_at_a_computed_index_matches(nodes, tmp_path, rng):
    path = write_token_model(tmp_path, rng, nodes)
    model = bq.import_model(path, max_length=16)
    assert "gather_tokens" in list_ops(model)
    assert_matches_onnx_runtime(model, path, {"ids": ROWS})


@pytest.mark.parametrize(
    "nodes",
    [
        "i = Unsqueeze(last, second); pair = Concat<axis = -1>(origin, i); y = GatherND(x, pair)",
        "e = Expand(last, vector_shape); y = GatherElements<axis = 1>(x, e)",
    ],
)
def test_last_token_by_index_becomes_a_pool(nodes, tmp_path, rng):
    path = write_token_model(tmp_path, rng, nodes)
    model = bq.import_model(path, max_length=16)
    assert list_ops(model) == ["embedding", "global_pool"]
    assert_matches_onnx_runtime(model, path, {"ids": ROWS})


def test_index_outside_its_row_is_a_row_error(tmp_path, rng):
    nodes = f"i = ArgMax<axis = 1, keepdims = 0>(ids); index = Add(i, one); {GATHER}"
    model = bq.import_model(write_token_model(tmp_path, rng, nodes), max_length=16)
    assert np.isfinite(model.predict([[8, 1], [8, 1]])).all()
    with pytest.raises(bq.InputError, match=r"[Rr]ow 0"):
        model.predict([[1, 8], [8, 1]])


@pytest.mark.parametrize(
    "nodes",
    [
        "shifted = Pad(ids, right); y = Gather(table, shifted)",
        "y = Pad(x, left)",
        "t = Transpose<perm = [0, 2, 1]>(x); c = Conv<pads = [1, 1]>(t, w, b); y = Transpose<perm = [0, 2, 1]>(c)",
        "t = Transpose<perm = [0, 2, 1]>(x); c = Conv<pads = [2, 0]>(t, w); y = Transpose<perm = [0, 2, 1]>(c)",
    ],
)
def test_shift_and_convolution_along_the_tokens_match(nodes, tmp_path, rng):
    path = write_token_model(tmp_path, rng, nodes)
    assert_matches_onnx_runtime(bq.import_model(path, max_length=16), path, {"ids": ROWS[1:]})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("p = Pad(ids, longer); y = Gather(table, p)", "keep its length"),
        ("t = Transpose<perm = [0, 2, 1]>(x); y = Conv(t, w)", "keep the length"),
        ("i = ArgMax<axis = 1>(x); y = Cast<to = 1>(i)", "several elements for each token"),
        ("y = Gather(flat, ids)", "along the token axis"),
    ],
)
def test_unsupported_token_operation_is_rejected(nodes, message, tmp_path, rng):
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(write_token_model(tmp_path, rng, nodes), max_length=16)
