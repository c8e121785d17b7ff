"""Token ids against transformers, for the combinations of tokenizer files that checkpoints have."""

import json
import random

import pytest
from support import tiny_tokenizers as tiny
from support.checkpoints import update_json, write_bert, write_json
from support.huggingface_oracles import transformers
from tokenizers import AddedToken, processors

from bigquant_spark.importers import import_model
from bigquant_spark.importers.common.pretrained.tokenizer import load_tokenizer
from bigquant_spark.preprocessing.text.encoder import TextEncoder

MAX_LENGTH = 48
TEXTS = [*tiny.TEXTS, "the <e1> cat<E1>s hello Hello <new> world  <new>  aaa", "<s> [CLS] [UNK] " + "a" * 120]


def build_mpnet_tokenizer():
    tokenizer = tiny.build_word_piece_tokenizer()
    pieces = tiny.list_word_pieces([*tiny.ROBERTA_SPECIALS, "<mask>", *tiny.BERT_SPECIALS])
    model = type(tokenizer.model)({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]")
    return type(tokenizer)(model)


BUILDERS = {
    "bert": tiny.build_word_piece_tokenizer,
    "distilbert": tiny.build_word_piece_tokenizer,
    "mpnet": build_mpnet_tokenizer,
    "roberta": tiny.build_bpe_tokenizer,
    "xlm-roberta": tiny.build_unigram_tokenizer,
}


def save_tokenizer(directory, model_type, tokenizer, **changes):
    write_json(directory / "config.json", {"model_type": model_type})
    write_json(directory / "tokenizer.json", json.loads(tokenizer.to_str()) | changes)


def assert_same_tokens(directory):
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer = load_tokenizer(directory)
    single_encoder, pair_encoder = (
        TextEncoder(tokenizer.json, MAX_LENGTH, is_pair) for is_pair in (False, True)
    )
    for text in TEXTS:
        expected_ids = reference(text, truncation=True, max_length=MAX_LENGTH).input_ids
        assert single_encoder.encode_row(text).ids == expected_ids
    expected = reference("the cat", "sat on", return_token_type_ids=True)
    actual = pair_encoder.encode_row("the cat", "sat on")
    assert (actual.ids, pair_encoder.build_type_ids(actual)) == (expected.input_ids, expected.token_type_ids)


@pytest.mark.parametrize("model_type", BUILDERS)
@pytest.mark.parametrize(
    "post_processor",
    [None, processors.ByteLevel(), processors.TemplateProcessing("$A", "$A $B:1")],
    ids=["none", "byte_level", "template"],
)
def test_tokenizer_class_defines_post_processor(tmp_path, model_type, post_processor):
    state = post_processor and json.loads(post_processor.__getstate__())
    save_tokenizer(tmp_path, model_type, BUILDERS[model_type](), post_processor=state)
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {"max_input_chars_per_word": 5, "continuing_subword_prefix": "@@", "unk_token": "[PAD]"}),
        ("roberta", {"ignore_merges": True, "dropout": 0.5, "end_of_word_suffix": "</w>"}),
        ("xlm-roberta", {"unk_id": 1, "byte_fallback": True}),
    ],
)
def test_tokenizer_class_defines_algorithm_options(tmp_path, model_type, options):
    tokenizer = BUILDERS[model_type]()
    save_tokenizer(tmp_path, model_type, tokenizer, model=json.loads(tokenizer.to_str())["model"] | options)
    assert_same_tokens(tmp_path)


def write_random_token_files(directory, model_type, generator):
    """Each file names special tokens of its own, so that the ids show which file took precedence."""

    def choose_tokens(type_field):
        roles = ("cls", "sep", "bos", "eos", "mask", "image")
        texts = dict(zip(roles, generator.sample(tiny.WORDS, len(roles)), strict=True))
        flags = {"lstrip": True, "normalized": generator.random() < 0.5} | type_field
        tokens = {
            f"{role}_token": generator.choice([text, {"content": text} | flags])
            for role, text in texts.items()
            if generator.random() < 0.3
        }
        for key in "additional_special_tokens", "extra_special_tokens":
            if generator.random() < 0.3:
                tokens[key] = generator.choice([[], ["<e1>"], ["hello", "<e2>"]])
        return tokens

    tokenizer = BUILDERS[model_type]()
    if generator.random() < 0.5:
        tokenizer.add_tokens([AddedToken("<new>", rstrip=True)])
    if generator.random() < 0.3:
        tokenizer.enable_padding(pad_token="world")
    added_tokens = json.loads(tokenizer.to_str())["added_tokens"]
    save_tokenizer(directory, model_type, tokenizer)
    config = choose_tokens({"__type": "AddedToken"})
    if generator.random() < 0.3:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if generator.random() < 0.4:
        decoder_tokens = added_tokens[: generator.choice([3, len(added_tokens)])]
        config["added_tokens_decoder"] = {token.pop("id"): token for token in decoder_tokens}
    write_json(directory / "tokenizer_config.json", config)
    write_json(directory / "special_tokens_map.json", choose_tokens({}))
    if generator.random() < 0.3:
        write_json(directory / "added_tokens.json", {"aaa": tokenizer.token_to_id("aaa")})


@pytest.mark.parametrize("model_type", BUILDERS)
@pytest.mark.parametrize("seed", range(12))
def test_special_token_files_have_transformers_precedence(tmp_path, model_type, seed):
    write_random_token_files(tmp_path, model_type, random.Random(f"{model_type} {seed}"))
    assert_same_tokens(tmp_path)


def test_truncation_side_overrides_the_direction_in_tokenizer_json(tmp_path):
    tokenizer = tiny.build_word_piece_tokenizer()
    tokenizer.enable_truncation(16, direction="left")
    save_tokenizer(tmp_path, "bert", tokenizer)
    update_json(tmp_path / "tokenizer_config.json", truncation_side="right")
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"max_len": 20}, 20),
        ({"max_len": 20, "model_max_length": 30}, 30),
        ({"max_len": 20, "model_max_length": None}, 64),
        ({"max_length": 20}, 64),
    ],
)
def test_max_len_is_legacy_name_of_model_max_length(tmp_path, config, expected):
    write_json(write_bert(tmp_path) / "tokenizer_config.json", config)
    assert min(transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length, 64) == expected
    assert import_model(tmp_path).frontend.max_length == expected
