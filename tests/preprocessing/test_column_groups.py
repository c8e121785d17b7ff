"""Structs of features, and several columns for one of several inputs."""

import numpy as np
import pyarrow as pa
import pytest

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.categorical import Categories


def build_identity_model(shapes, dtype="float32", **arguments):
    """Returns the concatenation of its inputs."""
    builder = GraphBuilder()
    inputs = [builder.add_input(name, dtype, shape) for name, shape in shapes.items()]
    floats = [builder.add_node("cast", x, dtype="float32") for x in inputs]
    output = builder.add_node("concat", *floats, axis=-1)
    return bq.FloatModel(builder.build_graph({"y": output}), **arguments)


def score_columns(model, *columns):
    """Each row's prediction, or its error."""
    rows = model.score_arrow([pa.array(column) for column in columns]).result.to_pylist()
    return [row["prediction_error"] or row["prediction"] for row in rows]


def test_struct_supplies_the_features_of_one_input():
    model = build_identity_model({"x": (4,)})
    row = {"a": 1, "inner": {"b": [2.0, 3.0]}, "c": True}
    actual = score_columns(model, [row, None, row | {"a": None}, row | {"inner": None}])
    assert actual == [[1, 2, 3, 1], "null input", "null input", "null input"]
    sliced = pa.array([row | {"a": index} for index in range(5)])[3:]
    np.testing.assert_array_equal(model.predict(pa.chunked_array([sliced[:1], sliced[1:]]))[:, 0], [3, 4])


def test_struct_fields_are_matched_by_name():
    model = build_identity_model({"x": (2,)}, column_names=["a", "b"])
    assert score_columns(model, [{"b": 2, "a": 1}, None]) == [[1, 2], "null input"]
    two_inputs = build_identity_model({"x": (2,), "y": (1,)})
    assert score_columns(two_inputs, [{"y": 3, "x": {"a": 1, "b": 2}}, None]) == [[1, 2, 3], "null input"]


def test_calibration_records_the_names_of_struct_fields(rng):
    rows = pa.table({"a": rng.normal(size=50), "b": rng.normal(size=50)}).to_struct_array()
    model = bq.quantize(build_identity_model({"x": (2,)}), calibration=pa.table({"features": rows}))
    assert model.column_names == ("a", "b")


def test_each_input_takes_a_column_or_one_for_each_value():
    model = build_identity_model({"x": (2,), "y": (3,), "z": (1,)})
    expected = [[1, 2, 3, 4, 5, 6]]
    assert score_columns(model, [1], [2], [3], [4], [5], [6]) == expected
    assert score_columns(model, [[1, 2]], [3], [4], [5], [6]) == expected
    assert score_columns(model, [1], [2], [{"a": 3, "b": 4, "c": 5}], [6]) == expected


@pytest.mark.parametrize(
    "columns",
    [
        [[1], [2], [3], [4]],
        [[1], [2], [3], [4], [5], [6]],
        [[{"a": 1, "b": 2, "c": 3}], [{"d": 4, "e": 5}]],
        [[{"a": 1, "b": "text"}], [[3, 4, 5]]],
    ],
)
def test_columns_that_do_not_divide_among_the_inputs_are_rejected(columns):
    with pytest.raises(bq.InputError, match="The model takes 'x'"):
        score_columns(build_identity_model({"x": (2,), "y": (3,)}), *columns)


def test_strings_are_encoded_in_a_struct_and_in_a_group():
    preprocessor = Categories(("x",), ("red", "green"))
    model = build_identity_model({"x": (2,), "y": (1,)}, "int32", preprocessor=preprocessor)
    assert score_columns(model, ["green"], ["blue"], [7]) == [[1, 2, 7]]
    assert score_columns(model, [{"a": "green", "b": "red"}], [7]) == [[1, 0, 7]]


def test_column_with_the_name_of_an_input_is_never_given_to_another_input():
    model = build_identity_model({"size": (2,), "age": (1,)})
    assert model.predict({"height": [1.0], "width": [2.0], "age": [3.0]}).tolist() == [[1, 2, 3]]
    with pytest.raises(bq.InputError, match=r"inputs are \['size', 'age'\], but the columns are"):
        model.predict({"age": [3.0], "height": [1.0], "width": [2.0]})
