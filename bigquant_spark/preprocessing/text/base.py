"""What all preprocessors of text share: reading the columns, and building the graph's inputs."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column, Preprocessor, describe_fields
from bigquant_spark.preprocessing.lazy_arrow import is_instance, pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError, RowErrors
from bigquant_spark.runtime import Batch

if TYPE_CHECKING:
    from bigquant_spark.preprocessing.text.encoder import EncodedText, TextEncoder


class TextPreprocessor(Preprocessor):
    """Takes `column_count` columns of texts, or of lists of texts."""

    can_truncate: ClassVar[bool] = True
    deduplicates_rows: ClassVar[bool] = True
    accepts_lists: ClassVar[bool] = True

    @property
    @abstractmethod
    def column_count(self) -> int: ...

    def check_columns(self, graph: Graph, fields: Sequence[pa.Field]) -> None:
        if len(fields) == self.column_count and all(_is_text_column(column.type) for column in fields):
            return
        takes_pairs = self.column_count == 2
        expected = "two text columns, such as a query and a passage" if takes_pairs else "one text column"
        hint = self._suggest_option(graph, len(fields))
        raise InputError(f"The model takes {expected}, but was given {describe_fields(fields)}.{hint}")

    def _suggest_option(self, graph: Graph, column_count: int) -> str:
        """A sentence that names the import option with which the model takes `column_count` columns."""
        return ""

    def build_columns(self, rows: Sequence[Any]) -> list[Column]:
        # A list is a pair if the model takes pairs, and otherwise a row of a list column.
        tuple_types = (tuple, list) if self.column_count == 2 else (tuple,)
        widths = {len(row) for row in rows if isinstance(row, tuple_types)}
        if len(widths) > 1:
            raise InputError(f"The rows hold different numbers of texts: {sorted(widths)}.")
        if not widths:
            return [list(rows)] if rows else [[]] * self.column_count
        padding = (None,) * (widths.pop() - 1)
        padded_rows = [row if isinstance(row, tuple_types) else (row, *padding) for row in rows]
        return [list(column) for column in zip(*padded_rows, strict=True)]

    def reads_tokens(self, graph: Graph) -> bool:
        return True


def map_text_rows[T](function: Callable[..., T], columns: Sequence[Column]) -> tuple[list[T], RowErrors]:
    """Calls `function` with each row's texts. Returns the valid rows' results, and the other rows' errors."""
    results = []
    errors = RowErrors()
    for row, cells in enumerate(zip(*columns, strict=True)):
        try:
            results.append(function(*map(_read_text, cells)))
        except InvalidRowError as error:
            errors[row] = str(error)
    return results, errors


def build_token_batch(graph: Graph, encoder: TextEncoder, encodings: Sequence[EncodedText]) -> Batch:
    """The graph's inputs, with a row for each of `encodings`."""
    token_offsets = np.cumsum([0, *(len(encoding.ids) for encoding in encodings)])
    ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
    arrays = {"input_ids": np.fromiter(ids, np.int32, token_offsets[-1])}
    if "token_type_ids" in graph.inputs:
        type_ids = itertools.chain.from_iterable(map(encoder.build_type_ids, encodings))
        arrays["token_type_ids"] = np.fromiter(type_ids, np.int32, token_offsets[-1])
    return Batch(arrays, token_offsets)


def _read_text(cell: Any) -> str:
    try:
        if isinstance(cell, str):
            if not cell.isascii():
                cell.encode()  # raises for a lone surrogate
            return cell
        if is_instance(cell, "pyarrow", "Scalar"):
            cell = cell.as_py()
        if isinstance(cell, bytes | bytearray | memoryview):
            cell = str(cell, "utf-8")
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise InvalidRowError(ErrorCause.UNDECODABLE_TEXT, f"not UTF-8 at position {error.start}") from error
    if isinstance(cell, str):
        return cell
    # pandas marks a missing text with NaN or NA.
    if cell is None or (isinstance(cell, float) and np.isnan(cell)) or is_instance(cell, "pandas", "NAType"):
        raise InvalidRowError(ErrorCause.NULL)
    raise InvalidRowError(ErrorCause.UNDECODABLE_TEXT, f"expected a string, found {type(cell).__name__}")


def _is_text_column(data_type: pa.DataType) -> bool:
    data_type = arrow.get_value_type(data_type)
    if arrow.is_list(data_type):
        data_type = arrow.get_value_type(data_type.value_type)
    string_types = pa.string(), pa.large_string(), pa.string_view()
    binary_types = pa.binary(), pa.large_binary(), pa.binary_view()
    return data_type in (*string_types, *binary_types, pa.null())
