from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from bigquant_spark.errors import InputError
from bigquant_spark.graph import TOKENS, Graph, TensorType
from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.preprocessing.rows import slice_columns
from bigquant_spark.preprocessing.tensor import TENSOR_PREPROCESSOR

VECTOR_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
ROWS = [[1, 0, 3], [0, 5, 0], [7, 8, 9], [0, 0, 0]]


def build_graph(*shapes, dtype="float32"):
    return Graph(
        {f"x{index}": TensorType(dtype, shape) for index, shape in enumerate(shapes)}, [], {}, max_tokens=4
    )


def read_columns(graph, *columns, name="x0"):
    """For each row, its values or its error's cause."""
    TENSOR_PREPROCESSOR.check_columns(graph, [pa.field("c", column.type) for column in columns])
    row_count = len(columns[0])
    batch, errors, *_ = TENSOR_PREPROCESSOR.preprocess_columns(graph, slice_columns(columns, 0, row_count), 1)
    batch.validate(graph)
    assert batch.arrays[name].dtype == graph.inputs[name].dtype
    assert batch.row_count == row_count - len(errors)
    valid = (
        batch.slice_rows(graph, range(index, index + 1)).arrays[name] for index in range(batch.row_count)
    )
    valid = (part.tolist() if graph.inputs[name].is_ragged else part[0].tolist() for part in valid)
    return [parse_cause(errors[row]) if row in errors else next(valid) for row in range(row_count)]


def make_dense_vector(*values):
    return {"type": 1, "values": list(values)}


def make_sparse_vector(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def test_valid_float32_column_is_not_copied():
    values = np.arange(30, dtype=np.float32)
    column = pa.ListArray.from_arrays(np.arange(0, 31, 3), values)[2:9]
    actual = TENSOR_PREPROCESSOR.preprocess_columns(build_graph((3,)), [column], 1).batch.arrays["x0"]
    assert np.shares_memory(actual, values)
    np.testing.assert_array_equal(actual, values.reshape(10, 3)[2:9])


@pytest.mark.parametrize("element", [pa.float32(), pa.float64(), pa.int8(), pa.uint64(), pa.decimal128(9, 2)])
@pytest.mark.parametrize(
    "build_list_type",
    [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda data_type: pa.list_(data_type, 3)],
)
def test_every_list_type_is_read_sliced_or_chunked(build_list_type, element):
    graph = build_graph((3,))
    column = pa.array([*ROWS, None, [1, None, 3], *ROWS], build_list_type(element))
    expected = [*ROWS, "null input", "null element", *ROWS]
    for part in np.s_[:], np.s_[1:4], np.s_[3:9], np.s_[4:5], np.s_[7:]:
        assert read_columns(graph, column[part]) == expected[part]
    assert read_columns(graph, pa.chunked_array([column[:3], column[3:3], column[3:]])) == expected


def test_dictionaries_extension_types_half_floats_and_booleans_are_read():
    encoded = pa.DictionaryArray.from_arrays(pa.array([2, None, 0]), pa.array(ROWS))
    assert read_columns(build_graph((3,)), encoded) == [ROWS[2], "null input", ROWS[0]]
    assert read_columns(build_graph(()), pa.array([2.5, None, 2.5]).dictionary_encode()) == [
        2.5,
        "null input",
        2.5,
    ]
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(ROWS, np.float16))
    assert read_columns(build_graph((3,)), tensors) == ROWS
    flags = pa.array([[True, False, True], [False, None, True], [False, True, True], [True] * 3])
    assert read_columns(build_graph((3,)), flags[1:]) == ["null element", [0, 1, 1], [1, 1, 1]]


def test_invalid_rows_get_their_causes_even_if_lengths_cancel_out():
    rows = [[1, 2], [3, 4, 5, 6], [], ROWS[0], [np.nan, 0, 0], [0, -np.inf, 0], [1e39, 0, 0], [1e-60, 1, 2]]
    causes = ["wrong length"] * 3 + [ROWS[0]] + ["non-finite input"] * 2 + ["value out of range", [0, 1, 2]]
    assert read_columns(build_graph((3,)), pa.array(rows)) == causes
    assert read_columns(build_graph((3,)), pa.array(rows[:2])) == causes[:2]
    assert (
        TENSOR_PREPROCESSOR.preprocess_columns(build_graph((3,)), [pa.array(rows)], 1).errors[1]
        == "wrong length: expected 3, found 4"
    )


def test_values_under_a_null_row_are_skipped():
    values = pa.array([1, 2, np.nan, 4, 5, 6])
    mask = pa.array([False, True, False])
    column = pa.ListArray.from_arrays([0, 2, 4, 6], values, mask=mask)
    assert read_columns(build_graph((2,)), column) == [[1, 2], "null input", [5, 6]]


def test_nested_lists_must_match_the_input_shape_at_every_depth():
    valid = [[1, 2, 3], [4, 5, 6]]
    rows = [
        valid,
        [[1, 2], [3, 4, 5, 6]],
        [[1, 2, 3], None],
        [[1, 2, 3]],
        None,
        [valid[0], [1, None, 3]],
        valid,
    ]
    causes = ["wrong length", "null element", "wrong length", "null input", "null element"]
    assert read_columns(build_graph((2, 3)), pa.array(rows)) == [valid, *causes, valid]
    assert read_columns(build_graph((2, 3)), pa.array([[1, 2, 3, 4, 5, 6]])) == [valid]
    assert read_columns(build_graph((1, 2, 3)), pa.array([valid])) == [[valid]]
    assert read_columns(build_graph((3, 2)), pa.array([valid])) == ["wrong length"]


def test_several_columns_are_concatenated():
    columns = [
        pa.array([1, None, 3, 4], pa.int16()),
        pa.array([[0.5, 1.5], [0, 0], [1.0], [2, 2]]),
        pa.array([Decimal("1.25"), 0, 0, -2]),
        pa.array([True, True, True, False]),
    ]
    assert read_columns(build_graph((5,)), *columns) == [
        [1, 0.5, 1.5, 1.25, 1],
        "null input",
        "wrong length",
        [4, 2, 2, -2, 0],
    ]


def test_row_that_is_invalid_for_one_input_is_dropped_from_all():
    columns = pa.array([[1, 2], [3], [5, 6], [7, 8]]), pa.array([1.0, 2, None, 4])
    assert read_columns(build_graph((2,), ()), *columns) == [[1, 2], "wrong length", "null input", [7, 8]]
    assert read_columns(build_graph((2,), ()), *columns, name="x1") == [1, "wrong length", "null input", 4]


@pytest.mark.parametrize(
    ("dtype", "column", "expected"),
    [
        (
            "int32",
            pa.array([2**31 - 1, 2**31, -(2**31), -(2**31) - 1]),
            [2**31 - 1, "range", -(2**31), "range"],
        ),
        (
            "int32",
            pa.array([3, 3.5, 2.0**31, np.nan], pa.float32()),
            [3, "fraction", "range", "non-finite input"],
        ),
        ("int64", pa.array([2**63 - 1, 2**63], pa.uint64()), [2**63 - 1, "range"]),
        ("int64", pa.array([2.0**53 - 1, 2.0**53, -1e30]), [2**53 - 1, "range", "range"]),
        (
            "int64",
            pa.array([2**63 - 1, 2**63, 2**64 + 5], pa.decimal128(38, 0)),
            [2**63 - 1, "range", "range"],
        ),
        ("int64", pa.array([-7, Decimal("1." + "0" * 19 + "1")], pa.decimal128(38, 20)), [-7, "fraction"]),
        ("uint8", pa.array([255, 256, -1]), [255, "range", "range"]),
        ("bool", pa.array([0, 1, 2]), [False, True, "range"]),
    ],
)
def test_integer_casts_never_truncate_or_wrap(dtype, column, expected):
    causes = {"range": "value out of range", "fraction": "not an integer"}
    assert read_columns(build_graph((), dtype=dtype), column) == [causes.get(row, row) for row in expected]


def test_dense_and_sparse_vectors_share_a_batch():
    rows = [
        (make_dense_vector(9, 9, 9), [9, 9, 9]),
        (make_sparse_vector(3, [0, 2], [1, 3]), [1, 0, 3]),
        (None, "null input"),
        (make_dense_vector(1, 2), "wrong length"),
        (make_sparse_vector(4, [0], [1]), "wrong length"),
        (make_sparse_vector(3, [3], [1]), "malformed vector"),
        (make_sparse_vector(3, [-1], [1]), "malformed vector"),
        (make_sparse_vector(3, [1, 1], [1, 2]), "malformed vector"),
        (make_sparse_vector(3, [0, 1], [1]), "malformed vector"),
        (make_sparse_vector(3, [None], [1]), "malformed vector"),
        (make_sparse_vector(3, [1], [np.nan]), "non-finite input"),
        (make_dense_vector(1, 1e300, 3), "value out of range"),
        (make_sparse_vector(3, [], []), [0, 0, 0]),
        (make_sparse_vector(3, [1], [5]), [0, 5, 0]),
        (make_dense_vector(7, 8, 9), [7, 8, 9]),
    ]
    column = pa.array([row for row, _ in rows], VECTOR_TYPE)
    expected = [result for _, result in rows]
    assert read_columns(build_graph((3,)), column[1:]) == expected[1:]
    assert [
        read_columns(build_graph((3,)), column[index : index + 1])[0] for index in range(len(rows))
    ] == expected


def test_token_lists_of_different_lengths_share_a_batch():
    graph = build_graph((TOKENS,), (TOKENS,), dtype="int32")
    ids = pa.array([[1], [], None, [1, 2, 3, 4, 5], [1, None], [2**40], [8, 9], [1, 2, 3, 4]])
    type_ids = pa.array([[0], [], [0], [0] * 5, [0, 0], [0], [0], [1] * 4])
    causes = ["wrong length", "null input", "wrong length", "null element", "value out of range"]
    actual = read_columns(graph, ids, type_ids)
    assert actual == [[1], *causes, "wrong length", [1, 2, 3, 4]]
    assert read_columns(graph, ids, type_ids, name="x1")[-1] == [1] * 4
    assert read_columns(graph, ids[1:3], type_ids[1:3]) == causes[:2]


@pytest.mark.parametrize(
    ("graph", "types"),
    [
        (build_graph((3,)), [pa.string()]),
        (build_graph((3,)), [pa.list_(pa.string())]),
        (build_graph((3,)), [pa.timestamp("s")] * 3),
        (build_graph((3,)), [pa.float32()]),
        (build_graph((3,)), [pa.float32()] * 2),
        (build_graph((3,)), []),
        (build_graph((3,)), [pa.list_(pa.list_(pa.float32()))]),
        (build_graph((4,)), [pa.list_(pa.float32())] * 2),
        (build_graph((3,), ()), [pa.list_(pa.float32())]),
        (build_graph((TOKENS,)), [pa.int32()]),
    ],
)
def test_check_columns_names_the_expected_and_actual_types(graph, types):
    with pytest.raises(InputError, match=r"takes 'x0' \(float32\[.*given ('c' \(|no columns)"):
        TENSOR_PREPROCESSOR.check_columns(graph, [pa.field("c", data_type) for data_type in types])
