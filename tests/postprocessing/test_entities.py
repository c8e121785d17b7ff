import pyarrow as pa
import pytest
from support import tiny_tokenizers
from support.span_models import build_lookup_model, build_tagger, write_token_classifier
from support.task_models import LONG_TEXT, import_classifier, make_sentences

import bigquant_spark as bq

AGGREGATIONS = ("simple", "first", "average", "max")


def list_entities(model, text):
    (entities,) = model.predict([text])
    assert all(entity["text"] == text[entity["start"] : entity["end"]] for entity in entities)
    return [(entity["label"], entity["text"]) for entity in entities]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X I-X", [("X", "a b"), ("X", "c d")]),
        ("I-X I-X I-Y O", [("X", "a b"), ("Y", "c")]),
        ("B-X E-X I-X S-X", [("X", "a b"), ("X", "c"), ("X", "d")]),
        ("S-X I-X E-X E-X", [("X", "a"), ("X", "b c"), ("X", "d")]),
        ("U-X B-X L-X I-X", [("X", "a"), ("X", "b c"), ("X", "d")]),
        ("X X O PHONE-NUMBER", [("X", "a b"), ("PHONE-NUMBER", "d")]),
    ],
)
def test_label_prefixes_delimit_entities(tags, expected):
    labels = tuple(dict.fromkeys(["O", *tags.split()]))
    model = build_tagger(dict(zip("abcd", tags.split(), strict=True)), labels)
    assert list_entities(model, "a b c d") == expected


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("simple", [("A", "b"), ("B", "c"), ("C", "de")]),
        ("first", [("A", "bcde")]),
        ("max", [("B", "bcde")]),
        ("average", [("C", "bcde")]),
    ],
)
def test_aggregation_selects_the_class_of_a_word(aggregation, expected):
    logits = {"b": [0, 2, 0, 0], "##c": [0, 0, 9, 0], "##d": [0, 0, 0, 3], "##e": [0, 0, 0, 3]}
    model = build_lookup_model(logits, [9, 0, 0, 0], bq.Entities(aggregation), "OABC")
    assert list_entities(model, "the bcde, the") == expected


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("prefix", ["", "query: "])
def test_windows_find_each_entity_once_at_code_point_offsets(aggregation, prefix):
    tags = {"hello": "B-PER", "world": "I-PER", "query": "B-LOC"}
    model = build_tagger(tags, postprocessor=bq.Entities(aggregation), max_length=16, prefix=prefix)
    text = "".join(f"🙂 é{' the' * (index % 7)} Hello\nWorld " for index in range(40))
    assert list_entities(model, text) == [("PER", "Hello\nWorld")] * 40
    assert model.score_arrow([pa.array([text])]).truncated == 0


def test_spans_exclude_the_space_of_a_sentencepiece_token():
    tokenizer = tiny_tokenizers.build_unigram_tokenizer()
    model = build_tagger({"▁cat": "B-PER", "▁": "B-LOC"}, tokenizer=tokenizer)
    assert list_entities(model, "the cat") == [("PER", "cat")]
    assert all(text.strip() == text != "" for _, text in list_entities(model, "the 7 the 🙂"))


def test_ignore_labels_replace_the_default():
    model = build_tagger({"cat": "B-PER"}, postprocessor=bq.Entities(ignore_labels=["PER"]))
    assert list_entities(model, "the cat sat on") == [("O", "the"), ("O", "sat on")]


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_row_has_the_same_prediction_in_any_batch_and_after_saving(tmp_path, aggregation):
    model = bq.quantize(write_token_classifier(tmp_path), postprocessor=bq.Entities(aggregation))
    texts = ["", LONG_TEXT, " ", *make_sentences(5), LONG_TEXT[7:], ""]
    expected = [model.predict([text], threads=1)[0] for text in texts]
    model.save(tmp_path / "model.bq")
    result = bq.load(tmp_path / "model.bq").score_arrow([pa.array([None, *texts])], threads=2).result
    assert result.field("prediction").to_pylist() == [None, *expected]
    assert expected[0] == []
    assert expected[1]


def test_agreement_is_the_f1_of_labels_and_spans():
    texts = pa.array(["hello world the cat", "cat", "the"])
    expected, actual = (
        build_tagger({"hello": "B-PER", "world": tag, "cat": "B-LOC"}).score_arrow([texts]).result.field(0)
        for tag in ("I-PER", "B-PER")
    )
    assert bq.Entities().count_agreement(expected, actual) == (7, 4, 0)
    assert bq.Entities().count_agreement(expected[1:], actual[1:]).agreement == 1


def test_invalid_settings_and_models_are_rejected():
    with pytest.raises(bq.InputError, match="aggregation must be one of"):
        bq.Entities("none")
    with pytest.raises(bq.InputError, match="ignore_labels must be"):
        bq.Entities(ignore_labels=[0])
    with pytest.raises(bq.InputError, match="overlap must be"):
        build_tagger({}, postprocessor=bq.Entities(overlap=32))
    with pytest.raises(bq.InputError, match="class scores for each token"):
        import_classifier(postprocessor=bq.Entities())
    with pytest.raises(bq.InputError, match="labels="):
        build_lookup_model({}, [0, 1], bq.Entities())
