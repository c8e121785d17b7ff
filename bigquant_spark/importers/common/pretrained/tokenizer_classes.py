"""What each of transformers' tokenizer classes defines in code. They take little but the vocabulary from files."""

import base64
import json
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.special_tokens import get_token_text

BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
ROBERTA_TOKENS = {"unk": "<unk>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
ROBERTA_TOKENS |= {"bos": "<s>", "eos": "</s>"}
_END_OF_TEXT_TOKENS = dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")
_XLM_ROBERTA_UNKNOWN_ID = 3

_QWEN2_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLIP_WORD_PATTERN = (
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
)
# Python's `str.lower` gives a word's last sigma its final form, and the Lowercase normalizer does not.
_FINAL_SIGMA_PATTERN = r"(?<=\p{Cased})Σ(?!\p{Cased})"


def _build_bert(config: Config, tokenizer_json: Config) -> Tokenizer:
    vocabulary = tokenizer_json.get_section("model")["vocab"]
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=get_token_text(config, "unk_token")))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _build_roberta(config: Config, tokenizer_json: Config) -> Tokenizer:
    tokenizer = _create_bpe(tokenizer_json)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    return tokenizer


def _build_qwen2(config: Config, tokenizer_json: Config) -> Tokenizer:
    tokenizer = _create_bpe(tokenizer_json)
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(_QWEN2_WORD_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    return tokenizer


def _build_gemma(config: Config, tokenizer_json: Config) -> Tokenizer:
    unknown_token = get_token_text(config, "unk_token")
    tokenizer = _create_bpe(tokenizer_json, unk_token=unknown_token, fuse_unk=True, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return tokenizer


def _build_clip(config: Config, tokenizer_json: Config) -> Tokenizer:
    tokenizer = _create_bpe(
        tokenizer_json, unk_token=get_token_text(config, "unk_token"), end_of_word_suffix="</w>"
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
    )
    split = pre_tokenizers.Split(Regex(_CLIP_WORD_PATTERN), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    return tokenizer


def _build_xlm_roberta(config: Config, tokenizer_json: Config) -> Tokenizer:
    tokenizer = Tokenizer(models.Unigram(_get_pieces(tokenizer_json), _XLM_ROBERTA_UNKNOWN_ID))
    if character_map := _find_character_map(tokenizer_json):
        tokenizer.normalizer = character_map
    tokenizer.pre_tokenizer = _create_word_splitter(
        "always" if config.get("add_prefix_space", True) else "never"
    )
    return tokenizer


def _build_deberta(config: Config, tokenizer_json: Config) -> Tokenizer:
    pieces = _get_pieces(tokenizer_json)
    unknown_piece = (get_token_text(config, "unk_token"), 0)
    unknown_id = pieces.index(unknown_piece) if unknown_piece in pieces else config.get("unk_id", 1)
    tokenizer = Tokenizer(models.Unigram(pieces, unknown_id))
    steps: list[Any] = [normalizers.Lowercase()] if config.get("do_lower_case") else []
    strip = normalizers.Strip(left=False, right=True)
    if character_map := _find_character_map(tokenizer_json):
        steps += [character_map, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    tokenizer.normalizer = normalizers.Sequence(steps)
    splitters: list[Any] = [pre_tokenizers.Punctuation("isolated")] if config.get("split_by_punct") else []
    prepend_scheme = "always" if config.get("add_prefix_space", True) else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splitters, pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)]
    )
    return tokenizer


def _build_siglip(config: Config, tokenizer_json: Config) -> Tokenizer:
    """transformers lowercases a text and removes its punctuation in Python, and then calls SentencePiece."""
    config.reject_enabled("sp_model_kwargs")
    model = tokenizer_json.get_section("model")
    tokenizer = Tokenizer(
        models.Unigram(_get_pieces(tokenizer_json), model["unk_id"], bool(model.get("byte_fallback")))
    )
    steps: list[Any] = []
    if config.get("do_lower_case", True):
        steps += [normalizers.Replace(Regex(_FINAL_SIGMA_PATTERN), "ς"), normalizers.Lowercase()]
    steps += [
        normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Replace(Regex(r"[\s\x1c-\x1f▁]"), " "),
    ]
    if character_map := _find_character_map(tokenizer_json):
        steps.append(character_map)
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = _create_word_splitter("always")
    return tokenizer


def _create_bpe(tokenizer_json: Config, **options: Any) -> Tokenizer:
    model = tokenizer_json.get_section("model")
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return Tokenizer(models.BPE(model["vocab"], [(left, right) for left, right in merges], **options))


def _get_pieces(tokenizer_json: Config) -> list[tuple[str, float]]:
    return [(text, score) for text, score in tokenizer_json.get_section("model")["vocab"]]


def _find_character_map(tokenizer_json: Config) -> normalizers.Precompiled | None:
    normalizer = tokenizer_json.get_section("normalizer")
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") == "Precompiled":
            return normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
    return None


def _create_word_splitter(prepend_scheme: str) -> pre_tokenizers.PreTokenizer:
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace])


def _get_token(tokenizer: Tokenizer, config: Config, role: str) -> tuple[str, int]:
    text = get_token_text(config, f"{role}_token")
    token_id = tokenizer.token_to_id(text)
    if token_id is None:
        config.raise_unsupported(f"{role}_token")
    return text, token_id


def _build_bert_template(tokenizer: Tokenizer, config: Config, _: Config) -> processors.PostProcessor:
    return processors.BertProcessing(
        _get_token(tokenizer, config, "sep"), _get_token(tokenizer, config, "cls")
    )


def _build_roberta_template(tokenizer: Tokenizer, config: Config, _: Config) -> processors.PostProcessor:
    return processors.RobertaProcessing(
        _get_token(tokenizer, config, "sep"),
        _get_token(tokenizer, config, "cls"),
        config.get("trim_offsets", True),
        config.get("add_prefix_space", False),
    )


def _build_xlm_roberta_template(tokenizer: Tokenizer, config: Config, _: Config) -> processors.PostProcessor:
    end_token, start_token = (_get_token(tokenizer, config, role) for role in ("eos", "bos"))
    return processors.RobertaProcessing(end_token, start_token, False, config.get("add_prefix_space", True))


def _build_siglip_template(tokenizer: Tokenizer, config: Config, _: Config) -> processors.PostProcessor:
    text, token_id = _get_token(tokenizer, config, "eos")
    return processors.TemplateProcessing(["$A", text], ["$A", text, "$B", text], [(text, token_id)])


def _load_stored_template(_: Tokenizer, config: Config, tokenizer_json: Config) -> processors.PostProcessor:
    if "post_processor" not in tokenizer_json:  # transformers reads these keys only without tokenizer.json
        config.reject_enabled("add_bos_token", "add_eos_token")
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    document = {"model": empty_model, "post_processor": tokenizer_json.get("post_processor")}
    return Tokenizer.from_str(json.dumps(document)).post_processor


class TokenizerClass(NamedTuple):
    """A transformers tokenizer class.

    Attributes:
        algorithm: The type of its model.
        vocabulary_filename: The file that it reads if there is no tokenizer.json.
        default_tokens: The special tokens by role.
        build_tokenizer: Returns the model, the normalizer and the pre-tokenizer, given the content of
            tokenizer_config.json and of tokenizer.json.
        build_post_processor: Returns the step that adds the special tokens, given the tokenizer too.
        has_token_types: Whether the model receives token type ids.
    """

    algorithm: str
    vocabulary_filename: str | None
    default_tokens: dict[str, str]
    build_tokenizer: Callable[[Config, Config], Tokenizer]
    build_post_processor: Callable[[Tokenizer, Config, Config], processors.PostProcessor]
    has_token_types: bool = False


_BERT = TokenizerClass("WordPiece", "vocab.txt", BERT_TOKENS, _build_bert, _build_bert_template, True)
_ROBERTA = TokenizerClass("BPE", "vocab.json", ROBERTA_TOKENS, _build_roberta, _build_roberta_template)

# None is a class that takes every step from tokenizer.json.
TOKENIZER_CLASSES: dict[str, TokenizerClass | None] = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(has_token_types=False),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", "vocab.txt", ROBERTA_TOKENS | {"unk": "[UNK]"}, _build_bert, _build_roberta_template
    ),
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", None, ROBERTA_TOKENS, _build_xlm_roberta, _build_xlm_roberta_template
    ),
    "DebertaV2Tokenizer": TokenizerClass(
        "Unigram",
        "spm.model",
        BERT_TOKENS | {"bos": "[CLS]", "eos": "[SEP]"},
        _build_deberta,
        _build_bert_template,
        has_token_types=True,
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", "vocab.json", _END_OF_TEXT_TOKENS, _build_qwen2, _load_stored_template
    ),
    "GemmaTokenizer": TokenizerClass(
        "BPE",
        None,
        {role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
        _build_gemma,
        _load_stored_template,
    ),
    "CLIPTokenizer": TokenizerClass(
        "BPE",
        "vocab.json",
        _END_OF_TEXT_TOKENS | {"bos": "<|startoftext|>"},
        _build_clip,
        _build_xlm_roberta_template,
    ),
    "SiglipTokenizer": TokenizerClass(
        "Unigram",
        "spiece.model",
        {"unk": "<unk>", "eos": "</s>", "pad": "</s>"},
        _build_siglip,
        _build_siglip_template,
    ),
    "PreTrainedTokenizer": None,
    "TokenizersBackend": None,
}
# For the models whose files name no class, as old checkpoints do.
_CLASS_NAMES_BY_MODEL_TYPE = {
    "bart": "RobertaTokenizer",
    "bert": "BertTokenizer",
    "clip": "CLIPTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "BertTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "siglip": "SiglipTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def select_class_name(tokenizer_config: Config, model_config: Config) -> str | None:
    """Returns the name of the class that `AutoTokenizer` selects, or None if the files do not determine one."""
    model_type = model_config.get("model_type", "")
    if model_type == "modernbert":  # transformers ignores the class that its files name
        return "TokenizersBackend"
    return (
        tokenizer_config.get("tokenizer_class")
        or model_config.get("tokenizer_class")
        or _CLASS_NAMES_BY_MODEL_TYPE.get(model_type)
    )
