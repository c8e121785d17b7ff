"""Every container of strings gives the same category codes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bigquant_spark as bq
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.categorical import Categories
from bigquant_spark.preprocessing.rows import read_rows

VOCABULARY = ("red", "grün", "a\0", "a\0b", "redder")
STRINGS = ["grün", "red", "", "a", "a\0b", "re", "redder", "zzz"]
EXPECTED_CODES = [1, 0, 5, 5, 3, 5, 4, 5]

CONTAINERS = {
    "list": list,
    "nested_list": lambda strings: [[string] for string in strings],
    "object": lambda strings: np.array(strings, object),
    "object_column": lambda strings: np.array(strings, object)[:, None],
    "object_strided": lambda strings: np.repeat(np.array(strings, object), 2)[::2],
    "str": np.array,
    "str_column": lambda strings: np.array(strings)[:, None],
    "string_dtype": lambda strings: np.array(strings, np.dtypes.StringDType()),
    "series": pd.Series,
    "object_series": lambda strings: pd.Series(strings, dtype=object),
    "categorical_series": lambda strings: pd.Series(strings, dtype="category"),
    "arrow": pa.array,
    "arrow_dictionary": lambda strings: pa.array(strings).dictionary_encode(),
}


@pytest.fixture
def model():
    """Returns its inputs: the code of a string, and a number."""
    builder = GraphBuilder()
    code = builder.add_node("cast", builder.add_input("color", "int32", (1,)), dtype="float32")
    y = builder.add_node("concat", code, builder.add_input("size", "float32", (1,)), axis=-1)
    return FloatModel(builder.build_graph({"y": y}), Categories(("color",), VOCABULARY))


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_container_gives_the_vocabulary_indices(model, container):
    sizes = np.arange(len(STRINGS))
    actual = model.predict({"color": container(STRINGS), "size": sizes})
    np.testing.assert_array_equal(actual, np.stack([EXPECTED_CODES, sizes], axis=1))


@pytest.mark.parametrize("name", ["list", "object", "object_column", "str", "object_series"])
def test_strings_are_not_converted_to_arrow(model, name):
    rows = {"color": CONTAINERS[name](STRINGS), "size": np.zeros(len(STRINGS))}
    _, columns = read_rows(model.graph, model.preprocessor, rows)
    assert all(isinstance(column, np.ndarray) for column in columns)


def test_object_matrix_has_a_column_for_each_input(model):
    actual = model.predict(np.array([["grün", 2], ["blue", 0.5]], object))
    np.testing.assert_array_equal(actual, [[1, 2], [5, 0.5]])


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
@pytest.mark.parametrize("name", ["list", "object", "object_column", "series"])
def test_missing_string_makes_its_row_invalid(model, name, missing):
    with pytest.raises(bq.InputError, match="Row 1: null"):
        model.predict({"color": CONTAINERS[name](["red", missing, "red"]), "size": np.zeros(3)})


@pytest.mark.parametrize("other", [3, b"red", ["red"]])
def test_strings_mixed_with_another_type_are_rejected(model, other):
    with pytest.raises(bq.InputError, match="one type each"):
        model.predict({"color": np.fromiter(["red", other], object), "size": np.zeros(2)})


def test_numbers_are_not_taken_for_codes(model):
    with pytest.raises(bq.InputError, match="'color' takes text"):
        model.predict({"color": np.zeros((2, 1), np.int32), "size": np.zeros(2)})
