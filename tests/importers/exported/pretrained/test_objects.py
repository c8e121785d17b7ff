"""Models of transformers and sentence-transformers in memory."""

import copy

import pytest
from support.checkpoints import create_pooling_module, write_bert, write_modules
from support.huggingface_oracles import assert_matches, sentence_transformers, torch, transformers

import bigquant_spark as bq

TEXTS = ["The cat sat on the mat.", "hello world"]


def test_sentence_transformer_keeps_its_changes_in_memory(tmp_path):
    write_modules(write_bert(tmp_path), create_pooling_module(pooling_mode="cls"), ("Normalize", {}))
    source = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    source.max_seq_length = 6
    with torch.no_grad():
        next(source.parameters()).mul_(2)
    model = bq.import_model(source)
    assert_matches(model.predict(TEXTS), source.encode(TEXTS))
    assert model.source.name == "SentenceTransformer"


def test_transformers_model_takes_the_tokenizer_that_it_was_loaded_with(tmp_path):
    write_bert(tmp_path, labels=["no", "yes"])
    source = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    config = copy.deepcopy(source.config)
    expected_hash = bq.import_model(tmp_path).content_hash
    assert bq.import_model(source).content_hash == expected_hash
    assert source.training
    assert source.config == config

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = bq.import_model(tmp_path).predict(TEXTS)
    assert_matches(bq.import_model(source, tokenizer=tokenizer).predict(TEXTS), expected)
    pipeline = transformers.pipeline("text-classification", source, tokenizer=tokenizer, device="cpu")
    assert_matches(bq.import_model(pipeline).predict(TEXTS), expected)


def test_revision_is_rejected_for_a_directory_and_for_a_model_in_memory(tmp_path):
    directory = write_bert(tmp_path)
    for source in directory, transformers.AutoModel.from_pretrained(directory):
        with pytest.raises(bq.InputError, match="applies to a Hugging Face id"):
            bq.import_model(source, revision="v2")


def test_transformers_model_without_a_tokenizer_is_rejected(tmp_path):
    source = transformers.BertModel(transformers.AutoConfig.from_pretrained(write_bert(tmp_path)))
    source.name_or_path = ""
    with pytest.raises(bq.InputError, match="Pass tokenizer"):
        bq.import_model(source)
