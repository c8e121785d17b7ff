"""Control flow, and the errors for unsupported or malformed nodes."""

import re

import numpy as np
import pytest
from support.onnx_oracle import (
    assert_matches_onnx_runtime,
    make_random_rows,
    write_onnx_model,
    write_onnx_nodes,
)

import bigquant_spark as bq

UNSUPPORTED_NODES = """
    a = Relu(x)
    b = own.Secret(a)
    c = NonZero(b)
    d = RandomNormalLike(a)
    e = Relu<slope = 2>(a)
    y = Sum(c, d, e)
"""


def assert_import_matches_onnx_runtime(path, rng):
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))


def test_one_error_lists_every_unsupported_node(tmp_path):
    with pytest.raises(bq.ModelError, match=r"(?s)own.Secret.*NonZero.*RandomNormalLike.*attribute slope=2"):
        bq.import_model(write_onnx_nodes(tmp_path, "float[N, 3] x", UNSUPPORTED_NODES))


def test_outputs_option_ends_the_graph_before_unsupported_nodes(tmp_path):
    model = bq.import_model(write_onnx_nodes(tmp_path, "float[N, 3] x", UNSUPPORTED_NODES), outputs=["a"])
    np.testing.assert_array_equal(model.predict([[1, -2, 3]]), [[1, 0, 3]])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Celu<alpha = -1.0>(x)", "Celu: alpha=-1.0 must be positive"),
        ("Softmax<axis = 4>(x)", "Softmax: shape (1, 4, 2, 2) has no axis 4"),
        ("GlobalLpPool<p = 3>(x)", "GlobalLpPool: p=3 must be 1 or 2"),
        ('DepthToSpace<blocksize = 2, mode = "RCD">(x)', "DepthToSpace: mode='RCD' must be 'DCR' or 'CRD'"),
        ("Gather<axis = 1>(x, seven)", "Gather: index 7 is out of range for an axis of size 4"),
        ('Resize<nearest_mode = "up">(x, , scales)', "Resize: nearest_mode='up' must be one of"),
        ("MaxPool<kernel_shape = [1, 1], strides = [0, 1]>(x)", "strides=[0, 1]"),
    ],
)
def test_error_names_the_node_the_attribute_and_its_value(node, message, tmp_path):
    path = write_onnx_nodes(tmp_path, "float[N, 4, 2, 2] x", f"y = {node}", seven=7, scales=[1, 1, 2.0, 2])
    with pytest.raises(bq.ModelError, match=re.escape(message) + r".*\(at 'y'\)"):
        bq.import_model(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("large = ConstantOfShape(huge); y = Add(x, large)", "constant folding needs .* the limit is"),
        ("y = Expand(x, huge)", "elements; the limit"),
        ("y = MatMul(x, missing)", "'missing' is not computed before"),
        ("y = Mul(x, nan)", "NaN or infinity"),
        ("y = Reshape(x, huge)", "cannot become"),
    ],
)
def test_malformed_or_oversized_graph_is_rejected(nodes, message, tmp_path):
    path = write_onnx_nodes(tmp_path, "float[N, 1] x", nodes, huge=[1 << 20] * 2, nan=np.nan)
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(path)


def test_functions_and_constant_branches_are_inlined(tmp_path, rng):
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        size = Size(x)
        is_wide = Greater(size, two)
        y = If(is_wide) <
            then_branch = a () => (float[N, 3] p) { p = own.Twice(x) },
            else_branch = b () => (float[N, 3] q) { q = Neg(x) }
        >
    }
    <domain: "own", opset_import: ["": 17]>
    Twice (v) => (w) { w = Add(v, v) }"""
    assert_import_matches_onnx_runtime(write_onnx_model(tmp_path, text, two=2), rng)


def test_branches_can_reuse_an_initializer_name(tmp_path, rng):
    def format_if_node(x, y, factor):
        branch = f"b () => (float[] {y}1) <float c = {{{factor}}}> {{ {y}1 = Mul({x}, c) }}"
        return f"{y} = If<then_branch = {branch}, else_branch = {branch}>(condition)"

    nodes = f"{format_if_node('x', 'a', 2.0)}; {format_if_node('a', 'y', 5.0)}"
    assert_import_matches_onnx_runtime(
        write_onnx_nodes(tmp_path, "float[N, 3] x", nodes, condition=True), rng
    )


@pytest.mark.parametrize(("trip_count", "condition"), [("three", ""), ("nine", "start")])
def test_loop_is_unrolled_up_to_its_trip_count_or_condition(trip_count, condition, tmp_path, rng):
    nodes = f"""
        last, history = Loop({trip_count}, {condition}, x) <
            body = b (int64 i, bool keep_going, float[N, 3] state) => (bool next, float[N, 3] new, float[N, 3] old) {{
                next = Less(i, two)
                new = Add(state, x)
                old = Tanh(state)
            }}
        >
        total = ReduceMean<axes = [0], keepdims = 0>(history)
        y = Mul(last, total)
    """
    path = write_onnx_nodes(tmp_path, "float[N, 3] x", nodes, two=2, three=3, nine=9, start=True)
    assert_import_matches_onnx_runtime(path, rng)
