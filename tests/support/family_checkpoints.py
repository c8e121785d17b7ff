"""Small random checkpoints of the model families, saved by transformers. Importing this skips a test without it."""

import io
import json

import pytest
from support import huggingface_oracles as oracle
from support import tiny_tokenizers as tiny
from support.checkpoints import write_json
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bigquant_spark.runtime import Session

LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
VOCABULARY_SIZE = 700


def save_random_model(directory, class_name, config):
    oracle.randomize_weights(getattr(oracle.transformers, class_name)(config)).save_pretrained(directory)
    return directory


def edit_config(directory, removed_keys=(), **changes):
    config = json.loads((directory / "config.json").read_text())
    write_json(
        directory / "config.json", {key: config[key] for key in config if key not in removed_keys} | changes
    )


def describe_native_plan(model):
    """Asserts that every step of `model` is a native kernel, and returns the plan's description."""
    with Session(model.graph) as session:
        plan = session.describe_plan()
    assert all(step.is_native for step in plan.steps), plan
    return plan


def _create_bpe(specials, alphabet, words):
    """`words` are sequences of symbols, which are merged from the left."""
    merges = list(
        dict.fromkeys(("".join(word[:index]), word[index]) for word in words for index in range(1, len(word)))
    )
    pieces = dict.fromkeys([*alphabet, *map("".join, merges), *specials])
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _set_template(tokenizer, template, *specials):
    tokens = [(token, tokenizer.token_to_id(token)) for token in specials]
    tokenizer.post_processor = processors.TemplateProcessing(
        template, f"{template} {template.replace('$A', '$B')}", tokens
    )


def write_qwen_tokenizer(directory, template="$A <|endoftext|>"):
    """Like the other `write_*_tokenizer` functions, it omits the steps that the tokenizer's class defines."""
    words = [*tiny.WORDS, *(f"Ġ{word}" for word in tiny.WORDS), "12", "ĊĊ"]
    tokenizer = _create_bpe(["<|endoftext|>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    _set_template(tokenizer, template, "<|endoftext|>")
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "unk_token": None,
        "bos_token": None,
        "add_bos_token": False,
    }
    write_json(directory / "tokenizer_config.json", config)


def write_gemma_tokenizer(directory, **config_changes):
    alphabet = ["<pad>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *tiny.CHARACTERS]
    words = [*tiny.WORDS, *(f"▁{word}" for word in tiny.WORDS), "▁▁"]
    tokenizer = _create_bpe(
        ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_image>"], alphabet, words
    )
    _set_template(tokenizer, "<bos> $A <eos>", "<bos>", "<eos>")
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": {"boi_token": "<start_of_image>"}}
    write_json(directory / "tokenizer_config.json", config | config_changes)


def write_clip_tokenizer(directory):
    """Writes vocab.json and merges.txt, and returns the id of the end-of-text token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [[*word[:-1], f"{word[-1]}</w>"] for word in tiny.WORDS]
    tokenizer = _create_bpe(
        ["<|startoftext|>", "<|endoftext|>"], [*alphabet, *(f"{byte}</w>" for byte in alphabet)], words
    )
    tokenizer.model.save(str(directory))
    return tokenizer.token_to_id("<|endoftext|>")


def write_sentencepiece_model(path, **trainer_options):
    sentencepiece = pytest.importorskip("sentencepiece")
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny.WORDS, *tiny.TEXTS[:6], "οδος λόγος"] * 3),
        model_writer=file,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **trainer_options,
    )
    path.write_bytes(file.getvalue())


def write_siglip_tokenizer(directory):
    write_sentencepiece_model(
        directory / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1, byte_fallback=True
    )
    config = {
        "tokenizer_class": "SiglipTokenizer",
        "model_input_names": ["input_ids"],
        "model_max_length": 64,
    }
    write_json(directory / "tokenizer_config.json", config)
