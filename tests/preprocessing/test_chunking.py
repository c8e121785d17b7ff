import itertools
import random
import tracemalloc

import pyarrow as pa
import pytest
from support import task_models
from support import tiny_tokenizers as tiny
from tokenizers import normalizers, pre_tokenizers

import bigquant_spark as bq
from bigquant_spark.preprocessing.text import encoder, prefix_tokenizer


def build_unsplit_tokenizer():
    """As Gemma's, it reads an entire text as one word."""
    tokenizer = tiny.build_unigram_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


BUILDERS = [
    tiny.build_word_piece_tokenizer,
    tiny.build_bpe_tokenizer,
    tiny.build_unigram_tokenizer,
    build_unsplit_tokenizer,
]


def split_text(text, build_tokenizer=tiny.build_word_piece_tokenizer, max_length=8, **settings):
    model = task_models.build_id_model(build_tokenizer(), max_length, chunking=bq.Chunking(**settings))
    return [text[chunk["start"] : chunk["end"]] for chunk in model.predict([text])[0]]


def assert_chunks_cover(chunks, text):
    assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(text))
    for previous, chunk in itertools.pairwise(chunks):
        assert previous["start"] < chunk["start"] <= previous["end"] < chunk["end"]


def make_random_text(rng):
    parts = [
        *tiny.WORDS,
        *"   \n\0,é\u0301中🙂A\u00a0",
        "👩‍👩‍👧",
        "🇫🇷",
        "\r\n",
        "[MASK]",
        "<mask>",
        "x" * 101,
    ]
    repeats = [1] * 20 + [2, 3, 30, 200]
    return "".join(rng.choice(parts) * rng.choice(repeats) for _ in range(rng.choice([2, 8, 30])))


@pytest.mark.parametrize("build_tokenizer", BUILDERS)
@pytest.mark.parametrize(("prefix", "overlap"), [("", 0), ("passage: ", 5)])
def test_chunks_cover_the_text_and_have_the_tokens_of_their_own_text(build_tokenizer, prefix, overlap):
    tokenizer = build_tokenizer()
    chunking = bq.Chunking(overlap=overlap, max_tokens=24)
    model = task_models.build_id_model(tokenizer, 32, prefix=prefix, chunking=chunking)
    rng = random.Random(0)
    texts = [*tiny.TEXTS, *tiny.make_long_texts(400).values(), *(make_random_text(rng) for _ in range(12))]
    scored = model.score_arrow([pa.array(texts)])
    assert not scored.truncated
    for text, chunks in zip(texts, scored.result.field("prediction").to_pylist(), strict=True):
        assert_chunks_cover(chunks, text)
        for chunk in chunks:
            assert chunk["prediction"] == tokenizer.encode(prefix + text[chunk["start"] : chunk["end"]]).ids
            assert len(chunk["prediction"]) <= 24


@pytest.mark.parametrize("build_tokenizer", BUILDERS)
def test_chunks_end_at_word_boundaries_and_are_full(build_tokenizer):
    text = " ".join(task_models.make_sentences(40)).replace("cat", "catsitting,")
    tokenizer = build_tokenizer()
    chunks = split_text(text, build_tokenizer, max_length=20)
    assert "".join(chunks) == text
    assert [word for chunk in chunks for word in chunk.split()] == text.split()
    for chunk, following in itertools.pairwise(chunks):
        assert len(tokenizer.encode(f"{chunk.rstrip()} {following.split()[0]}")) > 20


@pytest.mark.parametrize("build_tokenizer", [tiny.build_word_piece_tokenizer, tiny.build_unigram_tokenizer])
def test_word_cache_gives_the_same_chunks_without_computing_offsets(build_tokenizer, monkeypatch):
    text = " ".join(task_models.make_sentences(100)).replace("cat", "cats,").replace("7 ", "7  ")
    with monkeypatch.context() as patch:
        patch.setattr(prefix_tokenizer.PrefixTokenizer, "estimate_token_starts", lambda *arguments: None)
        expected = split_text(text, build_tokenizer, max_length=64, overlap=9)
    monkeypatch.delattr(encoder.TextEncoder, "tokenize_with_offsets")
    actual = split_text(text, build_tokenizer, max_length=64, overlap=9)
    assert [chunk.strip() for chunk in actual] == [chunk.strip() for chunk in expected]


def test_overlap_repeats_entire_words():
    chunks = split_text("the cat sat on the mat hello world catsitting", overlap=2)
    assert chunks == ["the cat sat on the mat ", "the mat hello world ", "catsitting"]


def test_only_a_word_that_exceeds_a_chunk_is_cut():
    assert split_text("the 12345 1234567890 cat") == ["the 12345 ", "123456", "7890 cat"]


def test_chinese_is_cut_between_any_characters_with_overlap():
    assert split_text("中文" * 5, overlap=2) == ["中文中文中文", "中文中文中文"]


@pytest.mark.parametrize(
    "cluster", ["e\u0301\u0323", "👩‍👩‍👧", "🇫🇷", "👍🏽", "ที่", "\r\n", " \u0301", "中\ufe00"]
)
def test_grapheme_cluster_is_not_cut(cluster):
    chunks = split_text(cluster * 40, tiny.build_bpe_tokenizer, max_length=31)
    assert len(chunks) > 1
    assert all(chunk == cluster * (len(chunk) // len(cluster)) for chunk in chunks)


def test_empty_text_has_one_chunk_and_invalid_rows_keep_their_index():
    model = task_models.import_embedder(chunking=bq.Chunking())
    result = model.score_arrow([pa.array([b"", None, b"\xff", b"cat"])]).result.to_pylist()
    assert [row["prediction"] and [(c["start"], c["end"]) for c in row["prediction"]] for row in result] == [
        [(0, 0)],
        None,
        None,
        [(0, 3)],
    ]
    errors = [None, "null input", "undecodable text: not UTF-8 at position 0", None]
    assert [row["prediction_error"] for row in result] == errors
    with pytest.raises(bq.InputError, match="Row 70: null input"):
        model.predict(["cat"] * 70 + [None])
    assert model.predict([]) == []
    assert model.score_arrow([pa.array([], pa.string())]).result.type == model.result_type()


@pytest.mark.parametrize("top_k", [None, 2])
def test_chunk_has_the_bits_of_its_text_scored_alone(top_k):
    model = bq.quantize(task_models.import_classifier(prefix="query: ", chunking=bq.Chunking(overlap=8)))
    text = task_models.LONG_TEXT
    (chunks,) = model.score_arrow([pa.array([text])], top_k, threads=2).result.field("prediction").to_pylist()
    alone = model.with_options(chunking=None).score_arrow(
        [pa.array([text[chunk["start"] : chunk["end"]] for chunk in chunks])], top_k
    )
    assert len(chunks) > 3
    assert not alone.truncated
    assert [chunk["prediction"] for chunk in chunks] == alone.result.field("prediction").to_pylist()


@pytest.mark.parametrize("query", ["the cat", "query " * 100])
def test_second_text_of_a_pair_is_split_and_never_truncated(query):
    tokenizer = tiny.build_word_piece_tokenizer()
    model = task_models.build_id_model(tokenizer, 24, pair=True, chunking=bq.Chunking(overlap=3))
    text = task_models.LONG_TEXT
    (chunks,) = model.predict([(query, text)])
    assert_chunks_cover(chunks, text)
    for chunk in chunks:
        expected = tokenizer.encode(text[chunk["start"] : chunk["end"]]).ids[1:]
        assert chunk["prediction"][-len(expected) :] == expected


def test_chunks_leave_tokens_for_the_hypotheses_of_candidate_labels():
    model = task_models.import_classifier(
        ("entailment", "neutral", "contradiction"),
        candidate_labels=["cat", "mat mat"],
        chunking=bq.Chunking(),
    )
    scored = model.score_arrow([pa.array([task_models.LONG_TEXT])], top_k=1)
    assert not scored.truncated
    assert_chunks_cover(scored.result.field("prediction").to_pylist()[0], task_models.LONG_TEXT)


@pytest.mark.parametrize("build_tokenizer", [tiny.build_word_piece_tokenizer, tiny.build_bpe_tokenizer])
@pytest.mark.parametrize("name", ["prose", "spaces", "one word", "Chinese", "accents", "controls"])
def test_tokenized_characters_are_linear_in_the_length_of_the_text(build_tokenizer, name, monkeypatch):
    lengths = []
    encode_text = prefix_tokenizer.encode_text

    def record_length(tokenizer, text):
        lengths.append(len(text))
        return encode_text(tokenizer, text)

    monkeypatch.setattr(prefix_tokenizer, "encode_text", record_length)
    monkeypatch.setattr(encoder, "encode_text", record_length)
    text = tiny.make_long_texts(10_000)[name]
    chunks = split_text(text, build_tokenizer, max_length=32, overlap=4)
    assert sum(map(len, chunks)) >= len(text)
    assert max(lengths) <= 160 * 32
    assert sum(lengths) < 8 * len(text)


@pytest.mark.slow
def test_megabyte_document_is_covered_in_bounded_memory():
    model = task_models.import_embedder(chunking=bq.Chunking(overlap=8))
    text = " ".join(task_models.make_sentences(40_000))
    column = pa.array([text])
    tracemalloc.start()
    result = model.score_arrow([column]).result
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(text) > 1_000_000
    assert peak_bytes < 20 * len(text)
    assert_chunks_cover(result.field("prediction").to_pylist()[0], text)


def test_calibration_reads_every_chunk():
    model = task_models.import_embedder(chunking=bq.Chunking())
    texts = [f"{index} {task_models.LONG_TEXT}" for index in range(3)]
    report = bq.quantize(model, texts).report
    assert report["calibration_rows"] + report["rows"] == sum(map(len, model.predict(texts))) > 9


def test_calibration_samples_the_chunks_of_long_documents(monkeypatch):
    model = task_models.import_classifier(["relevant"], chunking=bq.Chunking())
    monkeypatch.setattr(type(model.preprocessor), "sample_size", 2)
    passages = [f"{index} {task_models.LONG_TEXT}" for index in range(6)]
    quantized = bq.quantize(model, {"query": ["cat"] * 6, "passage": passages}, tolerance=0.5)
    assert quantized.report["calibration_rows"] + quantized.report["rows"] == 16
    assert quantized.column_names == ("query", "passage")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overlap": -1}, "overlap must be an integer of at least 0"),
        ({"overlap": 0.1}, "overlap must be an integer"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"max_tokens": 65}, "max_tokens is 65, but max_length is 64"),
        ({"overlap": 8, "max_tokens": 12}, "has 8 left .* must exceed overlap=8"),
    ],
)
def test_invalid_chunking_is_rejected(settings, message):
    with pytest.raises(bq.InputError, match=message):
        task_models.import_embedder(prefix="query: ", chunking=bq.Chunking(**settings))
