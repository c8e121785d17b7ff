"""The range that a convolution's epilogue finds for each image equals the range of the floats that it writes."""

import numpy as np
import pytest
from support import arithmetic
from support.graphs import build_single_node_graph, quantize_weights_to_int8, sample_normal

from bigquant_spark.native import QuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session

pytestmark = pytest.mark.usefixtures("kernel_set_name")


def build_two_convolutions(rng, shape, channels, kernel_size=1, activation=None, has_residual=False):
    """Returns a graph with both layers' outputs, and the oracle of the second layer."""
    builder = GraphBuilder()

    def add_conv(*inputs, **attrs):
        weight = sample_normal(rng, channels, kernel_size, kernel_size, shape[-1])
        weights = {"weight": weight, "bias": sample_normal(rng, channels)}
        return builder.add_node("conv", *inputs, weights=weights, padding=(kernel_size // 2,) * 4, **attrs)

    x = builder.add_input("x", "float32", shape)
    residual = [add_conv(x)] if has_residual else []
    hidden = add_conv(x, *residual, activation=activation)
    weight = sample_normal(rng, 5, 1, 1, channels)
    bias = sample_normal(rng, 5)
    y = builder.add_node("conv", hidden, name="second", weights={"weight": weight, "bias": bias})

    def compute_second_layer(hidden):
        return arithmetic.compute_dynamic_layer(
            arithmetic.convolve_image, arithmetic.quantize_image, hidden, weight, bias, QuantParams()
        )

    return quantize_weights_to_int8(builder.build_graph({"hidden": hidden, "y": y})), compute_second_layer


def get_range_paths(session):
    """Returns the ways in which the layer "second" has found the range of its input."""
    steps = session.describe_plan().steps
    (step,) = [step for step in steps if step.kernel == "quantize_input" and step.nodes == ("second",)]
    return step.paths


@pytest.mark.parametrize(
    ("shape", "channels", "kernel_size", "expected_path"),
    [
        ((1, 1, 9), 64, 1, "min_max_scan"),  # each image is one row of a GEMM tile
        ((1, 2, 9), 64, 1, "fused_min_max"),  # a tile spans several images
        (
            (7, 7, 20),
            67,
            1,
            "fused_min_max",
        ),  # a partial panel, with other pixels' residuals in its unused lanes
        ((14, 13, 64), 69, 3, "fused_min_max"),  # Winograd
    ],
)
@pytest.mark.parametrize("activation", [None, ("relu",), ("silu",), ("clip", -9.0, -1.0)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_each_image_of_each_batch_has_its_own_range(
    rng, shape, channels, kernel_size, expected_path, activation, has_residual
):
    graph, compute_second_layer = build_two_convolutions(
        rng, shape, channels, kernel_size, activation, has_residual
    )
    with Session(graph, PlanOptions(winograd=FastPath.FORCED)) as session:
        for scales in ([100, 1, 30, 0, 3], [0.1, 10], [0.01]):  # a stale range would be too wide
            x = sample_normal(rng, len(scales), *shape) * np.float32(scales).reshape(-1, 1, 1, 1)
            outputs = session.run(Batch({"x": x}), threads=1)
            np.testing.assert_array_equal(outputs["y"], compute_second_layer(outputs["hidden"]))
        assert get_range_paths(session) == {expected_path}
        assert ("winograd" in session.describe_plan().paths) == (kernel_size == 3)


def test_disabled_fusion_scans_the_floats(rng):
    shape = (7, 7, 20)
    graph, compute_second_layer = build_two_convolutions(rng, shape, 67)
    with Session(graph, PlanOptions(min_max_fusion=FastPath.DISABLED)) as session:
        outputs = session.run(Batch({"x": sample_normal(rng, 2, *shape)}), threads=1)
        assert get_range_paths(session) == {"min_max_scan"}
    np.testing.assert_array_equal(outputs["y"], compute_second_layer(outputs["hidden"]))


def test_threads_that_share_an_image_leave_no_stale_range(rng):
    shape = (40, 40, 64)
    graph, compute_second_layer = build_two_convolutions(rng, shape, 64, kernel_size=3)
    with Session(graph, PlanOptions(min_macs_per_thread=1)) as session:
        for scale, threads in ((100, 2), (10, 1), (1, 2), (0.1, 1)):
            outputs = session.run(Batch({"x": sample_normal(rng, 1, *shape) * np.float32(scale)}), threads)
            np.testing.assert_array_equal(outputs["y"], compute_second_layer(outputs["hidden"]))
        assert get_range_paths(session) == {"fused_min_max", "min_max_scan"}  # two threads scan


@pytest.mark.parametrize("non_finite_value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("path", ["min_max_scan", "fused_min_max"])
def test_non_finite_element_invalidates_only_its_image(rng, non_finite_value, path):
    x = sample_normal(rng, 3, 5, 5, 7)
    x[1, 4, 4, 6] = non_finite_value
    int8_graph, _ = build_single_node_graph("conv", x, weights={"weight": sample_normal(rng, 4, 1, 1, 7)})
    int8_weights = quantize_weights_to_int8(int8_graph).nodes[0].weights
    builder = GraphBuilder()
    value = builder.add_input("x", "float32", x.shape[1:])
    if path == "fused_min_max":  # a float layer propagates the element
        value = builder.add_node("conv", value, weights={"weight": np.ones((7, 1, 1, 7), np.float32)})
    graph = builder.build_graph({"y": builder.add_node("conv", value, name="second", weights=int8_weights)})
    with Session(graph) as session:
        actual = session.run(Batch({"x": x}), threads=1)["y"]
        assert np.isnan(actual[1]).all()
        np.testing.assert_array_equal(actual[::2], session.run(Batch({"x": x[::2]}), threads=1)["y"])
        assert get_range_paths(session) == {path}
