import numpy as np
import pytest
from support.graphs import RandomWeightBuilder

from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import infer_types
from bigquant_spark.passes import verify_graph
from bigquant_spark.passes.cls_pruning import prune_to_cls_token
from bigquant_spark.runtime import Batch, evaluate

WIDTH = 8


def build_encoder(length):
    """Returns the builder of two attention layers, and their output."""
    builder = RandomWeightBuilder((length, WIDTH))
    x = "x"
    for index in range(2):
        projected = builder.add_linear(x, 3 * WIDTH, name=f"qkv{index}")
        attended = builder.add_node("attention", projected, name=f"attention{index}", heads=2)
        x = builder.add_linear(attended, WIDTH, x, name=f"output{index}")
        weights = {key: builder.rng.normal(size=WIDTH) for key in ("scale", "shift")}
        x = builder.add_node("layer_norm", x, name=f"norm{index}", weights=weights, epsilon=1e-5)
    return builder, x


def find_pruned_values(graph):
    """Runs the pass, asserts that the outputs are unchanged, and returns the values that lost an axis."""
    pruned = prune_to_cls_token(graph)
    verify_graph(pruned)
    rng = np.random.default_rng(0)
    if graph.max_tokens:
        batch = Batch({"x": rng.normal(size=(9, WIDTH))}, np.array([0, 5, 6, 9]))
    else:
        batch = Batch({"x": rng.normal(size=(3, 5, WIDTH))})
    actual = evaluate(pruned, batch)
    for name, expected in evaluate(graph, batch).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5)
    old_types, new_types = infer_types(graph), infer_types(pruned)
    return {value for value in old_types.keys() & new_types.keys() if old_types[value] != new_types[value]}


@pytest.mark.parametrize(("length", "max_tokens"), [(TOKENS, 5), (5, 0)])
def test_last_layer_computes_only_the_first_token(length, max_tokens):
    builder, x = build_encoder(length)
    graph = builder.build_graph({"y": builder.add_node("global_pool", x, kind="first")}, max_tokens)
    assert find_pruned_values(graph) == {"attention1", "output1", "norm1"}
    assert find_pruned_values(prune_to_cls_token(graph)) == set()


def test_value_with_another_consumer_keeps_all_tokens():
    builder, x = build_encoder(TOKENS)
    first = builder.add_node("global_pool", x, kind="first")
    mean = builder.add_node("global_pool", "output1", kind="mean")
    assert find_pruned_values(builder.build_graph({"first": first, "mean": mean}, 5)) == {"norm1"}
    assert find_pruned_values(builder.build_graph({"first": first, "tokens": x}, 5)) == set()


def test_position_dependent_affine_blocks_pruning():
    builder, x = build_encoder(5)
    y = builder.add_node("global_pool", builder.add_affine(x, (5, WIDTH)), kind="first")
    assert find_pruned_values(builder.build_graph({"y": y})) == set()
