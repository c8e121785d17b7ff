"""The columnar kernel against the NumPy definitions, and bit for bit against the nodes' own kernels."""

import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, build_single_node_graph, quantize_weights, sample_normal
from support.kernel_cases import ACTIVATIONS

from bigquant_spark.graph import TOKENS
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session, evaluate

ROW_COUNT = 128 + 37  # a full tile and a partial one on every kernel set


def run_with_mode(graph, batch, mode, threads=1):
    with Session(graph, PlanOptions(columnar=mode, min_macs_per_thread=1)) as session:
        return session.run_with_status(batch, threads), session.describe_plan().kernels


def assert_fusion_keeps_bits(graph, batch, mode=FastPath.FORCED, threads=1, kernels=("columnar",)):
    expected, unfused_kernels = run_with_mode(graph, batch, FastPath.DISABLED)
    actual, fused_kernels = run_with_mode(graph, batch, mode, threads)
    assert "columnar" not in unfused_kernels
    assert fused_kernels == list(kernels)
    assert actual.invalid_rows == expected.invalid_rows
    is_valid = np.isin(np.arange(batch.row_count), list(actual.invalid_rows), invert=True)
    rows = is_valid if actual.invalid_rows else slice(None)
    for name, reference in evaluate(graph, batch).items():
        assert actual.outputs[name][rows].tobytes() == expected.outputs[name][rows].tobytes()
        np.testing.assert_allclose(actual.outputs[name][rows], reference[rows], rtol=2e-4, atol=2e-4)
    return actual


def build_autoencoder():
    builder = RandomWeightBuilder((10,))
    y = "x"
    for width in 6, 3, 6:
        y = builder.add_linear(y, width, activation=("relu",))
    return builder.build_graph({"y": builder.add_linear(y, 10, "x", activation=("tanh",))})


@pytest.mark.parametrize(("row_count", "threads"), [(1, 1), (19, 1), (ROW_COUNT, 1), (ROW_COUNT, 2), (1, 2)])
def test_narrow_chain_runs_as_one_step_by_default(kernel_set_name, rng, row_count, threads):
    batch = Batch({"x": sample_normal(rng, row_count, 10)})
    assert_fusion_keeps_bits(build_autoencoder(), batch, FastPath.AUTO, threads)


@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 11, 16, 21, 35])
def test_normalizations_keep_their_bits_at_any_width(kernel_set_name, rng, width):
    builder = RandomWeightBuilder((width,))
    weights = {key: rng.normal(size=width) for key in ("scale", "shift")}
    outputs = {
        "softmax": builder.add_node("softmax", "x"),
        "log_softmax": builder.add_node("softmax", "x", log=True),
        "layer_norm": builder.add_node("layer_norm", "x", weights=weights, epsilon=1e-2),
        "unit_length": builder.add_node("unit_length", "x"),
        "argmax": builder.add_node("reduce", "x", kind="argmax"),
        "argmin": builder.add_node("reduce", "x", kind="argmin"),
    }
    x = sample_normal(rng, ROW_COUNT, width) * 3
    x[0] = -0.0
    x[1] = x[1].round()  # ties
    x[2] *= 30
    assert_fusion_keeps_bits(builder.build_graph(outputs), Batch({"x": x}))


def test_activations_and_elementwise_operators_keep_their_bits(kernel_set_name, rng):
    builder = RandomWeightBuilder((3, 2))
    outputs = [builder.add_linear("x", 3, activation=activation) for activation in ACTIVATIONS]
    outputs += [builder.add_affine("x", (3, 1), activation=activation) for activation in ACTIVATIONS]
    column = builder.add_node("slice", "x", ranges=(None, (1, 2, 1)))
    outputs += [
        builder.add_node("binary", "x", column, kind=kind)
        for kind in ("add", "sub", "mul", "div", "max", "min")
    ]
    outputs += [builder.add_node("global_pool", "x", kind=kind) for kind in ("sum", "mean", "max")]
    weights = {key: rng.normal(size=2) for key in ("center", "scale", "shift")}
    outputs.append(builder.add_node("affine", builder.add_relu("x"), weights=weights))
    outputs.append(builder.add_node("transpose", "x", axes=(1, 0)))
    outputs.append(builder.add_node("take", "x", weights={"indices": np.array([2, 2, 0])}, axis=-2))
    outputs.append(
        builder.add_node("formula", builder.add_node("formula", "x", function="abs"), function="sqrt")
    )
    graph = builder.build_graph({f"y{index}": value for index, value in enumerate(outputs)})
    assert_fusion_keeps_bits(graph, Batch({"x": sample_normal(rng, ROW_COUNT, 3, 2)}))


def test_comparisons_casts_and_lookups_need_no_numpy_step(kernel_set_name, rng):
    arrays = {
        "codes": rng.choice([0, 1, 2, 2**24 + 1, -(2**31) + 1], (ROW_COUNT, 1)).astype(np.int32),
        "counts": rng.choice([-3, 0, 7, 2**40 + 1], (ROW_COUNT, 2)),
        "doubles": rng.normal(size=(ROW_COUNT, 2)),
        "x": sample_normal(rng, ROW_COUNT, 2).round(),
    }
    builder = GraphBuilder()
    for name, array in arrays.items():
        builder.add_input(name, array.dtype.name, array.shape[1:])

    def add_function(function, *inputs, **weights):
        return builder.add_node("formula", *inputs, weights=weights, function=function)

    one_hot = add_function("equal", "codes", **{"1": np.int32([0, 2, 2**24 - 1])})
    floats = builder.add_node("cast", "doubles", dtype="float32")
    is_less = add_function("less", "x", floats)
    is_large = add_function("greater_equal", "counts", **{"1": np.int64(7)})
    table = {"keys": np.array([-3, 7]), "values": np.array([5, -9, 100])}
    outputs = [
        builder.add_node("cast", one_hot, dtype="int32"),
        builder.add_node("reduce", one_hot, kind="max"),
        builder.add_node("cast", "counts", dtype="float32"),
        builder.add_node("translate", "counts", weights=table),
        add_function("where", is_less, "x", floats),
        add_function("logical_not", add_function("logical_and", is_less, is_large)),
        add_function("logical_or", is_less, is_large),
        add_function("less_equal", "x", **{"0": np.float32(0)}),
        add_function("greater", "x", **{"1": np.float32(1)}),
        add_function("isnan", "x"),
        builder.add_node("reshape", "counts", shape=(2, 1)),  # must not be rounded to float32
    ]
    graph = builder.build_graph({f"y{index}": value for index, value in enumerate(outputs)})
    assert_fusion_keeps_bits(graph, Batch(arrays))


@pytest.mark.parametrize("leading_shape", [(7, 30), (TOKENS, 70)])
def test_vectors_of_a_large_item_are_the_rows(kernel_set_name, rng, leading_shape):
    builder = RandomWeightBuilder((*leading_shape, 4))
    scores = builder.add_node("softmax", builder.add_linear(builder.add_affine("x", (4,)), 2))
    first = builder.add_node("slice", scores, ranges=(None, None, (0, 1, 1)))
    y = builder.add_node("concat", builder.add_node("binary", "x", first, kind="mul"), scores, axis=-1)
    if TOKENS in leading_shape:
        graph = builder.build_graph({"y": y}, 4)
        batch = Batch({"x": sample_normal(rng, 5, 70, 4)}, np.array([0, 4, 5]))
    else:
        graph = builder.build_graph({"y": y})
        batch = Batch({"x": sample_normal(rng, 2, 7, 30, 4)})
    assert_fusion_keeps_bits(graph, batch, FastPath.AUTO)


def test_pointwise_convolution_keeps_its_bits(kernel_set_name, rng):
    weights = {"weight": sample_normal(rng, 3, 1, 1, 5)}
    assert_fusion_keeps_bits(
        *build_single_node_graph("conv", sample_normal(rng, 2, 9, 8, 5), weights=weights)
    )


def test_broadcast_along_a_leading_axis_is_not_taken_for_one_along_the_last(rng):
    left = sample_normal(rng, 2, 100, 1, 2)
    graph, batch = build_single_node_graph("binary", left, sample_normal(rng, 2, 100, 2, 2), kind="add")
    actual, kernels = run_with_mode(graph, batch, FastPath.FORCED)
    assert "columnar" not in kernels
    np.testing.assert_array_equal(actual.outputs["y"], evaluate(graph, batch)["y"])


def test_overflow_invalidates_only_its_own_row(kernel_set_name, rng):
    builder = RandomWeightBuilder((3,))
    y = builder.add_node("unit_length", builder.add_node("binary", "x", "x", kind="mul"))
    x = sample_normal(rng, ROW_COUNT, 3)
    x[[5, -1], 1] = 1e30
    actual = assert_fusion_keeps_bits(builder.build_graph({"y": y}), Batch({"x": x}))
    assert list(actual.invalid_rows) == [5, ROW_COUNT - 1]


def test_nan_from_a_group_is_checked_before_static_quantization(rng):
    builder = RandomWeightBuilder((4,))
    quotient = builder.add_node("binary", builder.add_relu("x"), "x", kind="div")
    hidden = builder.add_affine(quotient, (4,))
    graph = builder.build_graph({"y": builder.add_linear(builder.add_relu(hidden), 3)})
    graph.static_qparams[graph.nodes[-1].inputs[0]] = StaticQuantParams.from_bounds(0, 4)
    x = sample_normal(rng, 4, 4)
    x[2, 0] = 0
    actual, kernels = run_with_mode(quantize_weights(graph, "int8"), Batch({"x": x}), FastPath.FORCED)
    assert kernels[0] == "columnar"
    assert list(actual.invalid_rows) == [2]


def test_wide_layer_keeps_the_gemm():
    builder = RandomWeightBuilder((128,))
    with Session(builder.build_graph({"y": builder.add_linear("x", 128)})) as session:
        assert session.describe_plan().kernels == ["gemm"]
