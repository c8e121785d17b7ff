"""The errors of invalid rows, which become the `prediction_error` column."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import numpy as np


class ErrorCause(StrEnum):
    """The prefix of a row's error. Jobs count errors by these values, so they never change."""

    NULL = "null input"
    NULL_ELEMENT = "null element"
    WRONG_LENGTH = "wrong length"
    NOT_FINITE = "non-finite input"
    OUT_OF_RANGE = "value out of range"
    NOT_INTEGER = "not an integer"
    MALFORMED_VECTOR = "malformed vector"
    UNDECODABLE_IMAGE = "undecodable image"
    IMAGE_TOO_LARGE = "image too large"
    UNDECODABLE_TEXT = "undecodable text"
    TEXT_TOO_LONG = "text too long"
    UNCALIBRATED = "outside the calibrated range"
    NON_FINITE_OUTPUT = "non-finite output"
    MALFORMED_LINE = "malformed line"
    NOT_A_NUMBER = "not a number"
    UNREADABLE_FILE = "unreadable file"

    def format_error(self, detail: str = "") -> str:
        """Returns a row's error: the cause, then a colon and `detail` if there is one."""
        return f"{self}: {detail}" if detail else str(self)


def parse_cause(error: str) -> str:
    """The stable part of a `prediction_error`, which precedes the first colon."""
    return error.partition(":")[0]


class InvalidRowError(Exception):
    """Raised while one row is decoded. Its message is the row's error."""

    def __init__(self, cause: ErrorCause, detail: str = "") -> None:
        super().__init__(cause.format_error(detail))


class RowErrors(dict[int, str]):
    """Errors by row index. The methods keep a row's first error."""

    def flag_rows(self, rows: np.ndarray, cause: ErrorCause, detail: str = "") -> None:
        """Gives one error to the rows with these indices."""
        self.update(dict.fromkeys(rows.tolist(), cause.format_error(detail)) | self)

    def flag_elements(self, mask: np.ndarray, row_count: int, cause: ErrorCause, detail: str = "") -> None:
        """Flags the rows that have a true element in `mask`, which divides evenly into `row_count` rows."""
        if mask.any():
            self.flag_rows(np.flatnonzero(mask.reshape(row_count, -1).any(axis=1)), cause, detail)

    def flag_wrong_lengths(self, lengths: np.ndarray, expected: int, lists_per_row: int = 1) -> None:
        """Flags the rows that have a list whose length is not `expected`."""
        indices = np.flatnonzero(lengths != expected)
        for index, length in zip(indices.tolist(), lengths[indices].tolist(), strict=True):
            error = ErrorCause.WRONG_LENGTH.format_error(f"expected {expected}, found {length}")
            self.setdefault(index // lists_per_row, error)

    def merge_item_errors(self, item_errors: Mapping[int, str], item_counts: np.ndarray) -> None:
        """Gives each row the first error of its items.

        Args:
            item_errors: Errors by index into the concatenation of all rows' items (tokens, elements or segments).
            item_counts: The number of items of each row. With a boolean mask, the items are the selected rows.
        """
        if item_errors:
            items = sorted(item_errors)
            rows = np.searchsorted(np.cumsum(item_counts), items, side="right")
            for row, item in zip(rows.tolist(), items, strict=True):
                self.setdefault(row, item_errors[item])

    def merge_batch_errors(
        self,
        batch_errors: Mapping[int, str],
        row_count: int,
        segment_counts: Sequence[int] | np.ndarray | None,
    ) -> np.ndarray:
        """Adds the errors of a batch that holds the rows without errors.

        Args:
            batch_errors: Errors by index into the batch.
            row_count: The number of rows, including those with errors.
            segment_counts: The number of the batch's rows for each row without an error. None is one for each.

        Returns:
            For each row that had no error, whether it still has none.
        """
        was_valid = self.get_valid_mask(row_count)
        batch_row_counts = np.zeros(row_count, int)
        batch_row_counts[was_valid] = 1 if segment_counts is None else segment_counts
        self.merge_item_errors(batch_errors, batch_row_counts)
        return self.get_valid_mask(row_count)[was_valid]

    def get_valid_mask(self, row_count: int) -> np.ndarray:
        """A mask of the rows that have no error."""
        mask = np.ones(row_count, bool)
        mask[list(self)] = False
        return mask
