import json

import numpy as np
import pyarrow as pa
import pytest
from support.span_models import build_tagger, write_token_classifier
from support.task_models import import_classifier, make_sentences

import bigquant_spark as bq
from bigquant_spark.quantization.accuracy.task_metric import count_model_agreement
from bigquant_spark.quantization.calibration.dataset import Dataset

TAGS = {"hello": "B-PER", "cat": "B-LOC"}


@pytest.fixture
def float_model(tmp_path):
    return bq.import_model(write_token_classifier(tmp_path))


def test_compare_reports_entity_f1_and_judges_by_it():
    texts = [f"hello the cat{' on' * count}" for count in range(40)]  # the later ones have two windows
    comparison = bq.compare(build_tagger(TAGS), build_tagger(TAGS | {"the": "B-PER"}), texts)
    assert (comparison.task["metric"], comparison.task["agreement"]) == ("entity_f1", 0.8)
    assert [(figure.output, figure.name) for figure in comparison.figures] == [
        ("prediction", "changed_predictions"),
        ("prediction", "score_error"),
    ]
    assert comparison.relative_error > comparison.tolerance
    assert "entity_f1 80" in str(comparison)
    assert json.loads(comparison.to_json())["task"]["items"] == 200


def test_tensor_metrics_judge_rows_with_too_few_entities():
    comparison = bq.compare(build_tagger(TAGS), build_tagger(TAGS | {"the": "B-PER"}), ["the cat", "on"])
    assert comparison.task["figures"] == {}
    assert {figure.output for figure in comparison.figures} == {"logits"}


def test_fallback_raises_precision_until_the_predictions_agree(float_model):
    texts = make_sentences(200)
    loose, strict = (bq.quantize(float_model, calibration=texts, tolerance=value) for value in (0.5, 0.002))
    assert not loose.report["raised"]
    assert strict.report["raised"]
    assert strict.report["outputs"]["logits"]["figures"] == {}
    figures = strict.report["task"]["figures"]
    assert all(figure["value"] <= figure["limit"] for figure in figures.values())
    assert loose.report["task"]["figures"]["score_error"]["value"] > figures["score_error"]["limit"]


@pytest.mark.parametrize(("text", "checked_rows"), [("hello the cat", 12), ("the mat", 3)])
def test_calibration_rows_join_held_out_rows_only_if_that_gives_enough_entities(text, checked_rows):
    report = bq.quantize(build_tagger(TAGS), calibration=[text] * 12).report
    assert (report["rows"], report["checked_rows"]) == (3, checked_rows)
    assert bool(report["task"]["figures"]) == (checked_rows == 12)


def test_held_out_rows_keep_all_their_windows(float_model):
    texts = [" ".join(make_sentences(count, seed=count)) for count in range(1, 30)]
    dataset = Dataset(float_model, texts)
    calibration_indices, holdout_indices = dataset.split_indices(max_holdout_rows=10)
    assert len(calibration_indices) + len(holdout_indices) == dataset.row_count > len(texts)
    (rows,) = dataset.iterate_preprocessed("", holdout_indices)
    (expected,) = float_model.iterate_preprocessed([row.text for row in rows.metadata])
    assert rows.batch.row_count == len(holdout_indices) >= 10
    assert list(rows.segment_counts) == list(expected.segment_counts)
    np.testing.assert_array_equal(rows.batch.arrays["input_ids"], expected.batch.arrays["input_ids"])


def test_agreement_of_scored_columns_skips_nulls_and_unnests_chunks():
    models = [build_tagger(tags).with_options(chunking=bq.Chunking()) for tags in (TAGS, {"cat": "B-LOC"})]
    column = pa.array([["hello", "the cat"], None, []])
    expected, actual = (model.score_arrow([column]).result.field("prediction") for model in models)
    assert count_model_agreement(models[0], expected, actual) == (3, 2, 0)
    assert count_model_agreement(import_classifier(), expected, actual) is None
