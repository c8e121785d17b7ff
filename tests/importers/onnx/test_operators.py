"""Operators that have no node test, old opsets, and random geometries, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_oracle import (
    assert_close,
    assert_matches_onnx_runtime,
    list_ops,
    make_random_rows,
    write_onnx_nodes,
)

import bigquant_spark as bq


def assert_converts_natively(directory, rng, nodes, tensor_type="float[N, 4, 5, 6]", opset=17, **weights):
    path = write_onnx_nodes(directory, f"{tensor_type} x", nodes, opset, **weights)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))
    assert "onnx_fallback" not in list_ops(model)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
        (7, "y = Pad<pads = [0, 1, 2, 0, 0, 0, 1, -1], value = 1.5>(x)"),
        (7, "a = Clip<min = -0.5>(x); b = Dropout<ratio = 0.3>(a); y = Softmax<axis = 2>(b)"),
        (9, "a = Slice<starts = [1, -3], ends = [99, -1], axes = [1, 3]>(x); y = LogSoftmax(a)"),
        (9, "y = Upsample(x, larger)"),
        (10, "y = Resize(x, smaller)"),
        (10, 'y = Resize<mode = "linear">(x, smaller)'),
        (
            11,
            "a, b = Split<axis = 1, split = [1, 3]>(x); c = Squeeze<axes = [1]>(a); y = ReduceSum<axes = [1]>(c)",
        ),
        (
            17,
            "a = SplitToSequence<axis = 2>(x); b = SequenceAt(a, one);"
            " c = SequenceInsert(a, b, one); y = ConcatFromSequence<axis = 3>(c)",
        ),
        (17, "a = SequenceConstruct(x, x); n = SequenceLength(a); b = Cast<to = 1>(n); y = Mul(x, b)"),
        (17, "a = Sqrt(x); b = IsNaN(a); y = Where(b, x, a)"),
        (
            17,
            "a = com.microsoft.BiasGelu(x, vector); b = com.microsoft.FastGelu(a); y = com.microsoft.QuickGelu(b)",
        ),
        (17, "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, matrix)"),
        (17, 'y = Einsum<equation = "b...k,ok->bo...">(x, matrix)'),
        (17, "y = Gather<axis = 3>(x, scattered)"),
    ],
)
def test_operator_matches_onnx_runtime(opset, nodes, tmp_path, rng):
    weights = {
        "larger": [1, 1, 2.5, 3],
        "smaller": [1, 1, 0.6, 0.7],
        "one": 1,
        "vector": rng.normal(size=6),
        "matrix": rng.normal(size=(3, 6)),
        "scattered": rng.integers(-6, 6, size=(5, 8)),
    }
    assert_converts_natively(tmp_path, rng, nodes, opset=opset, **weights)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = ai.onnx.ml.Imputer<imputed_value_int64s = [7, 8, 9], replaced_value_int64 = 2>(x); y = Cast<to = 1>(a)",
        "y = ai.onnx.ml.OneHotEncoder<cats_int64s = [3, 1]>(x)",
        "y = ai.onnx.ml.LabelEncoder<keys_int64s = [4, 0], values_floats = [0.5, 2.0], default_float = 9.0>(x)",
        'a = ai.onnx.ml.CategoryMapper<cats_int64s = [1, 2], cats_strings = ["p", "q"], default_string = "r">(x);'
        'y = ai.onnx.ml.OneHotEncoder<cats_strings = ["r", "q"]>(a)',
        "a = Sub(x, three); b = Div(a, two); c = Mod(a, two); d = Mul(b, c); y = Cast<to = 1>(d)",
        'a = Cast<to = 1>(x); b = Sub(a, shift); y = ai.onnx.ml.Normalizer<norm = "MAX">(b)',
    ],
)
def test_operator_on_integers_matches_onnx_runtime(nodes, tmp_path, rng):
    assert_converts_natively(tmp_path, rng, nodes, "int64[N, 3]", two=2, three=3, shift=2.5)


def test_random_2d_pools_and_convolutions_match_onnx_runtime(tmp_path, rng):
    for _ in range(40):
        kernel, strides = rng.integers(1, 4, (2, 2))
        pads = rng.integers(np.tile(kernel, 2)).tolist()
        padding = rng.choice([f"pads = {pads}"] * 2 + ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"'])
        if "SAME" in padding:
            strides = np.minimum(strides, kernel)
        window = f"kernel_shape = {kernel.tolist()}, strides = {strides.tolist()}, {padding}"
        pool = rng.choice(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "])
        assert_converts_natively(
            tmp_path, rng, f"y = {pool}{window}, ceil_mode = {rng.integers(2)}>(x)", opset=19
        )
        for op in "Conv", "ConvTranspose":
            assert_converts_natively(
                tmp_path, rng, f"y = {op}<{window}, group = 2>(x, w)", w=rng.normal(size=(4, 2, *kernel))
            )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool", "indices"])
def test_random_pools_of_any_rank_match_onnx_runtime(op, rank, tmp_path, rng):
    tensor_type = f"float[N, 2, {', '.join(map(str, [7, 6, 8][:rank]))}]"
    for _ in range(12):
        kernel, strides, dilations = rng.integers(1, [[4], [4], [3]], (3, rank))
        padding = f"pads = {rng.integers(np.tile(kernel, 2)).tolist()}, ceil_mode = {rng.integers(2)}"
        if rng.random() < 0.3:  # ONNX Runtime's SAME ignores dilations, and may pad by a negative number
            padding = f'auto_pad = "{rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
            strides = np.minimum(strides, kernel)
            dilations = np.ones(rank, int)
        window = f"kernel_shape = {kernel.tolist()}, strides = {strides.tolist()}, {padding}"
        window += f", dilations = {dilations.tolist()}"
        nodes = {
            "MaxPool": f"y = MaxPool<{window}>(x)",
            "AveragePool": f"y = AveragePool<{window}, count_include_pad = {rng.integers(2)}>(x)",
            "LpPool": f"y = LpPool<{window}, p = {rng.integers(1, 4)}>(x)",
            "indices": f"a, i = MaxPool<{window}, storage_order = {rng.integers(2)}>(x); y = Cast<to = 1>(i)",
        }
        assert_converts_natively(tmp_path, rng, nodes[op], tensor_type, opset=19)


def test_3d_average_pool_does_not_count_the_ceil_mode_overhang(tmp_path, rng):
    window = "kernel_shape = [5, 5, 5], strides = [3, 3, 3], dilations = [2, 2, 2]"
    nodes = f"y = AveragePool<{window}, ceil_mode = 1, count_include_pad = 1>(x)"
    assert_converts_natively(tmp_path, rng, nodes, "float[N, 1, 32, 32, 32]", opset=19)


def test_lp_pool_of_a_constant_supports_ceil_mode(tmp_path, rng):
    nodes = "a = LpPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c); y = Mul(x, a)"
    assert_converts_natively(
        tmp_path, rng, nodes, "float[N, 2, 3, 3]", opset=19, c=rng.normal(size=(1, 2, 5, 5))
    )


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "strides"), [((1, 2), [2, 5]), ((3, 1), [2, 3]), ((2,), [4])])
def test_conv_transpose_splits_negative_same_padding(kernel, strides, auto_pad, tmp_path, rng):
    """Against onnx.reference: ONNX Runtime's output is shorter than the specification's."""
    rows = rng.normal(size=(2, 2, *(3, 4)[: len(kernel)])).astype(np.float32)
    inputs = f"float[N, {', '.join(map(str, rows.shape[1:]))}] x"
    node = f'y = ConvTranspose<strides = {strides}, auto_pad = "{auto_pad}">(x, w, b)'
    path = write_onnx_nodes(tmp_path, inputs, node, w=rng.normal(size=(2, 3, *kernel)), b=rng.normal(size=3))
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": rows})
    assert expected.shape[2:] == tuple(np.multiply(rows.shape[2:], strides))
    assert_close(bq.import_model(path).predict(rows), expected)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_random_resizes_match_onnx_runtime(coordinates, tmp_path, rng):
    for _ in range(25):
        mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
        nearest = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
        attrs = (
            f'mode = "{mode}", nearest_mode = "{nearest}", coordinate_transformation_mode = "{coordinates}"'
        )
        assert_converts_natively(
            tmp_path, rng, f"y = Resize<{attrs}>(x, , , sizes)", sizes=[1, 4, *rng.integers(1, 16, 2)]
        )
        assert_converts_natively(
            tmp_path, rng, f"y = Resize<{attrs}>(x, , scales)", scales=[1, 1, *rng.integers(2, 13, 2) / 4]
        )


def test_quotient_before_floor_is_not_computed_with_a_reciprocal(tmp_path):
    model = bq.import_model(
        write_onnx_nodes(tmp_path, "float[N] x", "a = Div(x, width); y = Floor(a)", width=41.0)
    )
    np.testing.assert_array_equal(model.predict(np.arange(500) * 41.0), np.arange(500))
