"""A thin convolution's weights are limited so that it runs in place, at a bounded cost in accuracy."""

import numpy as np
import pytest
from support.graphs import compute_relative_error, sample_normal
from support.native_runs import run_and_get_paths

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.calibration.statistics import collect_channel_statistics
from bigquant_spark.quantization.weights.conversion import quantize_to_int8
from bigquant_spark.runtime import Batch


def quantize_convolution(rng, weight_shape, uses_gptq, **attrs):
    channels = weight_shape[-1] * attrs.get("groups", 1)
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (24, 24, channels))
    weight = sample_normal(rng, *weight_shape)
    graph = builder.build_graph({"y": builder.add_node("conv", x, weights={"weight": weight}, **attrs)})
    # Correlated channels make GPTQ move weights far.
    batch = Batch({"x": sample_normal(rng, 4, 24, 24, 1) + sample_normal(rng, 4, 24, 24, channels) / 10})
    statistics = collect_channel_statistics(graph, [batch]) if uses_gptq else {}
    return quantize_to_int8(graph, {}, statistics), weight, batch


@pytest.mark.parametrize("uses_gptq", [False, True], ids=["nearest", "gptq"])
@pytest.mark.parametrize(
    ("weight_shape", "attrs"),
    [
        ((32, 3, 3, 3), {"stride": (2, 2)}),
        ((96, 1, 1, 16), {}),
        ((24, 1, 1, 143), {}),
        ((16, 3, 3, 5), {"dilation": (2, 2)}),
        ((30, 3, 3, 7), {"groups": 2}),
    ],
)
def test_thin_convolution_runs_in_place(rng, weight_shape, attrs, uses_gptq):
    graph, float_weight, batch = quantize_convolution(rng, weight_shape, uses_gptq, **attrs)
    _, paths = run_and_get_paths(graph, batch)
    assert ("acc16_in_place" in paths) == bq.kernel_set().module.USES_ACC16
    assert compute_relative_error(graph.nodes[0].get_array("weight"), float_weight) < 0.015


def test_wide_convolution_keeps_its_full_range(rng):
    graph, _, _ = quantize_convolution(rng, (48, 3, 3, 16), uses_gptq=False)
    assert (np.abs(graph.nodes[0].weights["weight"].data).max(axis=(1, 2, 3)) == 127).all()
