"""Files written from the format's description, against the layers' formulas in NumPy."""

import numpy as np
import pyarrow as pa
import pytest
from support.bigdl_files import NHWC, BigDLWriter, compute_relative_error, encode_field

import bigquant_spark as bq

UNSET = -(2**31)


def assert_import_matches(writer, root, x, expected):
    shapes = [array.shape[1:] for array in x.values()] if isinstance(x, dict) else x.shape[1:]
    model = bq.import_model(writer.save(root), input_shape=shapes)
    assert compute_relative_error(model.predict(x), expected) < 1e-5
    return model


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# The class, its attributes, and its formula for an input of shape [batch, 3, 4, 6].
SIMPLE_LAYERS = [
    ("LeakyReLU", {"negval": 0.2}, lambda x: np.where(x > 0, x, 0.2 * x)),
    ("ELU", {"alpha": 0.7}, lambda x: np.where(x > 0, x, 0.7 * np.expm1(x))),
    ("Threshold", {"th": 0.25, "v": 3.0, "ip": False}, lambda x: np.where(x > 0.25, x, 3)),
    ("HardTanh", {"minValue": -0.2, "maxValue": 0.4}, lambda x: x.clip(-0.2, 0.4)),
    ("HardSigmoid", {}, lambda x: (0.2 * x + 0.5).clip(0, 1)),
    ("SoftPlus", {"beta": 2.0}, lambda x: np.log1p(np.exp(2 * x)) / 2),
    ("LogSigmoid", {}, lambda x: -np.log1p(np.exp(-x))),
    ("SoftSign", {}, lambda x: x / (1 + abs(x))),
    ("Power", {"power": 3.0, "scale": 2.0, "shift": 1.0}, lambda x: (2 * x + 1) ** 3),
    ("MulConstant", {"constant": -3.0}, lambda x: -3 * x),
    ("AddConstant", {"constant_scalar": 2.0}, lambda x: x + 2),
    ("Dropout", {"initP": 0.25, "scale": False}, lambda x: 0.75 * x),
    ("Dropout", {"initP": 0.25, "scale": True}, lambda x: x),
    ("PReLU", {"parameters": [[0.1, 2, -1]]}, lambda x: np.where(x > 0, x, x * [[[0.1]], [[2]], [[-1]]])),
    ("CMul", {"parameters": [[[[[1]], [[2]], [[3]]]]]}, lambda x: x * [[[1]], [[2]], [[3]]]),
    ("CAdd", {"parameters": [np.arange(6)]}, lambda x: x + np.arange(6)),
    ("Scale", {"parameters": [np.arange(6), np.ones((4, 1))]}, lambda x: x * np.arange(6) + 1),
    ("InferReshape", {"size": [0, -1, 2], "batchMode": False}, lambda x: x.reshape(-1, 36, 2)),
    ("SoftMax", {"pos": 1}, lambda x: compute_softmax(x, 1)),
    ("SoftMax", {"pos": 3}, lambda x: compute_softmax(x, 3)),
    ("Select", {"dimension": 3, "index": -2}, lambda x: x[:, :, -2]),
    ("Select", {"dimension": -1, "index": 1}, lambda x: x[..., 0]),
    ("Narrow", {"dimension": 4, "offset": 2, "length": 3}, lambda x: x[..., 1:4]),
    ("Narrow", {"dimension": -1, "offset": 2, "length": -2}, lambda x: x[..., 1:-1]),
    ("Reverse", {"dim": 3}, lambda x: x[:, :, ::-1]),
    ("Reshape", {"size": [12, 6], "batchMode": 0}, lambda x: x.reshape(-1, 12, 6)),
    ("Reshape", {"size": [72], "batchMode": 2}, lambda x: x.reshape(-1, 72)),
    ("Reshape", {"size": [5, 8, 9], "batchMode": 1}, lambda x: x.reshape(-1, 8, 9)),
    ("View", {"sizes": [-1]}, lambda x: x.reshape(-1, 72)),
    ("View", {"sizes": [-1, 72]}, lambda x: x.reshape(-1, 72)),
    ("View", {"sizes": [3, -1]}, lambda x: x.reshape(-1, 3, 24)),
    (
        "Transpose",
        {"size": 2, "permutation_0": [2, 4], "permutation_1": [2, 3]},
        lambda x: x.transpose(0, 2, 3, 1),
    ),
    ("Unsqueeze", {"pos": 1, "numInputDims": 3}, lambda x: x[:, None]),
    ("Unsqueeze", {"pos": [3], "numInputDims": UNSET}, lambda x: x[:, :, None]),
    ("Sum", {"dimension": 2, "nInputDims": 3, "sizeAverage": False, "squeeze": True}, lambda x: x.sum(2)),
    ("Mean", {"dimension": 2, "nInputDims": -1, "squeeze": False}, lambda x: x.mean(1, keepdims=True)),
    ("Max", {"dim": 3, "numInputDims": UNSET}, lambda x: x.max(2)),
    ("Min", {"dim": -1, "numInputDims": 3}, lambda x: x.min(3)),
    (
        "Padding",
        {"dim": 1, "pad": -2, "nInputDim": 3, "value": 1.0, "nIndex": 1},
        lambda x: np.pad(x, ((0, 0), (2, 0), (0, 0), (0, 0)), constant_values=1),
    ),
    (
        "SpatialZeroPadding",
        {"padLeft": 1, "padRight": 2, "padTop": 3, "padBottom": 0},
        lambda x: np.pad(x, ((0, 0), (0, 0), (3, 0), (1, 2))),
    ),
]


@pytest.mark.parametrize(
    ("class_name", "attrs", "reference"), SIMPLE_LAYERS, ids=[case[0] for case in SIMPLE_LAYERS]
)
def test_simple_layer_matches_formula(writer, class_name, attrs, reference):
    x = writer.create_random_array(5, 3, 4, 6)
    assert_import_matches(writer, writer.encode_module(class_name, **attrs), x, reference(x))


def compute_convolution(x, weight, bias, stride=(1, 1), pads=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    """`x` is NCHW, and `pads` is (top, bottom, left, right)."""
    x = np.pad(x, ((0, 0), (0, 0), pads[:2], pads[2:]))
    dilated_kernel = (np.array(weight.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, dilated_kernel, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    operands = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in operands], 1)
    return y + bias[:, None, None]


def compute_pooling(x, reduction, kernel, stride, pad, ceil_mode, count_include_pad=False):
    """`x` is NCHW."""
    input_size = np.array(x.shape[2:])
    round_size = np.ceil if ceil_mode else np.floor
    output_size = round_size((input_size + np.multiply(2, pad) - kernel) / stride).astype(int) + 1
    starts_in_padding = (output_size - 1) * stride >= input_size + pad
    output_size[starts_in_padding] -= 1
    y = np.empty((*x.shape[:2], *output_size))
    for index in np.ndindex(*output_size):
        start = np.multiply(index, stride) - pad
        end = np.minimum(start + kernel, input_size + pad)
        window = x[:, :, max(start[0], 0) : end[0], max(start[1], 0) : end[1]]
        y[:, :, *index] = reduction(window, (2, 3))
        if count_include_pad:
            y[:, :, *index] *= window[0, 0].size / np.prod(end - start)
    return y


def create_window_attrs(kernel, stride, pad, prefixes=("k", "d", "pad")):
    attrs = {}
    for prefix, (height, width) in zip(prefixes, (kernel, stride, pad), strict=True):
        attrs |= {f"{prefix}H": height, f"{prefix}W": width}
    return attrs


def create_conv_attrs(input_channels, output_channels, kernel, stride, pad):
    window_attrs = create_window_attrs(kernel, stride, pad, prefixes=("kernel", "stride", "pad"))
    return {"nInputPlane": input_channels, "nOutputPlane": output_channels, **window_attrs}


# The kernel, the stride and the padding.
POOLING_GEOMETRIES = [((3, 2), (2, 3), (1, 0)), ((2, 3), (2, 2), (1, 1)), ((3, 3), (2, 2), (0, 0))]


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("geometry", POOLING_GEOMETRIES)
def test_max_pooling_matches_numpy(writer, geometry, ceil_mode):
    x = writer.create_random_array(2, 3, 7, 10) - 1
    root = writer.SpatialMaxPooling(**create_window_attrs(*geometry), ceil_mode=ceil_mode)
    assert_import_matches(writer, root, x, compute_pooling(x, np.max, *geometry, ceil_mode))


@pytest.mark.parametrize(("count_include_pad", "divide"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("geometry", POOLING_GEOMETRIES)
def test_average_pooling_matches_numpy(writer, geometry, ceil_mode, count_include_pad, divide):
    x = writer.create_random_array(2, 3, 7, 10) - 1
    root = writer.SpatialAveragePooling(
        **create_window_attrs(*geometry), ceilMode=ceil_mode, countIncludePad=count_include_pad, divide=divide
    )
    expected = compute_pooling(x, np.mean, *geometry, ceil_mode, count_include_pad)
    if not divide:
        expected *= np.prod(geometry[0])
    assert_import_matches(writer, root, x, expected)


@pytest.mark.parametrize("package", ["com.intel.analytics.bigdl.nn.", "com.intel.analytics.bigdl.dllib.nn."])
def test_nhwc_network_needs_no_transpose(tmp_path, package):
    writer = BigDLWriter(tmp_path, package)
    x = writer.create_random_array(2, 3, 8, 6)
    weight = writer.create_random_array(5, 3, 3, 2)
    bias = writer.create_random_array(5)
    scale, shift, mean = writer.create_random_array(3, 5)
    root = writer.Sequential(
        writer.SpatialConvolution(
            parameters=[weight.transpose(2, 3, 1, 0)[None], bias],
            **create_conv_attrs(3, 5, (3, 2), (2, 1), (-1, -1)),
            format=NHWC,
        ),
        writer.SpatialBatchNormalization(
            parameters=[scale, shift],
            runningMean=writer.encode_tensor(mean),
            runningVar=writer.encode_tensor(mean**2),
            eps=0.5,
            affine=True,
            dataFormat=NHWC,
        ),
        writer.SpatialCrossMapLRN(size=3, alpha=0.6, beta=0.75, k=2.0, format=NHWC),
        writer.SpatialMaxPooling(**create_window_attrs((2, 3), (2, 2), (-1, -1)), format=NHWC),
        writer.SpatialAveragePooling(
            **create_window_attrs((1, 1), (1, 1), (0, 0)),
            globalPooling=True,
            ceilMode=False,
            countIncludePad=True,
            divide=True,
            format=NHWC,
        ),
    )
    y = np.moveaxis(compute_convolution(x, weight, bias, (2, 1), (0, 1, 0, 1)), 1, 3)
    y = (y - mean) / np.sqrt(mean**2 + 0.5) * scale + shift
    channel_windows = np.eye(5, k=-1) + np.eye(5) + np.eye(5, k=1)
    y = y * (2 + 0.2 * y**2 @ channel_windows) ** -0.75
    y = np.array([[y[:, i : i + 2, j : j + 3].max((1, 2)) for j in (0, 2, 4)] for i in (0, 2)]).mean((0, 1))
    model = assert_import_matches(writer, root, np.moveaxis(x, 1, 3), y[:, None, None])
    assert "transpose" not in {node.op for node in model.graph.nodes}


def test_dilated_and_shared_convolutions_match_numpy(writer):
    x = writer.create_random_array(2, 4, 9, 9)
    weight = writer.create_random_array(6, 4, 3, 2)
    bias = writer.create_random_array(6)
    attrs = {"nInputPlane": 4, "nOutputPlane": 6, "dilationH": 2, "dilationW": 3}
    root = writer.SpatialDilatedConvolution(
        parameters=[weight, bias], **attrs, **create_window_attrs((3, 2), (1, 2), (2, 1))
    )
    assert_import_matches(writer, root, x, compute_convolution(x, weight, bias, (1, 2), (2, 2, 1, 1), (2, 3)))
    grouped = weight[:, :2].reshape(2, 3, 2, 3, 2)
    root = writer.SpatialShareConvolution(
        parameters=[grouped, bias], nGroup=2, **create_conv_attrs(4, 6, (3, 2), (1, 1), (0, 0))
    )
    assert_import_matches(writer, root, x, compute_convolution(x, weight[:, :2], bias, groups=2))


def test_quantized_nhwc_dilated_convolution_matches_numpy(writer):
    x = writer.create_random_array(2, 4, 9, 9)
    bias = writer.create_random_array(6)
    tensor, weight = writer.encode_int8_tensor(writer.create_random_array(6, 3, 2, 4))
    attrs = create_conv_attrs(4, 6, (3, 2), (1, 1), (0, 0)) | {"dilationH": 2, "dilationW": 3, "format": NHWC}
    root = writer.encode_module(
        "quantized.SpatialDilatedConvolution",
        weights=[tensor],
        extra_fields=encode_field(4, writer.encode_tensor(bias)),
        **attrs,
    )
    actual = bq.quantize(writer.save(root), input_shape=(9, 9, 4)).predict(np.moveaxis(x, 1, 3))
    expected = compute_convolution(x, np.moveaxis(weight, 3, 1), bias, dilation=(2, 3))
    assert compute_relative_error(np.moveaxis(actual, 3, 1), expected) < 0.01


def test_quantized_grouped_convolution_reads_bias_from_container(writer):
    x = writer.create_random_array(2, 4, 6, 6)
    bias = writer.create_random_array(6)
    tensors, groups = zip(
        *(writer.encode_int8_tensor(writer.create_random_array(3, 2, 3, 3)) for _ in range(2)), strict=True
    )
    attrs = create_conv_attrs(4, 6, (3, 3), (1, 1), (0, 0))
    layer = writer.encode_module("quantized.SpatialConvolution", weights=list(tensors), nGroup=2, **attrs)
    model = bq.quantize(
        writer.save(writer.Sequential(layer, parameters=[*tensors, bias])), input_shape=(4, 6, 6)
    )
    expected = compute_convolution(x, np.concatenate(groups), bias, groups=2)
    assert compute_relative_error(model.predict(x), expected) < 0.01
    with pytest.warns(UserWarning, match="without its bias"):
        bq.import_model(writer.save(layer), input_shape=(4, 6, 6))


def test_text_classifier_matches_numpy_and_rejects_invalid_ids(writer):
    table = writer.create_random_array(9, 4)
    weight = writer.create_random_array(5, 8)
    bias = writer.create_random_array(5)
    root = writer.Sequential(
        writer.LookupTable(parameters=[table], maxNorm=1.0, normType=2.0),
        writer.TemporalConvolution(
            parameters=[weight, bias], inputFrameSize=4, outputFrameSize=5, kernelW=2, strideW=1
        ),
        writer.TemporalMaxPooling(kW=3, dW=-1),
        writer.Squeeze(dims=[2], batchMode=False),
    )
    ids = np.array([[1, 9, 2, 3], [4, 4, 8, 1]], np.float32)
    embeddings = (table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1))[ids.astype(int) - 1]
    bigrams = np.concatenate([embeddings[:, :-1], embeddings[:, 1:]], 2)
    model = assert_import_matches(writer, root, ids, (bigrams @ weight.T + bias).max(1))
    rows = np.array([[1, 2, 3, last] for last in (9, 0, 10, 2.5, -1)], np.float32)
    for variant in model, bq.quantize(model):
        errors = variant.score_arrow([pa.array(list(rows))]).result.field("prediction_error")
        assert errors.is_null().to_pylist() == [True, False, False, False, False]


def test_one_input_holds_ids_and_features(writer):
    table = writer.create_random_array(5, 3)
    x = np.array([[2, 0.5, -1.5], [5, 0.25, 7]], np.float32)
    lookup = writer.LookupTable(
        parameters=[table], maskZero=True, paddingValue=5.0, maxNorm=1.7976931348623157e308
    )
    root = writer.Concat(
        writer.Sequential(writer.Select(dimension=2, index=1), lookup),
        writer.Narrow(dimension=2, offset=2, length=2),
        dimension=2,
    )
    assert_import_matches(writer, root, x, np.hstack([[table[1], np.zeros(3)], x[:, 1:]]))


def test_table_layers_match_numpy(writer):
    a = writer.create_random_array(4, 3)
    b = writer.create_random_array(4, 5)
    weight = writer.create_random_array(3, 5)
    c = b @ weight.T
    merges = ("CAddTable", "CSubTable", "CMulTable", "CDivTable", "CMaxTable", "CAveTable")
    root = writer.Sequential(
        writer.ParallelTable(writer.Identity(), writer.encode_linear(weight)),
        writer.ConcatTable(
            *map(writer.encode_module, merges),
            writer.MapTable(writer.Abs()),
            writer.SelectTable(index=2),
            writer.SelectTable(index=-1),
        ),
        writer.FlattenTable(),
        writer.NarrowTable(offset=2, length=-1),
        writer.JoinTable(dimension=1, nInputDims=1),
    )
    expected = np.hstack([a - c, a * c, a / c, np.maximum(a, c), (a + c) / 2, abs(a), abs(c), c, a])
    assert_import_matches(writer, root, {"input_1": a, "input_2": b}, expected)


def test_graph_has_named_inputs_and_indexed_edges(writer):
    user = writer.create_random_array(4, 2, 3)
    item = writer.create_random_array(4, 5)
    weight = writer.create_random_array(3, 5)
    root = writer.encode_graph(
        ["user", "item"],
        ["match", "first"],
        user=(writer.SplitTable(dimension=1, nInputDims=2),),
        item=(writer.encode_linear(weight),),
        match=(writer.DotProduct(), ("user", 2), "item"),
        first=(writer.Tanh(), ("user", 1)),
    )
    with pytest.raises(bq.InputError, match=r"input_shape=\[\(...,\), \(5,\)\]"):
        bq.import_model(writer.save(root))
    model = bq.import_model(writer.save(root), input_shape={"item": (5,), "user": (2, 3)})
    actual = model.predict({"user": user, "item": item})
    assert compute_relative_error(actual["match"], (user[:, 1] * (item @ weight.T)).sum(1)) < 1e-5
    assert compute_relative_error(actual["first"], np.tanh(user[:, 0])) < 1e-5


def test_view_folds_time_into_batch_axis(writer):
    x = writer.create_random_array(2, 3, 2, 4, 4)
    weight = writer.create_random_array(5, 8)
    kernels = writer.create_random_array(2, 2, 3, 3)
    bias = writer.create_random_array(2)
    conv = writer.SpatialConvolution(
        parameters=[kernels[None], bias], **create_conv_attrs(2, 2, (3, 3), (1, 1), (0, 0))
    )
    root = writer.Sequential(
        writer.TimeDistributed(layer=conv),
        writer.View(sizes=[8]),
        writer.encode_linear(weight),
        writer.SoftMax(),
        writer.View(sizes=[3, 5]),
    )
    frames = compute_convolution(x.reshape(6, 2, 4, 4), kernels, bias)
    assert_import_matches(writer, root, x, compute_softmax(frames.reshape(2, 3, 8) @ weight.T, 2))


@pytest.mark.parametrize("inline", [True, False], ids=["inline", "weight_file"])
def test_legacy_fields_read_strided_float64_storage(writer, inline):
    x = writer.create_random_array(4, 3)
    storage = writer.create_random_array(20)
    weight = writer.encode_tensor(
        storage, shape=(2, 3), strides=(2, 4), offset=3, inline=inline, float64=True
    )
    fields = encode_field(3, weight) + encode_field(4, writer.encode_tensor(storage[:2], inline=inline))
    root = writer.Linear(inputSize=3, outputSize=2, withBias=True, extra_fields=fields)
    path, weights_path = writer.save_split(root)
    model = bq.import_model(path, weights=None if inline else weights_path)
    expected = x @ storage[2:14].reshape(3, 4)[:, ::2] + storage[:2]
    assert compute_relative_error(model.predict(x), expected) < 1e-6


def test_keras_model_records_input_shape(writer):
    x = writer.create_random_array(4, 2, 3)
    shape = encode_field(13, encode_field(3, -1) + encode_field(3, 2) + encode_field(3, 3))
    root = writer.encode_module(
        "keras.Sequential",
        writer.Sequential(writer.encode_module("keras.Activation", writer.Tanh())),
        extra_fields=shape,
    )
    assert compute_relative_error(bq.import_model(writer.save(root)).predict(x), np.tanh(x)) < 1e-6


def test_rank_dependent_layer_keeps_its_saved_node_name(writer):
    model = bq.import_model(writer.save(writer.SoftMax()), input_shape=3)
    assert [node.name for node in model.graph.nodes] == ["_ByRank"]  # part of the content_hash
