"""Fused copies and gathers against the NumPy definitions."""

import numpy as np
import pytest
from support.graphs import build_single_node_graph, sample_normal

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session, evaluate

OPTIONS = PlanOptions(columnar=FastPath.DISABLED, min_macs_per_thread=1)


def assert_copies_exactly(graph, batch, threads=1):
    """Returns the description of the plan."""
    with Session(graph, OPTIONS) as session:
        actual = session.run(batch, threads)
        for name, expected in evaluate(graph, batch).items():
            np.testing.assert_array_equal(actual[name], expected, strict=True)
        return session.describe_plan()


def build_shuffle_graph(channels, groups, dtype):
    """Concatenates two feature maps, shuffles the channels and splits them, as ShuffleNet does."""
    builder = GraphBuilder()
    inputs = [builder.add_input(name, dtype, (5, 7, channels)) for name in ("left", "right")]
    if dtype == "uint8":
        inputs = [builder.add_node("cast", value, dtype="float32") for value in inputs]
    y = builder.add_node("concat", *inputs, axis=-1)
    y = builder.add_node("reshape", y, shape=(5, 7, groups, 2 * channels // groups))
    y = builder.add_node("transpose", y, axes=(0, 1, 3, 2))
    y = builder.add_node("reshape", y, shape=(5, 7, 2 * channels))
    halves = [
        builder.add_node("slice", y, ranges=(None, None, (start, start + channels, 1)))
        for start in (0, channels)
    ]
    return builder.build_graph(dict(zip(("first", "second"), halves, strict=True)))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("channels", "groups"), [(24, 2), (29, 2), (27, 3)])
def test_channel_shuffle_writes_each_half_in_one_pass(kernel_set_name, rng, channels, groups, dtype):
    graph = build_shuffle_graph(channels, groups, dtype)
    batch = Batch({name: rng.integers(256, size=(3, 5, 7, channels)).astype(dtype) for name in graph.inputs})
    plan = assert_copies_exactly(graph, batch, threads=4)
    assert "copy" not in plan.kernels
    if groups == 2:
        assert plan.kernels[:2] == ["shuffle", "shuffle"]
    assert plan.quantized_values.issuperset(graph.outputs.values()) == (dtype == "uint8")


def test_copy_fusion_can_be_disabled():
    options = OPTIONS._replace(copy_fusion=FastPath.DISABLED)
    with Session(build_shuffle_graph(24, 2, "float32"), options) as session:
        assert session.describe_plan().kernels == ["copy", "copy", "shuffle", "copy", "copy"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("shape", "axes"), [((5, 1, 2, 29), (0, 1, 3, 2)), ((3, 32, 2), (0, 2, 1))])
def test_lone_channel_shuffle_uses_the_shuffle_kernel(kernel_set_name, rng, shape, axes, dtype):
    x = rng.integers(256, size=(3, *shape)).astype(dtype)
    assert assert_copies_exactly(*build_single_node_graph("transpose", x, axes=axes)).kernels == ["shuffle"]


def test_inputs_with_different_quantization_are_dequantized(rng):
    builder = GraphBuilder()
    builder.add_input("x", "float32", (6, 40))
    relu = builder.add_node("activation", "x", activation=("relu",))
    joined = builder.add_node("concat", relu, "x", axis=-1)
    graph = builder.build_graph({"y": builder.add_node("slice", joined, ranges=((1, 5, 1), (20, 60, 1)))})
    graph.static_qparams[relu] = StaticQuantParams(0.5, 3)
    batch = Batch({"x": rng.integers(-9, 9, (3, 6, 40)).astype(np.float32)})
    assert assert_copies_exactly(graph, batch).kernels == ["affine", "affine", "gather", "gather"]


@pytest.mark.parametrize("seed", range(25))
def test_random_chain_of_copies_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "int64", "int16", "bool"][seed % 4]
    builder = GraphBuilder()
    values = [builder.add_input("x", dtype, tuple(rng.integers(1, 9, 3).tolist()))]
    for op in rng.choice(["concat", "reshape", "slice", "take", "transpose"], 6).tolist():
        x = values[-1]
        shape = builder.types[x].shape
        axis = int(rng.integers(-3, 0))
        ranges = [None] * 3
        ranges[axis] = (int(rng.integers(shape[axis])), None, int(rng.choice([-1, 1, 2])))
        arguments = {
            "concat": {"axis": axis},
            "reshape": {"shape": rng.permutation(shape)},
            "slice": {"ranges": ranges},
            "take": {"axis": axis, "weights": {"indices": rng.integers(shape[axis], size=7)}},
            "transpose": {"axes": rng.permutation(3)},
        }[op]
        values.append(builder.add_node(op, *([x, x] if op == "concat" else [x]), **arguments))
    graph = builder.build_graph({"middle": values[3], "last": values[-1]})
    batch = Batch({"x": rng.integers(-99, 99, (3, *graph.inputs["x"].shape)).astype(dtype)})
    assert not assert_copies_exactly(graph, batch).numpy_nodes


@pytest.mark.parametrize("dtype", ["float32", "int64", "int16", "uint8"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_gather_runs_natively(kernel_set_name, rng, dtype, axis):
    x = rng.integers(100, size=(3, 2, 90, 70)).astype(dtype)
    graph, batch = build_single_node_graph(
        "take", x, weights={"indices": rng.integers(70, size=33)}, axis=axis
    )
    assert assert_copies_exactly(graph, batch).kernels in (["gather"], ["shuffle"])


@pytest.mark.parametrize("keys", [[4, 5, 6], [-(2**40), -2, 5, 7, 2**40], [5]])
@pytest.mark.parametrize(("dtype", "value_shape"), [("float32", ()), ("int64", ()), ("bool", (3,))])
@pytest.mark.parametrize("key_dtype", [np.int32, np.int64])
def test_lookup_table_runs_natively(rng, keys, dtype, value_shape, key_dtype):
    x = np.array([[*range(-3, 9), np.iinfo(key_dtype).min, np.iinfo(key_dtype).max]], key_dtype)
    weights = {
        "keys": np.array(keys),
        "values": rng.integers(3, size=(len(keys) + 1, *value_shape)).astype(dtype),
    }
    assert assert_copies_exactly(*build_single_node_graph("translate", x, weights=weights)).kernels == [
        "lookup"
    ]


@pytest.mark.parametrize(
    ("shape", "axes"), [((16, 3, 35), (2, 1, 0)), ((2, 19, 17), (0, 2, 1)), ((7, 9, 33), (2, 0, 1))]
)
def test_transpose_in_square_tiles_matches_numpy(kernel_set_name, rng, shape, axes):
    graph, batch = build_single_node_graph("transpose", sample_normal(rng, 2, *shape), axes=axes)
    assert assert_copies_exactly(graph, batch).kernels == ["copy"]
