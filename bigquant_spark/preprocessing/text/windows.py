"""Splits a text into overlapping windows of tokens, for the tasks whose results are spans of that text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError
from bigquant_spark.preprocessing.splitting import RowSplitter
from bigquant_spark.preprocessing.text.base import TextPreprocessor, build_token_batch, map_text_rows
from bigquant_spark.preprocessing.text.preprocessor import Tokenization, require_tokenization

if TYPE_CHECKING:
    from bigquant_spark.preprocessing.text.encoder import EncodedText

_DEFAULT_OVERLAP_DIVISOR = 4


class TokenWindows(NamedTuple):
    """The metadata of one row.

    Attributes:
        text: The text that was split.
        offsets: int32 [tokens, 2]: the start and end of each of its tokens, in code points.
        word_ids: int32 [tokens]: the index of each token's word, as the tokenizer defines words.
        token_indices: For each token of the row's windows, concatenated as in the batch, its index in `offsets`.
            It is -1 for a special token, and for a token of the prefix or of the first text of a pair.
    """

    text: str
    offsets: np.ndarray
    word_ids: np.ndarray
    token_indices: np.ndarray


@dataclass(frozen=True, init=False)
class WindowTokenization(TextPreprocessor):
    """Gives a segment for each window of a row's last text, and `TokenWindows` as the row's metadata.

    The prefix, and the first text of a pair, are repeated in each window. The latter is truncated to half a window
    if the pair does not fit in one.

    Attributes:
        tokenization: The model's preprocessor.
        overlap: The number of tokens that consecutive windows share. None is a quarter of a window.
    """

    tokenization: Tokenization
    overlap: int | None

    def __init__(self, tokenization: Preprocessor, overlap: int | None = None) -> None:
        object.__setattr__(self, "tokenization", require_tokenization(tokenization, "This postprocessor"))
        object.__setattr__(self, "overlap", overlap)
        max_length = self.tokenization.max_length
        if overlap is not None and (type(overlap) is not int or not 0 <= overlap < max_length):
            raise InputError(
                f"overlap must be an integer from 0 to below max_length={max_length}, not {overlap!r}."
            )

    @property
    def column_count(self) -> int:
        return self.tokenization.column_count

    @property
    def splitter(self) -> RowSplitter | None:
        return self.tokenization.splitter

    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        rows, errors = map_text_rows(self._encode_windows, columns)
        windows = [window for row_windows, _ in rows for window in row_windows]
        return PreprocessedBatch(
            build_token_batch(graph, self.tokenization.encoder, windows),
            errors,
            metadata=[metadata for _, metadata in rows],
            is_truncated=[row_windows[0].is_truncated for row_windows, _ in rows],
            segment_counts=[len(row_windows) for row_windows, _ in rows],
        )

    def _encode_windows(self, *texts: str) -> tuple[list[EncodedText], TokenWindows]:
        encoder = self.tokenization.encoder
        prefix = self.tokenization.prefix
        is_pair = len(texts) == 2
        ids, offsets, word_ids = encoder.tokenize_with_offsets(texts[-1], "" if is_pair else prefix)
        is_truncated = False
        if is_pair:
            leading_ids = encoder.tokenizer.tokenize_prefix(prefix + texts[0], encoder.capacity + 1)
            max_leading_count = max(encoder.capacity // 2, encoder.capacity - len(ids))
            is_truncated = len(leading_ids) > max_leading_count
            leading_ids = leading_ids[:max_leading_count]
        else:
            prefix_count = len(ids) - len(offsets)
            leading_ids, ids = ids[:prefix_count], ids[prefix_count:]
        window_size = encoder.capacity - len(leading_ids)
        if window_size < 1:
            raise InvalidRowError(ErrorCause.TEXT_TOO_LONG, "the prefix fills max_length")

        windows = []
        token_indices = []
        for start in self._find_window_starts(len(ids), window_size):
            window_ids = ids[start : start + window_size]
            parts = (leading_ids, window_ids) if is_pair else (leading_ids + window_ids,)
            window = encoder.add_special_tokens(parts, is_truncated)
            end = encoder.find_text_end(window)
            indices = np.full(len(window.ids), -1, np.int32)
            indices[end - len(window_ids) : end] = np.arange(start, start + len(window_ids))
            windows.append(window)
            token_indices.append(indices)
        return windows, TokenWindows(texts[-1], offsets, word_ids, np.concatenate(token_indices))

    def _find_window_starts(self, token_count: int, window_size: int) -> range:
        overlap = window_size // _DEFAULT_OVERLAP_DIVISOR if self.overlap is None else self.overlap
        if overlap >= window_size:  # a long first text of a pair leaves a small window
            overlap = window_size // 2
        return range(0, max(token_count - overlap, 1), window_size - overlap)
