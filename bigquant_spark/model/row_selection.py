"""The rows of a batch that are scored, and the mapping of their results back to all rows."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.preprocessing import Column, Preprocessor, arrow
from bigquant_spark.preprocessing.deduplication import find_first_occurrences, take_rows
from bigquant_spark.preprocessing.rows import slice_columns


class RowSelection:
    """Selects every row of `columns`."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self.row_count = len(columns[0])

    def slice_rows(self, rows: range) -> list[Column]:
        """The selected rows in `rows`, in the form that `preprocess_columns` takes."""
        return slice_columns(self._columns, rows.start, rows.stop)

    def get_input_index(self, row: int) -> int:
        """The index in the columns of the selected row `row`."""
        return row

    def expand_values(self, values: Any) -> Any:
        """Maps a list, NumPy array or Arrow array with a value per selected row to one with a value per input row."""
        return values


class UniqueRowSelection(RowSelection):
    """Selects the first occurrence of each row. `first_occurrences` has its index for every input row."""

    def __init__(self, columns: Sequence[Column], first_occurrences: np.ndarray) -> None:
        super().__init__(columns)
        self._input_indices, self._selected_indices = np.unique(first_occurrences, return_inverse=True)
        self.row_count = len(self._input_indices)

    def slice_rows(self, rows: range) -> list[Column]:
        return [take_rows(column, self._input_indices[rows.start : rows.stop]) for column in self._columns]

    def get_input_index(self, row: int) -> int:
        return int(self._input_indices[row])

    def expand_values(self, values: Any) -> Any:
        if isinstance(values, list):  # copies, so that modifying one row's result leaves the others unchanged
            return [
                values[index] if self._input_indices[index] == row else copy.deepcopy(values[index])
                for row, index in enumerate(self._selected_indices)
            ]
        if isinstance(values, np.ndarray):
            return values[self._selected_indices]
        return values.take(arrow.build_number_array(self._selected_indices))


def select_rows(preprocessor: Preprocessor, columns: Sequence[Column]) -> RowSelection:
    """Selects the distinct rows if `preprocessor` allows that, and otherwise all rows."""
    if preprocessor.deduplicates_rows and len(columns[0]) > 1:
        first_occurrences = find_first_occurrences(columns)
        if first_occurrences is not None:
            return UniqueRowSelection(columns, first_occurrences)
    return RowSelection(columns)
