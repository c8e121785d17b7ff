import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import tiny_tokenizers as tiny
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import TOKENS, Graph, TensorType
from bigquant_spark.model import FloatModel
from bigquant_spark.native import Engine
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.text import prefix_tokenizer
from bigquant_spark.preprocessing.text.prefix_tokenizer import PrefixTokenizer
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

IDS = TensorType("int32", (TOKENS,))
GRAPH = Graph({"input_ids": IDS, "token_type_ids": IDS}, [], {}, max_tokens=64)


def build_tokenizer_with_added_phrase():
    tokenizer = tiny.build_word_piece_tokenizer()
    tokenizer.add_tokens(["catsitting", "the cat"])
    return tokenizer


def build_tokenizer_with_added_word():
    tokenizer = tiny.build_word_piece_tokenizer()
    tokenizer.add_tokens(["aing"])
    return tokenizer


def build_metaspace_tokenizer():
    tokenizer = tiny.build_unigram_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A:1 $B:0 </s>:1", [("</s>", 2)])
    return tokenizer


BUILDERS = [tiny.build_word_piece_tokenizer, tiny.build_bpe_tokenizer, tiny.build_unigram_tokenizer]
ALL_BUILDERS = [
    *BUILDERS,
    build_tokenizer_with_added_phrase,
    build_tokenizer_with_added_word,
    build_metaspace_tokenizer,
]


def make_random_text(rng):
    parts = [*tiny.WORDS, *" \n\0,é\u0301中🙂A\u00a0", "  ", " ", "[MASK]", "<mask>", "[MA", "x" * 101]
    repeats = [1] * 20 + [2, 3, 30, 200]
    return "".join(rng.choice(parts) * rng.choice(repeats) for _ in range(rng.choice([0, 2, 8, 30, 100])))


def split_rows(preprocessed, name="input_ids"):
    return [
        row.tolist()
        for row in np.split(preprocessed.batch.arrays[name], preprocessed.batch.token_offsets[1:-1])
    ]


@pytest.mark.parametrize("build_tokenizer", ALL_BUILDERS)
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("max_length", [9, 24])
def test_ids_type_ids_and_truncation_match_the_tokenizer(build_tokenizer, pair, max_length):
    tokenizer = build_tokenizer()
    rng = random.Random(max_length)
    columns = [[*tiny.TEXTS, *(make_random_text(rng) for _ in range(60))] for _ in range(1 + pair)]
    if pair:  # the oracle builds every pairing of the two texts' overflows
        columns = [[text[:200] for text in texts] for texts in columns]
    preprocessor = Tokenization(tokenizer.to_str(), max_length, "query: ", pair)
    preprocessed = preprocessor.preprocess_columns(GRAPH, list(map(pa.array, columns)), 1)
    rows = [("query: " + first, *second) for first, *second in zip(*columns, strict=True)]
    assert sum(preprocessed.is_truncated) == sum(len(tokenizer.encode(*row)) > max_length for row in rows)
    tokenizer.enable_truncation(max_length)
    expected = [tokenizer.encode(*row) for row in rows]
    assert split_rows(preprocessed) == [row.ids for row in expected]
    assert split_rows(preprocessed, "token_type_ids") == [row.type_ids for row in expected]


@pytest.mark.parametrize("build_tokenizer", ALL_BUILDERS)
def test_prefix_tokens_match_those_of_the_full_text(build_tokenizer):
    tokenizer = build_tokenizer()
    prefix_reader = PrefixTokenizer(tokenizer)
    for case, text in tiny.make_long_texts(50_000).items():
        assert (
            prefix_reader.tokenize_prefix(text, 12)
            == tokenizer.encode(text, add_special_tokens=False).ids[:12]
        ), case


def test_prefix_tokens_follow_the_period_of_a_unigram_repeat():
    tokenizer = tiny.build_unigram_tokenizer()
    prefix_reader = PrefixTokenizer(tokenizer)
    prefixes = set()
    for length in range(20_000, 20_007):
        expected = tokenizer.encode("x" + "a" * length, add_special_tokens=False).ids[:12]
        assert prefix_reader.tokenize_prefix("x" + "a" * length, 12) == expected
        prefixes.add(tuple(expected))
    assert len(prefixes) > 1


class CountingTokenizer:
    """Counts the characters that a tokenizer encodes."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.character_count = 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode(self, text, **options):
        self.character_count += len(text)
        return self._tokenizer.encode(text, **options)


@pytest.mark.parametrize(
    ("build_tokenizer", "exempt_cases"),
    [
        (tiny.build_word_piece_tokenizer, set()),
        (tiny.build_bpe_tokenizer, set()),
        (
            tiny.build_unigram_tokenizer,
            {"controls", "Thai"},
        ),  # mixed characters that are all one unknown token
    ],
)
def test_prefix_tokenizer_reads_a_small_fraction_of_a_long_text(build_tokenizer, exempt_cases):
    for case, text in tiny.make_long_texts(1_000_000).items():
        if case not in exempt_cases:
            PrefixTokenizer(counter := CountingTokenizer(build_tokenizer())).tokenize_prefix(text, 12)
            assert counter.character_count < 100_000, case


@pytest.mark.parametrize("data_type", [pa.string(), pa.large_string(), pa.string_view(), pa.binary()])
def test_tokenization_reads_every_arrow_text_type(data_type):
    preprocessor = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 64)
    column = pa.array(["skipped", "the cat", None, "é"], data_type)[1:]
    preprocessor.check_columns(GRAPH, [pa.field("text", data_type)])
    preprocessed = preprocessor.preprocess_columns(GRAPH, [column], 1)
    assert split_rows(preprocessed) == [
        tiny.build_word_piece_tokenizer().encode(text).ids for text in ("the cat", "é")
    ]
    assert preprocessed.errors == {1: "null input"}


def test_tokenization_reports_invalid_rows():
    preprocessor = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 64, pair=True)
    rows = [("a", None), None, (float("nan"), "b"), ("a", "\ud800"), (b"ab\xff", "b"), (3, "b"), ("a", "b")]
    preprocessed = preprocessor.preprocess_columns(GRAPH, preprocessor.build_columns(rows), 1)
    assert list(preprocessed.errors.values()) == [
        *["null input"] * 3,
        "undecodable text: not UTF-8 at position 0",
        "undecodable text: not UTF-8 at position 2",
        "undecodable text: expected a string, found int",
    ]
    assert preprocessed.batch.row_count == 1
    invalid_utf8 = pa.array([b"\xff"]).view(pa.string())
    preprocessed = preprocessor.preprocess_columns(GRAPH, [invalid_utf8, invalid_utf8], 1)
    assert (preprocessed.errors, preprocessed.batch.row_count) == (
        {0: "undecodable text: not UTF-8 at position 0"},
        0,
    )


def test_tokenization_rejects_mismatched_columns_and_graphs():
    preprocessor = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 64, pair=True)
    with pytest.raises(InputError, match=r"two text columns.*'text' \(string\)"):
        preprocessor.check_columns(GRAPH, [pa.field("text", pa.string())])
    with pytest.raises(InputError, match=r"'id' \(int64\)"):
        preprocessor.check_columns(GRAPH, [pa.field("text", pa.string()), pa.field("id", pa.int64())])
    with pytest.raises(InputError, match="different numbers of texts"):
        preprocessor.build_columns([("a", "b"), ("a",)])
    with pytest.raises(ModelError, match="takes 32 tokens"):
        preprocessor.check_graph(Graph({"input_ids": IDS}, [], {}, max_tokens=32))
    with pytest.raises(ModelError, match="attention_mask"):
        preprocessor.check_graph(Graph({"input_ids": IDS, "attention_mask": IDS}, [], {}, max_tokens=64))
    with pytest.raises(ModelError, match="cannot be read"):
        Tokenization("{", 64).check_tokenizer()


def test_pickle_omits_the_word_cache():
    preprocessor = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 64)
    expected = pickle.dumps(preprocessor)
    preprocessor.preprocess_columns(GRAPH, [["private words"]], 1)
    assert pickle.dumps(preprocessor) == expected


def test_tokenization_rejects_a_row_that_needs_too_many_characters(monkeypatch):
    monkeypatch.setattr(prefix_tokenizer, "MAX_TOKENIZED_CHARACTERS", 20_000)
    texts = tiny.make_long_texts(1_000_000)
    preprocessed = Tokenization(tiny.build_unigram_tokenizer().to_str(), 14).preprocess_columns(
        GRAPH, [[texts["Thai"], texts["prose"]]], 1
    )
    assert list(preprocessed.errors) == [0]
    assert preprocessed.errors[0].startswith("text too long: ")
    assert preprocessed.batch.row_count == sum(preprocessed.is_truncated) == 1


def test_tokenizer_failure_is_a_row_error():
    without_unknown = Tokenizer(models.WordLevel({"a": 0}, "missing"))
    preprocessed = Tokenization(without_unknown.to_str(), 4).preprocess_columns(GRAPH, [["b", "a"]], 1)
    assert preprocessed.errors[0].startswith("undecodable text: the tokenizer failed")
    assert split_rows(preprocessed) == [[0]]


def test_tokenization_reads_bytearray_and_pandas_na():
    cells = [bytearray(b"the cat"), pd.NA, "the cat"]
    preprocessed = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 64).preprocess_columns(
        GRAPH, [cells], 1
    )
    assert split_rows(preprocessed) == [tiny.build_word_piece_tokenizer().encode("the cat").ids] * 2
    assert preprocessed.errors == {1: "null input"}


@pytest.mark.parametrize("build_tokenizer", [tiny.build_word_piece_tokenizer, tiny.build_unigram_tokenizer])
def test_prefix_tokenizer_caches_words(build_tokenizer):
    counter = CountingTokenizer(build_tokenizer())
    PrefixTokenizer(counter).tokenize_prefix(" the cat" * 20, 64)
    assert counter.character_count == len(" the cat")


def test_synthetic_batch_holds_tokenized_sentences():
    tokenizer = tiny.build_word_piece_tokenizer()
    batch = Tokenization(tokenizer.to_str(), 64, "query: ").make_synthetic_batch(GRAPH, 100)
    assert batch.row_count == 8
    actual = batch.slice_rows(GRAPH, range(2, 3)).arrays["input_ids"].tolist()
    assert actual == tokenizer.encode("query: How do I reset the password on my router?").ids


def test_synthetic_batch_is_independent_of_the_chunk_size_and_thread_count(monkeypatch):
    """One row of this model's output fills a chunk."""
    builder = GraphBuilder()
    ids = builder.add_input("input_ids", "int32", (TOKENS,))
    vectors = builder.add_node("embedding", ids, weights={"weight": np.ones((400, 768), np.float32)})
    preprocessor = Tokenization(tiny.build_word_piece_tokenizer().to_str(), 512)
    model = FloatModel(builder.build_graph({"vectors": vectors}, max_tokens=512), preprocessor)
    monkeypatch.setattr(Engine.model, "pool_size", 1)
    assert next(model.iterate_batches(["the cat"] * 8)).row_count == 1
    assert model.preprocessor.make_synthetic_batch(model.graph, 8).row_count == 8
