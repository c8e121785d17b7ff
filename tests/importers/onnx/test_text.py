"""ONNX models that take token ids, with a tokenizer and pooling."""

import numpy as np
import pytest
from support.onnx_oracle import assert_close, list_ops, write_onnx_model, write_onnx_nodes
from support.tiny_tokenizers import build_word_piece_tokenizer

import bigquant_spark as bq

TEXTS = ["A man is playing a guitar.", "", "word " * 400]
EMBEDDING_MODEL = """g (int64[N, T] ids, int64[N, T] segment_ids) => (float[N, T, 4] y) {
    words = Gather(table, ids)
    segments = Gather(table, segment_ids)
    y = Add(words, segments)
}"""


@pytest.fixture
def tokenizer_path(tmp_path):
    path = tmp_path / "tokenizer.json"
    build_word_piece_tokenizer().save(str(path))
    return path


@pytest.mark.parametrize(("pooling", "pool_tokens"), [("mean", lambda x: x.mean(0)), ("cls", lambda x: x[0])])
def test_text_pairs_are_pooled_and_normalized(pooling, pool_tokens, tokenizer_path, tmp_path, rng):
    table = rng.normal(size=(300, 4))
    path = write_onnx_model(tmp_path, EMBEDDING_MODEL, table=table)
    model = bq.import_model(
        path, tokenizer=tokenizer_path, max_length=16, pooling=pooling, normalize=True, pair=True
    )
    encoding = build_word_piece_tokenizer().encode("the cat", "sat on")
    vector = pool_tokens(table[encoding.ids] + table[encoding.type_ids])
    assert_close(model.predict([("the cat", "sat on")]), [vector / np.linalg.norm(vector)])


def test_error_names_each_missing_text_option(tokenizer_path, tmp_path):
    path = write_onnx_model(tmp_path, EMBEDDING_MODEL, table=np.ones((300, 4)))
    with pytest.raises(bq.InputError, match="a tokenizer or max_length"):
        bq.import_model(path)
    with pytest.raises(bq.InputError, match="Pass max_length"):
        bq.import_model(path, tokenizer=tokenizer_path)
    with pytest.raises(bq.InputError, match="Pass pooling"):
        bq.import_model(path, tokenizer=tokenizer_path, max_length=8)


def test_tokenizer_that_is_not_utf8_is_rejected(tokenizer_path, tmp_path):
    tokenizer_path.write_bytes(tokenizer_path.read_bytes().replace(b'"the"', b'"th\xe9"'))
    path = write_onnx_model(tmp_path, EMBEDDING_MODEL, table=np.ones((300, 4)))
    with pytest.raises(bq.InputError, match="Cannot read the tokenizer"):
        bq.import_model(path, tokenizer=tokenizer_path, max_length=8, pooling="mean")


def test_convolution_that_shortens_the_token_axis_is_rejected(tmp_path):
    path = write_onnx_nodes(tmp_path, "float[N, 2, T] x", "y = Conv(x, w)", w=np.ones((3, 2, 2)))
    with pytest.raises(
        bq.ModelError, match=r"Conv: along the token axis of \(1, 2, tokens\), .* keep the length"
    ):
        bq.import_model(path, max_length=8)


@pytest.mark.hub
def test_minilm_from_onnx_matches_its_safetensors():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = {"tokenizer": "Xenova/all-MiniLM-L6-v2", "pooling": "mean", "normalize": True}
    model = bq.import_model(path, max_length=256, **options)
    reference = bq.import_model("sentence-transformers/all-MiniLM-L6-v2")
    assert sorted(list_ops(model)) == sorted(list_ops(reference))
    assert_close(model.predict(TEXTS), reference.predict(TEXTS))
    with pytest.raises(bq.ModelError, match="max_length too large"):
        bq.import_model(path, max_length=600, **options)
