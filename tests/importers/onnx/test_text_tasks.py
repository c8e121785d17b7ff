import numpy as np
import pytest
from support.onnx_oracle import write_onnx_model
from support.tiny_tokenizers import build_word_piece_tokenizer

import bigquant_spark as bq

TAGGER = """
tagger (int64[batch, tokens] input_ids) => (float[batch, tokens, 2] logits) {
    logits = Gather(table, input_ids)
}
"""
READER = """
reader (int64[batch, tokens] input_ids) => (float[batch, tokens] end_logits, float[batch, tokens] start_logits) {
    end_logits = Gather(end_table, input_ids)
    start_logits = Gather(start_table, input_ids)
}
"""


@pytest.fixture
def options(tmp_path):
    build_word_piece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    return {"tokenizer": tmp_path / "tokenizer.json", "max_length": 16}


def build_table(token):
    tokenizer = build_word_piece_tokenizer()
    return np.where(np.arange(tokenizer.get_vocab_size()) == tokenizer.token_to_id(token), 8.0, 0.0)


def test_entities_need_no_pooling_option(tmp_path, options):
    path = write_onnx_model(
        tmp_path, TAGGER, table=np.stack([4 - build_table("cat"), build_table("cat")], axis=1)
    )
    model = bq.import_model(path, labels=["O", "B-PET"], postprocessor=bq.Entities(), **options)
    ((entity,),) = model.predict(["the " * 30 + "cat"])
    assert (entity["label"], entity["start"], entity["text"]) == ("PET", 120, "cat")


def test_answer_reads_separate_outputs_by_name(tmp_path, options):
    path = write_onnx_model(
        tmp_path, READER, start_table=build_table("hello"), end_table=build_table("world")
    )
    model = bq.import_model(path, postprocessor=bq.Answer(), **options)
    assert model.predict([("cat", "world the hello on world")])[0]["text"] == "hello on world"
