import numpy as np
import pytest
from support.graphs import quantize_weights, sample_normal
from support.int8_graphs import build_static_cnn, make_batch, make_weights

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session


def build_graph(rng, precision="int8"):
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (2, 8))
    x = builder.add_node("reshape", x, name="flatten", shape=(16,))
    x = builder.add_node("linear", x, name="hidden", weights=make_weights(rng, 8, 16))
    y = builder.add_node("round_to_steps", x, name="round", step=0.5)
    return quantize_weights(builder.build_graph({"y": y}), precision)


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_describe_plan_lists_each_step_with_its_nodes_and_precision(rng, precision):
    with Session(build_graph(rng, precision)) as session:
        description = session.describe_plan()
    assert [(step.kernel, step.nodes, step.precision, step.is_native) for step in description.steps] == [
        ("quantize_input", ("hidden",), None, True),
        ("gemm", ("hidden",), precision, True),
        ("numpy", ("round",), None, False),
    ]
    assert description.numpy_nodes == {"round"}
    assert description.quantized_values == set()


def test_description_prints_as_a_table(rng):
    graph = build_graph(rng)
    graph.static_qparams = {"hidden": StaticQuantParams(0.1, 128)}
    with Session(graph) as session:
        description = session.describe_plan()
    assert description.quantized_values == {"hidden"}
    assert str(description).splitlines() == [
        "kernel          precision  nodes   paths",
        "quantize_input             hidden",
        "gemm            int8       hidden",
        "affine                     round",
        "numpy                      round",
    ]


def test_time_steps_times_native_and_numpy_steps(rng):
    batch = Batch({"x": sample_normal(rng, 1000, 2, 8)})
    with Session(build_graph(rng)) as session:
        timings = session.time_steps([batch])
        assert tuple(timing.step for timing in timings) == session.describe_plan().steps
        assert all(timing.seconds > 0 for timing in timings)
        session.run(batch)
        assert [timing.seconds for timing in session.time_steps([])] == [0, 0, 0]


def test_time_steps_times_a_fused_block_as_one_step(rng):
    graph, rows = build_static_cnn(rng)
    with Session(graph, PlanOptions(block_fusion=FastPath.FORCED)) as session:
        timings = session.time_steps([make_batch(graph, rows)])
    (timing,) = [timing for timing in timings if timing.step.kernel == "fused_block"]
    assert timing.step.nodes == ("conv", "pool")
    assert timing.seconds > 0


@pytest.mark.parametrize(
    ("mode", "has_winograd_step", "uses_winograd"),
    [(FastPath.FORCED, True, True), (FastPath.AUTO, True, False), (FastPath.DISABLED, False, False)],
)
def test_describe_plan_shows_whether_winograd_ran(rng, mode, has_winograd_step, uses_winograd):
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (3, 3, 4))  # one output pixel, for which Winograd is never faster
    y = builder.add_node("conv", x, weights=make_weights(rng, 4, 3, 3, 4))
    with Session(
        quantize_weights(builder.build_graph({"y": y}), "int8"), PlanOptions(winograd=mode)
    ) as session:
        assert "winograd" not in session.describe_plan().paths
        session.run(Batch({"x": np.ones((1, 3, 3, 4))}))
        description = session.describe_plan()
    assert ("winograd" in description.kernels) == has_winograd_step
    assert ("winograd" in description.paths) == uses_winograd
