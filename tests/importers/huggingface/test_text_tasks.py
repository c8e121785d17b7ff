"""Compares entities, answers and zero-shot scores with those of transformers."""

import numpy as np
import pytest
from support import checkpoints
from support import tiny_tokenizers as tiny
from support.huggingface_oracles import randomize_weights, torch, transformers
from support.span_models import BIO_LABELS, write_token_classifier
from support.task_models import LONG_TEXT, make_sentences

import bigquant_spark as bq

AGGREGATIONS = ("simple", "first", "average", "max")
TEXTS = ["The cat sat on the mat.", "Café naïve 中文 🙂 sitting, cats!", *make_sentences(4)]
REAL_TEXTS = [
    "😀 Zoë Müller flew from São Paulo to Kraków, where Škoda Auto opened an office in 2019.",
    "東京 is the capital of Japan; Владимир Набоков wrote in New York for The New Yorker.",
    "Dr. O'Neill-Schwarzenegger of the U.N. met Jürgen Klopp in Reykjavík on Monday.",
]
REAL_QUESTIONS = ["Where did Zoë fly from?", "What did Набоков write for?", "Who did the doctor meet?"]


def write_checkpoint(directory, family, head, **config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 400}
    sizes["hidden_dim" if family == "DistilBert" else "intermediate_size"] = 48
    config = getattr(transformers, f"{family}Config")(**sizes, max_position_embeddings=66, **config)
    randomize_weights(getattr(transformers, family + head)(config)).save_pretrained(directory)
    checkpoints.write_json(directory / "tokenizer_config.json", {"model_max_length": 64})
    tokenizer = tiny.build_bpe_tokenizer() if family == "Roberta" else tiny.build_word_piece_tokenizer()
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def assert_entities_match(model, pipeline, texts, aggregation, **arguments):
    actual = model.with_options(
        postprocessor=bq.Entities(aggregation, overlap=arguments.get("stride"))
    ).predict(texts)
    expected = [
        [
            {
                "label": entity["entity_group"],
                "start": entity["start"],
                "end": entity["end"],
                "text": text[entity["start"] : entity["end"]],
                "score": pytest.approx(entity["score"], abs=1e-4),
            }
            for entity in pipeline(text, aggregation_strategy=aggregation, **arguments)
            if entity["start"] < entity["end"]
        ]
        for text in texts
    ]
    assert any(expected)
    assert actual == expected


@torch.no_grad()
def find_answer(network, tokenizer, question, context, allow_no_answer):
    """The question-answering pipeline of transformers 4, which version 5 dropped, as an exhaustive search."""
    max_length = min(tokenizer.model_max_length, 384)
    encodings = tokenizer(
        question,
        context,
        truncation="only_second",
        max_length=max_length,
        stride=min(max_length // 3, 128),
        return_overflowing_tokens=True,
    )
    candidates = []
    no_answer_scores = []
    for window, encoding in enumerate(encodings.encodings):
        inputs = {name: torch.tensor([encodings[name][window]]) for name in tokenizer.model_input_names}
        outputs = network(**inputs)
        positions = [0, *(index for index, sequence in enumerate(encoding.sequence_ids) if sequence == 1)]
        starts = outputs.start_logits[0, positions].softmax(0).tolist()
        ends = outputs.end_logits[0, positions].softmax(0).tolist()
        no_answer_scores.append(starts[0] * ends[0])
        for first in range(1, len(positions)):
            for last in range(first, min(first + 15, len(positions))):
                words = encoding.token_to_word(positions[first]), encoding.token_to_word(positions[last])
                candidates.append((starts[first] * ends[last], words))
    score, (first_word, last_word) = max(candidates, key=lambda candidate: candidate[0])
    whole_context = tokenizer(context)
    start, end = whole_context.word_to_chars(first_word).start, whole_context.word_to_chars(last_word).end
    if allow_no_answer and min(no_answer_scores) > score:
        score, start, end = min(no_answer_scores), 0, 0
    return {"text": context[start:end], "start": start, "end": end, "score": pytest.approx(score, abs=1e-4)}


def assert_answers_match(source, pairs):
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = bq.import_model(source)
    assert model.predict(pairs) == [find_answer(network, tokenizer, *pair, False) for pair in pairs]
    model = model.with_options(postprocessor=bq.Answer(allow_no_answer=True))
    assert model.predict(pairs[:3]) == [find_answer(network, tokenizer, *pair, True) for pair in pairs[:3]]


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_entities_match_the_pipeline_with_a_stride(tmp_path, aggregation):
    checkpoints.write_json(
        write_token_classifier(tmp_path) / "tokenizer_config.json", {"model_max_length": 64}
    )
    pipeline = transformers.pipeline("token-classification", str(tmp_path), device="cpu")
    assert_entities_match(bq.import_model(tmp_path), pipeline, [*TEXTS, LONG_TEXT], aggregation, stride=12)


@pytest.mark.parametrize("family", ["DistilBert", "Roberta", "Electra"])
def test_token_classifier_of_each_family_matches_the_pipeline(tmp_path, family):
    write_checkpoint(tmp_path, family, "ForTokenClassification", id2label=dict(enumerate(BIO_LABELS)))
    pipeline = transformers.pipeline("token-classification", str(tmp_path), device="cpu")
    assert_entities_match(
        bq.import_model(tmp_path), pipeline, ["The cat sat on the mat.", "hello world"], "simple"
    )


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_answers_match_an_exhaustive_search(tmp_path, family):
    write_checkpoint(tmp_path, family, "ForQuestionAnswering")
    assert_answers_match(tmp_path, [("the cat?", context) for context in (*TEXTS, LONG_TEXT)])


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_candidate_labels_match_the_pipeline(tmp_path, family, multi_label):
    labels = {"contradiction": 0, "neutral": 1, "entailment": 2}
    write_checkpoint(
        tmp_path, family, "ForSequenceClassification", label2id=labels, id2label=dict(enumerate(labels))
    )
    options = {"candidate_labels": ["cat", "café", "hello world"], "multi_label": multi_label}
    texts = [*TEXTS[:2], LONG_TEXT]
    results = transformers.pipeline("zero-shot-classification", str(tmp_path), device="cpu")(texts, **options)
    expected = [
        [result["scores"][result["labels"].index(label)] for label in options["candidate_labels"]]
        for result in results
    ]
    np.testing.assert_allclose(
        bq.import_model(tmp_path).with_options(**options).predict(texts), expected, atol=1e-5
    )


@pytest.mark.hub
def test_real_entities_match_the_pipeline_and_int8_keeps_them():
    source = "dslim/bert-base-NER"
    model = bq.import_model(source)
    pipeline = transformers.pipeline("token-classification", source, device="cpu")
    for aggregation in AGGREGATIONS:
        assert_entities_match(model, pipeline, REAL_TEXTS, aggregation)
    quantized = bq.quantize(model)
    assert [entity["text"] for entity in quantized.predict(REAL_TEXTS[2:])[0]][-1] == "Reykjavík"
    # The accuracy of spans depends on smoothing the outlier channels of the layer norms.
    smoothed_layers = [node.name for node in quantized.graph.nodes if "smoothed" in node.precision_reason]
    assert sum(name.endswith("qkv") for name in smoothed_layers) >= 10


@pytest.mark.hub
def test_real_answers_match_an_exhaustive_search():
    pairs = [*zip(REAL_QUESTIONS, REAL_TEXTS, strict=True)]
    source = "distilbert/distilbert-base-cased-distilled-squad"
    long_context = " ".join([*REAL_TEXTS[1:] * 9, REAL_TEXTS[0]])
    assert_answers_match(source, [*pairs, (REAL_QUESTIONS[0], long_context)])


@pytest.mark.hub
def test_real_answer_model_gets_int16_layers_without_data():
    model = bq.import_model("distilbert/distilbert-base-cased-distilled-squad")
    quantized = bq.quantize(model)
    assert {"int8", "int16"} <= {node.precision for node in quantized.graph.nodes if node.op == "linear"}
    pairs = [*zip(REAL_QUESTIONS, REAL_TEXTS, strict=True)]
    assert quantized.predict(pairs) == [
        answer | {"score": pytest.approx(answer["score"], abs=0.03)} for answer in model.predict(pairs)
    ]
