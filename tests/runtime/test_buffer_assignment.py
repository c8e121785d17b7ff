"""Buffers are reused, and a layer overwrites its residual only if nothing else reads it."""

import gc

import numpy as np
import pytest
from support.graphs import compute_relative_error, quantize_weights_to_int8, sample_normal

from bigquant_spark.native import StaticQuantParams, StorageManager
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session, evaluate

SHAPE = (13, 15, 44)


def build_residual_block(rng, kernel_size, other_use, is_residual_also_input=False):
    """`other_use` says what reads the value "residual", apart from the convolution "sum" that adds it."""
    builder = GraphBuilder()

    def add_conv(name, *inputs):
        weight = sample_normal(rng, SHAPE[-1], kernel_size, kernel_size, SHAPE[-1]) / (7 * kernel_size)
        padding = (kernel_size // 2,) * 4
        return builder.add_node("conv", *inputs, name=name, weights={"weight": weight}, padding=padding)

    x = builder.add_input("x", "float32", SHAPE)
    residual = add_conv("residual", x)
    outputs = {}
    if other_use == "output":
        outputs["z"] = residual
    elif other_use == "alias":
        outputs["z"] = builder.add_node("reshape", residual, shape=(13 * 15, 44))
    outputs["y"] = add_conv("sum", residual if is_residual_also_input else x, residual)
    if other_use == "later_node":
        outputs["z"] = builder.add_node("concat", outputs["y"], residual, axis=-1)
    return builder.build_graph(outputs)


def measure_plan_bytes(graph):
    """Returns the native memory that a session allocates for its first run, and the rows in its micro-batch."""
    gc.collect()
    initial_bytes = StorageManager.live_bytes()
    with Session(graph, PlanOptions(columnar=FastPath.DISABLED)) as session:
        session.run(Batch({"x": np.ones((1, *graph.inputs["x"].shape))}))
        return StorageManager.live_bytes() - initial_bytes, session.capacity.max_rows


@pytest.mark.parametrize("kernel_size", [1, 3])
@pytest.mark.parametrize(
    ("is_int8", "u8_values"),
    [(False, []), (True, []), (True, ["residual"]), (True, ["residual", "sum"])],
    ids=["float", "dynamic", "u8_residual", "u8_both"],
)
@pytest.mark.parametrize("is_residual_also_input", [False, True])
@pytest.mark.parametrize("other_use", [None, "output", "later_node", "alias"])
def test_every_consumer_reads_the_original_residual(
    rng, other_use, is_residual_also_input, is_int8, u8_values, kernel_size
):
    batch = Batch({"x": sample_normal(rng, 2, *SHAPE)})
    graph = build_residual_block(rng, kernel_size, other_use, is_residual_also_input)
    expected = evaluate(graph, batch)
    if is_int8:
        quantize_weights_to_int8(graph)
    bounds = {"residual": (-5, 5), "sum": (-7, 8)}
    graph.static_qparams = {value: StaticQuantParams.from_bounds(*bounds[value]) for value in u8_values}
    with Session(graph) as session:
        for name, actual in session.run(batch).items():
            assert compute_relative_error(actual, expected[name]) < (0.03 if is_int8 else 1e-6)


def test_overwriting_a_dead_residual_saves_a_buffer(rng):
    in_place_bytes, row_count = measure_plan_bytes(build_residual_block(rng, 1, None))
    out_of_place_bytes, _ = measure_plan_bytes(build_residual_block(rng, 1, "output"))
    assert out_of_place_bytes - in_place_bytes == pytest.approx(row_count * np.prod(SHAPE) * 4, rel=0.05)


def test_plan_memory_does_not_grow_with_the_length_of_a_chain():
    def build_chain(length):
        builder = GraphBuilder()
        x = builder.add_input("x", "float32", (100_000,))
        for _ in range(length):
            x = builder.add_node("softmax", x)
        return builder.build_graph({"y": x})

    assert measure_plan_bytes(build_chain(40)) == measure_plan_bytes(build_chain(2))


def test_binary_node_overwrites_only_a_dead_operand(rng):
    def build_gate(keeps_operand):
        builder = GraphBuilder()
        x = builder.add_node("activation", builder.add_input("x", "float32", SHAPE), activation=("tanh",))
        gate = builder.add_node("pool", x, kind="max", kernel=SHAPE[:2], stride=(1, 1))
        y = builder.add_node("binary", gate, x, kind="mul")
        return builder.build_graph({"y": y, "z": x if keeps_operand else gate})

    batch = Batch({"x": sample_normal(rng, 3, *SHAPE)})
    graphs = [build_gate(False), build_gate(True)]
    for graph in graphs:
        with Session(graph) as session:
            actual = session.run(batch)
        for name, expected in evaluate(graph, batch).items():
            np.testing.assert_allclose(actual[name], expected, atol=1e-6)
    assert measure_plan_bytes(graphs[0]) < measure_plan_bytes(graphs[1])


def test_layers_that_share_a_large_weight_share_its_copy(rng):
    def measure_with_tables(tables):
        builder = GraphBuilder()
        x = builder.add_input("x", "float32", (1024, 3 * 64))
        outputs = {
            f"y{index}": builder.add_node("attention", x, heads=1, weights={"rotary": table})
            for index, table in enumerate(tables)
        }
        return measure_plan_bytes(builder.build_graph(outputs))[0]

    table = sample_normal(rng, 1024, 2, 32)
    assert measure_with_tables([table, table.copy()]) - measure_with_tables([table, table]) >= table.nbytes
