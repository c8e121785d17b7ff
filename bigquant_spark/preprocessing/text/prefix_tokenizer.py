"""Finds the first tokens of a text, exactly as tokenizing all of it would, from a prefix of its characters.

A growing prefix suffices for prose. Long runs of whitespace, dropped characters or letters need the rewrites
below. Without them such a text is tokenized in full, and past `MAX_TOKENIZED_CHARACTERS` it is an invalid row.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece

from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError

MAX_TOKENIZED_CHARACTERS = 2_000_000  # each costs about 100 bytes while it is tokenized

# The pre-tokenizers that end a word at every space.
_SPACE_SPLITTERS = (pre_tokenizers.BertPreTokenizer, pre_tokenizers.WhitespaceSplit)
# The steps whose result for a word does not depend on other words.
_WORD_LOCAL_STEPS = (
    *_SPACE_SPLITTERS,
    normalizers.BertNormalizer,
    normalizers.Lowercase,
    normalizers.NFC,
    normalizers.NFD,
    normalizers.NFKC,
    normalizers.NFKD,
    normalizers.Precompiled,
    normalizers.StripAccents,
)

# A word includes its leading space, because SentencePiece normalizes a space and its combining marks together.
_WORD_PATTERN = re.compile(" ?[^ ]+")
_WHITESPACE = r"[^\S\x1c-\x1f]"  # Python, unlike the tokenizer, counts these four controls as whitespace

_WORD_CACHE_SIZE = 1 << 16
_MAX_CACHED_WORD_LENGTH = 40
_CHARACTERS_PER_TOKEN = 6  # a little above the mean in English, so that one window usually suffices
_MAX_CHUNK_LENGTH = 1 << 16
_MIN_WINDOW_TO_COLLAPSE = 1 << 14  # a window this long with too few tokens has long runs that give none
_PIECE_LENGTH_BOUND = 32  # twice the length of SentencePiece's longest piece

type _CharacterClass = Literal["dropped", "space", "letter", "other"]


class PrefixTokenizer:
    """Never calls the tokenizer's batch methods, which would start its thread pool."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder().values()
        self._added_tokens = [token.content for token in added_tokens]
        self._lstrip_tokens = [
            token.content for token in added_tokens if token.lstrip and not token.single_word
        ]
        # An added token that a window's end splits is read as at most this many words.
        self._margin = max(map(len, self._added_tokens), default=0) + 2
        # WordPiece makes a longer word one unknown token. 0 for other models.
        self._max_word_length = 0
        if isinstance(tokenizer.model, WordPiece):
            self._max_word_length = tokenizer.model.max_input_chars_per_word
        steps = [*_list_steps(tokenizer.normalizer), *_list_steps(tokenizer.pre_tokenizer)]
        self._has_independent_words = (
            any(isinstance(step, _SPACE_SPLITTERS) for step in steps)
            and all(map(_is_word_local, steps))
            and all(len(token.split()) == 1 for token in self._added_tokens)
        )
        self._tokenize_word = functools.lru_cache(_WORD_CACHE_SIZE)(
            lambda word: tuple(encode_text(tokenizer, word).ids)
        )

    def tokenize_prefix(self, text: str, token_count: int) -> list[int]:
        """The first `token_count` ids, without special tokens; all of them if there are fewer."""
        if not self._has_independent_words:
            return self._tokenize_windows(text, token_count)
        ids: list[int] = []
        start = 0
        chunk_length = min(token_count * _CHARACTERS_PER_TOKEN, _MAX_CHUNK_LENGTH)
        while start < len(text) and len(ids) < token_count:
            end = text.find(" ", start + chunk_length)
            chunk = text[start:end] if end > 0 else text[start:]
            words = _WORD_PATTERN.findall(chunk) if len(chunk) < 2 * chunk_length else [chunk]
            if max(map(len, words), default=0) <= _MAX_CACHED_WORD_LENGTH:
                ids += itertools.chain.from_iterable(map(self._tokenize_word, words))
            else:
                ids += self._tokenize_windows(chunk, token_count - len(ids))
            start += len(chunk)
            chunk_length = min(2 * chunk_length, _MAX_CHUNK_LENGTH)
        return ids[:token_count]

    def estimate_token_starts(self, text: str, max_word_token_count: int) -> np.ndarray | None:
        """Locates tokens with the word cache, which has no offsets.

        Returns:
            For a word's first token the start of that word, and for its other tokens the next position. None if
            the cache does not apply, or a word has more than `max_word_token_count` tokens.
        """
        if not self._has_independent_words:
            return None
        words = text.split(" ")
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        if lengths.max() >= _MAX_CACHED_WORD_LENGTH:
            return None
        counts = np.array([len(self._tokenize_word(" " + word)) for word in words])
        if counts.max() > max_word_token_count:
            return None
        word_starts = np.repeat(np.cumsum(lengths + 1) - lengths - 1, counts)
        return word_starts + (np.diff(word_starts, prepend=-1) == 0)

    def _tokenize_windows(self, text: str, token_count: int) -> list[int]:
        """Tokenizes growing prefixes of `text`, until the rest cannot change the first `token_count` ids."""
        for token in self._lstrip_tokens:  # it absorbs all the whitespace before it, however long
            if token in text:
                text = re.sub(f"(?<!{_WHITESPACE}){_WHITESPACE}++(?={re.escape(token)})", " ", text)
        window_length = (token_count + self._margin) * _CHARACTERS_PER_TOKEN
        while 2 * window_length < len(text):
            window: Any = encode_text(self.tokenizer, text[:window_length])
            ids = window.ids
            word_ids = window.word_ids
            if len(ids) > token_count and word_ids[-1] - word_ids[token_count - 1] > self._margin:
                return ids[:token_count]
            is_in_long_word = len(ids) > 2 * token_count + _PIECE_LENGTH_BOUND and not self._max_word_length
            if is_in_long_word and len(text) > _PIECE_LENGTH_BOUND * window_length:
                last_token_start = window.offsets[-1][0]
                if self._is_stable_prefix(ids[:token_count], text, last_token_start):
                    return ids[:token_count]
            elif window_length >= _MIN_WINDOW_TO_COLLAPSE and self._has_independent_words:
                text = self._collapse_runs(text, set(text[:window_length]))
            if isinstance(self.tokenizer.model, Unigram) and window_length < len(text):
                text = self._shorten_repeats(text, text[window_length], token_count)
            window_length *= 4
        return encode_text(self.tokenizer, text).ids[:token_count]

    def _is_stable_prefix(self, ids: list[int], text: str, end: int) -> bool:
        """Whether the tokens of `text` start with `ids`, although those end inside a very long word.

        Some token of the full text ends shortly before `end`, and truncating the text there does not change the
        earlier tokens. So it suffices that every truncation near `end` gives `ids`.
        """
        prefixes = (text[: end - offset] for offset in range(_PIECE_LENGTH_BOUND))
        return all(encode_text(self.tokenizer, prefix).ids[: len(ids)] == ids for prefix in prefixes)

    def _shorten_repeats(self, text: str, character: str, token_count: int) -> str:
        """Shortens long runs of `character`. Unigram's first pieces are periodic in the length of such a run."""
        min_length = (token_count + _PIECE_LENGTH_BOUND) * _PIECE_LENGTH_BOUND
        normalized = self._normalize_character(character)
        if len(normalized) != 1 or character * min_length not in text:
            return text
        piece_lengths = [
            length
            for length in range(1, _PIECE_LENGTH_BOUND)
            if self.tokenizer.token_to_id(normalized * length) is not None
        ]
        period = math.lcm(*piece_lengths)
        run_pattern = f"(?<!{re.escape(character)}){re.escape(character)}{{{min_length},}}"
        return re.sub(
            run_pattern, lambda run: character * (min_length + (len(run[0]) - min_length) % period), text
        )

    def _collapse_runs(self, text: str, characters: Iterable[str]) -> str:
        """Shortens the long runs of `characters` that add no token. The result has the same tokens."""
        classes: dict[_CharacterClass, str] = {"dropped": "", "space": "", "letter": "", "other": ""}
        for character in characters:
            classes[self._classify_character(character)] += re.escape(character)
        dropped = classes["dropped"]
        letters = classes["letter"]
        if blanks := dropped + classes["space"]:
            text = re.sub(f"(?<![{blanks}])[{blanks}]{{{4 * self._margin},}}+", self._collapse_blanks, text)
        # Past the maximum word length, more letters change nothing, unless an added token could be among them.
        token_edges = "".join(token[0] + token[-1] for token in self._added_tokens)
        if self._max_word_length and letters and "letter" not in map(self._classify_character, token_edges):
            letter = f"[{letters}][{dropped}]*+" if dropped else f"[{letters}]"
            # Normalization may compose several characters into one.
            letter_count = 4 * self._max_word_length + self._margin
            text = re.sub(
                f"(?<![{letters}])((?:{letter}){{{letter_count}}})[{letters}{dropped}]++", r"\1", text
            )
        return text

    def _collapse_blanks(self, run: re.Match[str]) -> str:
        """Keeps both ends of the run, and one of each distinct character."""
        blanks = run[0]
        return blanks[: self._margin] + "".join(sorted(set(blanks))) + blanks[-self._margin :]

    def _normalize_character(self, character: str) -> str:
        normalizer = self.tokenizer.normalizer
        return character if normalizer is None else normalizer.normalize_str(character)

    def _classify_character(self, character: str) -> _CharacterClass:
        doubled = 2 * self._normalize_character(character)
        if not doubled:
            return "dropped"
        words = [word for word, _ in self.tokenizer.pre_tokenizer.pre_tokenize_str(doubled)]
        if not words:
            return "space"
        return "letter" if words == [doubled] else "other"


def encode_text(tokenizer: Tokenizer, text: str) -> Encoding:
    if len(text) > MAX_TOKENIZED_CHARACTERS:
        detail = f"its first tokens depend on more than {MAX_TOKENIZED_CHARACTERS:,} characters, which is the limit"
        raise InvalidRowError(ErrorCause.TEXT_TOO_LONG, detail)
    try:
        return tokenizer.encode(text, add_special_tokens=False)
    except Exception as error:  # the library raises no narrower type, as when it has no unknown token
        detail = f"the tokenizer failed ({str(error)[:200]})"
        raise InvalidRowError(ErrorCause.UNDECODABLE_TEXT, detail) from error


def _list_steps(component: Any) -> list[Any]:
    """The steps of a normalizer or pre-tokenizer."""
    if isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence):
        return list(component)  # type: ignore[call-overload]
    return [] if component is None else [component]


def _is_word_local(step: Any) -> bool:
    if isinstance(step, pre_tokenizers.Metaspace):
        return step.prepend_scheme == "always"
    return isinstance(step, _WORD_LOCAL_STEPS)
