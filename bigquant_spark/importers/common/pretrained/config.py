"""JSON configuration files, and the validation of their keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

from bigquant_spark.errors import ModelError

# A key with one of these words concerns training, text generation, decoding or speed.
_IGNORED_WORDS = {
    "clean", "decay", "decoder", "drop", "dropout", "eval", "flash", "freeze", "frozen", "grad",
    "implementation", "init", "initializer", "label", "labels", "loss", "lr", "memory", "ngram", "output",
    "pooler", "predict", "summary", "test", "threshold", "train", "training", "unpad",
}  # fmt: skip


class Config(dict[str, Any]):
    """A JSON object whose validation methods raise ModelError with the file name, the key and the value.

    Args:
        origin: The file, or the section of a file, to name in error messages.
        values: The content of the object.
    """

    def __init__(self, origin: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.origin = origin

    def __missing__(self, key: str) -> NoReturn:
        raise ModelError(f"{self.origin} lacks the required key {key!r}.")

    def raise_unsupported(self, key: str, supported: Collection[Any] = ()) -> NoReturn:
        """Raises ModelError for the value of `key`, and lists the `supported` values."""
        hint = f" Supported: {', '.join(map(repr, supported))}." if supported else ""
        raise ModelError(f"{self.origin}: {key} = {self.get(key)!r} is not supported.{hint}")

    def require_values(self, **expected_values: Any) -> None:
        """Requires each key to be absent, null or equal to its expected value."""
        for key, expected in expected_values.items():
            if self.get(key) not in (None, expected):
                self.raise_unsupported(key, [expected])

    def reject_enabled(self, *keys: str) -> None:
        """Requires each key to be absent, null, false, zero or empty."""
        for key in keys:
            if self.get(key):
                self.raise_unsupported(key)

    def reject_other_keys(self, known_keys: Collection[str]) -> None:
        """Rejects every enabled key outside `known_keys`, for a file whose keys are constructor arguments."""
        self.reject_enabled(*(key for key in self if key not in known_keys))

    def get_choice[T](self, key: str, choices: Mapping[Any, T], default: Any = None) -> T:
        """Returns the entry of `choices` for the value of `key`, or for `default` if the key is absent."""
        value = self.get(key, default)
        if value not in list(choices):  # the value may be unhashable
            self.raise_unsupported(key, choices)
        return choices[value]

    def get_section(self, key: str) -> Config:
        """Returns the nested object under `key`, which is empty if the key is absent or null."""
        return Config(f"{self.origin}, {key}", self.get(key) or {})


class KeyFilter(NamedTuple):
    """Rejects the unknown keys of a configuration file whose names suggest that they affect the output.

    transformers saves any attribute that a training script sets, and ignores it on loading, so an allowlist
    would reject ordinary checkpoints. The keys that transformers is known to act on are checked explicitly
    where each file is read.

    Attributes:
        computation_words: Space-separated words that mark a key as part of the computation.
        known_keys: Space-separated keys that are implemented, checked elsewhere, or unused by the source library.
    """

    computation_words: str
    known_keys: str

    def reject_unknown(self, config: Config) -> None:
        """Raises ModelError for such a key, unless its value is null, false, zero or empty."""
        computation_words = set(self.computation_words.split())
        known_keys = self.known_keys.split()
        for key, value in config.items():
            if not value or key in known_keys or key.startswith("_"):
                continue
            words = set(re.split(r"[\W_]+", key.lower()))
            if words & computation_words and not words & _IGNORED_WORDS:
                raise ModelError(
                    f"{config.origin}: {key} = {value!r} is not supported, and may change the result. "
                    "If it has no effect on inference, remove it from the file."
                )
