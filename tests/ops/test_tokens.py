import numpy as np
import pytest

from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder, evaluate_node

LENGTHS = [3, 0, 1, 7, 0]
TOKEN_OFFSETS = np.cumsum([0, *LENGTHS], dtype=np.int32)


def evaluate_ragged(op, x, *row_inputs, **attrs):
    builder = GraphBuilder()
    names = [builder.add_input("x", x.dtype.name, (TOKENS, *x.shape[1:]))]
    names += [builder.add_input("indices", array.dtype.name, array.shape[1:]) for array in row_inputs]
    output = builder.add_node(op, *names, **attrs)
    (node,) = builder.build_graph({"y": output}, max(LENGTHS)).nodes
    (actual,) = evaluate_node(node, [x, *row_inputs], TOKEN_OFFSETS)
    assert (actual.dtype.name, actual.shape[1:]) == (
        builder.types[output].dtype,
        builder.types[output].item_shape,
    )
    return actual


def split_rows(x):
    return np.split(x, TOKEN_OFFSETS[1:-1])


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "bool"])
def test_token_argmax_returns_the_first_maximum_of_each_row(dtype, rng):
    x = rng.integers(3, size=sum(LENGTHS)).astype(dtype)
    expected = [row.argmax() if len(row) else 0 for row in split_rows(x)]
    assert evaluate_ragged("token_argmax", x).tolist() == expected


def test_gather_tokens_never_reads_another_row(rng):
    x = rng.normal(size=(sum(LENGTHS), 2)).astype(np.float32)
    indices = [*range(-8, 9), 2**63 - 1, -(2**63)]
    expected = [
        [row[index] if -len(row) <= index < len(row) else [np.nan] * 2 for index in indices]
        for row in split_rows(x)
    ]
    actual = evaluate_ragged("gather_tokens", x, np.tile(indices, (len(LENGTHS), 1)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("first_offset", "size"), [(-1, 3), (-4, 5), (0, 2)])
def test_token_windows_have_zeros_outside_the_row(first_offset, size, rng):
    x = rng.normal(size=(sum(LENGTHS), 2)).astype(np.float32)
    expected = []
    for row in split_rows(x):
        padded = np.pad(row, ((-first_offset, size), (0, 0)))
        expected += [padded[token : token + size].ravel() for token in range(len(row))]
    actual = evaluate_ragged("token_windows", x, first_offset=first_offset, size=size)
    np.testing.assert_array_equal(actual, expected)
