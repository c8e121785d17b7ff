import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, list_node_ops

from bigquant_spark.passes import optimize_graph


def test_channels_first_network_becomes_channels_last():
    builder = RandomWeightBuilder((3, 6, 5))
    x = builder.add_node("pad", "x", widths=((0, 0), (1, 0), (2, 1)))
    stem = builder.add_relu(builder.add_affine(builder.add_channels_first_convolution(x, 4), (4, 1, 1)))
    branch = builder.add_affine(builder.add_channels_first_convolution(stem, 4), (4, 1, 1))
    shortcut = builder.add_channels_first_convolution(stem, 4, 1, 0)
    block = builder.add_relu(builder.add_node("binary", branch, shortcut, kind="add"))
    x = builder.add_node("concat", block, stem, axis=-3)
    y = builder.add_linear(builder.add_node("reshape", x, shape=(8 * 7 * 8,)), 2)
    graph = builder.apply_pass(optimize_graph, y)
    assert list_node_ops(graph) == ["conv", "conv", "conv", "concat", "reshape", "linear"]
    first, second, third = graph.nodes[:3]
    assert first.attrs["input_layout"] == "NCHW"
    assert first.attrs["padding"] == (2, 3, 1, 2)
    assert third.inputs == (first.output, second.output)
    assert third.attrs["activation"] == ("relu",)


def test_channel_shuffle_becomes_one_transpose():
    builder = RandomWeightBuilder((3, 4, 5))
    x = builder.add_node("reshape", builder.add_channels_first_convolution("x", 6), shape=(2, 3, 4, 5))
    x = builder.add_node("reshape", builder.add_node("transpose", x, axes=(1, 0, 2, 3)), shape=(6, 4, 5))
    y = builder.add_node("transpose", builder.add_channels_first_convolution(x, 2), axes=(1, 2, 0))
    graph = builder.apply_pass(optimize_graph, y)
    assert list_node_ops(graph) == ["conv", "reshape", "transpose", "reshape", "conv"]
    assert graph.nodes[2].attrs["axes"] == (0, 1, 3, 2)
    assert graph.nodes[4].attrs["input_layout"] == "NHWC"


def test_transpose_of_unit_axes_becomes_a_reshape():
    builder = RandomWeightBuilder((1, 3, 4))
    y = builder.add_node("transpose", "x", axes=(1, 0, 2))
    assert list_node_ops(builder.apply_pass(optimize_graph, y)) == ["reshape"]


def test_reshape_sinks_so_that_an_activation_fuses():
    builder = RandomWeightBuilder((4,))
    y = builder.add_relu(builder.add_node("reshape", builder.add_linear("x", 6), shape=(2, 3)))
    assert list_node_ops(builder.apply_pass(optimize_graph, y)) == ["linear", "reshape"]


@pytest.mark.parametrize(("scale", "expected"), [(0.5, ["pool"]), (-0.5, ["affine", "pool", "affine"])])
def test_only_positive_scales_cancel_around_a_max_pool(scale, expected):
    builder = RandomWeightBuilder((4, 4, 2))
    x = builder.add_node("affine", "x", weights={"scale": np.array(scale), "shift": np.array(0.0)})
    x = builder.add_node("pool", x, kind="max", kernel=(2, 2))
    y = builder.add_node("affine", x, weights={"scale": np.array(1 / scale), "shift": np.array(0.0)})
    assert list_node_ops(builder.apply_pass(optimize_graph, y)) == expected
