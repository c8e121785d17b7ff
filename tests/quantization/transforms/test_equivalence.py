"""Each transform changes the graph as intended, and preserves its function."""

import numpy as np
import pytest
from support import networks
from support.graphs import compute_relative_error
from support.quantization_oracles import evaluate_graph_output

from bigquant_spark.graph.analysis import is_depthwise
from bigquant_spark.quantization.transforms.channel_rescaling import (
    ChannelRescaler,
    ChannelRescaling,
    can_rescale_input,
    is_rescaled_value,
)
from bigquant_spark.quantization.transforms.equalization import equalize_input_features
from bigquant_spark.quantization.transforms.fold_normalization import fold_pixel_normalization
from bigquant_spark.quantization.transforms.per_pixel_quantization import convert_pointwise_to_linear

MODELS = {
    "mlp": (networks.build_mlp, networks.make_features(5)),
    "cnn": (networks.build_cnn, networks.make_images(3)),
    "mobile": (lambda: networks.build_mobile_block(3), networks.make_images(3) / 100),
    "encoder": (networks.build_encoder, networks.make_token_rows(4)),
}


def build_case(name):
    build_model, rows = MODELS[name]
    return build_model(), rows


def assert_equivalent(model, graph, rows):
    expected = evaluate_graph_output(model, model.graph, rows)
    assert compute_relative_error(evaluate_graph_output(model, graph, rows), expected) < 1e-5


def list_ops(graph):
    return [node.op for node in graph.nodes]


@pytest.mark.parametrize(
    ("model_name", "expected_absorbing_layers"),
    [
        ("mlp", {"layer0", "layer1"}),
        ("cnn", {"affine", "inner"}),
        ("mobile", {"expand", "gated"}),
        ("encoder", set()),
    ],
)
def test_channel_rescaling_preserves_the_function(model_name, expected_absorbing_layers):
    model, rows = build_case(model_name)
    rng = np.random.default_rng(0)
    rescaler = ChannelRescaler(model.graph)
    rescalings = {}
    for node in filter(can_rescale_input, model.graph.nodes):
        channel_count = node.weights["weight"].shape[0 if is_depthwise(node) else -1]
        center = (
            rng.normal(size=channel_count) if rescaler.can_center_input(node) else np.zeros(channel_count)
        )
        rescalings[node.name] = ChannelRescaling(center, rng.lognormal(size=channel_count))

    graph = rescaler.rescale_inputs(rescalings)
    nodes = {node.name: node for node in graph.nodes}
    assert rescalings
    assert all(is_rescaled_value(nodes[name].inputs[0]) for name in rescalings)
    absorbing_layers = {node.name for node in model.graph.nodes if is_rescaled_value(nodes[node.name].output)}
    assert absorbing_layers == expected_absorbing_layers
    assert_equivalent(model, graph, rows)


def test_input_equalization_preserves_the_function():
    feature_scales = np.geomspace(1, 1000, 48)

    def fold_scaler(weights):
        weights[0]["weight"] /= feature_scales

    model = networks.build_mlp(edit_weights=fold_scaler)
    graph = equalize_input_features(model.graph)
    assert list_ops(graph) == ["affine", *list_ops(model.graph)]
    column_norms = np.linalg.norm(graph.nodes[1].weights["weight"], axis=0)
    assert column_norms.max() < 2 * column_norms.min()
    assert_equivalent(model, graph, np.float32(networks.make_features(5) * feature_scales))


def test_pointwise_to_linear_conversion_preserves_the_function():
    model, rows = build_case("mobile")
    graph = convert_pointwise_to_linear(model.graph)
    assert list_ops(model.graph)[-1] == "conv"
    assert list_ops(graph) == [*list_ops(model.graph)[:-1], "linear"]
    assert_equivalent(model, graph, rows)


def test_normalization_folding_preserves_the_function():
    model, rows = build_case("cnn")
    graph = fold_pixel_normalization(model.graph)
    assert list_ops(model.graph)[:3] == ["cast", "affine", "conv"]
    assert list_ops(graph) == ["cast", *list_ops(model.graph)[2:]]
    assert_equivalent(model, graph, rows)


@pytest.mark.parametrize(
    ("transform", "model_name"),
    [
        *((convert_pointwise_to_linear, name) for name in ("mlp", "cnn", "encoder")),
        *((fold_pixel_normalization, name) for name in ("mlp", "mobile", "encoder")),
        (equalize_input_features, "mlp"),
    ],
)
def test_transform_leaves_a_graph_without_its_pattern_unchanged(transform, model_name):
    model, _ = build_case(model_name)
    for actual, expected in zip(transform(model.graph).nodes, model.graph.nodes, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))
