"""Splits rows into items that are scored as rows of their own: the elements of a list, or the chunks of a text.

An item passes through the preprocessor and the postprocessor like any other row, so its prediction has the bits that
it would have alone.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError, RowErrors


class SplitRows(NamedTuple):
    """The result of `RowSplitter.split_rows`.

    Attributes:
        columns: The items of all rows, concatenated.
        item_counts: The number of items of each row; 0 for a row in `errors`.
        errors: The error of each row that cannot be split, by its index.
        layout: Whatever `RowSplitter.build_lists` needs to know about the items.
    """

    columns: list[Any]
    item_counts: np.ndarray
    errors: Mapping[int, str]
    layout: Any


class RowSplitter(ABC):
    """Converts rows to items, and the items' predictions to a list for each row.

    Attributes:
        max_batch_rows: The maximum number of rows per thread in one call of `split_rows`.
    """

    max_batch_rows: ClassVar[int] = 64

    @abstractmethod
    def split_rows(self, columns: Sequence[Any]) -> SplitRows:
        """Splits Arrow arrays or Python lists. An invalid row is reported in the result, and never raises."""

    @abstractmethod
    def get_prediction_type(self, item_type: pa.DataType) -> pa.DataType:
        """The type of a row's prediction, if that of an item is `item_type`."""

    @abstractmethod
    def build_lists(self, split: SplitRows, predictions: pa.Array) -> pa.Array:
        """An array of the prediction type with a list for each row, from a prediction for each item."""

    def estimate_item_count(self) -> int:
        """An upper estimate of the number of items in one row. It limits Spark's batches."""
        return 16


@dataclass(frozen=True)
class ListSplitter(RowSplitter):
    """Gives a prediction for each element of a list, and null for a null element.

    Attributes:
        has_lists: Whether each column holds lists. The value of another column, such as a reranker's query, is
            repeated for each element.
    """

    has_lists: tuple[bool, ...]

    def split_rows(self, columns: Sequence[Any]) -> SplitRows:
        errors = RowErrors()
        items: list[tuple[Any, ...]] = []
        is_scored: list[bool] = []
        list_lengths = np.zeros(len(columns[0]), np.int64)
        item_counts = np.zeros_like(list_lengths)
        for row, cells in enumerate(zip(*map(_convert_to_python, columns), strict=True)):
            try:
                elements = self._zip_elements(cells)
            except InvalidRowError as error:
                errors[row] = str(error)
                continue
            is_present = [all(value is not None for value in element) for element in elements]
            items += itertools.compress(elements, is_present)
            is_scored += is_present
            list_lengths[row] = len(elements)
            item_counts[row] = sum(is_present)
        item_columns = [[item[index] for item in items] for index in range(len(columns))]
        return SplitRows(item_columns, item_counts, errors, (list_lengths, np.array(is_scored, bool)))

    def _zip_elements(self, cells: Sequence[Any]) -> list[tuple[Any, ...]]:
        if any(cell is None for cell in cells):
            raise InvalidRowError(ErrorCause.NULL)
        lists = list(itertools.compress(cells, self.has_lists))
        for cell in lists:
            if not isinstance(cell, list | np.ndarray):
                raise InvalidRowError(
                    ErrorCause.WRONG_LENGTH, f"expected a list, found {type(cell).__name__}"
                )
            if len(cell) != len(lists[0]):
                raise InvalidRowError(ErrorCause.WRONG_LENGTH, f"expected {len(lists[0])}, found {len(cell)}")
        sequences = [
            cell if is_list else [cell] * len(lists[0])
            for cell, is_list in zip(cells, self.has_lists, strict=True)
        ]
        return list(zip(*sequences, strict=True))

    def get_prediction_type(self, item_type: pa.DataType) -> pa.DataType:
        return pa.list_(item_type)

    def build_lists(self, split: SplitRows, predictions: pa.Array) -> pa.Array:
        list_lengths, is_scored = split.layout
        if not is_scored.all():
            predictions = arrow.scatter_values(predictions, is_scored)
        return arrow.build_list_array(list_lengths, predictions)


def is_list_column(column: Any) -> bool:
    """Whether an Arrow array, or a list of Python values, holds lists."""
    if isinstance(column, list):
        return any(isinstance(cell, list | np.ndarray) for cell in column)
    return arrow.is_list(arrow.get_value_type(column.type))


def _convert_to_python(column: Any) -> list[Any]:
    """The rows' values. Arrow's strings become bytes, so that one which is not UTF-8 fails only its own row."""
    if isinstance(column, list):
        return column
    if not arrow.is_list(column.type):
        return [None] * len(column) if pa.types.is_null(column.type) else _convert_to_bytes(column)
    elements = iter(_convert_to_python(arrow.get_list_elements(column)))
    lengths = arrow.get_list_lengths(column).tolist()
    return [
        None if is_null else list(itertools.islice(elements, length))
        for length, is_null in zip(lengths, arrow.get_null_mask(column), strict=True)
    ]


def _convert_to_bytes(column: pa.Array) -> list[bytes | None]:
    return [scalar.as_buffer().to_pybytes() if scalar.is_valid else None for scalar in column]
