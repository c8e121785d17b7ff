"""A fused block gives the same bits as its layers do one after another."""

import numpy as np
import pytest
from support.graphs import sample_normal

from bigquant_spark.native import QuantizedTensor, QuantParams, StaticQuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder, get_operator
from bigquant_spark.runtime import Batch, Session

SHAPE = (23, 17, 8)
UNFUSED = PlanOptions(block_fusion=FastPath.DISABLED)
FUSED_IN_SMALL_TILES = PlanOptions(block_fusion=FastPath.FORCED, block_tile_bytes=1, min_macs_per_thread=1)
QPARAMS = StaticQuantParams.from_bounds(-4, 4)


def add_conv(builder, rng, name, inputs, weight_shape, weight_scale=1.0, **attrs):
    weights = {"weight": sample_normal(rng, *weight_shape) * weight_scale}
    return builder.add_node("conv", *inputs, name=name, weights=weights, **attrs)


def add_input(builder, shape=SHAPE):
    return builder.add_node("activation", builder.add_input("x", "float32", shape), activation=("tanh",))


def build_inverted_residual(rng, kernel_size=3, geometry=None, extra_outputs=(), shape=SHAPE):
    """Expansion, depthwise convolution and projection, with a residual if the sizes allow one."""
    same_padding = {"padding": (kernel_size // 2,) * 4}
    geometry = geometry or same_padding
    builder = GraphBuilder()
    x = add_input(builder, shape)
    y = add_conv(builder, rng, "expand", [x], (44, 1, 1, 8), 1 / 3, activation=("relu",))
    y = add_conv(
        builder, rng, "window", [y], (44, kernel_size, kernel_size, 1), 1 / kernel_size, groups=44, **geometry
    )
    y = add_conv(builder, rng, "project", [y, x] if geometry == same_padding else [y], (8, 1, 1, 44))
    return builder.build_graph({"y": y} | {value: value for value in extra_outputs})


def quantize_statically(graph, values=("activation", "expand", "window")):
    """Gives `values` static parameters, and the layers on both sides of the window layer int8 weights."""
    graph.static_qparams = dict.fromkeys(values, QPARAMS)
    for node in graph.nodes:
        if node.name in ("expand", "project"):
            params = get_operator(node).get_weight_params(node, QuantParams())
            node.weights["weight"] = QuantizedTensor.from_floats(node.weights["weight"], params)
    return graph


def list_fused_nodes(session):
    steps = session.describe_plan().steps
    return [name for step in steps if step.kernel == "fused_block" for name in step.nodes]


def assert_fusion_changes_no_bit(graph, x, expected_nodes):
    with Session(graph, UNFUSED) as session:
        assert list_fused_nodes(session) == []
        expected = session.run(Batch({"x": x}), threads=1)
    with Session(graph, FUSED_IN_SMALL_TILES) as session:
        assert list_fused_nodes(session) == expected_nodes
        np.testing.assert_equal(session.run(Batch({"x": x}), threads=1), expected)
        np.testing.assert_array_equal(session.run(Batch({"x": x[:1]}), threads=2)["y"], expected["y"][:1])


@pytest.mark.parametrize("is_quantized", [False, True], ids=["float", "u8"])
@pytest.mark.parametrize(
    ("extra_outputs", "expected_nodes"),
    [
        ((), ["expand", "window", "project"]),
        (("expand",), ["window", "project"]),
        (("window",), ["expand", "window"]),
    ],
)
@pytest.mark.parametrize(
    ("kernel_size", "geometry"),
    [
        (3, {"padding": (1, 1, 1, 1)}),
        (5, {"stride": (2, 2), "padding": (1, 1, 2, 2)}),
        (3, {"dilation": (3, 2), "padding": (12, 0, 12, 0)}),
        (2, {"stride": (4, 1)}),
    ],
)
def test_fused_depthwise_block_changes_no_bit(
    kernel_set_name, rng, is_quantized, extra_outputs, expected_nodes, kernel_size, geometry
):
    graph = build_inverted_residual(rng, kernel_size, geometry, extra_outputs)
    if is_quantized:
        quantize_statically(graph)
    assert_fusion_changes_no_bit(graph, sample_normal(rng, 3, *SHAPE), expected_nodes)


@pytest.mark.parametrize("is_quantized", [False, True], ids=["float", "u8"])
@pytest.mark.parametrize("kind", ["max", "mean"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1, 1, 1)},
        {"kernel": (2, 2), "stride": (3, 1)},
        {"kernel": (5, 3), "padding": (0, 0, 4, 2)},
    ],
)
def test_fused_pool_block_changes_no_bit(kernel_set_name, rng, is_quantized, kind, window):
    builder = GraphBuilder()
    y = add_conv(builder, rng, "expand", [add_input(builder)], (44, 2, 2, 8), 1 / 6)
    y = builder.add_node("pool", y, name="window", kind=kind, **window)
    graph = builder.build_graph({"y": add_conv(builder, rng, "project", [y], (8, 1, 1, 44))})
    expected_nodes = ["expand", "window", "project"]
    if is_quantized:
        quantize_statically(graph)
    if is_quantized and kind == "mean":  # the mean is float, so a step quantizes it for the projection
        expected_nodes.remove("project")
    assert_fusion_changes_no_bit(graph, sample_normal(rng, 3, *SHAPE), expected_nodes)


def test_dynamically_quantized_consumer_is_not_fused(rng):
    graph = quantize_statically(build_inverted_residual(rng), values=())
    assert_fusion_changes_no_bit(graph, sample_normal(rng, 3, *SHAPE), ["expand", "window"])


@pytest.mark.parametrize(
    ("value", "expected_nodes"), [("expand", ["window", "project"]), ("window", ["expand", "window"])]
)
def test_value_with_a_saturation_check_is_not_fused(rng, value, expected_nodes):
    graph = quantize_statically(build_inverted_residual(rng))
    graph.static_qparams[value] = StaticQuantParams.from_bounds(-1, 1, has_saturation_check=True)
    assert_fusion_changes_no_bit(graph, sample_normal(rng, 3, *SHAPE), expected_nodes)


def test_fusion_does_not_hide_nan_from_the_finite_check(rng):
    builder = GraphBuilder()
    y = builder.add_node("formula", builder.add_input("x", "float32", SHAPE), function="sqrt")
    y = add_conv(builder, rng, "expand", [y], (44, 1, 1, 8))
    y = add_conv(builder, rng, "window", [y], (44, 3, 3, 1), groups=44)
    graph = builder.build_graph({"y": add_conv(builder, rng, "project", [y], (8, 1, 1, 44))})
    quantize_statically(graph, ["window"])
    x = np.abs(sample_normal(rng, 3, *SHAPE))
    x[1, 5, 5, 5] = -1
    with Session(graph, FUSED_IN_SMALL_TILES) as session:
        assert list(session.run_with_status(Batch({"x": x}), threads=1).invalid_rows) == [1]


@pytest.mark.parametrize(
    ("shape", "expected_nodes"), [(SHAPE, []), ((64, 64, 8), ["expand", "window", "project"])]
)
def test_only_large_feature_maps_are_fused_by_default(rng, shape, expected_nodes):
    with Session(build_inverted_residual(rng, shape=shape)) as session:
        assert list_fused_nodes(session) == expected_nodes


@pytest.mark.parametrize(
    ("channels", "expected"),
    [(16, [("first",), ("middle", "second")]), (8, [("first", "middle"), ("second",)])],
    ids=["widening", "same_width"],
)
def test_pointwise_layer_between_windows_fuses_with_its_wider_side(rng, channels, expected):
    builder = GraphBuilder()
    y = add_conv(builder, rng, "first", [add_input(builder)], (8, 3, 3, 1), groups=8)
    y = add_conv(builder, rng, "middle", [y], (channels, 1, 1, 8))
    y = add_conv(builder, rng, "second", [y], (channels, 3, 3, 1), groups=channels)
    graph = builder.build_graph({"y": y})
    with Session(graph, FUSED_IN_SMALL_TILES) as session:
        assert [step.nodes for step in session.describe_plan().steps[-2:]] == expected
    assert_fusion_changes_no_bit(graph, sample_normal(rng, 2, *SHAPE), list(max(expected, key=len)))
