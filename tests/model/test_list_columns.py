import pandas as pd
import pyarrow as pa
import pytest
from support import small_models, task_models

import bigquant_spark as bq


@pytest.fixture(scope="module")
def model():
    return task_models.import_embedder()


@pytest.mark.parametrize(
    "data_type", [pa.list_(pa.string()), pa.large_list(pa.large_string()), pa.list_view(pa.string_view())]
)
def test_each_element_gets_its_own_prediction_and_a_null_element_gets_null(model, data_type):
    cat, mat, long = model.predict(["cat", "mat", task_models.LONG_TEXT]).tolist()
    rows = [["skipped"], ["cat", None, "mat"], [], None, [None], [task_models.LONG_TEXT, "cat"]]
    scored = model.score_arrow([pa.array(rows, data_type)[1:]])
    assert scored.result.type == model.result_type(list_inputs=True)
    assert scored.result.field("prediction").to_pylist() == [[cat, None, mat], [], None, [None], [long, cat]]
    assert scored.result.field("prediction_error").to_pylist() == [None, None, "null input", None, None]
    assert scored.is_truncated.tolist() == [False, False, False, False, True]


def test_invalid_element_invalidates_only_its_row(model):
    result = model.score_arrow([pa.array([[None, b"cat"], [b"cat", b"\xff"], [b"cat"]])]).result
    assert [row["prediction"] is None for row in result.to_pylist()] == [False, True, False]
    assert result[1]["prediction_error"].as_py().startswith("undecodable text")


@pytest.mark.parametrize("rows", [[[None]], [[]], [None]])
def test_batch_with_no_element_to_score_has_the_result_type(model, rows):
    result = model.score_arrow([pa.array(rows, pa.list_(pa.string()))]).result
    assert result.type == model.result_type(list_inputs=True)
    assert result.field("prediction").to_pylist() == rows


def test_predict_takes_lists_in_every_form(model):
    rows = [["cat", "mat"], ["hello"], []] * 50
    expected = [model.predict(row).tolist() for row in rows[:3]] * 50
    assert model.predict(rows) == expected
    assert model.predict(pd.DataFrame({"texts": rows})) == expected
    assert model.predict(pa.table({"texts": rows}).to_pandas()) == expected
    with pytest.raises(bq.InputError, match="Row 1: wrong length: expected a list, found str"):
        model.predict([["cat"], "mat"])


def test_query_is_paired_with_each_passage():
    reranker = task_models.import_classifier(["relevant"])
    expected = reranker.predict([("cat", "the cat"), ("cat", "hello")]).tolist()
    assert reranker.predict([("cat", ["the cat", "hello"])]) == [expected]
    named_columns = {"query": ["cat", "cat"], "passages": [["the cat", "hello"], ["hello"]]}
    for rows in named_columns, pd.DataFrame(named_columns):
        assert reranker.predict(rows) == [expected, expected[1:]]
    assert reranker.predict({"query": ["cat"], "passages": [["hello"]]}) == [expected[1:]]
    columns = [pa.array([["cat", "cat"], ["cat"]]), pa.array([["the cat", "hello"], []])]
    assert reranker.score_arrow(columns).result.to_pylist() == [
        {"prediction": expected, "prediction_error": None},
        {"prediction": None, "prediction_error": "wrong length: expected 1, found 0"},
    ]


def test_each_element_is_chunked(model):
    chunked = model.with_options(chunking=bq.Chunking(overlap=4))
    texts = ["cat", task_models.LONG_TEXT]
    assert chunked.predict([texts, [None]]) == [chunked.predict(texts), [None]]


def test_find_row_errors_maps_element_errors_to_rows(model):
    column = pa.array([[b"cat"]] * 70 + [[None, b"\xff"], None, []])
    errors = model.with_options(chunking=bq.Chunking()).find_row_errors([column])
    assert errors == {70: "undecodable text: not UTF-8 at position 0", 71: "null input"}


def test_list_inputs_needs_a_text_model():
    with pytest.raises(bq.InputError, match="list_inputs applies to a model that takes text"):
        small_models.build_tabular_model().result_type(list_inputs=True)
