"""Truncates token sequences to a model's length limit, and adds the special tokens.

The tokenizers library can do both, but only on `Encoding` objects, which `PrefixTokenizer`'s word cache cannot
supply. Without the cache, tokenizing takes 4 to 8 times as long. That is 1% of MiniLM's time on one thread, but it
is serial, so the loss grows with the thread count.
"""

import itertools
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bigquant_spark.errors import ModelError
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError
from bigquant_spark.preprocessing.text.prefix_tokenizer import (
    MAX_TOKENIZED_CHARACTERS,
    PrefixTokenizer,
    encode_text,
)

# By the content of tokenizer.json, so that a model's variants share one tokenizer and its word cache.
_tokenizers: weakref.WeakValueDictionary[str, PrefixTokenizer] = weakref.WeakValueDictionary()


class EncodedText(NamedTuple):
    ids: list[int]
    text_lengths: tuple[int, ...]  # the number of tokens that remain of each text
    is_truncated: bool


class _Template(NamedTuple):
    """A post-processor's template. The special tokens come in groups: before, between and after the texts."""

    special_ids: list[list[int]]
    special_type_ids: list[list[int]]
    text_type_ids: list[int]


class TextEncoder:
    """Gives the ids of `Tokenizer.encode` with `longest_first` truncation, tokenizing only a prefix of each text.

    Attributes:
        tokenizer: Tokenizes without special tokens.
        capacity: The maximum number of tokens in a row, besides the special tokens.
    """

    def __init__(
        self, tokenizer_json: str, max_length: int, pair: bool, padded_length: int = 0, padding_id: int = 0
    ) -> None:
        self.tokenizer = _load_tokenizer(tokenizer_json)
        self._padded_length = padded_length
        self._padding_id = padding_id
        text_count = 2 if pair else 1
        self._tokenize_prefix = self.tokenizer.tokenize_prefix
        self._template = _infer_template(self.tokenizer.tokenizer, text_count)
        special_count = sum(map(len, self._template.special_ids))
        self.capacity = max_length - special_count
        if self.capacity < text_count:
            raise ModelError(
                f"max_length is {max_length}, but the tokenizer adds {special_count} special tokens, so it must "
                f"be at least {special_count + text_count}."
            )

    def encode_row(self, first_text: str, second_text: str | None = None) -> EncodedText:
        capacity = self.capacity
        first_ids = self._tokenize_prefix(first_text, capacity + 1)  # one more shows truncation
        if second_text is None:
            return self.add_special_tokens([first_ids[:capacity]], len(first_ids) > capacity)

        second_ids = self._tokenize_prefix(second_text, capacity + 1)
        is_truncated = len(first_ids) + len(second_ids) > capacity
        if is_truncated:
            is_first_longer = len(first_ids) > len(second_ids)
            # With an odd capacity, the extra token goes to the text that is longer in full.
            if capacity % 2 and len(first_ids) == len(second_ids) > capacity:
                is_first_longer = self._has_more_tokens(first_text, second_text)
            shorter_length = min(len(first_ids), len(second_ids), capacity // 2)
            first_length = capacity - shorter_length if is_first_longer else shorter_length
            first_ids = first_ids[:first_length]
            second_ids = second_ids[: capacity - first_length]
        return self.add_special_tokens([first_ids, second_ids], is_truncated)

    def add_special_tokens(self, texts: Sequence[list[int]], is_truncated: bool) -> EncodedText:
        """Completes a row from the ids of its one or two `texts`, and pads it."""
        special_ids = self._template.special_ids
        ids = special_ids[0].copy()
        for index, text_ids in enumerate(texts, 1):
            ids += text_ids
            ids += special_ids[index]
        if self._padded_length:
            ids += [self._padding_id] * (self._padded_length - len(ids))
        return EncodedText(ids, tuple(map(len, texts)), is_truncated)

    def find_text_end(self, encoding: EncodedText) -> int:
        """The index in `encoding.ids` that follows the last token of its last text."""
        return sum(map(len, self._template.special_ids[:-1])) + sum(encoding.text_lengths)

    def count_tokens(self, text: str, max_count: int) -> int:
        """The number of tokens in `text`, or `max_count` if there are more."""
        return len(self._tokenize_prefix(text, max_count))

    def tokenize_with_offsets(self, text: str, prefix: str) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Tokenizes `prefix + text`, without special tokens.

        Returns:
            The ids of all the tokens. Then, for only those tokens that end in `text`, their int32 [tokens, 2]
            offsets into it, and their word ids.
        """
        if len(prefix) + len(text) > MAX_TOKENIZED_CHARACTERS:
            detail = f"it has more than {MAX_TOKENIZED_CHARACTERS:,} characters, which is the limit without chunking"
            raise InvalidRowError(ErrorCause.TEXT_TOO_LONG, detail)
        encoding = encode_text(self.tokenizer.tokenizer, prefix + text)
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
        text_offsets = offsets.reshape(-1, 2) - len(prefix)
        prefix_count = np.count_nonzero(text_offsets[:, 1] <= 0) if prefix else 0
        word_ids = np.array(encoding.word_ids[prefix_count:], np.int32)
        return encoding.ids, text_offsets[prefix_count:].clip(min=0), word_ids

    def build_type_ids(self, encoding: EncodedText) -> list[int]:
        _, special_type_ids, text_type_ids = self._template
        type_ids = list(special_type_ids[0])
        for index, length in enumerate(encoding.text_lengths):
            type_ids += [text_type_ids[index]] * length + special_type_ids[index + 1]
        return type_ids + [0] * (len(encoding.ids) - len(type_ids))

    def _has_more_tokens(self, first_text: str, second_text: str) -> bool:
        """Tokenizes the text with fewer characters in full, and the other only up to that token count."""
        if first_text == second_text:
            return False
        if len(first_text) < len(second_text):
            first_count = len(self._tokenize_prefix(first_text, sys.maxsize))
            return first_count > len(self._tokenize_prefix(second_text, first_count))
        second_count = len(self._tokenize_prefix(second_text, sys.maxsize))
        return len(self._tokenize_prefix(first_text, second_count + 1)) > second_count


def _load_tokenizer(tokenizer_json: str) -> PrefixTokenizer:
    if cached := _tokenizers.get(tokenizer_json):
        return cached
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"The tokenizer cannot be read: {error}.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return _tokenizers.setdefault(tokenizer_json, PrefixTokenizer(tokenizer))


def _infer_template(tokenizer: Tokenizer, text_count: int) -> _Template:
    """Reads the template from an example's encoding, which works for every type of post-processor."""
    try:
        text_length = len(tokenizer.encode("a", add_special_tokens=False))
        example = tokenizer.encode("a", "a" if text_count == 2 else None)
    except Exception as error:
        raise ModelError(f"The tokenizer fails on the text 'a': {error}.") from error
    template = _Template([[]], [[]], [])
    index = 0
    while index < len(example):
        if example.special_tokens_mask[index]:
            template.special_ids[-1].append(example.ids[index])
            template.special_type_ids[-1].append(example.type_ids[index])
            index += 1
        else:
            template.special_ids.append([])
            template.special_type_ids.append([])
            template.text_type_ids.append(example.type_ids[index])
            index += text_length
    sequence_ids = [sequence_id for sequence_id in example.sequence_ids if sequence_id is not None]
    if len(template.text_type_ids) != text_count or sequence_ids != sorted(sequence_ids):
        raise ModelError("The tokenizer's post-processor must hold each text once, in order.")
    return template
