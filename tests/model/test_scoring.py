import dataclasses
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.scoring import score_rows, to_arrow_lists
from support.small_models import (
    FEATURE_COUNT,
    build_identity_model,
    build_image_model,
    build_tabular_model,
    build_text_model,
    build_token_model,
    make_image_rows,
    make_tabular_rows,
)

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.postprocessing import Postprocessor
from bigquant_spark.preprocessing import PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.categorical import Categories
from bigquant_spark.runtime import Batch, evaluate


def test_predict_matches_the_numpy_reference():
    model = build_tabular_model(int8=False)
    rows = make_tabular_rows(20)
    expected = evaluate(model.graph, Batch({"features": rows}))["logits"]
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    "convert_rows",
    [
        np.asfortranarray,
        lambda rows: rows.astype(">f8"),
        np.ndarray.tolist,
        list,
        to_arrow_lists,
        lambda rows: pa.chunked_array([to_arrow_lists(rows[:2]), to_arrow_lists(rows[2:])]),
        lambda rows: {"features": rows},
        lambda rows: pa.table({"vector": to_arrow_lists(rows)}),
        lambda rows: pa.table(list(rows.T), names=list("abcdef")),
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({0: "float64", 1: "Float32"}),
        lambda rows: pd.Series(list(rows)),
    ],
)
def test_predict_gives_the_same_bits_for_every_form_of_rows(convert_rows):
    model = build_tabular_model()
    rows = make_tabular_rows(9)
    np.testing.assert_array_equal(model.predict(convert_rows(rows)), model.predict(rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0] * 6, [np.nan] * 6, [np.inf] * 6], "Row 1: non-finite input"),
        ([[0] * 6, [0] * 6, [0] * 5], "Row 2: wrong length: expected 6, found 5"),
        ([[0] * 6, None], "Row 1: null input"),
        (np.ma.masked_equal([[0] * 6, [0, 0, 0, 0, 0, 1]], 1), "Row 1: null element"),
        (pd.DataFrame([[0.0] * 6, [0.0] * 5 + [np.nan]]), "Row 1: null input"),
        (np.zeros(6), "first axis counts the rows"),
        (np.zeros((2, 2, 3)), r"shape \(6,\), not \(2, 3\)"),
        (["a", "b"], "string"),
        ([[0] * 6, "b"], "do not form columns"),
        ("rows.csv", "Put a single row in a list"),
        ({name: np.zeros(1 + (name == "f")) for name in "abcdef"}, "differ in length"),
    ],
)
def test_predict_names_the_invalid_row_and_its_cause(rows, message):
    with pytest.raises(InputError, match=message):
        build_tabular_model().predict(rows)


def test_row_indices_and_results_continue_across_chunks():
    model = build_tabular_model()
    rows = make_tabular_rows(150_000)
    batches = list(model.iterate_batches(rows))
    assert len(batches) > 1
    np.testing.assert_array_equal(np.concatenate([batch.arrays["features"] for batch in batches]), rows)
    expected = model.predict(rows, threads=1)
    np.testing.assert_array_equal(expected[-3:], model.predict(rows[-3:]))
    rows[140_000, 2] = np.nan
    for read_all_rows in model.predict, lambda rows: list(model.iterate_batches(rows)):
        with pytest.raises(InputError, match="Row 140000: "):
            read_all_rows(rows)
    result = model.score_arrow([to_arrow_lists(rows)], threads=1).result
    assert result.field("prediction_error").is_valid().index(True).as_py() == 140_000
    np.testing.assert_array_equal(
        result.field("prediction").flatten(), np.delete(expected, 140_000, 0).ravel()
    )


@pytest.mark.parametrize("rows", [np.int32([[1]]), {"x": np.int32([[1]])}])
def test_predict_does_not_take_numbers_for_category_codes(rows):
    model = build_identity_model("int32", (1,), preprocessor=Categories(("x",), ("1", "0")))
    with pytest.raises(InputError, match="takes text"):
        model.predict(rows)


def test_parallel_chunks_keep_their_order_and_report_the_first_invalid_row():
    model = build_tabular_model()
    rows = make_tabular_rows(400_000)
    np.testing.assert_array_equal(model.predict(rows, threads=3), model.predict(rows, threads=1))
    rows[[88_000, 90_000, 399_999], 0] = np.inf
    with pytest.raises(InputError, match="Row 88000: "):
        model.predict(rows, threads=3)
    assert model.score_arrow([to_arrow_lists(rows)], threads=3) == model.score_arrow(
        [to_arrow_lists(rows)], threads=1
    )


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf, -np.inf])
def test_predict_finds_a_non_finite_value_at_any_index_of_an_unaligned_array(
    non_finite_value, kernel_set_name
):
    model = build_tabular_model()
    rows = np.zeros(4 * 7 * FEATURE_COUNT + 1, np.uint8)[1:].view(np.float32)
    for index in range(len(rows)):
        rows[:] = 1
        rows[index] = non_finite_value
        with pytest.raises(InputError, match=f"Row {index // FEATURE_COUNT}: non-finite input"):
            model.predict({"features": rows.reshape(7, FEATURE_COUNT)})


@pytest.mark.parametrize("top_k", [None, 2])
def test_invalid_rows_keep_their_indices_and_change_no_other_row(top_k):
    model = build_tabular_model()
    rows = make_tabular_rows(200).tolist()
    expected = score_rows(model, pa.array(rows), top_k=top_k)
    invalid_rows = {
        "null input": None,
        "wrong length": [1.0],
        "null element": [None] * FEATURE_COUNT,
        "non-finite input": [np.nan] * FEATURE_COUNT,
        "value out of range": [1e40] * FEATURE_COUNT,
    }
    for index, cause in zip([0, 1, 7, 8, 63, 64, 65, 100, 198, 199], [*invalid_rows] * 2, strict=True):
        rows[index] = invalid_rows[cause]
        expected[index] = cause
    assert score_rows(model, pa.array(rows), top_k=top_k) == expected
    assert score_rows(model, pa.array(rows)[7:9], top_k=top_k) == expected[7:9]
    assert score_rows(model, pa.nulls(3), top_k=top_k) == ["null input"] * 3


@pytest.mark.parametrize("top_k", [None, 1, 2])
def test_output_overflow_is_a_row_error(top_k):
    model = build_tabular_model(int8=False)
    row = [1.0] * FEATURE_COUNT
    (expected,) = score_rows(model, pa.array([row]), top_k=top_k)
    actual = score_rows(model, pa.array([None, row, [3e38] * FEATURE_COUNT, row]), top_k=top_k)
    assert actual == ["null input", expected, "non-finite output", expected]
    with pytest.raises(InputError, match="Row 1: non-finite output"):
        model.predict([row, [3e38] * FEATURE_COUNT])


def test_model_with_several_inputs_and_a_token_axis_scores_each_row():
    model = build_token_model(int8=False)
    token_table, user_table = (node.weights["weight"] for node in model.graph.nodes)
    actual = model.predict({"user": [6, 0], "ids": [[1, 2, 3], [9]]})
    np.testing.assert_equal(
        actual, {"tokens": [token_table[1:4], token_table[9:]], "taste": user_table[[6, 0]]}
    )
    ids = pa.array([[1, 10], None, [4, 5], [4], [0]])
    users = pa.array([0, 0, 3, -1, 2])
    valid = [
        {"tokens": token_table[tokens].tolist(), "taste": user_table[user].tolist()}
        for tokens, user in (([4, 5], 3), ([0], 2))
    ]
    assert score_rows(model, ids, users) == [
        "non-finite output",
        "null input",
        valid[0],
        "non-finite output",
        valid[1],
    ]
    errors = model.score_arrow([ids, users]).result.field("prediction_error")
    assert errors[0].as_py().startswith("non-finite output: unknown id 10 in layer ")
    assert score_rows(model, ids[1:2], users[1:2]) == ["null input"]
    with pytest.raises(InputError, match=r"inputs are \['ids', 'user'\]"):
        model.predict({"user": [6], "tokens": [[1]]})


def test_encoded_images_score_as_their_pixels_do():
    model = build_image_model()
    files = make_image_rows(3)
    (batch,) = model.iterate_batches(files)
    expected = model.predict(batch.arrays["image"])
    for rows in files, pa.array(files), {"image": files}, batch.arrays, pd.Series(files):
        np.testing.assert_array_equal(model.predict(rows, threads=2), expected)
    actual = score_rows(model, pa.array([b"?", *files, None]).dictionary_encode())
    assert actual == ["undecodable image", *expected.tolist(), "null input"]
    with pytest.raises(InputError, match="Row 1: undecodable image: expected a file's bytes, found str"):
        model.predict([files[0], "cat.jpg"])


def test_score_arrow_marks_truncated_rows():
    result = build_text_model().score_arrow([pa.array(["tea", None, "tea " * 5] * 400)], threads=1)
    assert result.truncated == result.result.field("prediction").null_count == 400
    assert result.is_truncated.tolist() == [False, False, True] * 400
    assert tuple(result) == (result.result, 400)


def test_empty_input_gives_an_empty_result():
    assert (
        build_tabular_model().predict([]).shape
        == build_tabular_model().predict(make_tabular_rows(0)).shape
        == (0, 5)
    )
    assert build_image_model().predict([]).shape == (0, 4, 4, 4)
    assert score_rows(build_tabular_model(), pa.array([], pa.list_(pa.float64())), top_k=3) == []
    assert score_rows(build_image_model(), pa.chunked_array([], pa.binary())) == []
    assert score_rows(build_token_model(), pa.array([], pa.list_(pa.int32())), pa.array([], pa.int64())) == []


def test_working_memory_does_not_grow_with_the_row_count():
    model = build_identity_model("float32", (1000,))
    peak_bytes = []
    column = to_arrow_lists(np.ones((10_000, 1000)))
    for row_count in 1000, 1000, 10_000:  # the first call builds the plan
        tracemalloc.start()
        model.score_arrow([column[:row_count]], top_k=2, threads=1)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.1 * peak_bytes[1]


class NumberSplitter(Preprocessor):
    """Splits "1 2" into a segment for each number, with the text as metadata."""

    def check_columns(self, graph, fields):
        pass

    def preprocess_columns(self, graph, columns, threads):
        texts = columns[0].to_pylist()
        errors = {row: "null input" for row, text in enumerate(texts) if text is None}
        texts = [text for text in texts if text is not None]
        batch = Batch({"x": np.float32([number for text in texts for number in text.split()])})
        return PreprocessedBatch(batch, errors, texts, segment_counts=[len(text.split()) for text in texts])


class SegmentSummer(Postprocessor):
    merges_segments = True

    def get_prediction_type(self, signature):
        return pa.string()

    def build_predictions(self, signature, outputs):
        assert np.isfinite(outputs.arrays["y"]).all()
        segments = np.split(outputs.arrays["y"], outputs.segment_counts.cumsum()[:-1])
        pairs = zip(outputs.metadata, segments, strict=True)
        return pa.array([f"{text}={values.sum():g}" for text, values in pairs])


def test_postprocessor_receives_the_segments_and_metadata_of_valid_rows():
    model = build_identity_model("float32", (), preprocessor=NumberSplitter(), postprocessor=SegmentSummer())
    column = pa.array(["1 2 3", None, "", "4 nan 5", "6"] * 300)
    expected = ["1 2 3=6", "null input", "=0", "non-finite input", "6=6"] * 300
    assert score_rows(model, column, threads=2) == expected
    assert score_rows(model, column[3:4]) == ["non-finite input"]
    assert model.predict(["1 2", "3"]) == ["1 2=3", "3=3"]
    assert model.predict([]) == []


def test_segments_need_a_postprocessor_that_merges_them():
    model = build_identity_model("float32", (), preprocessor=NumberSplitter())
    with pytest.raises(ModelError, match="RawOutputs does not merge"):
        model.predict(["1 2", ""])
    with pytest.raises(ModelError, match="RawOutputs does not merge"):
        model.score_arrow([pa.array(["1 2", ""])])


@dataclasses.dataclass
class Negator(Preprocessor):
    overrides: dict = dataclasses.field(default_factory=dict)

    def check_columns(self, graph, fields):
        pass

    def preprocess_columns(self, graph, columns, threads):
        batch = Batch({"x": -np.float32(columns[0].to_pylist())})
        return PreprocessedBatch(batch, {})._replace(**self.overrides)


@pytest.mark.parametrize("convert_rows", [np.float32, list, lambda rows: {"x": np.array(rows, ">f8")}])
def test_numeric_rows_do_not_bypass_a_custom_preprocessor(convert_rows):
    model = build_identity_model("float32", (2,), preprocessor=Negator())
    assert model.predict(convert_rows([[1, 2], [3, 4]])).tolist() == [[-1, -2], [-3, -4]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"errors": {0: "null input"}}, "a batch of 2 rows, not 1"),
        ({"errors": {2: "null input"}}, "an error for row 2"),
        ({"metadata": ["a"]}, "metadata of length 1 for 2 valid rows"),
        ({"segment_counts": [2, 1]}, "a batch of 2 rows, not 3"),
    ],
)
def test_preprocessor_result_that_would_shift_rows_is_rejected(overrides, message):
    model = build_identity_model("float32", (), preprocessor=Negator(overrides))
    with pytest.raises(ModelError, match=f"Negator.preprocess_columns returned {message}"):
        model.score_arrow([pa.array([1, 2])])


@pytest.mark.parametrize("predictions", [["a"], [1, 2]])
def test_postprocessor_result_of_another_length_or_type_is_rejected(predictions):
    class ConstantPostprocessor(SegmentSummer):
        def build_predictions(self, signature, outputs):
            return pa.array(predictions)

    model = build_identity_model("float32", (), postprocessor=ConstantPostprocessor())
    with pytest.raises(ModelError, match="must return 2 values of type string"):
        model.score_arrow([pa.array([1, 2])])
