"""`quantize` with and without calibration rows, against the NumPy definition of the float model."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import networks
from support.graphs import quantize_weights_to_int8
from support.networks import get_node, make_dense_weights, make_features, make_images
from support.quantization_oracles import list_precisions, measure_l2_error

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder

MODEL_FAMILIES = {
    "mlp": (networks.build_mlp, make_features),
    "cnn": (networks.build_cnn, make_images),
    "encoder": (networks.build_encoder, networks.make_token_rows),
}
parametrize_model_family = pytest.mark.parametrize(
    ("build_model", "make_rows"), MODEL_FAMILIES.values(), ids=MODEL_FAMILIES
)
parametrize_calibration = pytest.mark.parametrize(
    "is_calibrated", [False, True], ids=["no-data", "calibrated"]
)


def list_float_layers(model):
    return [
        node.name for node in model.graph.nodes if "weight" in node.weights and node.precision == "float32"
    ]


def make_float_images(count, seed=1):
    return (make_images(count, seed).astype(np.float32) - 128) / 64


@parametrize_model_family
@parametrize_calibration
def test_quantize_converts_every_layer_of_a_well_scaled_model(build_model, make_rows, is_calibrated):
    float_model = build_model()
    model = bq.quantize(float_model, make_rows(64) if is_calibrated else None)
    expected_precision = "int16" if build_model is networks.build_mlp and not is_calibrated else "int8"
    assert set(list_precisions(model)) == {expected_precision}
    assert all(node.precision_reason for node in model.graph.nodes if "weight" in node.weights)
    assert model.report["checked"] == is_calibrated
    assert measure_l2_error(float_model, model, make_rows(64, seed=2)) < 0.03


@parametrize_model_family
@parametrize_calibration
def test_quantize_is_deterministic_and_leaves_the_float_model_unchanged(
    build_model, make_rows, is_calibrated
):
    float_model = build_model()
    pickled_graph = pickle.dumps(float_model.graph)
    calibration = make_rows(16) if is_calibrated else None
    first = bq.quantize(float_model, calibration)
    second = bq.quantize(float_model, calibration)
    assert first.content_hash == second.content_hash
    assert pickle.dumps(float_model.graph) == pickled_graph
    expected = second.predict(make_rows(3))
    first.release()
    float_model.release()
    np.testing.assert_array_equal(second.predict(make_rows(3)), expected)


def test_quantize_copies_the_int8_weights_of_the_source():
    source = bq.FloatModel(quantize_weights_to_int8(networks.build_mlp().graph))
    expected = source.predict(make_features(4))
    model = bq.quantize(source)
    source.release()
    np.testing.assert_array_equal(model.predict(make_features(4)), expected)


@parametrize_calibration
@pytest.mark.parametrize("is_scaler_folded", [False, True], ids=["scaler", "folded"])
@pytest.mark.parametrize("offset", [2, 300])
def test_quantize_preserves_raw_features_of_any_scale(is_calibrated, is_scaler_folded, offset):
    std = np.geomspace(0.01, 1e5, 48)
    mean = std * np.r_[offset, np.ones(47)]
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (48,))
    weights = make_dense_weights(rng, 64, 48)
    if is_scaler_folded:
        weights = {
            "weight": weights["weight"] / std,
            "bias": weights["bias"] - weights["weight"] @ (mean / std),
        }
    else:
        x = builder.add_node("affine", x, weights={"scale": 1 / std, "shift": -mean / std})
    x = builder.add_node("linear", x, weights=weights, activation=("relu",))
    y = builder.add_node("linear", x, weights=make_dense_weights(rng, 8, 64))
    float_model = bq.FloatModel(builder.build_graph({"y": y}))
    rows = (make_features(400) * std + mean).astype(np.float32)
    model = bq.quantize(float_model, rows[:200] if is_calibrated else None)
    assert measure_l2_error(float_model, model, rows[200:]) < 0.025
    assert not list_float_layers(model)


def test_data_free_quantization_is_accurate_on_rows_far_smaller_than_synthetic_ones():
    def scale_first_layer(weights):
        weights[0]["weight"] *= 1000

    float_model = networks.build_mlp(edit_weights=scale_first_layer)
    assert measure_l2_error(float_model, bq.quantize(float_model), make_features(100) / 1000) < 0.025


def add_outlier_channel(weights):
    for key in ("weight", "bias"):
        weights[0][key][5] *= 100
    weights[1]["weight"][:, 5] /= 100


OUTLIER_MODELS = {
    "after-relu": (lambda: networks.build_mlp(edit_weights=add_outlier_channel), make_features),
    "after-gelu": (
        lambda: networks.build_mlp(edit_weights=add_outlier_channel, activation=("gelu",)),
        make_features,
    ),
    "in-a-residual": (lambda: networks.build_encoder(outlier=100), networks.make_token_rows),
}


@parametrize_calibration
@pytest.mark.parametrize(("build_model", "make_rows"), OUTLIER_MODELS.values(), ids=OUTLIER_MODELS)
def test_quantize_is_accurate_with_a_channel_100_times_larger(build_model, make_rows, is_calibrated):
    float_model = build_model()
    model = bq.quantize(float_model, make_rows(128) if is_calibrated else None)
    round_to_nearest_model = bq.FloatModel(quantize_weights_to_int8(build_model().graph))
    rows = make_rows(128, seed=2)
    assert measure_l2_error(float_model, round_to_nearest_model, rows) > 0.05
    assert measure_l2_error(float_model, model, rows) < 0.03
    assert not list_float_layers(model)


def test_smoothquant_after_a_relu_uses_cross_layer_equalization():
    model = bq.quantize(networks.build_mlp(edit_weights=add_outlier_channel), make_features(128))
    assert "smoothed" in get_node(model, "layer1").precision_reason
    assert [node.op for node in model.graph.nodes] == ["linear"] * 3


def test_smoothquant_folds_into_an_affine_with_a_scalar_center():
    feature_scales = np.geomspace(1, 1000, 48)
    builder = GraphBuilder()
    centering = {"center": np.float32(5000), "scale": np.float32(2), "shift": np.float32(0)}
    x = builder.add_node("affine", builder.add_input("x", "float32", (48,)), weights=centering)
    weights = make_dense_weights(np.random.default_rng(0), 16, 48)
    weights["weight"] /= feature_scales
    y = builder.add_node("linear", x, name="first", weights=weights)
    float_model = bq.FloatModel(builder.build_graph({"y": y}))
    rows = np.float32(5000 + make_features(400) * feature_scales)
    model = bq.quantize(float_model, rows)
    assert "smoothed" in get_node(model, "first").precision_reason
    assert measure_l2_error(float_model, model, rows) < 0.03


@pytest.mark.parametrize(
    ("params", "expected_precision"), [(bq.QuantParams(), "int16"), (bq.QuantParams.bigquant(), "float32")]
)
def test_data_free_quantization_keeps_a_sensitive_embedding_out_of_int8(params, expected_precision):
    rng = np.random.default_rng(0)
    channel_scales = np.r_[300, np.ones(63)]
    head_weights = make_dense_weights(rng, 32, 64)
    head_weights["weight"] /= channel_scales
    table = {"weight": rng.normal(size=(200, 64)) * channel_scales}
    builder = GraphBuilder()
    x = builder.add_node("embedding", builder.add_input("id", "int64", ()), name="table", weights=table)
    float_model = bq.FloatModel(
        builder.build_graph({"y": builder.add_node("linear", x, weights=head_weights)})
    )
    model = bq.quantize(float_model, params=params)
    assert get_node(model, "table").precision == expected_precision
    assert measure_l2_error(float_model, model, np.arange(200)) < 0.03


def test_first_convolution_reads_unnormalized_pixels():
    cast, stem = bq.quantize(networks.build_cnn()).graph.nodes[:2]
    assert (cast.op, stem.name, stem.inputs) == ("cast", "stem", cast.outputs)


def test_centered_normalization_is_folded_with_its_center():
    graph = networks.build_cnn().graph
    graph.nodes[1].weights |= {"center": np.float32([120, 110, 100]), "shift": np.zeros(3, np.float32)}
    float_model = bq.FloatModel(graph)
    model = bq.quantize(float_model)
    assert "affine" not in [node.op for node in model.graph.nodes[:2]]
    assert measure_l2_error(float_model, model, make_images(16)) < 0.03


def test_static_quantization_is_shared_through_concat_and_max_pool():
    model = bq.quantize(networks.build_cnn(), make_images(32))
    assert len({model.graph.static_qparams[name] for name in ("left", "right", "joined", "pooled")}) == 1
    u8_layers = {layer.name for layer in bq.inspect(model).layers if layer.output.startswith("u8")}
    assert u8_layers == {"cast", "stem", "left", "right", "joined", "pooled", "inner"}


@pytest.mark.parametrize(("channel_scale_ratio", "is_static"), [(1, True), (100, False)])
def test_depthwise_input_is_static_only_if_its_channels_have_similar_scales(channel_scale_ratio, is_static):
    float_model = networks.build_mobile_block(channel_scale_ratio)
    model = bq.quantize(float_model, make_float_images(32))
    assert ("expand" in model.graph.static_qparams) == is_static
    assert get_node(model, "depthwise").precision == "float32"
    assert get_node(model, "project").op == "linear"
    assert measure_l2_error(float_model, model, make_float_images(16, seed=2)) < 0.04


def test_memory_bound_layer_is_int8_only_if_its_input_is_static():
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_input("image", "float32", (16, 16, 3))
    for name, shape in {"stem": (8, 1, 1, 3), "memory_bound": (64, 1, 1, 8), "wide": (64, 3, 3, 64)}.items():
        x = builder.add_node(
            "conv", x, name=name, weights=make_dense_weights(rng, *shape), activation=("relu",)
        )
    float_model = bq.FloatModel(builder.build_graph({"y": x}))
    assert list_float_layers(bq.quantize(float_model)) == ["stem", "memory_bound"]
    assert list_float_layers(bq.quantize(float_model, make_float_images(32))) == ["stem"]


@parametrize_calibration
def test_small_head_stays_in_float(is_calibrated):
    float_model = networks.build_mlp((48, 96, 64, 2))
    model = bq.quantize(float_model, make_features(512) if is_calibrated else None)
    assert list_float_layers(model) == ["layer2"]
    assert measure_l2_error(float_model, model, make_features(64, seed=2)) < 0.03


@pytest.mark.parametrize(("row_count", "is_static"), [(1, False), (7, False), (8, True)])
def test_quantize_accepts_a_few_calibration_rows(row_count, is_static):
    model = bq.quantize(networks.build_cnn(), iter(make_images(row_count)))
    assert model.report["rows"] + model.report["calibration_rows"] == row_count
    assert bool(model.graph.static_qparams) == is_static


def test_quantize_accepts_bigquant_params():
    float_model = networks.build_cnn()
    params = bq.QuantParams.bigquant()
    model = bq.quantize(float_model, make_images(32), params=params)
    int_nodes = [node for node in model.graph.nodes if node.precision != "float32"]
    assert (
        {node.weights["weight"].params.quant for node in int_nodes} == {model.graph.quant_params} == {params}
    )
    assert measure_l2_error(float_model, model, make_images(32, seed=2)) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": np.empty((0, 48), np.float32)}, "no rows"),
        ({"calibration": np.r_[make_features(20), np.full((1, 48), np.nan)]}, "Row 20: non-finite"),
        ({"calibration": np.full((20, 48), 3e38, np.float32)}, "NaN or infinity for a calibration row"),
        ({"tolerance": 0}, "above 0.*not 0"),
        ({"tolerance": float("nan")}, "above 0.*not nan"),
        ({"tolerance": "5%"}, "above 0.*not '5%'"),
    ],
)
def test_quantize_rejects_invalid_arguments(options, message):
    with pytest.raises(bq.InputError, match=message):
        bq.quantize(networks.build_mlp(), **options)


def test_importing_config_does_not_load_the_quantizer():
    script = "import sys, bigquant_spark.quantization.config; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in modules if name.startswith("bigquant_spark.quantization.")] == [
        "bigquant_spark.quantization.config"
    ]
    assert "numpy" not in modules
