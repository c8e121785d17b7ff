"""Repeated texts and images are scored once, and every row still gets its own result."""

import numpy as np
import pyarrow as pa
import pytest
from support import small_models

import bigquant_spark as bq
from bigquant_spark.model.executor import Executor
from bigquant_spark.preprocessing.deduplication import find_first_occurrences

ORDER = [0, 1, 0, 2, 2, 1, 3, 0, 4, 4, 5]


@pytest.fixture
def scored_row_counts(monkeypatch):
    """The row count of each batch that reaches the kernels."""
    counts = []
    run_batch = Executor.run_batch

    def record_batch(self, batch, threads):
        counts.append(batch.row_count)
        return run_batch(self, batch, threads)

    monkeypatch.setattr(Executor, "run_batch", record_batch)
    return counts


@pytest.fixture(params=["text", "image"])
def model_and_rows(request, monkeypatch):
    """Six distinct rows, and a model that scores them in several chunks."""
    build_model, make_rows = small_models.KINDS[request.param]
    model = build_model()
    monkeypatch.setattr(type(model.preprocessor), "max_batch_rows", 2)
    rows = list(dict.fromkeys(make_rows(20)))[:6]
    assert len(rows) == 6
    return model, rows


@pytest.mark.parametrize("threads", [1, 2])
def test_predict_scores_each_distinct_row_once(model_and_rows, scored_row_counts, threads):
    model, rows = model_and_rows
    actual = model.predict([rows[index] for index in ORDER], threads=threads)
    assert sum(scored_row_counts) == len(rows)
    np.testing.assert_equal(list(actual), [model.predict([rows[index]])[0] for index in ORDER])


@pytest.mark.parametrize(
    "encode",
    [
        lambda array: array,
        lambda array: pa.chunked_array([array[:4], array[4:4], array[4:]]),
        lambda array: array.dictionary_encode(),
        lambda array: array.cast(pa.string_view() if array.type == pa.string() else pa.binary_view()),
    ],
    ids=["array", "chunked", "dictionary", "view"],
)
def test_score_arrow_gives_each_repeat_its_prediction_or_error(model_and_rows, scored_row_counts, encode):
    model, rows = model_and_rows
    is_text = isinstance(rows[0], str)
    last_row = "word " * 500 if is_text else b"not an image"  # truncated, or invalid
    column = pa.array([None, last_row, *(rows[index] for index in ORDER), None, last_row])
    actual = model.score_arrow([encode(column)])
    assert sum(scored_row_counts) == len(rows) + (1 if is_text else 0)
    expected = [model.score_arrow([column[index : index + 1]]) for index in range(len(column))]
    assert actual.result.to_pylist() == [row.result[0].as_py() for row in expected]
    assert actual.is_truncated.tolist() == [bool(row.truncated) for row in expected]


def test_predict_reports_the_input_index_of_an_invalid_row(model_and_rows):
    model, rows = model_and_rows
    with pytest.raises(bq.InputError, match="Row 4: null input"):
        model.predict([rows[0], rows[0], rows[1], rows[1], None])


def test_repeated_rows_do_not_share_a_mutable_result():
    first, second = small_models.build_text_model().predict(["milk", "milk"])
    np.testing.assert_array_equal(first, second)
    assert not np.shares_memory(first, second)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([["ab", "ba", "ab"]], [0, 1, 0]),
        ([["ab", b"ab", None, None]], None),
        ([["a", "ab", "a", "a"], ["bc", "c", "bd", "bc"]], [0, 1, 2, 0]),
        ([pa.array([b"ab", b"", b"ba", b""])], [0, 1, 2, 1]),
        ([pa.array([{"data": b"a"}] * 2)], None),
    ],
)
def test_find_first_occurrences_compares_whole_rows(columns, expected):
    np.testing.assert_equal(find_first_occurrences(columns), expected)
