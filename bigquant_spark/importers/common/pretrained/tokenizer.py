"""Builds the tokenizer that transformers would build from a model's tokenizer files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from tokenizers import Tokenizer, models, normalizers, processors

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config, KeyFilter
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.common.pretrained.sentencepiece_model import parse_sentencepiece_model
from bigquant_spark.importers.common.pretrained.special_tokens import (
    add_tokens,
    get_token_text,
    read_tokenizer_config,
)
from bigquant_spark.importers.common.pretrained.tokenizer_classes import (
    BERT_TOKENS,
    ROBERTA_TOKENS,
    TOKENIZER_CLASSES,
    TokenizerClass,
    select_class_name,
)
from bigquant_spark.importers.common.user_files import read_text_file

# transformers passes these keys of tokenizer_config.json to the constructor, where they replace a file.
_OVERRIDE_KEYS = (
    "auto_map", "fast_tokenizer_files", "gguf_file", "init_inputs", "merges", "post_processor",
    "tokenizer_object", "tokenizer_padding", "tokenizer_truncation", "vocab",
)  # fmt: skip
_KEY_FILTER = KeyFilter(
    computation_words="add do normalize normalizer prefix pretokenizer split strip suffix truncate truncation",
    known_keys="add_bos_token add_eos_token add_prefix_space add_special_tokens do_basic_tokenize do_lower "
    "do_lower_case do_lowercase is_split_into_words never_split split_by_punct strip_accents truncation "
    "truncation_side truncation_strategy",
)


class PretrainedTokenizer(NamedTuple):
    """A tokenizer, with the settings that tokenizer.json cannot hold.

    Attributes:
        json: The serialized `tokenizers.Tokenizer`.
        max_length: The token limit in tokenizer_config.json, where a very large number means no limit.
        has_token_types: Whether the model receives token type ids.
        padding_id: The id of the padding token, if there is one.
    """

    json: str
    max_length: float | None = None
    has_token_types: bool = False
    padding_id: int | None = None

    def encode_text(self, text: str) -> list[int]:
        """Returns the ids of `text`, with the special tokens. Each call loads the tokenizer."""
        return Tokenizer.from_str(self.json).encode(text).ids


def load_tokenizer(source: str | os.PathLike[str]) -> PretrainedTokenizer:
    """Loads a tokenizer without its model.

    Args:
        source: A tokenizer.json file, a directory or a Hub id.

    Raises:
        ModelError: If the files are malformed, or have a setting that is not supported.
    """
    if os.path.isfile(source):
        tokenizer_json = read_text_file(source, "the tokenizer")
        _validate_tokenizer_json(tokenizer_json, os.fspath(source))
        return PretrainedTokenizer(tokenizer_json)
    repository = Repository(source)
    with repository.translate_errors():
        return read_tokenizer(repository, repository.read_config("config.json", optional=True))


def read_tokenizer(
    repository: Repository, model_config: Config, lower_case: bool = False
) -> PretrainedTokenizer:
    """Reads the tokenizer of a model, without padding or truncation.

    Args:
        repository: The directory of the tokenizer files.
        model_config: The content of config.json, which selects the class if tokenizer_config.json does not.
        lower_case: Whether to add a lowercasing step, as sentence-transformers' `do_lower_case` does.

    Raises:
        ModelError: If the files are malformed, or have a setting that is not supported.
    """
    config = read_tokenizer_config(repository)
    config.require_values(truncation_side="right", split_special_tokens=False)
    config.reject_enabled(*_OVERRIDE_KEYS)
    _KEY_FILTER.reject_unknown(config)
    class_name = select_class_name(config, model_config)
    config["tokenizer_class"] = (class_name or "TokenizersBackend").removesuffix("Fast")
    tokenizer_class = config.get_choice("tokenizer_class", TOKENIZER_CLASSES)
    tokenizer_json = repository.read_config("tokenizer.json", optional=True)
    if "truncation_side" not in config:
        tokenizer_json.get_section("truncation").require_values(direction="Right")
    for role, text in tokenizer_class.default_tokens.items() if tokenizer_class else ():
        config.setdefault(f"{role}_token", text)
    config.setdefault("pad_token", tokenizer_json.get_section("padding").get("pad_token"))

    with _translate_library_errors(repository.name):
        if tokenizer_class:
            tokenizer = _build_tokenizer(repository, config, tokenizer_json, tokenizer_class)
        elif tokenizer_json:
            tokenizer = Tokenizer.from_file(str(repository.get_file("tokenizer.json")))
            add_tokens(tokenizer, repository, config, tokenizer_json)
        else:
            _raise_missing_vocabulary(repository)
    if class_name is None:
        _require_post_processor(tokenizer, tokenizer_json.origin)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    if lower_case:
        _add_lowercase_normalizer(tokenizer)

    input_names = config.get("model_input_names")
    has_default_token_types = tokenizer_class is not None and tokenizer_class.has_token_types
    has_token_types = "token_type_ids" in input_names if input_names else has_default_token_types
    max_length = config.get("model_max_length", config.get("max_len"))
    padding_id = tokenizer.token_to_id(get_token_text(config, "pad_token")) if config["pad_token"] else None
    return PretrainedTokenizer(tokenizer.to_str(), max_length, has_token_types, padding_id)


def _validate_tokenizer_json(tokenizer_json: str, origin: str) -> None:
    """Checks a tokenizer.json that is used without its tokenizer_config.json."""
    with _translate_library_errors(origin):
        tokenizer = Tokenizer.from_str(tokenizer_json)
    Config(f"{origin}, truncation", tokenizer.truncation or {}).require_values(direction="right")
    _require_post_processor(tokenizer, origin)


def _require_post_processor(tokenizer: Tokenizer, origin: str) -> None:
    """Whether the model expects special tokens around a text depends on its class, which is unknown here."""
    if not isinstance(tokenizer.post_processor, processors.ByteLevel | None):
        return
    for tokens in BERT_TOKENS, ROBERTA_TOKENS:
        if all(tokenizer.token_to_id(tokens[role]) is not None for role in ("cls", "sep")):
            raise ModelError(
                f"{origin} has no post_processor that adds {tokens['cls']} and {tokens['sep']}, which its "
                "model probably expects. Pass a directory whose tokenizer_config.json sets tokenizer_class: "
                "the model's class adds them, and PreTrainedTokenizerFast does not."
            )


@contextmanager
def _translate_library_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # tokenizers raises no more specific type
            raise
        raise ModelError(f"The tokenizer of {origin} cannot be read: {error}.") from error


def _build_tokenizer(
    repository: Repository, config: Config, tokenizer_json: Config, tokenizer_class: TokenizerClass
) -> Tokenizer:
    if tokenizer_json:
        _require_algorithm(tokenizer_json.get_section("model"), config, tokenizer_class)
    else:
        tokenizer_json = _read_vocabulary_files(repository, tokenizer_class)
    tokenizer = tokenizer_class.build_tokenizer(config, tokenizer_json)
    add_tokens(tokenizer, repository, config, tokenizer_json)
    tokenizer.post_processor = tokenizer_class.build_post_processor(tokenizer, config, tokenizer_json)
    return tokenizer


def _require_algorithm(model: Config, config: Config, tokenizer_class: TokenizerClass) -> None:
    stored_algorithm = _get_algorithm(model)
    if stored_algorithm != tokenizer_class.algorithm:
        raise ModelError(
            f"{model.origin}: type = {stored_algorithm!r}, but tokenizer_class = {config['tokenizer_class']!r} "
            f"uses {tokenizer_class.algorithm}. To use the file as it is, set tokenizer_class to "
            "PreTrainedTokenizerFast in tokenizer_config.json."
        )


def _get_algorithm(model: Config) -> str:
    if "type" in model:  # old files omit it
        return model["type"]
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


def _read_vocabulary_files(repository: Repository, tokenizer_class: TokenizerClass) -> Config:
    """Returns the part of a tokenizer.json that the vocabulary files of `tokenizer_class` determine."""
    filename = tokenizer_class.vocabulary_filename
    path = filename and repository.find_file(filename)
    if not path:
        _raise_missing_vocabulary(repository)
    origin = f"{filename} of {repository.name}"
    if tokenizer_class.algorithm == "WordPiece":
        return Config(origin, {"model": {"vocab": models.WordPiece.read_file(str(path))}})
    if tokenizer_class.algorithm == "BPE":
        vocabulary, merges = models.BPE.read_file(str(path), str(repository.get_file("merges.txt")))
        return Config(origin, {"model": {"vocab": vocabulary, "merges": merges}})
    return parse_sentencepiece_model(path.read_bytes(), origin)


def _raise_missing_vocabulary(repository: Repository) -> NoReturn:
    raise ModelError(
        f"{repository.name} has no tokenizer.json, nor a vocabulary file that matches its tokenizer class. "
        "Load the tokenizer in transformers and save it to the model's directory."
    )


def _add_lowercase_normalizer(tokenizer: Tokenizer) -> None:
    normalizer: Any = tokenizer.normalizer
    sequence: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    steps = [step for step in sequence if step is not None]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
