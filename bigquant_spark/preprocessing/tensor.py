"""The default preprocessor, for a model that takes numbers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import (
    Column,
    PreprocessedBatch,
    Preprocessor,
    build_arrow_columns,
    describe_fields,
)
from bigquant_spark.preprocessing.casts import cast_arrow, cast_numpy
from bigquant_spark.preprocessing.column_groups import group_columns
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors
from bigquant_spark.preprocessing.vectors import is_vector, read_vectors
from bigquant_spark.runtime import Batch

NUMERIC_KINDS = "biuf"
# With a stride that is a power of two, the columns would conflict in the cache as they are transposed.
_STRIDE_PADDING = 16


@dataclass(frozen=True)
class TensorPreprocessor(Preprocessor):
    """Takes the columns of each graph input, in order: one column, several to concatenate, or a struct of those."""

    max_batch_rows: ClassVar[int] = 1 << 16
    sample_size: ClassVar[int] = 4096
    has_cheap_rows: ClassVar[bool] = True
    is_bypassed_by_arrays: ClassVar[bool] = True

    def check_columns(self, graph: Graph, fields: Sequence[pa.Field]) -> None:
        groups = group_columns(graph, [pa.nulls(1, field.type) for field in fields], RowErrors())
        if groups is not None and all(
            _can_read_input(input_type, [self._get_number_type(name, column.type) for column in group])
            for (name, input_type), group in zip(graph.inputs.items(), groups, strict=True)
        ):
            return
        expected = ", ".join(f"{name!r} ({input_type})" for name, input_type in graph.inputs.items())
        hint = "a column for each input, in that order, or a numeric column for each of its values"
        if len(graph.inputs) == 1:
            hint = "one array or vector column, or a numeric column for each value"
        raise InputError(f"The model takes {expected}, but was given {describe_fields(fields)}. Pass {hint}.")

    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        errors = RowErrors()
        arrays: dict[str, np.ndarray] = {}
        token_counts = None
        groups = group_columns(graph, columns, errors) or []
        for (name, input_type), source_columns in zip(graph.inputs.items(), groups, strict=True):
            group = self._convert_to_numbers(name, source_columns)
            if input_type.is_ragged:
                arrays[name], counts = _read_tokens(group[0], input_type, graph.max_tokens, errors)
                if token_counts is None:
                    token_counts = counts
                mismatches = np.flatnonzero(counts != token_counts)
                errors.flag_rows(mismatches, ErrorCause.WRONG_LENGTH, "the inputs' token counts differ")
            else:
                arrays[name] = self._read_input(name, input_type, group, errors)
        if errors:
            is_valid = is_valid_token = errors.get_valid_mask(len(columns[0]))
            if token_counts is not None:
                is_valid_token = np.repeat(is_valid, token_counts)
                token_counts = token_counts[is_valid]
            for name, input_type in graph.inputs.items():
                arrays[name] = arrays[name][is_valid_token if input_type.is_ragged else is_valid]
        token_offsets = None if token_counts is None else np.append(0, np.cumsum(token_counts))
        return PreprocessedBatch(Batch(arrays, token_offsets), errors)

    def _get_number_type(self, name: str, data_type: pa.DataType) -> pa.DataType:
        """The type that `_convert_to_numbers` gives to a column of the input `name`."""
        return data_type

    def _convert_to_numbers(self, name: str, columns: Sequence[Column]) -> Sequence[Column]:
        return columns

    def _read_input(
        self, name: str, input_type: TensorType, columns: Sequence[Column], errors: RowErrors
    ) -> np.ndarray:
        """Returns the rows of an input without a token axis. The values of a flagged row are undefined."""
        if len(columns) == 1:
            return _read_column(columns[0], input_type.shape, np.dtype(input_type.dtype), errors)
        return _concatenate_columns(columns, input_type, errors)

    def build_columns(self, rows: Sequence[Any]) -> list[Column]:
        try:
            array = np.asarray(rows)
            if array.dtype.kind in NUMERIC_KINDS:
                return [array]
        except ValueError:
            pass  # rows of unequal length, which Arrow can hold and `preprocess_columns` reports one by one
        return build_arrow_columns([(row.tolist() if isinstance(row, np.ndarray) else row,) for row in rows])

    def convert_array(self, values: Any) -> list[Column] | None:
        """Returns the columns of an array or a Series, or None to leave `values` to the general conversion."""
        return None

    def get_default_columns(self, graph: Graph) -> list[str]:
        return list(graph.inputs)

    def takes_numbers(self, input_name: str) -> bool:
        return True


TENSOR_PREPROCESSOR = TensorPreprocessor()


def _get_list_depth(data_type: pa.DataType) -> int | None:
    """The number of list levels around the numbers, or None if the elements are not numbers."""
    data_type = arrow.get_value_type(data_type)
    if is_vector(data_type):
        return 1
    if arrow.is_list(data_type):
        element_depth = None if is_vector(data_type.value_type) else _get_list_depth(data_type.value_type)
        return None if element_depth is None else element_depth + 1
    return 0 if arrow.is_number(data_type) or pa.types.is_null(data_type) else None


def _find_list_lengths(shape: tuple[int, ...], depth: int) -> tuple[int, ...] | None:
    """The lengths of `depth` nested lists that hold one item: its shape as it is, squeezed, or flattened."""
    squeezed = tuple(length for length in shape if length != 1)
    for lengths in shape, squeezed, (math.prod(shape),):
        if len(lengths) == depth:
            return lengths
    return None


def _can_read_input(input_type: TensorType, data_types: list[pa.DataType]) -> bool:
    depths = [depth for depth in map(_get_list_depth, data_types) if depth is not None]
    if not data_types or len(depths) < len(data_types):
        return False
    if len(data_types) == 1:
        return _can_read_column(input_type, data_types[0], depths[0])
    if input_type.is_ragged:
        return False
    if sum(depths) == 0:
        return len(data_types) == input_type.item_size
    # With two array columns, the width of each would be ambiguous.
    return sum(depths) == 1 and len(data_types) <= input_type.item_size


def _can_read_column(input_type: TensorType, data_type: pa.DataType, depth: int) -> bool:
    if pa.types.is_null(data_type):
        return True
    if input_type.is_ragged:
        if not arrow.is_list(arrow.get_value_type(data_type)):
            return False
        depth -= 1  # the outermost list is the token axis
    return _find_list_lengths(input_type.item_shape, depth) is not None


def _read_column(column: Column, shape: tuple[int, ...], dtype: np.dtype, errors: RowErrors) -> np.ndarray:
    """Returns [rows, *shape]. The values of a flagged row are undefined."""
    row_count = len(column)
    if isinstance(column, np.ndarray):
        if column.shape[1:] != shape and column.shape[1:] != _find_list_lengths(shape, column.ndim - 1):
            raise InputError(
                f"The model takes rows of shape {shape}, not {column.shape[1:]}. "
                "An array's first axis counts the rows."
            )
        return cast_numpy(column, dtype, errors).reshape(row_count, *shape)
    _flag_nulls(column, errors, ErrorCause.NULL)
    if column.null_count == row_count:
        return np.zeros((row_count, *shape), dtype)
    if pa.types.is_struct(column.type):
        return read_vectors(column, math.prod(shape), dtype, errors).reshape(row_count, *shape)
    lengths = _find_list_lengths(shape, _get_list_depth(column.type) or 0) or ()
    return _read_lists(column, lengths, row_count, dtype, errors).reshape(row_count, *shape)


def _read_lists(
    array: pa.Array, expected_lengths: tuple[int, ...], row_count: int, dtype: np.dtype, errors: RowErrors
) -> np.ndarray:
    """Returns [row_count, size] from numbers or nested lists, of which each row has equally many."""
    if not expected_lengths:
        return cast_arrow(array, row_count, dtype, errors)
    expected_length = expected_lengths[0]
    inner_lengths = expected_lengths[1:]
    lengths = arrow.get_list_lengths(array)
    if not (lengths != expected_length).any():
        return _read_lists(arrow.get_list_elements(array), inner_lengths, row_count, dtype, errors)

    lists_per_row = len(array) // row_count
    errors.flag_elements(arrow.get_null_mask(array), row_count, ErrorCause.NULL_ELEMENT)
    errors.flag_wrong_lengths(lengths, expected_length, lists_per_row)
    is_valid = errors.get_valid_mask(row_count)
    matrix = np.zeros((row_count, lists_per_row * math.prod(expected_lengths)), dtype)
    if is_valid.any():
        is_valid_list = np.repeat(is_valid, lists_per_row)
        if lengths[~is_valid_list].any():
            array = array.filter(arrow.build_number_array(is_valid_list))
        inner_errors = RowErrors()
        elements = arrow.get_list_elements(array)
        matrix[is_valid] = _read_lists(elements, inner_lengths, int(is_valid.sum()), dtype, inner_errors)
        errors.merge_item_errors(inner_errors, is_valid)
    return matrix


def _concatenate_columns(columns: Sequence[Column], input_type: TensorType, errors: RowErrors) -> np.ndarray:
    row_count = len(columns[0])
    dtype = np.dtype(input_type.dtype)
    by_feature = np.empty((input_type.item_size, row_count + _STRIDE_PADDING), dtype)[:, :row_count]
    scalars_by_dtype: defaultdict[np.dtype, dict[int, np.ndarray]] = defaultdict(dict)
    offset = 0
    for column in columns:
        width = 1
        if isinstance(column, np.ndarray) and column.ndim == 1:
            scalars_by_dtype[column.dtype][offset] = column
        elif isinstance(column, pa.NumericArray):
            _flag_nulls(column, errors, ErrorCause.NULL)
            values = arrow.view_numbers(column)
            scalars_by_dtype[values.dtype][offset] = values
        else:
            if isinstance(column, np.ndarray) or _get_list_depth(column.type):
                width = input_type.item_size - len(columns) + 1
            by_feature[offset : offset + width] = _read_column(column, (width,), dtype, errors).T
        offset += width
    for group in scalars_by_dtype.values():  # one cast for each dtype, since tables have hundreds of columns
        by_feature[list(group)] = cast_numpy(np.array(list(group.values())).T, dtype, errors).T
    return by_feature.T.reshape(row_count, *input_type.shape)


def _flag_nulls(array: pa.Array, errors: RowErrors, cause: ErrorCause) -> None:
    if array.null_count:
        errors.flag_rows(np.flatnonzero(arrow.get_null_mask(array)), cause)


def _read_tokens(
    column: Column, input_type: TensorType, max_tokens: int, errors: RowErrors
) -> tuple[np.ndarray, np.ndarray]:
    """Returns [tokens, ...], and the number of tokens in each row."""
    if isinstance(column, np.ndarray):
        token_counts = np.full(len(column), column.shape[1])
        tokens = np.concatenate(column)
    else:
        _flag_nulls(column, errors, ErrorCause.NULL)
        if pa.types.is_null(column.type):
            token_counts = np.zeros(len(column), int)
            tokens = column[:0]
        else:
            token_counts = arrow.get_list_lengths(column)
            tokens = arrow.get_list_elements(column)
    invalid_rows = np.flatnonzero((token_counts < 1) | (token_counts > max_tokens))
    errors.flag_rows(invalid_rows, ErrorCause.WRONG_LENGTH, f"expected 1 to {max_tokens} tokens")
    token_errors = RowErrors()
    if isinstance(tokens, pa.Array):
        _flag_nulls(tokens, token_errors, ErrorCause.NULL_ELEMENT)
    values = _read_column(tokens, input_type.item_shape, np.dtype(input_type.dtype), token_errors)
    errors.merge_item_errors(token_errors, token_counts)
    return values, token_counts
