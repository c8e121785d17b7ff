"""The depthwise kernel against a chain of FMAs, bit for bit."""

import numpy as np
import pytest
from support import arithmetic
from support.graphs import sample_normal
from support.native_runs import run_and_get_paths

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session

pytestmark = pytest.mark.usefixtures("kernel_set_name")

INPUT_QPARAMS = StaticQuantParams(1 / 16, 100)


def sample_layer(rng, kernel_width, horizontal_stride):
    """Returns a random input shape, with a weight and attributes that are valid for it."""
    kernel = (int(rng.integers(1, 6)), kernel_width)
    stride = (int(rng.integers(1, 4)), horizontal_stride)
    dilation = (int(rng.integers(1, 3)), 2 if rng.random() < 0.15 else 1)
    max_side_padding = kernel_width if rng.random() < 0.3 else kernel_width // 2
    padding = rng.integers([5, max_side_padding, 5, max_side_padding], endpoint=True)
    size = [(k - 1) * d + 1 + rng.integers(n) for k, d, n in zip(kernel, dilation, (6, 45), strict=True)]
    channels = int(rng.choice([2, 16, 21, 64, 75, 136]))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return (2, *size, channels), sample_normal(rng, channels, *kernel, 1), geometry


@pytest.mark.parametrize("is_u8", [False, True], ids=["float", "u8"])
@pytest.mark.parametrize("has_residual", [False, True], ids=["no_residual", "residual"])
@pytest.mark.parametrize(("kernel_width", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 1), (4, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_depthwise_accumulates_in_weight_order(seed, kernel_width, stride, has_residual, is_u8):
    rng = np.random.default_rng([seed, kernel_width, stride, has_residual])
    shape, weight, geometry = sample_layer(rng, kernel_width, stride)
    x = np.float32(rng.integers(-100, 156, shape) * INPUT_QPARAMS.scale)
    weights = {"weight": weight, "bias": sample_normal(rng, len(weight))}
    accumulators = np.stack([arithmetic.convolve_depthwise(image, weight, **geometry) for image in x])
    arrays = {"x": x}
    if has_residual:
        arrays["residual"] = sample_normal(rng, *accumulators.shape)
    builder = GraphBuilder()
    source, *residual = (
        builder.add_input(name, "float32", array.shape[1:]) for name, array in arrays.items()
    )
    source = builder.add_node("activation", source, activation=("clip", -10.0, 10.0))
    y = builder.add_node(
        "conv", source, *residual, weights=weights, groups=len(weight), activation=("relu",), **geometry
    )
    graph = builder.build_graph({"y": y})
    graph.static_qparams = {source: INPUT_QPARAMS} if is_u8 else {}
    with Session(graph) as session:
        actual = session.run(Batch(arrays), threads=1)["y"]
        assert session.describe_plan().steps[-1].kernel == "depthwise"
    expected = np.maximum(accumulators + weights["bias"] + arrays.get("residual", 0), 0)
    np.testing.assert_array_equal(actual, expected)


def run_between_qparams(x, weight, geometry, input_qparams, output_qparams):
    """Runs a depthwise layer whose input and output are u8 if they have qparams, and float32 otherwise."""
    builder = GraphBuilder()
    source = builder.add_input("x", "float32", x.shape[1:])
    source = builder.add_node("activation", source, activation=("clip", -100.0, 100.0))
    y = builder.add_node("conv", source, weights={"weight": weight}, groups=x.shape[-1], **geometry)
    graph = builder.build_graph({"y": builder.add_node("activation", y, activation=("clip", -99.0, 99.0))})
    qparams = {source: input_qparams, y: output_qparams}
    graph.static_qparams = {value: params for value, params in qparams.items() if params}
    with Session(graph) as session:
        actual = session.run(Batch({"x": x}), threads=1)["y"]
        assert "depthwise" in [step.kernel for step in session.describe_plan().steps]
    return actual


@pytest.mark.parametrize("zero_point", [None, 0, 100], ids=["float", "u8", "u8_with_zero_point"])
@pytest.mark.parametrize(("kernel_width", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_depthwise_rounds_and_saturates_a_u8_output(seed, kernel_width, stride, zero_point):
    rng = np.random.default_rng([seed, kernel_width, stride])
    shape, weight, geometry = sample_layer(rng, kernel_width, stride)
    x = np.float32(rng.integers(0, 156, shape) / 16)
    input_qparams = None if zero_point is None else StaticQuantParams(1 / 16, zero_point)
    actual = run_between_qparams(x, weight, geometry, input_qparams, StaticQuantParams(1 / 8, 0))
    accumulators = np.stack([arithmetic.convolve_depthwise(image, weight, **geometry) for image in x])
    np.testing.assert_array_equal(actual, np.clip(np.rint(accumulators * 8), 0, 255) / 8)


@pytest.mark.parametrize("is_u8", [False, True], ids=["float", "u8"])
@pytest.mark.parametrize("multiplier", [2, 3, 20])
@pytest.mark.parametrize(("kernel_width", "stride"), [(3, 1), (5, 2), (2, 1)])
@pytest.mark.parametrize("seed", range(2))
def test_channel_multiplier_repeats_each_dequantized_channel(seed, kernel_width, stride, multiplier, is_u8):
    """The scale is not a power of two, so applying it after the products would change bits."""
    rng = np.random.default_rng([seed, kernel_width, stride, multiplier])
    shape, weight, geometry = sample_layer(rng, kernel_width, stride)
    channels = min(shape[-1], 21)
    weight = sample_normal(rng, channels * multiplier, *weight.shape[1:])
    x = np.float32(rng.integers(-100, 156, (*shape[:-1], channels))) * np.float32(0.003)
    actual = run_between_qparams(x, weight, geometry, StaticQuantParams(0.003, 100) if is_u8 else None, None)
    repeated = np.repeat(x, multiplier, axis=-1)
    expected = np.stack([arithmetic.convolve_depthwise(image, weight, **geometry) for image in repeated])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "output_zero_point", [None, 0, 30], ids=["to_float", "to_u8", "to_u8_with_lower_bound"]
)
@pytest.mark.parametrize("input_zero_point", [None, 0, 100], ids=["float", "u8", "u8_with_zero_point"])
@pytest.mark.parametrize("stride", [1, 2])
def test_columns_accumulate_in_weight_order(stride, input_zero_point, output_zero_point):
    rng = np.random.default_rng([stride, input_zero_point or 0])
    for height, channels in (3, 16), (4, 21), (38, 35), (9, 2):
        geometry = {"stride": (stride, stride), "padding": rng.integers(2, size=4), "dilation": (1, 1)}
        x = np.float32(rng.integers(0, 156, (2, height, rng.integers(9, 20), channels)) / 16)
        weight = sample_normal(rng, channels, 3, 3, 1)
        builder = GraphBuilder()
        source = builder.add_node(
            "activation", builder.add_input("x", "float32", x.shape[1:]), activation=("relu",)
        )
        y = builder.add_node(
            "conv", source, weights={"weight": weight}, groups=channels, activation=("relu",), **geometry
        )
        graph = builder.build_graph({"y": builder.add_node("activation", y, activation=("relu",))})
        expected = np.maximum([arithmetic.convolve_depthwise(image, weight, **geometry) for image in x], 0)
        if input_zero_point is not None:
            graph.static_qparams[source] = StaticQuantParams(1 / 16, input_zero_point)
        if output_zero_point is not None:
            graph.static_qparams[y] = StaticQuantParams(1 / 8, output_zero_point)
            expected = (np.minimum(np.rint(expected * 8 + output_zero_point), 255) - output_zero_point) / 8
        actual, paths = run_and_get_paths(graph, Batch({"x": x}), threads=3)
        np.testing.assert_array_equal(actual, expected)
        assert ("depthwise_columns" in paths) == (not output_zero_point)
