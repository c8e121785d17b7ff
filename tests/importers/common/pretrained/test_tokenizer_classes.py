"""The tokenizer classes that define their own steps, against transformers."""

import pytest
from support import family_checkpoints as checkpoints
from support.checkpoints import write_json
from support.huggingface_oracles import transformers
from support.tiny_tokenizers import TEXTS, make_long_texts
from tokenizers import Tokenizer

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.tokenizer import load_tokenizer
from bigquant_spark.preprocessing.text.prefix_tokenizer import PrefixTokenizer

MORE_TEXTS = [
    *TEXTS,
    "It's 1234 <b>x/y</b>, e\u0301!\n\n  a\x1cb▁c",
    "ΟΔΟΣ, Σ ΣΑΣ.",
    " ,leading and trailing  ",
]


def assert_same_ids(directory, texts=MORE_TEXTS):
    expected = transformers.AutoTokenizer.from_pretrained(directory)
    actual = Tokenizer.from_str(load_tokenizer(directory).json)
    for text in texts:
        assert actual.encode(text).ids == expected.encode(text), text
    assert actual.encode("the cat", "sat").ids == expected.encode("the cat", "sat")
    return expected


def write_clip_tokenizer(directory):
    checkpoints.write_clip_tokenizer(directory)
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer"})


@pytest.mark.parametrize(
    "write_tokenizer",
    [checkpoints.write_qwen_tokenizer, checkpoints.write_gemma_tokenizer, write_clip_tokenizer],
)
def test_bpe_class_matches_transformers(tmp_path, write_tokenizer):
    write_tokenizer(tmp_path)
    assert_same_ids(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_ids(tmp_path / "saved")


@pytest.mark.parametrize(
    "config", [{}, {"do_lower_case": True, "split_by_punct": True}, {"add_prefix_space": False}]
)
@pytest.mark.parametrize("normalization", ["nmt_nfkc", "identity"])
def test_deberta_class_matches_transformers(tmp_path, config, normalization):
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    checkpoints.write_sentencepiece_model(
        tmp_path / "spm.model",
        pad_id=0,
        bos_id=1,
        eos_id=2,
        unk_id=3,
        normalization_rule_name=normalization,
        **pieces,
    )
    write_json(tmp_path / "tokenizer_config.json", config | {"tokenizer_class": "DebertaV2Tokenizer"})
    assert_same_ids(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_ids(tmp_path / "saved")


def test_siglip_class_matches_transformers(tmp_path):
    checkpoints.write_siglip_tokenizer(tmp_path)
    assert_same_ids(tmp_path, [text for text in MORE_TEXTS if "</s>" not in text])


@pytest.mark.parametrize(
    "write_tokenizer",
    [
        checkpoints.write_qwen_tokenizer,
        checkpoints.write_gemma_tokenizer,
        checkpoints.write_siglip_tokenizer,
        write_clip_tokenizer,
    ],
)
def test_prefix_of_long_text_has_tokens_of_whole_text(tmp_path, write_tokenizer):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_str(load_tokenizer(tmp_path).json)
    prefix_tokenizer = PrefixTokenizer(tokenizer)
    for kind, text in make_long_texts(12_000).items():
        expected = tokenizer.encode(text, add_special_tokens=False).ids[:8]
        assert prefix_tokenizer.tokenize_prefix(text, 8) == expected, kind


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["google/siglip-base-patch16-224", "cross-encoder/nli-deberta-v3-xsmall", "answerdotai/ModernBERT-base"],
)
def test_published_tokenizer_matches_transformers(name):
    assert_same_ids(name, [text for text in MORE_TEXTS if "</s>" not in text])


def test_invalid_sentencepiece_model_is_rejected(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "DebertaV2Tokenizer"})
    checkpoints.write_sentencepiece_model(tmp_path / "spm.model", model_type="bpe")
    with pytest.raises(ModelError, match="only Unigram is supported"):
        load_tokenizer(tmp_path)
    (tmp_path / "spm.model").write_text("version 1\n")
    with pytest.raises(ModelError, match="is not a SentencePiece model"):
        load_tokenizer(tmp_path)
