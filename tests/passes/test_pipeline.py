import math

import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, list_node_ops

from bigquant_spark.passes import optimize_graph, remove_fake_quantization
from bigquant_spark.passes.rewriter import rewrite_graph

GRAPHS_PER_SEED = 60


def add_random_reshape(builder, x):
    shape = builder.types[x].shape
    axis = builder.rng.integers(len(shape))
    merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    unsqueezed = (*shape[:axis], 1, *shape[axis:])[:5]
    candidates = [merged, unsqueezed, shape[::-1], (math.prod(shape),)]
    candidates = [candidate for candidate in candidates if math.prod(candidate) == math.prod(shape)]
    return builder.add_node("reshape", x, shape=candidates[builder.rng.integers(len(candidates))])


def add_random_node(builder, values):
    """Adds a node that consumes one of the last three `values`."""
    rng = builder.rng
    x = values[-rng.integers(1, min(len(values), 3) + 1)]
    shape = builder.types[x].shape
    other = rng.choice([value for value in values if builder.types[value].shape == shape]).item()
    match rng.integers(11):
        case 0 | 1:
            return builder.add_node("transpose", x, axes=rng.permutation(len(shape)))
        case 2:
            return add_random_reshape(builder, x)
        case 3:
            trailing_shape = shape[rng.integers(len(shape) + 1) :]
            return builder.add_affine(x, tuple(rng.choice([1, length]) for length in trailing_shape))
        case 4:
            return builder.add_relu(x)
        case 5:
            return builder.add_node("binary", x, other, kind=rng.choice(["add", "sub"]))
        case 6:
            return builder.add_node("concat", x, other, axis=-1 - rng.integers(len(shape)))
        case 7:
            widths = rng.choice([0, 0, 0, 1], size=(len(shape), 2))
            return builder.add_node("pad", x, widths=widths, value=rng.choice([0.0, 1.0]))
        case 8:
            return builder.add_node("slice", x, ranges=[(None, None, rng.choice([-1, 1, 2])) for _ in shape])
        case 9 if len(shape) == 3:
            return builder.add_channels_first_convolution(x, shape[0])
    return builder.add_linear(x, min(shape[-1], 8))


@pytest.mark.parametrize("seed", range(4))
def test_optimize_graph_preserves_the_outputs_of_random_graphs(seed):
    rewritten_count = 0
    for index in range(GRAPHS_PER_SEED):
        builder = RandomWeightBuilder((2, 3, 4) if index % 2 else (3, 1, 2), (seed, index))
        values = ["x"]
        for _ in range(12):
            values.append(add_random_node(builder, values))
        outputs = values[-1], values[builder.rng.integers(len(values))]
        optimized = builder.apply_pass(optimize_graph, *outputs)
        without_dead_nodes = rewrite_graph(builder.build_graph({value: value for value in outputs}), [])
        if list_node_ops(optimized) != list_node_ops(without_dead_nodes):
            rewritten_count += 1
    assert rewritten_count > GRAPHS_PER_SEED / 2


def test_remove_fake_quantization_enables_further_fusion():
    builder = RandomWeightBuilder((4,))
    y = builder.add_relu(builder.add_node("round_to_steps", builder.add_linear("x", 3), step=0.1))
    graph = optimize_graph(builder.build_graph({"y": y}))
    assert list_node_ops(graph) == ["linear", "round_to_steps", "activation"]
    unrounded = remove_fake_quantization(graph)
    assert list_node_ops(unrounded) == ["linear"]
    np.testing.assert_array_equal(unrounded.nodes[0].weights["weight"], graph.nodes[0].weights["weight"])
    assert remove_fake_quantization(unrounded) is unrounded
