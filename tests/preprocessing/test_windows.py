import numpy as np
import pytest
from support import small_models, task_models
from support import tiny_tokenizers as tiny

import bigquant_spark as bq
from bigquant_spark.preprocessing.text.windows import WindowTokenization

BUILDERS = [tiny.build_word_piece_tokenizer, tiny.build_bpe_tokenizer, tiny.build_unigram_tokenizer]


def split_windows(model, columns, overlap):
    preprocessed = WindowTokenization(model.preprocessor, overlap).preprocess_columns(model.graph, columns, 1)
    windows = np.split(preprocessed.batch.arrays["input_ids"], preprocessed.batch.token_offsets[1:-1])
    return preprocessed, [window.tolist() for window in windows]


@pytest.mark.parametrize("build_tokenizer", BUILDERS)
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("text", ["", "the cat", task_models.LONG_TEXT])
def test_windows_and_offsets_equal_the_overflowing_tokens_of_the_tokenizer(build_tokenizer, pair, text):
    tokenizer = build_tokenizer()
    model = task_models.build_id_model(tokenizer, 24, pair=pair)
    texts = ["hello world", text] if pair else [text]
    preprocessed, windows = split_windows(model, [[value] for value in texts], overlap=5)

    tokenizer.enable_truncation(24, stride=5, strategy="only_second" if pair else "longest_first")
    first = tokenizer.encode(*texts)
    expected = [first, *first.overflowing]
    assert windows == [encoding.ids for encoding in expected]
    assert list(preprocessed.segment_counts) == [len(expected)]
    (metadata,) = preprocessed.metadata
    assert [tuple(metadata.offsets[index]) for index in metadata.token_indices if index >= 0] == [
        offsets
        for encoding in expected
        for offsets, type_id, is_special in zip(
            encoding.offsets, encoding.sequence_ids, encoding.special_tokens_mask, strict=True
        )
        if not is_special and type_id == len(texts) - 1
    ]


def test_prefix_is_repeated_in_each_window_and_has_no_offsets():
    tokenizer = tiny.build_word_piece_tokenizer()
    model = task_models.build_id_model(tokenizer, 6, prefix="query: ")
    preprocessed, windows = split_windows(model, [["the cat sat"]], overlap=1)
    assert windows == [tokenizer.encode(text).ids for text in ("query: the cat", "query: cat sat")]
    assert preprocessed.metadata[0].offsets.tolist() == [[0, 3], [4, 7], [8, 11]]
    assert preprocessed.metadata[0].token_indices.tolist() == [-1, -1, -1, 0, 1, -1, -1, -1, -1, 1, 2, -1]


def test_long_question_is_truncated_and_the_context_is_not():
    model = task_models.build_id_model(tiny.build_word_piece_tokenizer(), 11, pair=True)
    preprocessed, _ = split_windows(model, [["query " * 20], ["cat " * 10]], overlap=6)
    assert list(preprocessed.is_truncated) == [True]
    assert set(preprocessed.metadata[0].token_indices) == set(range(-1, 10))


def test_windows_need_a_text_model():
    with pytest.raises(bq.InputError, match="applies to a model that takes text"):
        WindowTokenization(small_models.build_image_model().preprocessor)


def test_rows_are_padded_to_padded_length():
    tokenizer = tiny.build_word_piece_tokenizer()
    model = task_models.build_id_model(tokenizer, 6, padded_length=6, padding_id=4)
    assert model.predict(["cat"])[0].tolist() == [*tokenizer.encode("cat").ids, 4, 4, 4]
