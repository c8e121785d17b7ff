import pyarrow as pa
import pytest
from support.span_models import build_lookup_model
from support.task_models import LONG_TEXT, import_classifier, import_token_model, make_sentences

import bigquant_spark as bq


def build_reader(no_answer_logit=0, **settings):
    """Its answers start at "hello" and end at "world"."""
    logits = {"hello": [8, 0], "world": [0, 8], "##x": [5, 5], "[CLS]": [no_answer_logit] * 2}
    return build_lookup_model(logits, [0, 0], bq.Answer(**settings), pair=True)


def get_answer(model, question, context):
    (answer,) = model.predict([(question, context)])
    assert answer["text"] == context[answer["start"] : answer["end"]]
    return answer["text"]


def test_answer_is_extracted_at_every_position_of_a_long_context():
    contexts = [f"🙂{' the' * count} Hello é World{' on' * (70 - count)}" for count in range(70)]
    answers = build_reader().predict([("hello world", context) for context in contexts])
    spans = [(context.index("Hello"), context.index("World") + 5) for context in contexts]
    assert [(answer["start"], answer["end"]) for answer in answers] == spans


def test_answer_ends_after_its_start_and_within_max_answer_tokens():
    context = "world the hello the the world"
    assert get_answer(build_reader(max_answer_tokens=4), "a", context) == "hello the the world"
    assert get_answer(build_reader(max_answer_tokens=3), "a", context) in ("hello", "world")  # a tie


def test_answer_extends_to_whole_words():
    assert get_answer(build_reader(), "a", "the (bcxde) the") == "bcxde"


def test_no_answer_must_be_allowed_and_win_in_every_window():
    assert get_answer(build_reader(6), "a", "the cat") == "the"
    model = build_reader(6, allow_no_answer=True)
    (answer,) = model.predict([("a", "the cat")])
    assert answer == {"text": "", "start": 0, "end": 0, "score": pytest.approx(0.99, abs=0.001)}
    assert get_answer(model, "a", "the " * 80 + "hello world") == "hello world"


def test_answer_is_in_the_context_when_its_probability_underflows():
    assert get_answer(build_reader(500), "hello world", "the cat") == "the"


def test_empty_context_has_an_empty_answer():
    assert build_reader().predict([("hello", "")]) == [{"text": "", "start": 0, "end": 0, "score": 1}]


def test_overlong_question_is_truncated_and_reported():
    result, truncated = build_reader().score_arrow([pa.array(["the " * 99]), pa.array(["hello world"])])
    assert (result[0]["prediction"]["text"].as_py(), truncated) == ("hello world", 1)


def test_row_has_the_same_prediction_in_any_batch_and_after_saving(tmp_path):
    model = bq.quantize(import_token_model("BertForQuestionAnswering", "qa_outputs", ["start", "end"]))
    questions = make_sentences(6)
    contexts = ["", LONG_TEXT, *make_sentences(3, seed=1), LONG_TEXT[9:]]
    expected = [model.predict([pair], threads=1)[0] for pair in zip(questions, contexts, strict=True)]
    model.save(tmp_path / "model.bq")
    columns = [pa.array(["a", *questions]), pa.array([None, *contexts])]
    result = bq.load(tmp_path / "model.bq").score_arrow(columns, threads=2).result
    assert result.field("prediction").to_pylist() == [None, *expected]


def test_agreement_is_the_fraction_of_equal_texts():
    columns = [pa.array(["a", "a"]), pa.array(["hello the world", "hello world"])]
    expected, actual = (
        build_reader(max_answer_tokens=count).score_arrow(columns).result.field(0) for count in (3, 2)
    )
    assert bq.Answer().count_agreement(expected, actual) == (2, 1, 0)


def test_invalid_settings_and_models_are_rejected():
    with pytest.raises(bq.InputError, match="max_answer_tokens must be"):
        bq.Answer(max_answer_tokens=0)
    with pytest.raises(bq.InputError, match="allow_no_answer must be"):
        bq.Answer(allow_no_answer="yes")
    with pytest.raises(bq.InputError, match="pair=True"):
        build_lookup_model({}, [0, 0], bq.Answer())
    with pytest.raises(bq.InputError, match="a start logit and an end logit"):
        import_classifier(pair=True, postprocessor=bq.Answer())
