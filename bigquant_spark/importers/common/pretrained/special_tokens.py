"""A tokenizer's added and special tokens, with the precedence that transformers gives their files."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.repository import Repository

# In the order in which tokens that the vocabulary lacks receive their ids.
_STANDARD_KEYS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_config(repository: Repository) -> Config:
    """Reads tokenizer_config.json. special_tokens_map.json overrides it, unless it has `added_tokens_decoder`."""
    config = repository.read_config("tokenizer_config.json", optional=True)
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    _inline_named_tokens(config)
    if "added_tokens_decoder" not in config:
        for key, value in repository.read_config("special_tokens_map.json", optional=True).items():
            if key.endswith("_token") and key not in _STANDARD_KEYS and isinstance(config.get(key), str):
                continue  # a model-specific token is not overridden
            if key == "extra_special_tokens" and isinstance(value, list):
                value = [*(config.get(key) or ()), *value]
            elif key.endswith("_token") and isinstance(value, dict):
                value = value | {"special": True}
            config[key] = value
        _inline_named_tokens(config)
    return config


def _inline_named_tokens(config: Config) -> None:
    """As dicts, these keys hold tokens by name, like the keys that end in `_token`."""
    for key in "model_specific_special_tokens", "extra_special_tokens":
        if isinstance(config.get(key), dict):
            named_tokens = config.pop(key)
            config |= {f"{name.removesuffix('_token')}_token": token for name, token in named_tokens.items()}


def get_token_text(config: Config, key: str) -> str:
    """Returns the text of a required special token, such as "cls_token"."""
    if not config[key]:
        config.raise_unsupported(key)
    return _parse_token(config[key]).content


def add_tokens(tokenizer: Tokenizer, repository: Repository, config: Config, tokenizer_json: Config) -> None:
    """Adds the tokens that the repository's files list, with the ids that transformers gives them.

    Args:
        tokenizer: The tokenizer to extend.
        repository: The source of added_tokens.json.
        config: The result of `read_tokenizer_config`.
        tokenizer_json: The content of tokenizer.json, or empty.

    Raises:
        ModelError: If a token is listed with an id that it cannot receive.
    """
    named_tokens = [
        _parse_token(config[key])
        for key in dict.fromkeys([*_STANDARD_KEYS, *config])
        if key.endswith("_token") and config.get(key) and isinstance(config[key], str | dict)
    ]
    extra_tokens = config.get("extra_special_tokens", config.get("additional_special_tokens")) or ()
    if "added_tokens_decoder" in config:
        tokens_by_id = {
            int(key): _parse_token(token) for key, token in config["added_tokens_decoder"].items()
        }
    else:
        special_texts = {token.content for token in named_tokens}
        special_texts |= {_parse_token(token).content for token in config.get("extra_special_tokens") or ()}
        tokens_by_id = {
            token_id: AddedToken(text, special=text in special_texts)
            for text, token_id in repository.read_config("added_tokens.json", optional=True).items()
        }
        tokens_by_id |= {
            token["id"]: _parse_token(token) for token in tokenizer_json.get("added_tokens") or ()
        }
    # A new token takes the next free id.
    tokenizer.add_tokens([tokens_by_id[token_id] for token_id in sorted(tokens_by_id)])
    for expected_id, token in tokens_by_id.items():
        actual_id = tokenizer.token_to_id(token.content)
        if actual_id != expected_id:
            raise ModelError(
                f"The added tokens of {repository.name} are not contiguous with its vocabulary: "
                f"{token.content!r} is listed with id {expected_id}, but gets id {actual_id}."
            )
    added_texts = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in named_tokens if token.content not in added_texts])
    tokenizer.add_tokens(
        [token for token in map(_parse_token, extra_tokens) if token.content not in added_texts]
    )


def _parse_token(value: str | Mapping[str, Any]) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True, normalized=False)
    return AddedToken(value["content"], **{flag: value[flag] for flag in _TOKEN_FLAGS if flag in value})
