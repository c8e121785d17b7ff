"""A session reports each invalid row with its cause, and no other row."""

import numpy as np
import pytest
from support.graphs import build_single_node_graph, quantize_weights_to_int8, sample_normal
from support.int8_graphs import RELU, make_weights

from bigquant_spark.graph import TOKENS
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session


def run_with_status(graph, batch, threads=1):
    batch.validate(graph)
    with Session(graph, PlanOptions(min_macs_per_thread=1)) as session:
        return session.run_with_status(batch, threads)


def add_embedding(builder, rng, ids, name="words"):
    return builder.add_node("embedding", ids, name=name, weights={"weight": sample_normal(rng, 9, 16)})


@pytest.mark.parametrize("quantized_value", [None, "activation", "linear"])
@pytest.mark.parametrize(
    ("is_ragged", "has_saturation_check"),
    [(False, False), (False, True), (True, False)],
    ids=["rows", "saturation_check", "tokens"],
)
def test_unknown_id_is_reported_through_static_quantization(
    rng, is_ragged, has_saturation_check, quantized_value
):
    builder = GraphBuilder()
    x = add_embedding(builder, rng, builder.add_input("ids", "int32", (TOKENS,) if is_ragged else ()))
    x = builder.add_node("activation", x, activation=RELU)
    x = builder.add_node("linear", x, weights=make_weights(rng, 16, 16), activation=RELU)
    y = builder.add_node("linear", x, weights=make_weights(rng, 4, 16))
    graph = quantize_weights_to_int8(builder.build_graph({"y": y}, 3 if is_ragged else 0))
    if quantized_value:
        qparams = StaticQuantParams.from_bounds(0, 9, has_saturation_check=has_saturation_check)
        graph.static_qparams = {quantized_value: qparams}
    token_offsets = np.array([0, 1, 1, 3, 5]) if is_ragged else None
    invalid_row = 2 if is_ragged else 1
    # A check overwrites all the tokens of the row. Without one, NaN stays in its own token.
    expected_nan = [False, True, is_ragged and quantized_value is not None, False, False]
    with Session(graph) as session:
        outputs, invalid_rows = session.run_with_status(
            Batch({"ids": np.array([1, 9, 2, 3, 4])}, token_offsets), 1
        )
        assert invalid_rows == {
            invalid_row: "unknown id 9 in layer 'words' (input 'ids'), which has ids 0 to 8"
        }
        assert np.isnan(outputs["y"]).any(axis=1).tolist() == expected_nan
        outputs, invalid_rows = session.run_with_status(Batch({"ids": np.arange(5)}, token_offsets), 1)
        assert invalid_rows == {}
        assert np.isfinite(outputs["y"]).all()


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("row_count", [3, 20_000])
def test_row_reports_its_first_unknown_id_in_any_micro_batch(rng, row_count, threads):
    builder = GraphBuilder()
    users = add_embedding(builder, rng, builder.add_input("user", "int64", (2,)), "users")
    items = add_embedding(builder, rng, builder.add_input("item", "int32", (2,)), "items")
    graph = builder.build_graph({"y": builder.add_node("binary", users, items, kind="add")})
    arrays = {"user": np.zeros((row_count, 2), np.int64), "item": np.zeros((row_count, 2), np.int32)}
    arrays["item"][[0, -1]] = [-1, 77]
    arrays["user"][-1, 1] = 2**40
    assert run_with_status(graph, Batch(arrays), threads).invalid_rows == {
        0: "unknown id -1 in layer 'items' (input 'item'), which has ids 0 to 8",
        row_count - 1: f"unknown id {2**40} in layer 'users' (input 'user'), which has ids 0 to 8",
    }


def test_unknown_id_whose_embedding_is_discarded_leaves_the_row_valid(rng):
    builder = GraphBuilder()
    x = add_embedding(builder, rng, builder.add_input("ids", "int32", (2,)))
    graph = builder.build_graph({"y": builder.add_node("global_pool", x, kind="first")})
    result = run_with_status(graph, Batch({"ids": np.array([[1, 99], [99, 1]])}))
    assert list(result.invalid_rows) == [1]


@pytest.mark.parametrize("is_quantized", [False, True])
def test_non_finite_value_is_reported_where_it_is_detected(rng, is_quantized):
    builder = GraphBuilder()
    x = builder.add_node("formula", builder.add_input("x", "float32", (8,)), function="log")
    y = builder.add_node("linear", x, weights=make_weights(rng, 4, 8))
    graph = quantize_weights_to_int8(builder.build_graph({"y": y}))
    if is_quantized:
        graph.static_qparams = {x: StaticQuantParams.from_bounds(-4, 4)}
    rows = np.full((3, 8), 2, np.float32)
    rows[1, 7] = -1
    expected = "an activation overflowed or is NaN" if is_quantized else "output 'y' overflowed or is NaN"
    assert run_with_status(graph, Batch({"x": rows})).invalid_rows == {1: expected}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_lowest_integer_output_is_invalid(dtype):
    lowest = np.iinfo(dtype).min
    graph, batch = build_single_node_graph("reshape", np.array([[lowest + 1], [lowest]], dtype), shape=())
    assert list(run_with_status(graph, batch).invalid_rows) == [1]


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(("function", "cause"), [("less", "unknown category or id"), ("arccos", "NaN")])
def test_validity_mask_names_its_layer_and_input(function, cause, is_ragged):
    builder = GraphBuilder()
    x = builder.add_input("color", "float32", (TOKENS, 1) if is_ragged else (1,))
    weights = {"1": np.float32([1])} if function == "less" else {}
    mask = builder.add_node("formula", x, name="encoder", function=function, weights=weights)
    y = builder.add_node("guard", x, mask, ragged=(is_ragged, is_ragged))
    graph = builder.build_graph({"y": y}, 2 if is_ragged else 0)
    batch = Batch({"color": np.float32([[0], [0], [5], [0]])}, np.array([0, 1, 3, 4]) if is_ragged else None)
    invalid_row = 1 if is_ragged else 2
    assert run_with_status(graph, batch).invalid_rows == {
        invalid_row: f"{cause} in layer 'encoder' (input 'color')"
    }


def test_rescore_rows_replaces_the_status_of_its_rows():
    rows = np.float32([[-1], [-1], [0], [1]])
    log_graph, batch = build_single_node_graph("formula", rows, function="log")
    reciprocal_graph, _ = build_single_node_graph("formula", rows, function="reciprocal")
    result = run_with_status(log_graph, batch)
    with Session(reciprocal_graph) as session:
        session.rescore_rows(batch, np.array([2, 1]), result, threads=1)
    assert sorted(result.invalid_rows) == [0, 2]
    assert result.outputs["y"][[1, 3], 0].tolist() == [-1, 0]
