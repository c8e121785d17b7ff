"""ONNX Runtime's fused transformer operators and the standard RotaryEmbedding, against ONNX Runtime."""

import numpy as np
import pytest
from support.graphs import compute_relative_error
from support.onnx_oracle import (
    assert_matches_onnx_runtime,
    list_ops,
    make_random_rows,
    run_row_by_row,
    write_onnx_model,
    write_onnx_nodes,
)

import bigquant_spark as bq

WIDTH = 32
MAX_LENGTH = 20
TOKEN_INPUT = "int32[N, T] ids"
# For `ids`: x has its embeddings, and ones, positions, length and last_index depend on the token count.
EMBEDDING = """
    x = Gather(table, ids); shape = Shape(ids); ones = Expand(one32, shape); length = Gather(shape, one)
    row = Range(zero, length, one); positions = Unsqueeze(row, first_axis); length32 = Cast<to = 6>(length)
    lengths = Unsqueeze(length32, first_axis); last_index = Sub(lengths, one32)
"""
PROJECTIONS = "q = MatMul(x, wq); k = MatMul(x, wk); v = MatMul(x, wv)"


@pytest.fixture
def weights(rng):
    shapes = {"wq": (WIDTH, WIDTH), "wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH), "w": (WIDTH, 3 * WIDTH)}
    shapes |= {
        "b": (3 * WIDTH,),
        "gamma": (WIDTH,),
        "beta": (WIDTH,),
        "shift": (WIDTH,),
        "narrow": (WIDTH, 16),
    }
    arrays = {name: rng.normal(size=shape) / 4 for name, shape in shapes.items()}
    arrays |= {
        name: rng.normal(size=(MAX_LENGTH, WIDTH)) for name in ("table", "position_table", "type_table")
    }
    for name, pair_count in (("", 8), ("partial_", 3)):
        angles = rng.normal(size=(MAX_LENGTH + 2, pair_count))
        arrays |= {f"{name}cos": np.cos(angles), f"{name}sin": np.sin(angles)}
    return arrays | {"zero": 0, "one": 1, "one32": np.int32(1), "first_axis": [0], "offset": [2]}


def check_token_model(directory, rng, weights, nodes, opset=17):
    """Returns the imported model, after comparing it with ONNX Runtime at several lengths."""
    path = write_onnx_nodes(directory, TOKEN_INPUT, f"{EMBEDDING}; {nodes}", opset, **weights)
    model = bq.import_model(path, max_length=MAX_LENGTH)
    rows = {"ids": [rng.integers(MAX_LENGTH, size=length) for length in (1, 7, MAX_LENGTH)]}
    assert_matches_onnx_runtime(model, path, rows)
    return model


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b)",
        "y = com.microsoft.Attention<num_heads = 4, scale = 0.7>(x, w, b, ones)",
        "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, lengths)",
        f"{PROJECTIONS}; y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, b, ones)",
        f"{PROJECTIONS}; y = com.microsoft.MultiHeadAttention<num_heads = 1, unidirectional = 1>(q, k, v)",
    ],
)
def test_fused_attention_becomes_one_gemm_and_one_attention(nodes, tmp_path, rng, weights):
    assert list_ops(check_token_model(tmp_path, rng, weights, nodes)) == ["embedding", "linear", "attention"]


@pytest.mark.parametrize(
    ("attrs", "operands", "caches"),
    [
        ("kv_num_heads = 1", "q, shared, shared2", ""),
        ("kv_num_heads = 2, local_window_size = 3, scale = 0.4", 'qkv, "", ""', ""),
        ("kv_num_heads = 2, causal = 0", "q, k, v", ""),
        ("kv_num_heads = 1, do_rotary = 1", "q, shared, shared2", ", cos, sin"),
        ("kv_num_heads = 2, do_rotary = 1, rotary_interleaved = 1", 'qkv, "", ""', ", cos, sin"),
    ],
)
def test_group_query_attention_becomes_one_gemm_and_one_attention(
    attrs, operands, caches, tmp_path, rng, weights
):
    nodes = f"""
        {PROJECTIONS}; qkv = MatMul(x, w); shared = MatMul(x, narrow); shared2 = MatMul(x, narrow2)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, {attrs}>(
            {operands}, "", "", last_index, length32{caches})
    """
    model = check_token_model(tmp_path, rng, weights | {"narrow2": weights["narrow"][::-1]}, nodes)
    assert list_ops(model) == ["embedding", "linear", "attention"]


ROTATIONS = {
    "standard": "RotaryEmbedding<num_heads = 2, interleaved = {1}>({0}, cos, sin, positions)",
    "partial": "RotaryEmbedding<num_heads = 2, interleaved = {1}, rotary_embedding_dim = 6>"
    "({0}, partial_cos, partial_sin, positions)",
    "microsoft": "com.microsoft.RotaryEmbedding<interleaved = {1}>({0}, positions, cos, sin)",
    "offset": "com.microsoft.RotaryEmbedding<interleaved = {1}>({0}, offset, cos, sin)",
}


@pytest.mark.parametrize("interleaved", [(0, 0), (1, 1), (0, 1)], ids=["halves", "interleaved", "different"])
@pytest.mark.parametrize("form", ROTATIONS)
def test_rotary_operator_is_fused_if_queries_and_keys_agree(form, interleaved, tmp_path, rng, weights):
    query_rotation, key_rotation = map(ROTATIONS[form].format, "qk", interleaved, strict=True)
    nodes = f"""
        {PROJECTIONS}; rotated_q = {query_rotation}; rotated_k = {key_rotation}
        y = Attention<q_num_heads = 2, kv_num_heads = 2>(rotated_q, rotated_k, v)
    """
    model = check_token_model(tmp_path, rng, weights, nodes, opset=23)
    assert (list_ops(model) == ["embedding", "linear", "attention"]) == (len(set(interleaved)) == 1)


def test_rotary_operator_with_computed_positions_matches(tmp_path, rng, weights):
    nodes = "y = com.microsoft.RotaryEmbedding(x, positions, cos, sin)"
    path = write_onnx_nodes(tmp_path, f"float[N, 5, {WIDTH}] x, int64[N, 5] positions", nodes, **weights)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize(
    ("mask_shape", "masks"),
    [
        ("N", [6, 2, 1]),
        ("N, 6", [[1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 1, 1], [1] * 6]),
        ("N, 6, 6", [np.tri(6), np.eye(6), np.ones((6, 6))]),
    ],
)
def test_static_attention_applies_a_computed_mask_and_bias(op, mask_shape, masks, tmp_path, rng, weights):
    operands = 'x, w, b, mask, "", bias' if op == "Attention" else "q, k, v, b, mask, bias"
    nodes = f"{PROJECTIONS}; y = com.microsoft.{op}<num_heads = 2, unidirectional = 1>({operands})"
    inputs = f"float[N, 6, {WIDTH}] x, int32[{mask_shape}] mask"
    path = write_onnx_nodes(tmp_path, inputs, nodes, bias=rng.normal(size=(1, 2, 6, 6)), **weights)
    rows = {"x": rng.normal(size=(3, 6, WIDTH)), "mask": np.int32(masks)}
    assert_matches_onnx_runtime(bq.import_model(path), path, rows)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, bounds)",
        "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [40, 40, 16]>(x, w, b)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, memory, memory)",
    ],
    ids=["end_and_start", "narrow_values", "cross_attention"],
)
def test_other_static_attention_matches(nodes, tmp_path, rng, weights):
    constants = {"bounds": np.int32([5, 2]), "memory": rng.normal(size=(1, 4, WIDTH))}
    path = write_onnx_nodes(tmp_path, f"float[1, 6, {WIDTH}] x", nodes, **weights, **constants)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = com.microsoft.Attention<num_heads = 2>(x, w, b, ids)", "computed at run time"),
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w, b)", "do_rotary=1"),
        ('y = com.microsoft.Attention<num_heads = 2>(x, w, b, "", table)', "past"),
        (
            "y = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>"
            '(x, x, x, "", "", lengths, length32)',
            "seqlens_k",
        ),
    ],
)
def test_unsupported_fused_attention_is_rejected(nodes, message, tmp_path, weights):
    path = write_onnx_nodes(tmp_path, TOKEN_INPUT, f"{EMBEDDING}; {nodes}", **weights)
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(path, max_length=MAX_LENGTH)


@pytest.mark.parametrize(
    ("nodes", "expected_ops"),
    [
        ("y = com.microsoft.SkipLayerNormalization(q, x, gamma, beta, shift)", ["layer_norm"]),
        ("y = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(q, x, gamma)", ["layer_norm"]),
        ("y = com.microsoft.SkipSimplifiedLayerNormalization(q, x, gamma, shift)", ["layer_norm"]),
        ("y = SimplifiedLayerNormalization<epsilon = 0.1, axis = -1>(q, gamma)", ["layer_norm"]),
        (
            'n, "", "", total = com.microsoft.SkipLayerNormalization(q, x, gamma, beta, shift); y = Mul(n, total)',
            ["layer_norm", "binary"],
        ),
        (
            'n, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(q, x, gamma); y = Mul(n, total)',
            ["layer_norm", "binary"],
        ),
        ("y = com.microsoft.BiasGelu(q, shift)", []),
        ("y = com.microsoft.FastGelu(q, shift)", []),
        ("y = com.microsoft.QuickGelu<alpha = 1.702>(q)", ["affine"]),
    ],
)
def test_bias_residual_and_activation_fuse_into_the_gemm(nodes, expected_ops, tmp_path, rng, weights):
    model = check_token_model(tmp_path, rng, weights, f"q = MatMul(x, wq); {nodes}")
    assert list_ops(model) == ["embedding", "linear", *expected_ops]


@pytest.mark.parametrize(
    "inputs", ["ids, ones, table, position_table, type_table", 'ids, "", table, position_table, ""']
)
def test_embedding_norm_and_its_mask_index_match(inputs, tmp_path, rng, weights):
    nodes = f"""
        e, mask_index, total = com.microsoft.EmbedLayerNormalization({inputs}, gamma, beta, ones)
        a = com.microsoft.Attention<num_heads = 2>(e, w, b, mask_index); y = Add(a, total)
    """
    assert list_ops(check_token_model(tmp_path, rng, weights, nodes)).count("attention") == 1


def test_static_embedding_norm_counts_a_computed_mask(tmp_path, rng, weights):
    text = """g (int32[N, 6] ids, int32[N, 6] types, int32[N, 6] mask, int32[N, 6] order) => (float[] y) {
        e, mask_index = com.microsoft.EmbedLayerNormalization(
            ids, types, table, position_table, type_table, gamma, beta, mask, order)
        y = com.microsoft.Attention<num_heads = 2>(e, w, b, mask_index)
    }"""
    path = write_onnx_model(tmp_path, text, **weights)
    model = bq.import_model(path)
    rows = make_random_rows(model, 6, rng) | {"mask": np.tri(6, dtype=np.int32)}
    assert_matches_onnx_runtime(model, path, rows)


def test_quantized_operators_import_with_dequantized_weights(tmp_path, rng, weights):
    names = ("table", "position_table", "type_table", "gamma", "beta", "w")
    integers = {f"q_{name}": np.uint8(np.clip(weights[name] * 32 + 128, 0, 255)) for name in names}
    constants = weights | integers | {"scale": 1 / 32, "zero_point": np.uint8(128)}
    nodes = f"""{EMBEDDING}
        e, mask_index = com.microsoft.QEmbedLayerNormalization(
            ids, ones, q_table, q_position_table, q_type_table, q_gamma, q_beta, ones,
            {", ".join(["scale"] * 5 + ["zero_point"] * 5)})
        q, q_scale, q_zero_point = DynamicQuantizeLinear(e)
        y = com.microsoft.QAttention<num_heads = 2>(q, q_w, b, q_scale, scale, mask_index, q_zero_point, zero_point)
    """
    path = write_onnx_nodes(tmp_path, TOKEN_INPUT, nodes, **constants)
    model = bq.import_model(path, max_length=MAX_LENGTH)
    assert list_ops(model)[-3:] == ["layer_norm", "linear", "attention"]
    ids = [rng.integers(MAX_LENGTH, size=9)]
    # ONNX Runtime rounds the activations to 8 bits, and the float model does not.
    assert compute_relative_error(model.predict(ids)[0], run_row_by_row(path, {"ids": ids})["y"][0]) < 0.02
