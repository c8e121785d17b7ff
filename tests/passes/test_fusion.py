from functools import partial

import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, list_node_ops

from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.passes import fusion
from bigquant_spark.passes.rewriter import rewrite_graph
from bigquant_spark.runtime import Batch, evaluate

apply_fusion = partial(rewrite_graph, rules=fusion.RULES)


def test_affine_folds_into_its_producer_but_not_into_its_consumer():
    builder = RandomWeightBuilder((4,))
    scaled = builder.add_affine(builder.add_affine("x", (4,)), ())
    y = builder.add_relu(builder.add_affine(builder.add_linear(scaled, 3), (3,)))
    graph = builder.apply_pass(apply_fusion, y)
    assert list_node_ops(graph) == ["affine", "linear"]
    assert graph.nodes[1].attrs["activation"] == ("relu",)


@pytest.mark.parametrize(
    ("shape", "activation", "expected"),
    [
        ((4,), None, ["layer_norm"]),
        ((2, 4), None, ["layer_norm", "affine"]),
        ((4,), ("relu",), ["layer_norm", "affine"]),
    ],
)
def test_layer_norm_absorbs_only_a_per_channel_affine_without_activation(shape, activation, expected):
    builder = RandomWeightBuilder((2, 4))
    x = builder.add_node("layer_norm", "x", weights={"scale": np.ones(4), "shift": np.ones(4)}, epsilon=1e-5)
    y = builder.add_affine(x, shape, activation=activation)
    assert list_node_ops(builder.apply_pass(apply_fusion, y)) == expected


def test_value_with_a_second_consumer_is_not_fused():
    builder = RandomWeightBuilder((4,))
    hidden = builder.add_linear("x", 3)
    graph = builder.apply_pass(apply_fusion, hidden, builder.add_relu(hidden))
    assert list_node_ops(graph) == ["linear", "activation"]


def test_residual_and_activation_fuse_into_the_layer():
    builder = RandomWeightBuilder((4,))
    total = builder.add_node("binary", "x", builder.add_linear("x", 4), kind="add")
    (node,) = builder.apply_pass(apply_fusion, builder.add_relu(total)).nodes
    assert node.inputs == ("x", "x")
    assert node.attrs["activation"] == ("relu",)


def test_parallel_linears_merge_through_scales_and_slices():
    builder = RandomWeightBuilder((5, 4))
    queries = builder.add_affine(builder.add_linear("x", 3), ())
    keys_and_values = builder.add_linear("x", 6)
    keys, values = (
        builder.add_node("slice", keys_and_values, ranges=[None, (start, start + 3, 1)]) for start in (3, 0)
    )
    y = builder.add_node("concat", queries, keys, values, axis=-1)
    assert list_node_ops(builder.apply_pass(apply_fusion, y)) == ["linear"]


def test_linears_do_not_merge_through_a_token_permutation():
    builder = RandomWeightBuilder((5, 4))
    reversed_tokens = builder.add_node("slice", builder.add_linear("x", 3), ranges=[(None, None, -1), None])
    y = builder.add_node("concat", builder.add_linear("x", 3), reversed_tokens, axis=-1)
    assert list_node_ops(builder.apply_pass(apply_fusion, y)) == ["linear", "slice", "linear", "concat"]


@pytest.mark.parametrize(("value", "expected"), [(0.0, ["conv"]), (1.0, ["pad", "conv"])])
def test_only_zero_padding_folds_into_a_convolution(value, expected):
    builder = RandomWeightBuilder((4, 5, 3))
    padded = builder.add_node("pad", "x", widths=[(1, 0), (2, 3), (0, 0)], value=value)
    assert list_node_ops(builder.apply_pass(apply_fusion, builder.add_convolution(padded, 2))) == expected


def test_embeddings_absorb_an_affine_and_their_sum():
    builder = GraphBuilder()
    ids = builder.add_input("ids", "int32", (TOKENS,))
    table = np.arange(12.0).reshape(4, 3)
    first, second = (builder.add_node("embedding", ids, weights={"weight": table}) for _ in range(2))
    doubled = builder.add_node("affine", second, weights={"scale": np.array(2.0), "shift": np.array(0.0)})
    y = builder.add_node("binary", first, doubled, kind="add")
    graph = apply_fusion(builder.build_graph({"y": y}, max_tokens=4))
    assert list_node_ops(graph) == ["embedding", "embedding"]
    actual = evaluate(graph, Batch({"ids": np.array([3, 0])}, np.array([0, 2])))["y"]
    np.testing.assert_array_equal(actual, 3 * table[[3, 0]])


@pytest.mark.parametrize("is_one_layer", [False, True], ids=["two_layers", "sliced_layer"])
@pytest.mark.parametrize(
    ("function", "has_other_consumer", "is_fused"),
    [("gelu", False, True), ("silu", False, True), ("tanh", False, False), ("gelu", True, False)],
)
def test_gated_mlp_becomes_one_layer_and_one_pass(is_one_layer, function, has_other_consumer, is_fused):
    builder = RandomWeightBuilder((3, 4))
    if is_one_layer:
        both = builder.add_linear("x", 10)
        values, gates = (builder.add_node("slice", both, ranges=(None, (i, i + 5, 1))) for i in (0, 5))
    else:
        values, gates = (builder.add_linear("x", 5) for _ in range(2))
    gates = builder.add_node("activation", gates, activation=(function,))
    y = builder.add_affine(builder.add_node("binary", values, gates, kind="mul"), (5,))
    graph = builder.apply_pass(apply_fusion, y, *([gates] if has_other_consumer else []))
    assert (list_node_ops(graph) == ["linear", "gated_activation"]) == is_fused
