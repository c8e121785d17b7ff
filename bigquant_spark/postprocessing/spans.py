"""Maps the tokens of a batch's windows to spans of its texts. `Entities` and `Answer` share it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigquant_spark.postprocessing.base import OutputBatch
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.text.windows import TokenWindows


class Spans(NamedTuple):
    """Spans of texts. `starts` and `ends` count code points from the start of each span's own text."""

    texts: list[str]
    starts: np.ndarray
    ends: np.ndarray

    def build_fields(self) -> dict[str, pa.Array]:
        return {
            "text": arrow.build_string_array(dict(enumerate(self.texts)), len(self.texts)),
            "start": arrow.build_number_array(self.starts.astype(np.int32)),
            "end": arrow.build_number_array(self.ends.astype(np.int32)),
        }


class BatchWindows:
    """The windows of all the rows of `outputs`, in arrays that are concatenated over the rows.

    Attributes:
        window_offsets: The index in the batch of each window's first token, then the total.
        window_counts: The number of windows of each row.
        window_rows: The row of each window.
        token_indices: For each token of the batch, the index of its text token, or -1 if it is none.
        offsets: [text tokens, 2]: the start and end of each text token in its row's text.
        is_word_start: For each text token, whether it is the first of a word.
    """

    def __init__(self, outputs: OutputBatch) -> None:
        assert outputs.metadata is not None
        assert outputs.token_offsets is not None
        assert outputs.segment_counts is not None
        rows: Sequence[TokenWindows] = list(outputs.metadata)
        self._texts = [row.text for row in rows]
        self.window_offsets = outputs.token_offsets
        self.window_counts = outputs.segment_counts
        self.window_rows = np.repeat(np.arange(len(rows)), self.window_counts)
        self.offsets = np.concatenate([row.offsets for row in rows])

        text_token_counts = np.array([len(row.offsets) for row in rows])
        first_tokens = get_group_starts(text_token_counts)
        local_indices = np.concatenate([row.token_indices for row in rows])
        index_shifts = np.repeat(first_tokens[self.window_rows], np.diff(self.window_offsets))
        self.token_indices = np.where(local_indices < 0, -1, local_indices + index_shifts)

        self.is_word_start = find_changes(np.concatenate([row.word_ids for row in rows]))
        self.is_word_start[first_tokens[text_token_counts > 0]] = True

    def extract_spans(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Spans:
        """Returns the given spans without outer whitespace, which SentencePiece counts as part of a token."""
        bounds = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
        suffixes = [self._texts[row][start:end].lstrip() for row, start, end in bounds]
        texts = [suffix.rstrip() for suffix in suffixes]
        trimmed_starts = ends - np.fromiter(map(len, suffixes), int, len(suffixes))
        return Spans(texts, trimmed_starts, trimmed_starts + np.fromiter(map(len, texts), int, len(texts)))


def find_changes(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the first element, and of those that differ from the previous one."""
    is_changed = np.ones(len(values), bool)
    is_changed[1:] = values[1:] != values[:-1]
    return is_changed


def get_group_starts(sizes: np.ndarray) -> np.ndarray:
    """Returns the index of the first element of each of consecutive groups with these `sizes`."""
    return np.cumsum(sizes) - sizes


def get_group_ends(starts: np.ndarray, element_count: int) -> np.ndarray:
    """Returns the index of the last element of each of consecutive groups that begin at `starts`."""
    return np.append(starts, element_count)[1:] - 1


def find_group_maxima(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns the index of the first maximum of `values` in each of the non-empty groups that begin at `starts`."""
    sizes = np.diff(starts, append=len(values))
    maxima = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), sizes))
    return maxima[np.searchsorted(maxima, starts)]
