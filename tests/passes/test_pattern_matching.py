import numpy as np
import pytest
from support.graphs import list_node_ops, run_graph
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, make_random_rows, write_onnx_model

import bigquant_spark as bq
from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.passes import optimize_graph
from bigquant_spark.runtime import Batch

CONSTANTS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "root": 2**0.5, "eps": 1e-3,
    "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "near_one": 1.01, "large": 1e4, "tiny": 1e-7,
}  # fmt: skip
VARIANCE = "m = ReduceMean<axes = [-1]>(x); c = Sub(x, m); s = Pow(c, two); v = ReduceMean<axes = [-1]>(s)"
SILU = "a = Sigmoid(x); b = Mul(a, x)"

DECOMPOSITIONS = [
    (["activation"], "a = Div(x, root); b = Erf(a); c = Add(b, one); d = Mul(x, half); y = Mul(d, c)"),
    (
        ["activation"],
        "a = Pow(x, three); b = Mul(a, cubic); c = Add(x, b); d = Mul(slope, c); e = Tanh(d); f = Add(one, e);"
        "g = Mul(x, f); y = Mul(g, half)",
    ),
    (["activation"], f"{SILU}; y = Identity(b)"),
    (["activation"], "a = Add(x, three); b = Clip(a, zero, six); c = Mul(x, b); y = Div(c, six)"),
    (
        ["layer_norm"],
        f"{VARIANCE}; e = Add(v, eps); r = Sqrt(e); n = Div(c, r); g = Mul(n, gain); y = Add(g, bias)",
    ),
    (
        ["layer_norm"],
        f"{VARIANCE}; e = Add(v, eps); r = Sqrt(e); i = Reciprocal(r); g = Mul(i, gain); p = Mul(x, g);"
        "q = Mul(m, g); t = Sub(bias, q); y = Add(p, t)",
    ),
    (
        ["layer_norm"],  # RMSNorm
        "s = Mul(x, x); v = ReduceMean<axes = [-1]>(s); e = Add(v, eps); r = Sqrt(e); n = Div(x, r); y = Mul(n, tiny)",
    ),
    (
        ["softmax"],
        "m = ReduceMax<axes = [-1]>(x); c = Sub(x, m); e = Exp(c); t = ReduceSum(e, last); y = Div(e, t)",
    ),
    (["unit_length"], "n = ReduceL2<axes = [-1]>(x); c = Clip(n, eps); y = Div(x, c)"),
]
NEAR_MISSES = [
    "s = Mul(x, x); v = ReduceMean<axes = [-1]>(s); r = Sqrt(v); e = Add(r, eps); n = Div(x, e); y = Mul(n, tiny)",
    "s = Mul(x, near_one); a = Sigmoid(s); y = Mul(a, x)",
    "a = Sigmoid(x); c = Min(x, large); y = Mul(a, c)",
    f"{VARIANCE}; r = Sqrt(v); e = Add(r, eps); y = Div(c, e)",
    "m = ReduceMean<axes = [-1]>(x); c = Sub(x, m); s = Pow(c, two); v = ReduceMean<axes = [1]>(s);"
    "e = Add(v, eps); r = Sqrt(e); y = Div(c, r)",
]


def import_and_list_ops(steps, directory, rng):
    text = "g (float[N, 5, 5] x) => (float[N, 5, 5] y) {" + steps.replace(";", "\n") + "}"
    path = write_onnx_model(
        directory, text, **CONSTANTS, last=[-1], gain=rng.normal(size=5), bias=rng.normal(size=5)
    )
    model = bq.import_model(path)
    for scale in 0.01, 3, 1e4:
        assert_matches_onnx_runtime(model, path, {"x": make_random_rows(model, 3, rng)["x"] * scale})
    return list_ops(model)


@pytest.mark.parametrize(("expected", "steps"), DECOMPOSITIONS)
def test_decomposition_is_recognized(expected, steps, tmp_path, rng):
    assert import_and_list_ops(steps, tmp_path, rng) == expected


@pytest.mark.parametrize(
    ("steps", "offset", "is_recognized"),
    [
        ("c = Min(x, high); e = Exp(c); t = ReduceSum(e, last)", 80, False),
        ("e = Exp(x); s = ReduceSum(e, last); t = Add(s, tiny)", -20, False),
        ("e = Exp(x); s = ReduceSum(e, last); t = Max(s, tiny)", -30, False),
        ("e = Identity(x); s = ReduceSum(e, last); t = Add(s, tiny)", 5, False),
        ("e = Exp(x); t = ReduceSum(e, last)", -30, True),
    ],
)
def test_softmax_is_recognized_only_without_clip_or_epsilon(steps, offset, is_recognized, tmp_path, rng):
    text = "g (float[N, 6] x) => (float[N, 6] y) {" + steps.replace(";", "\n") + "\ny = Div(e, t)}"
    path = write_onnx_model(tmp_path, text, high=80.0, tiny=1e-7, last=[-1])
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, {"x": make_random_rows(model, 3, rng)["x"] + offset})
    assert (list_ops(model) == ["softmax"]) == is_recognized


@pytest.mark.parametrize("steps", NEAR_MISSES)
def test_near_miss_is_not_rewritten(steps, tmp_path, rng):
    assert "binary" in import_and_list_ops(steps, tmp_path, rng)


def test_roberta_position_ids_are_recognized():
    builder = GraphBuilder()
    ids = builder.add_input("ids", "int32", (TOKENS,))
    is_padding = builder.add_node("formula", ids, weights={"1": np.int32(1)}, function="equal")
    mask = builder.add_node(
        "cast", builder.add_node("formula", is_padding, function="logical_not"), dtype="int32"
    )
    counts = builder.add_node("running_sum", mask, over_tokens=True)
    masked = builder.add_node(
        "cast", builder.add_node("formula", counts, mask, function="multiply"), dtype="int64"
    )
    positions = builder.add_node("formula", masked, weights={"1": np.int64(1)}, function="add")
    y = builder.add_node("embedding", positions, weights={"weight": np.arange(8.0)[:, None]})
    graph = optimize_graph(builder.build_graph({"y": y}, max_tokens=4))
    assert list_node_ops(graph) == ["positions", "embedding"]
    batch = Batch({"ids": np.int32([7, 1, 9, 5, 6])}, np.array([0, 3, 5]))
    assert run_graph(graph, batch).ravel().tolist() == [2, 1, 3, 2, 3]
