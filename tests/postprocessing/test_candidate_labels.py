import numpy as np
import pyarrow as pa
import pytest
from support import networks
from support.task_models import LONG_TEXT, import_classifier, make_sentences

import bigquant_spark as bq

NLI_LABELS = ("contradiction", "neutral", "entailment")
CANDIDATES = ["cat", "mat", "hello world"]


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("labels", "contradiction", "entailment"),
    [
        (NLI_LABELS, 0, 2),
        (("ENTAILMENT", "not_entailment"), 1, 0),
        (("neutral", "entailment", "contradiction"), 2, 1),
    ],
)
def test_scores_follow_from_the_logits_of_each_hypothesis(labels, contradiction, entailment):
    pair_model = import_classifier(labels)
    logits = pair_model.predict([("the cat", f"on {label} {{x}}") for label in CANDIDATES])
    model = pair_model.with_options(candidate_labels=CANDIDATES, hypothesis_template="on {} {x}")
    np.testing.assert_allclose(model.predict(["the cat"])[0], compute_softmax(logits[:, entailment]), 1e-5)

    independent_scores = compute_softmax(logits[:, [contradiction, entailment]])[:, 1]
    np.testing.assert_allclose(
        model.with_options(multi_label=True).predict(["the cat"])[0], independent_scores, 1e-5
    )
    single_label_model = model.with_options(candidate_labels=CANDIDATES[:1])
    np.testing.assert_allclose(single_label_model.predict(["the cat"])[0], independent_scores[:1], 1e-5)


def test_top_k_ranks_the_candidate_labels_of_a_saved_model(tmp_path):
    model = bq.quantize(
        import_classifier(NLI_LABELS, candidate_labels=CANDIDATES), calibration=make_sentences(16)
    )
    model.save(tmp_path / "model.bq")
    texts = ["the cat", None, LONG_TEXT]
    result, truncated = bq.load(tmp_path / "model.bq").score_arrow([pa.array(texts)], top_k=2)
    first, invalid, _ = result.field("prediction").to_pylist()
    (scores,) = model.predict(texts[:1])
    expected = [
        {"label": CANDIDATES[index], "index": index, "probability": scores[index]}
        for index in np.argsort(scores)[:0:-1]
    ]
    assert (first, invalid, truncated) == (expected, None, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidate_labels": "cat"}, "non-empty list of strings"),
        ({"candidate_labels": []}, "non-empty list of strings"),
        ({"candidate_labels": ["a", "a"]}, "must be distinct"),
        ({"candidate_labels": ["a"], "hypothesis_template": "a"}, "hypothesis_template must be"),
        ({"candidate_labels": ["a"], "multi_label": 1}, "multi_label must be"),
        ({"candidate_labels": ["a"], "pair": False}, "pair=True"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(bq.InputError, match=message):
        import_classifier(NLI_LABELS, **options)


def test_other_models_are_rejected():
    with pytest.raises(bq.InputError, match="starts with 'entail'"):
        import_classifier(candidate_labels=CANDIDATES)
    with pytest.raises(bq.InputError, match="needs an entailment model"):
        networks.build_mlp().with_options(candidate_labels=CANDIDATES)


def test_top_k_postprocessor_ranks_the_candidate_labels_in_any_order_of_options():
    pair_model = import_classifier(NLI_LABELS)
    model = pair_model.with_options(candidate_labels=CANDIDATES)
    expected = model.score_arrow([pa.array(["the cat"])], top_k=2).result.field("prediction").to_pylist()
    for variant in (
        import_classifier(NLI_LABELS, candidate_labels=CANDIDATES, postprocessor=bq.TopK(2)),
        pair_model.with_options(postprocessor=bq.TopK(2)).with_options(candidate_labels=CANDIDATES),
        model.with_options(postprocessor=bq.TopK(2)),
    ):
        assert variant.predict(["the cat"]) == expected


def test_postprocessor_that_candidate_labels_would_discard_is_rejected():
    with pytest.raises(bq.InputError, match="RawOutputs or TopK, but this one has Embedding"):
        import_classifier(NLI_LABELS, candidate_labels=CANDIDATES, postprocessor=bq.Embedding())
