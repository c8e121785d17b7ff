"""Unfused self-attention, against ONNX Runtime."""

import re

import numpy as np
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, make_random_rows, write_onnx_nodes

import bigquant_spark as bq

BEFORE_SCORES = """
    e = Gather(table, x); h = Reshape(e, by_head); q = Transpose<perm = [0, 2, 1, 3]>(h)
    v = Tanh(q); k = Transpose<perm = [0, 1, 3, 2]>(v); s = MatMul(q, k)
    shape = Shape(x); length = Gather(shape, one); keys = Range(zero, length, one); queries = Unsqueeze(keys, last)
    distance = Sub(keys, queries); is_future = Greater(distance, zero); is_visible = Not(is_future)
    bias = Cast<to = 1>(distance)
"""
SOFTMAX = "p = Softmax<axis = -1>(logits)"


def write_attention(directory, rng, nodes):
    constants = {"zero": 0, "one": 1, "last": [-1], "by_head": [0, 0, 2, 4], "two": 2.0, "nothing": 0.0}
    constants |= {"lowest": np.finfo(np.float32).min, "minus_infinity": -np.inf}
    constants["table"] = rng.normal(size=(9, 8))
    merge_heads = "o = MatMul(p, v); y = Transpose<perm = [0, 2, 1, 3]>(o)"
    return write_onnx_nodes(
        directory, "int64[N, T] x", f"{BEFORE_SCORES}; {nodes}; {merge_heads}", **constants
    )


@pytest.mark.parametrize(
    "nodes",
    [
        f"logits = Div(s, two); {SOFTMAX}",
        f"a = Add(bias, s); logits = Mul(a, two); {SOFTMAX}",
        f"logits = Sub(s, bias); {SOFTMAX}",
        f"logits = Where(is_future, lowest, s); {SOFTMAX}",
        f"a = Where(is_visible, s, lowest); logits = Max(a, lowest); {SOFTMAX}",
        "a = Softmax<axis = 3>(s); is_padding = Greater(keys, length); p = Where(is_padding, nothing, a)",
        "a = Softmax<axis = 3>(s); is_nan = IsNaN(a); p = Where(is_nan, nothing, a)",
    ],
)
def test_attention_pattern_becomes_one_node(nodes, tmp_path, rng):
    path = write_attention(tmp_path, rng, nodes)
    model = bq.import_model(path, max_length=16)
    assert list_ops(model).count("attention") == 1
    assert_matches_onnx_runtime(model, path, {"x": [rng.integers(9, size=length) for length in (1, 5, 16)]})


def test_bias_that_depends_on_absolute_position_is_rejected(tmp_path, rng):
    path = write_attention(tmp_path, rng, f"a = Cast<to = 1>(keys); logits = Add(s, a); {SOFTMAX}")
    with pytest.raises(bq.ModelError, match="key-query distance alone"):
        bq.import_model(path, max_length=16)


NAN_GUARD = "a = Softmax<axis = -1>(logits); is_nan = IsNaN(a); p = Where(is_nan, nothing, a)"


@pytest.mark.parametrize(
    "nodes",
    [
        "mask = Where(is_past, nothing, minus_infinity); logits = Add(s, mask)",
        "masked = Where(is_past, s, minus_infinity); logits = Div(masked, two)",
        "logits = Where(is_past, s, lowest)",
        "masked = Where(is_past, s, minus_infinity); logits = Max(masked, lowest)",
    ],
)
def test_nan_guard_zeroes_a_query_whose_scores_are_all_minus_infinity(nodes, tmp_path, rng):
    path = write_attention(tmp_path, rng, f"is_past = Less(distance, zero); {nodes}; {NAN_GUARD}")
    model = bq.import_model(path, max_length=16)
    assert_matches_onnx_runtime(model, path, {"x": [rng.integers(9, size=length) for length in (1, 5, 16)]})


def test_nan_guard_zeroes_the_masked_queries_of_a_static_mask(tmp_path, rng):
    mask = np.where(rng.random((2, 6, 6)) < 0.3, -np.inf, 0)
    mask[1, 4:] = -np.inf
    nodes = f"""
        t = Transpose<perm = [0, 1, 3, 2]>(x); s = MatMul(x, t); logits = Add(s, mask); {NAN_GUARD}
        y = MatMul(p, x)
    """
    path = write_onnx_nodes(tmp_path, "float[N, 2, 6, 4] x", nodes, mask=mask, nothing=0.0)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


def get_attention_node(model):
    (node,) = [node for node in model.graph.nodes if node.op == "attention"]
    return node


@pytest.mark.parametrize(
    ("mask", "expected_window", "has_bias"),
    [
        ("logits = Where(is_future, lowest, s)", (None, 0), False),
        ("d = Abs(distance); far = Greater(d, one); logits = Where(far, lowest, s)", (1, 1), False),
        ("a = Add(s, bias); far = Less(distance, last); logits = Where(far, lowest, a)", (1, None), True),
        ("own = Equal(distance, one); logits = Where(own, lowest, s)", (None, None), True),
    ],
)
def test_mask_of_distant_keys_becomes_a_window(mask, expected_window, has_bias, tmp_path, rng):
    path = write_attention(tmp_path, rng, f"{mask}; {SOFTMAX}")
    model = bq.import_model(path, max_length=90)
    node = get_attention_node(model)
    assert (node.attrs.get("keys_before"), node.attrs.get("keys_after")) == expected_window
    assert ("relative_bias" in node.weights) == has_bias
    assert_matches_onnx_runtime(model, path, {"x": [rng.integers(9, size=length) for length in (1, 5, 90)]})


def format_rotation(name, rotated_size, tables="cos, sin", swapped="negated, low"):
    """Returns nodes that rotate the first channels of the tensor `name`, whose heads have 8, into `name`_rotated."""
    cosines, sines = tables.split(", ")
    source, result = (name, "rotated") if rotated_size == 8 else ("part", "rotated_part")
    nodes = f"""
        low, high = Split<axis = -1>({source}); negated = Neg(high); swapped = Concat<axis = -1>({swapped})
        direct = Mul({source}, {cosines}); crossed = Mul({sines}, swapped); {result} = Add(crossed, direct)
    """
    if rotated_size < 8:
        nodes = f"part, rest = Split<axis = -1>({name}, sizes); {nodes}; rotated = Concat<axis = 3>({result}, rest)"
    local_names = "low|high|negated|swapped|direct|crossed|part|rest|rotated_part|rotated"
    return re.sub(rf"\b({local_names})\b", rf"{name}_\1", nodes)


@pytest.mark.parametrize(
    ("rotated_size", "key_options", "is_fused"),
    [
        (8, {}, True),
        (4, {}, True),
        (8, {"tables": "sin, cos"}, False),
        (8, {"swapped": "negated, high"}, False),
        (8, {"swapped": "low, negated"}, False),
    ],
)
def test_rotary_embedding_is_fused_only_if_it_matches(rotated_size, key_options, is_fused, tmp_path, rng):
    angles = np.tile(rng.normal(size=(7, rotated_size // 2)), 2)
    nodes = f"""
        q = Tanh(x); k = Sigmoid(x)
        {format_rotation("q", rotated_size)}; {format_rotation("k", rotated_size, **key_options)}
        t = Transpose<perm = [0, 1, 3, 2]>(k_rotated); scaled = Mul(t, factor); logits = MatMul(q_rotated, scaled)
        {SOFTMAX}; y = MatMul(p, x)
    """
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "sizes": [4, 4], "factor": 0.7}
    path = write_onnx_nodes(tmp_path, "float[N, 2, 7, 8] x", nodes, **constants)
    model = bq.import_model(path)
    assert ("rotary" in get_attention_node(model).weights) == is_fused
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize(("axis", "expected_heads"), [(2, 2), (1, None)], ids=["grouped", "tiled"])
def test_repeated_heads_are_fused_only_if_they_are_consecutive(axis, expected_heads, tmp_path, rng):
    repeat = "{0}1 = Unsqueeze({0}, axis); {0}2 = Expand({0}1, expanded); {0}3 = Reshape({0}2, merged)"
    nodes = f"""
        {repeat.format("k")}; {repeat.format("v")}
        t = Transpose<perm = [0, 1, 3, 2]>(k3); logits = MatMul(q, t); {SOFTMAX}; y = MatMul(p, v3)
    """
    expanded = [1, 2, 3, 5, 4] if axis == 2 else [1, 3, 2, 5, 4]
    inputs = "float[1, 6, 5, 4] q, float[1, 2, 5, 4] k, float[1, 2, 5, 4] v"
    path = write_onnx_nodes(tmp_path, inputs, nodes, axis=[axis], expanded=expanded, merged=[1, 6, 5, 4])
    model = bq.import_model(path)
    assert get_attention_node(model).attrs.get("key_value_heads") == expected_heads
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


def test_broadcast_key_value_head_is_shared(tmp_path, rng):
    nodes = f"t = Transpose<perm = [0, 1, 3, 2]>(k); logits = MatMul(q, t); {SOFTMAX}; y = MatMul(p, k)"
    path = write_onnx_nodes(tmp_path, "float[N, 3, 5, 4] q, float[N, 1, 5, 4] k", nodes)
    model = bq.import_model(path)
    assert get_attention_node(model).attrs["key_value_heads"] == 1
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize("bias_shape", [(9, 9), (2, 9, 9), (3, 1, 9, 9), (3, 2, 9, 9)], ids=str)
def test_image_windows_with_any_constant_bias_become_one_node(bias_shape, tmp_path, rng):
    nodes = f"""
        t = Transpose<perm = [0, 1, 2, 4, 3]>(x); s = MatMul(x, t); logits = Add(s, bias); {SOFTMAX}
        y = MatMul(p, x)
    """
    path = write_onnx_nodes(tmp_path, "float[N, 3, 2, 9, 4] x", nodes, bias=5 * rng.normal(size=bias_shape))
    model = bq.import_model(path)
    assert "score_bias" in get_attention_node(model).weights
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize(
    "masking",
    [
        "mask = Where(is_visible, nothing, minus_infinity); logits = Add(s, mask)",
        "masked = Where(is_visible, s, minus_infinity); logits = Mul(masked, factor)",
        "logits = Where(is_visible, s, lowest)",
        "logits = Add(s, constant_mask)",
    ],
)
def test_fully_masked_query_of_unfused_attention_matches(masking, tmp_path, rng):
    nodes = f"""
        t = Transpose<perm = [0, 2, 1]>(memory); s = MatMul(x, t); is_visible = Greater(visibility, nothing)
        {masking}; {NAN_GUARD}; y = MatMul(p, memory)
    """
    constants = {"nothing": 0.0, "minus_infinity": -np.inf, "lowest": np.finfo(np.float32).min, "factor": 0.1}
    constants["constant_mask"] = np.where(np.tri(3, 5, -1), 0, -np.inf)
    inputs = "float[N, 3, 4] x, float[N, 5, 4] memory, float[N, 3, 5] visibility"
    path = write_onnx_nodes(tmp_path, inputs, nodes, **constants)
    model = bq.import_model(path)
    assert "attention" not in list_ops(model)
    rows = make_random_rows(model, 2, rng)
    rows["visibility"][0, 1] = -1
    assert_matches_onnx_runtime(model, path, rows)


def test_fully_masked_query_without_a_nan_guard_is_a_row_error(tmp_path, rng):
    nodes = f"is_visible = Greater(x, nothing); logits = Where(is_visible, x, minus_infinity); {SOFTMAX}"
    constants = {"nothing": 0.0, "minus_infinity": -np.inf}
    model = bq.import_model(write_onnx_nodes(tmp_path, "float[N, 2] x", f"{nodes}; y = Relu(p)", **constants))
    assert model.predict(np.float32([[1, -1]])).tolist() == [[1, 0]]
    with pytest.raises(bq.InputError, match="NaN"):
        model.predict(np.float32([[-1, -1]]))


def test_dynamic_attention_whose_first_query_is_always_nan_is_rejected(tmp_path, rng):
    nodes = f"is_past = Less(distance, zero); logits = Where(is_past, s, minus_infinity); {SOFTMAX}"
    with pytest.raises(bq.ModelError, match="minus infinity"):
        bq.import_model(write_attention(tmp_path, rng, nodes), max_length=16)
