"""The operators that run in onnx.reference, against ONNX Runtime."""

import itertools
import re

import numpy as np
import onnx
import pyarrow as pa
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, make_random_rows, write_onnx_nodes

import bigquant_spark as bq
from bigquant_spark.passes import verify_graph

IMAGE = "N, 4, 5, 6"
VOLUME = "N, 2, 4, 5, 6"
MATRIX = "N, 4, 5"
_rng = np.random.default_rng(0)
CONSTANTS = {
    "grid": _rng.uniform(-1.6, 1.6, (1, 3, 4, 2)),
    "grid3": _rng.uniform(-1.6, 1.6, (1, 2, 3, 4, 3)),
    "regions": [[0.5, 1, 3, 4], [-2, -1, 9, 7], [2, 2, 2.2, 2.1]],
    "images": [0, 0, 0],
    "kernel3": _rng.normal(size=(4, 2, 2, 3, 2)),
    "grouped3": _rng.normal(size=(4, 1, 2, 3, 2)),
    "kernel2": _rng.normal(size=(2, 4, 2, 2)),
    "grouped2": _rng.normal(size=(2, 2, 2, 2)),
    "bias2": _rng.normal(size=2),
    "bias4": _rng.normal(size=4),
    "offsets": _rng.normal(size=(1, 8, 4, 5)),
    "offsets2": _rng.normal(size=(1, 16, 4, 5)),
    "mask": _rng.random((1, 4, 4, 5)),
    "repeated": _rng.integers(-4, 4, (1, 3, 5)),
    "updates": _rng.normal(size=(1, 3, 5)),
    "tuples": [[[0, 1], [0, -1], [0, 1]]],
    "zero": 0,
    "one": 1,
    "two": 2,
    "four": 4,
    "seven": 7,
    "minus_one": -1,
    "k": [3],
    "first": [0],
    "pair": [0.5, 2.0],
    "window": np.hanning(6)[1:-1],
    "crop": [3, 8],
    "image_shape": [2, 6],
    "block_shape": [2, 2],
    "length": [3],
    "size2": [1, 2, 3, 4],
    "size3": [1, 2, 2, 3, 4],
    "unit_size": [1, 2, 1, 4],
    "scales3": [1, 1, 1.5, 0.6, 2.0],
    "sizes3": [1, 2, 7, 3, 1],
    "roi": [0, 0, 0.1, -0.2, 1, 1, 0.8, 1.1],
    "crop_sizes": [1, 4, 3, 7],
    "crop_scales": [1, 1, 2.0, 0.5],
    "cos": _rng.normal(size=(1, 5, 3)),
    "sin": _rng.normal(size=(1, 5, 3)),
    "cos_table": _rng.normal(size=(9, 2)),
    "sin_table": _rng.normal(size=(9, 2)),
    "positions": [[3, 1, 8, 0, 2]],
    "qmax": 2000.0,
    "column": np.linspace(-1, 1, 20).reshape(4, 5, 1),
    "cube": np.ones((4, 5, 6)),
    "region": [[0.5, 1, 3, 4]],
    "zero_point": np.uint8(100),
    "past": _rng.normal(size=(1, 4, 2, 6)),
}


def make_cases(shape, template, opset=22, **choices):
    """Returns a (shape, opset, nodes) case for each combination of the values in `choices`."""
    combinations = (
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    )
    return [(shape, opset, template.format(**combination)) for combination in combinations]


FLAGS = (0, 1)
PADDING_MODES = ("zeros", "border", "reflection")
GRID_SAMPLE = 'y = GridSample<mode = "{mode}", padding_mode = "{border}", align_corners = {align}>(x, {grid})'
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
CONV_PADDINGS = (
    "pads = [1, 0, 2, 0, 1, 1]",
    *(f'auto_pad = "{p}"' for p in ("SAME_UPPER", "SAME_LOWER", "VALID")),
)
CASES = [
    *make_cases(
        IMAGE, GRID_SAMPLE, mode=("linear", "nearest"), border=PADDING_MODES, align=FLAGS, grid=["grid"]
    ),
    *make_cases(IMAGE, GRID_SAMPLE, mode=["cubic"], border=PADDING_MODES[::2], align=FLAGS, grid=["grid"]),
    *make_cases(
        IMAGE, GRID_SAMPLE, 16, mode=("bilinear", "bicubic"), border=["zeros"], align=[0], grid=["grid"]
    ),
    *make_cases(IMAGE, "y = GridSample(x, grid)", 16),
    *make_cases(
        VOLUME, GRID_SAMPLE, mode=("linear", "nearest"), border=PADDING_MODES, align=FLAGS, grid=["grid3"]
    ),
    *make_cases("N, 2, 3", "y = AffineGrid<align_corners = {align}>(x, size2)", align=FLAGS),
    *make_cases("N, 3, 4", "y = AffineGrid<align_corners = {align}>(x, size3)", align=FLAGS),
    *make_cases(
        IMAGE,
        'r = RoiAlign<mode = "{mode}", output_height = 2, output_width = 3, sampling_ratio = {ratio},'
        ' spatial_scale = 0.75, coordinate_transformation_mode = "{origin}">(x, regions, images);'
        " y = Unsqueeze(r, first)",
        16,
        mode=("avg", "max"),
        ratio=(0, 2),
        origin=("half_pixel", "output_half_pixel"),
    ),
    *make_cases(
        VOLUME,
        "y = Conv<strides = [2, 1, 2], {padding}>(x, kernel3, bias4)",
        padding=CONV_PADDINGS,
    ),
    *make_cases(
        VOLUME, "y = Conv<dilations = [2, 1, 2], group = 2, {p}>(x, grouped3, bias4)", p=CONV_PADDINGS[::3]
    ),
    *make_cases(
        IMAGE, "y = Conv<strides = [2, 3], {p}>(x, x)", p=['auto_pad = "SAME_LOWER"', "pads = [1, 2, 0, 3]"]
    ),
    *make_cases("N, 3, 7", 'y = Conv<strides = [2], auto_pad = "{p}">(x, x)', p=["SAME_UPPER", "VALID"]),
    *make_cases(IMAGE, "y = DeformConv(x, kernel2, offsets, bias2{mask})", mask=("", ", mask")),
    *make_cases(IMAGE, "y = DeformConv<group = 2, offset_group = 2>(x, grouped2, offsets2)"),
    *make_cases(IMAGE, "y = DeformConv<dilations = [2, 1], pads = [0, 0, 1, 0]>(x, kernel2, offsets)"),
    *make_cases(
        VOLUME,
        'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{origin}">(x, , {target})',
        19,
        mode=("nearest", "linear"),
        origin=COORDINATES,
        target=("scales3", ", sizes3"),
    ),
    *make_cases(
        IMAGE,
        'y = Resize<mode = "{mode}", coordinate_transformation_mode = "tf_crop_and_resize",'
        " extrapolation_value = 9.0>(x, roi, {target})",
        19,
        mode=("nearest", "linear", "cubic"),
        target=(", crop_sizes", "crop_scales"),
    ),
    *make_cases(
        MATRIX,
        "y = CumSum<exclusive = {a}, reverse = {b}>(x, {axis})",
        a=[1],
        b=FLAGS,
        axis=("one", "minus_one"),
    ),
    *make_cases(MATRIX, "y = CumSum<reverse = 1>(x, one)"),
    *make_cases(
        MATRIX,
        "r = Round(x); v, i = TopK<axis = {axis}, largest = {largest}>(r, k); f = Cast<to = 1>(i); y = Add(v, f)",
        axis=(1, -1),
        largest=FLAGS,
    ),
    *make_cases(MATRIX, "r = Round(x); y = Hardmax<axis = {axis}>(r)", axis=(1, -1)),
    *make_cases(MATRIX, "y = Trilu<upper = {upper}>(x{k})", upper=FLAGS, k=("", ", one", ", minus_one")),
    *make_cases(
        MATRIX, "i = ArgMax<axis = {axis}>(x); y = GatherElements<axis = {axis}>(x, i)", axis=(1, 2, -2)
    ),
    *make_cases(MATRIX, "i = ArgMax<axis = 2>(x); y = Gather<axis = 2>(x, i)"),
    *make_cases(MATRIX, "i = ArgMax<axis = 2>(x); y = GatherND<batch_dims = 2>(x, i)"),
    *make_cases(
        MATRIX,
        "i = ArgMax<axis = {axis}>(x); u = Cast<to = 1>(i); y = ScatterElements<axis = {axis}>(x, i, u)",
        axis=(1, -2),
    ),
    *make_cases(
        MATRIX,
        'y = ScatterElements<axis = 1, reduction = "{reduction}">(x, repeated, updates)',
        reduction=("add", "mul", "max", "min"),
    ),
    *make_cases(
        MATRIX, 'y = ScatterND<reduction = "{r}">(x, tuples, updates)', r=("add", "mul", "max", "min")
    ),
    *make_cases(
        MATRIX,
        "m = Cast<to = 1>(four); s = Mul(x, m); i = Cast<to = 7>(s); y = OneHot<axis = {axis}>(i, four, pair)",
        axis=(1, -1),
    ),
    *make_cases(MATRIX, "d = Cast<to = 1>(four); s = Mul(x, d); y = OneHot(s, d, pair)"),
    *make_cases(MATRIX, "y = CumProd<exclusive = {a}, reverse = {b}>(x, one)", 26, a=FLAGS, b=FLAGS),
    *make_cases(MATRIX, "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, length)"),
    *make_cases(IMAGE, "y = CenterCropPad<axes = [{axes}]>(x, crop)", axes=("2, 3", "-1, 1")),
    *make_cases("N, 8, 5", "y = Col2Im(x, image_shape, block_shape)"),
    *make_cases(
        "N, 8, 4",
        "y = Col2Im<strides = [2, 3], pads = [1, 0, 2, 1], dilations = [2, 2]>(x, image_shape, block_shape)",
    ),
    *make_cases("N, 2, 4, 4", "y = Det(x)"),
    *make_cases("N, 4", "e = EyeLike<k = {k}>(x); y = Mul(e, x)", k=(0, 2)),
    *make_cases(IMAGE, "y = MeanVarianceNormalization<axes = [{axes}]>(x)", axes=("1", "2, 3")),
    *make_cases(
        IMAGE,
        "v, i = MaxPool<kernel_shape = [2, 2], {s}>(x); y = MaxUnpool<kernel_shape = [2, 2], {s}>(v, i)",
        s=["strides = [1, 2]"],
    ),
    *make_cases(
        "N, 2, 4, 6",
        "v, i = MaxPool<kernel_shape = [2, 2], {s}>(x); y = MaxUnpool<kernel_shape = [2, 2], {s}>(v, i)",
        s=["strides = [2, 2]", "strides = [2, 2], pads = [1, 1, 1, 1]"],
    ),
    *make_cases(
        "N, 5, 6, 1",
        "y = DFT<onesided = {s}>(x, {n}, {axis})",
        s=FLAGS,
        n=("", "four", "seven"),
        axis=("one", "two"),
    ),
    *make_cases("N, 5, 6, 2", "y = DFT<inverse = {inverse}>(x{n})", inverse=FLAGS, n=("", ", seven")),
    *make_cases("N, 5, 6, 2", "y = DFT<inverse = {inverse}>(x)", 17, inverse=FLAGS),
    *make_cases(
        "N, 17, 1",
        "y = STFT<onesided = {s}>(x, two, {window})",
        17,
        s=FLAGS,
        window=("window", ", four", "window, four"),
    ),
    *make_cases(MATRIX, 'y = Einsum<equation = "{e}">(x)', e=("bij->bji", "bij->b", "...j->...")),
    *make_cases(MATRIX, 'y = Einsum<equation = "bij,bkj,bkl->bil">(x, x, x)'),
    *make_cases("N, 4, 4", 'y = Einsum<equation = "bii->bi">(x)'),
    *make_cases(
        IMAGE,
        "t = Transpose<perm = [0, 1, 3, 2]>(x); m = MatMul(x, t); y = Attention<{a}>(x, x, x, m)",
        23,
        a=("is_causal = 1", "softcap = 2.0", "scale = 0.3"),
    ),
    *make_cases(IMAGE, "y, a, b = Attention<is_causal = {c}>(x, x, x, , past, past)", 23, c=FLAGS),
    *make_cases(MATRIX, "q, s, z = DynamicQuantizeLinear(x); y = Cast<to = 1>(q)"),
    *make_cases(
        MATRIX,
        "s = ReduceL1<keepdims = 0>(x); d = Div(s, qmax); q = QuantizeLinear(x, d, zero_point);"
        " y = DequantizeLinear(q, d, zero_point)",
    ),
    *make_cases(
        MATRIX,
        "r = Round(x); d = Div(x, r); i = IsInf<detect_negative = {n}>(d); y = Cast<to = 1>(i)",
        n=FLAGS,
    ),
    *make_cases(
        MATRIX,
        'a = Abs(x); u = Cast<to = 2>(a); s = BitShift<direction = "{d}">(u, u); y = Cast<to = 1>(s)',
        d=("LEFT", "RIGHT"),
    ),
]


def write_case(directory, shape, opset, nodes):
    weights = {name: CONSTANTS[name] for name in sorted(set(re.findall(r"\w+", nodes)) & CONSTANTS.keys())}
    return write_onnx_nodes(directory, f"float[{shape.replace('N', 'batch')}] x", nodes, opset, **weights)


@pytest.mark.parametrize(("shape", "opset", "nodes"), CASES, ids=[nodes for _, _, nodes in CASES])
def test_fallback_matches_onnx_runtime(shape, opset, nodes, tmp_path, rng):
    path = write_case(tmp_path, shape, opset, nodes)
    model = bq.import_model(path)
    assert "onnx_fallback" in list_ops(model)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize("interleaved", FLAGS)
@pytest.mark.parametrize(
    "nodes",
    [
        "y = RotaryEmbedding<interleaved = {}>(x, cos, sin)",
        "y = RotaryEmbedding<interleaved = {}, rotary_embedding_dim = 4>(x, cos_table, sin_table, positions)",
    ],
)
def test_rotary_embedding_needs_no_fallback(nodes, interleaved, tmp_path, rng):
    path = write_case(tmp_path, IMAGE, 23, nodes.format(interleaved))
    model = bq.import_model(path)
    assert "onnx_fallback" not in list_ops(model)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 2, rng))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Hardmax<axis = 3>(x)",
        "a = ReduceMax<axes = [2, 3]>(x); y = Hardmax(a)",
        "a = Softmax(column); y = Mul(x, a)",
        "y = RoiAlign<output_width = 2>(x, region, first)",
        "y = MeanVarianceNormalization(x)",
    ],
)
def test_reference_uses_the_defaults_of_the_model_opset(nodes, tmp_path, rng):
    path = write_case(tmp_path, IMAGE, 11, nodes)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))


@pytest.mark.parametrize(
    ("shape", "opset", "nodes", "message"),
    [
        (
            IMAGE,
            22,
            'y = GridSample<mode = "cubic", padding_mode = "border">(x, grid)',
            "padding_mode='border'",
        ),
        ("N, 2, 3", 22, "y = AffineGrid<align_corners = 1>(x, unit_size)", "align_corners=1"),
        (IMAGE, 11, "y = Hardmax(x)", "axis=1 flattens several axes"),
        (IMAGE, 11, "a = Softmax(cube); y = Mul(x, a)", "axis=1 flattens several axes"),
    ],
)
def test_import_rejects_a_form_that_differs_from_onnx_runtime(shape, opset, nodes, message, tmp_path):
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(write_case(tmp_path, shape, opset, nodes))


@pytest.fixture
def fallback_path(tmp_path):
    nodes = "values, order = TopK(x, k); y = GatherElements<axis = 1>(values, indices)"
    return write_onnx_nodes(tmp_path, "float[N, 4] x, int64[N, 2] indices", nodes, k=[3])


def test_saved_fallback_scores_rows_and_invalidates_those_that_fail(fallback_path, tmp_path, rng):
    bq.import_model(fallback_path).save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq")
    assert list_ops(model).count("onnx_fallback") == 2
    assert_matches_onnx_runtime(model, fallback_path, make_random_rows(model, 4, rng, integer_limit=3))
    result = model.score_arrow([pa.array([[1.0, 2, 3, 4]] * 2), pa.array([[0, 7], [0, 1]])]).result
    assert result.field("prediction").to_pylist() == [None, [4, 3]]


def test_verifier_rejects_a_fallback_with_an_external_or_corrupt_model(fallback_path):
    graph = bq.import_model(fallback_path).graph
    node = next(node for node in graph.nodes if node.op == "onnx_fallback")
    external = onnx.ModelProto.FromString(node.weights["model"].tobytes())
    external.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    for content, message in (
        (external.SerializeToString(), "external data"),
        (b"\xff\xff", "malformed"),
    ):
        node.weights["model"] = np.frombuffer(content, np.uint8)
        with pytest.raises(bq.ModelError, match=message):
            verify_graph(graph)
