import numpy as np
import pyarrow as pa
import pytest
from support.scoring import score_rows, to_arrow_lists
from support.small_models import LABELS, build_identity_model, build_image_model, build_tabular_model

from bigquant_spark.errors import InputError
from bigquant_spark.postprocessing.top_k import TopK


@pytest.mark.parametrize("k", [1, 3, 5, 99])
@pytest.mark.parametrize("scores", ["logits", "sigmoid", "probabilities"])
def test_top_k_ranks_by_score_then_index(scores, k):
    rows = np.random.default_rng(0).choice(np.float32([-60, -1.5, -0.0, 0.0, 0.25, 40, 50]), (60, 5))
    exponentials = np.exp(rows.astype(float))
    probabilities = {
        "logits": exponentials / exponentials.sum(1, keepdims=True),
        "sigmoid": exponentials / (1 + exponentials),
    }.get(scores, rows)
    actual = score_rows(
        build_identity_model("float32", (5,), labels=LABELS, scores=scores), to_arrow_lists(rows), top_k=k
    )
    for row, row_probabilities, entries in zip(rows, probabilities, actual, strict=True):
        order = sorted(range(5), key=lambda index: -row[index])[:k]
        assert [(entry["index"], entry["label"]) for entry in entries] == [
            (index, LABELS[index]) for index in order
        ]
        assert [entry["probability"] for entry in entries] == pytest.approx(
            row_probabilities[order], abs=1e-6
        )


def test_top_k_uses_class_indices_without_labels():
    ((entry,),) = score_rows(build_identity_model("float32", (1, 3)), pa.array([[0, 9, 1]]), top_k=1)
    assert entry["label"] == "1"


@pytest.mark.parametrize("top_k", [0, -1, 2.5, True])
def test_top_k_must_be_a_positive_integer(top_k):
    with pytest.raises(InputError, match=f"top_k must be a positive integer, not {top_k}"):
        build_tabular_model().result_type(top_k)


def test_top_k_rejects_a_model_without_class_scores():
    with pytest.raises(InputError, match="a score for each class"):
        build_image_model().result_type(1)
    with pytest.raises(InputError, match="one number"):
        build_identity_model("float32", (1,)).result_type(1)


def test_top_k_argument_replaces_the_models_postprocessor_for_one_call():
    model = build_identity_model("float32", (3,), postprocessor=TopK(1))
    column = pa.array([[0, 9, 1]])
    assert [entry["index"] for entry in score_rows(model, column, top_k=2)[0]] == [1, 2]
    assert [entry["index"] for entry in score_rows(model, column)[0]] == [1]
    with pytest.raises(InputError, match="not both"):
        model.score_arrow([column], top_k=2, postprocessor=TopK(2))
