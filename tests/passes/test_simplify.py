from functools import partial

import numpy as np
import pytest
from support.graphs import RandomWeightBuilder, list_node_ops

from bigquant_spark.passes import simplify
from bigquant_spark.passes.rewriter import rewrite_graph


def describe_affine(scale, shift, **attrs):
    return "affine", {"weights": {"scale": np.array(scale), "shift": np.array(shift)}, **attrs}


def describe_activation(*activation):
    return "activation", {"activation": activation}


# For each case: a chain of nodes on a [2, 3, 4] input, and the operators that remain.
CHAINS = {
    "identity reshape": ([("reshape", {"shape": (2, 3, 4)})], []),
    "identity cast": ([("cast", {"dtype": "float32"})], []),
    "empty padding": ([("pad", {"widths": [(0, 0)] * 3})], []),
    "concat of one input": ([("concat", {"axis": -1})], []),
    "identity slice": ([("slice", {"ranges": [None, (0, 3, 1), None]})], []),
    "reversing slice": ([("slice", {"ranges": [None, (None, None, -1), None]})], ["slice"]),
    "identity affine": ([describe_affine(1.0, 0.0)], []),
    "identity affine with activation": ([describe_affine(1.0, 0.0, activation=("relu",))], ["activation"]),
    "inverse affines": ([describe_affine(10.0, 3.0), describe_affine(0.1, -0.3)], []),
    "unrelated affines": ([describe_affine(10.0, 3.0), describe_affine(0.1, -0.31)], ["affine", "affine"]),
    "overlapping clips": (
        [describe_activation("relu"), describe_activation("clip", -1, 0.5)],
        ["activation"],
    ),
    "redundant clip": ([describe_activation("clip", 0.1, 1), describe_activation("relu")], ["activation"]),
    "two reshapes": ([("reshape", {"shape": (24,)}), ("reshape", {"shape": (4, 6)})], ["reshape"]),
    "two transposes": ([("transpose", {"axes": (1, 2, 0)})] * 2, ["transpose"]),
    "inverse transposes": ([("transpose", {"axes": (1, 2, 0)}), ("transpose", {"axes": (2, 0, 1)})], []),
}


@pytest.mark.parametrize(("chain", "expected"), CHAINS.values(), ids=CHAINS)
def test_simplification_leaves_the_expected_operators(chain, expected):
    builder = RandomWeightBuilder((2, 3, 4))
    value = "x"
    for op, arguments in chain:
        value = builder.add_node(op, value, **arguments)
    graph = builder.apply_pass(partial(rewrite_graph, rules=simplify.RULES), value)
    assert list_node_ops(graph) == expected
