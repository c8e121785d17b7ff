"""Splits a long text into chunks that each fit the model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError
from bigquant_spark.preprocessing.splitting import RowSplitter, SplitRows
from bigquant_spark.preprocessing.text import boundaries
from bigquant_spark.preprocessing.text.base import map_text_rows

if TYPE_CHECKING:
    from bigquant_spark.preprocessing.text.encoder import TextEncoder
    from bigquant_spark.preprocessing.text.preprocessor import Tokenization

ESTIMATED_DOCUMENT_BYTES = 64 << 10
_BYTES_PER_TOKEN = 4
# The characters to tokenize for each token of a chunk: at first, and at most. Only long runs that give no tokens,
# such as whitespace, reach the maximum.
_INITIAL_CHARACTERS_PER_TOKEN = 6
_MAX_CHARACTERS_PER_TOKEN = 128
_MAX_CHUNK_CHARACTERS = 1_000_000
_MIN_CACHED_WORDS_PER_CHUNK = 8  # with longer words, estimated offsets would leave much of a chunk unused
_TOKEN_MARGIN = (
    16  # a word that is cut off has other tokens than the entire word, so the last ones are ignored
)
_LENGTH_MARGIN = 1.25  # over the previous chunk's length, so that tokenizing once usually suffices


@dataclass(frozen=True, kw_only=True)
class Chunking:
    """Scores each text as chunks that cover all of it. The prediction is a list of `start`, `end` and `prediction`.

    A chunk ends at a word boundary, unless one word exceeds a chunk. Its prediction equals that of `text[start:end]`
    scored alone. Of a pair, the second text is split.

    Attributes:
        overlap: The maximum number of tokens that consecutive chunks share. They share only entire words.
        max_tokens: The maximum number of tokens in a chunk, including the prefix and the special tokens. It
            defaults to the model's `max_length`.
    """

    overlap: int = 0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        self._require_integer("overlap", 0)
        if self.max_tokens is not None:
            self._require_integer("max_tokens", 1)

    def _require_integer(self, name: str, minimum: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
            raise InputError(f"Chunking's {name} must be an integer of at least {minimum}, not {value!r}.")
        object.__setattr__(self, name, int(value))


@dataclass(frozen=True)
class TextChunker(RowSplitter):
    """Splits the last text of each row as `chunking` specifies.

    Attributes:
        tokenization: The preprocessor that will tokenize the chunks.
        chunking: The user's settings.
        hypotheses: The texts that each chunk will be paired with, as the first text of the pair.
    """

    tokenization: Tokenization
    chunking: Chunking
    hypotheses: tuple[str, ...] = ()

    @property
    def _max_tokens(self) -> int:
        return self.chunking.max_tokens or self.tokenization.max_length

    @property
    def _capacity(self) -> int:
        """The number of tokens in a chunk besides the special tokens."""
        return self.tokenization.encoder.capacity - (self.tokenization.max_length - self._max_tokens)

    def check_capacity(self) -> None:
        """Raises InputError unless a chunk has more tokens of text than the overlap."""
        prefix_count = self.tokenization.encoder.count_tokens(self.tokenization.prefix, self._max_tokens)
        text_count = max(0, self._capacity - prefix_count)
        if text_count <= self.chunking.overlap:
            raise InputError(
                f"A chunk of {self._max_tokens} tokens has {text_count} left after the prefix and the special "
                f"tokens, which must exceed overlap={self.chunking.overlap}. Lower overlap, or raise max_tokens."
            )

    def split_rows(self, columns: Sequence[Column]) -> SplitRows:
        rows, errors = map_text_rows(self._split_row, columns)
        item_counts = np.zeros(len(columns[0]), np.int64)
        item_counts[errors.get_valid_mask(len(item_counts))] = [len(spans) for _, spans in rows]
        item_columns = [[texts[-1][start:end] for texts, spans in rows for start, end in spans]]
        if len(columns) == 2:
            item_columns.insert(0, [texts[0] for texts, spans in rows for _ in spans])
        all_spans = np.array([span for _, spans in rows for span in spans], np.int32).reshape(-1, 2)
        return SplitRows(item_columns, item_counts, errors, all_spans)

    def _split_row(self, *texts: str) -> tuple[tuple[str, ...], list[tuple[int, int]]]:
        encoder = self.tokenization.encoder
        prefix = self.tokenization.prefix
        other_texts = self.hypotheses
        if len(texts) == 2:
            other_texts, prefix = (prefix + texts[0],), ""
        # Truncation shortens the longer text of a pair, so a chunk of half the capacity is never truncated.
        max_reserved_count = (self._capacity + 1) // 2
        reserved_count = max(
            (encoder.count_tokens(text, max_reserved_count) for text in other_texts), default=0
        )
        capacity = self._capacity - reserved_count
        if capacity < 1:
            raise InvalidRowError(ErrorCause.TEXT_TOO_LONG, "the other text of the pair fills max_tokens")
        overlap = self.chunking.overlap if self.chunking.overlap < capacity else capacity // 2
        return texts, list(_SpanFinder(encoder, texts[-1], prefix, capacity).iterate_spans(overlap))

    def get_prediction_type(self, item_type: pa.DataType) -> pa.DataType:
        return pa.list_(pa.struct([("start", pa.int32()), ("end", pa.int32()), ("prediction", item_type)]))

    def build_lists(self, split: SplitRows, predictions: pa.Array) -> pa.Array:
        starts, ends = map(arrow.build_number_array, split.layout.T)
        chunks = arrow.build_struct_array({"start": starts, "end": ends, "prediction": predictions})
        return arrow.build_list_array(split.item_counts, chunks)

    def estimate_item_count(self) -> int:
        step = max(1, self._max_tokens - self.chunking.overlap)
        return max(1, ESTIMATED_DOCUMENT_BYTES // (_BYTES_PER_TOKEN * step))


@dataclass(frozen=True)
class _SpanFinder:
    """Finds the chunks of one text, so that `prefix` and each chunk have at most `capacity` tokens.

    A token depends on its neighbors, so a chunk can have other tokens alone than it has inside the text. Each chunk
    is therefore tokenized from its own start, and its tokens are counted again once its end is chosen.
    """

    encoder: TextEncoder
    text: str
    prefix: str
    capacity: int

    def iterate_spans(self, overlap: int) -> Iterator[tuple[int, int]]:
        start = previous_end = 0
        expected_length = (self.capacity + 1) * _INITIAL_CHARACTERS_PER_TOKEN
        while not self._is_last_chunk(start, expected_length):
            limit, token_starts = self._find_limit(start, expected_length)
            expected_length = int(_LENGTH_MARGIN * (limit - start)) + _INITIAL_CHARACTERS_PER_TOKEN
            end = self._find_word_end(start, previous_end, limit)
            if end is None and start < previous_end:  # the next word does not fit after the overlap
                start = previous_end
                continue
            previous_end = end or self._cut_word(start, limit)
            yield start, previous_end
            if previous_end == len(self.text):
                return
            shared_starts = token_starts[token_starts < previous_end][-overlap:]
            if overlap and len(shared_starts):
                start = boundaries.find_first_word_start(
                    self.text, max(start + 1, int(shared_starts[0])), previous_end
                )
            else:
                start = previous_end
        yield start, len(self.text)

    def _is_last_chunk(self, start: int, expected_length: int) -> bool:
        """A fast path, which needs no offsets."""
        remaining_count = len(self.text) - start
        is_short = remaining_count <= expected_length
        return not remaining_count or (is_short and self._is_within_capacity(start, len(self.text)))

    def _is_within_capacity(self, start: int, end: int) -> bool:
        return (
            self.encoder.count_tokens(self.prefix + self.text[start:end], self.capacity + 1) <= self.capacity
        )

    def _find_limit(self, start: int, length: int) -> tuple[int, np.ndarray]:
        """Returns the start of the first token that exceeds the capacity, and the starts of the tokens before it.

        It tokenizes `length` characters, and more if those have too few tokens.
        """
        max_length = min((self.capacity + 1) * _MAX_CHARACTERS_PER_TOKEN, _MAX_CHUNK_CHARACTERS)
        while True:
            end = min(start + length, start + max_length, len(self.text))
            token_starts, text_capacity = self._locate_tokens(start, end)
            is_longest = end in (start + max_length, len(self.text))
            if len(token_starts) > text_capacity + (0 if is_longest else _TOKEN_MARGIN):
                return int(token_starts[text_capacity]), token_starts[:text_capacity]
            if is_longest:
                return end, token_starts
            length *= 2

    def _locate_tokens(self, start: int, end: int) -> tuple[np.ndarray, int]:
        """Returns the starts of the tokens from `start` to `end`, and the capacity that the prefix leaves."""
        window = self.text[start:end]
        text_capacity = self.capacity - self.encoder.count_tokens(self.prefix, self.capacity)
        starts = self.encoder.tokenizer.estimate_token_starts(
            window, text_capacity // _MIN_CACHED_WORDS_PER_CHUNK
        )
        if starts is not None:
            return start + starts, text_capacity
        ids, offsets, _ = self.encoder.tokenize_with_offsets(window, self.prefix)
        return start + offsets[:, 0], max(0, self.capacity - (len(ids) - len(offsets)))

    def _find_word_end(self, start: int, previous_end: int, limit: int) -> int | None:
        """The end of the chunk: the last word boundary after `previous_end` at which it is within the capacity."""
        for attempt in itertools.count():
            end = boundaries.find_last_word_boundary(self.text, previous_end, limit)
            if end is None or self._is_within_capacity(start, end):
                break
            limit = end - 2**attempt
        return end

    def _cut_word(self, start: int, limit: int) -> int:
        """The end of a chunk that is part of one word. It has at least one code point."""
        for attempt in itertools.count():
            end = boundaries.find_last_character_boundary(self.text, start, max(limit, start + 1))
            if end == start + 1 or self._is_within_capacity(start, end):
                break
            limit = end - 2**attempt
        return end
