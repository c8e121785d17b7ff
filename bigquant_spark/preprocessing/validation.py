"""Calls a preprocessor, and holds a user-defined one to the guarantees that the built-in ones give."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.casts import cast_numpy
from bigquant_spark.preprocessing.registry import is_builtin
from bigquant_spark.preprocessing.row_errors import RowErrors
from bigquant_spark.preprocessing.tensor import NUMERIC_KINDS
from bigquant_spark.runtime import Batch

_PER_ROW_FIELDS = ("metadata", "is_truncated", "segment_counts")


def run_preprocessor(
    preprocessor: Preprocessor, graph: Graph, columns: Sequence[Column], threads: int
) -> PreprocessedBatch:
    """`preprocess_columns`, with a batch that matches `graph` and has only finite, exactly representable values.

    Raises:
        ModelError: A user-defined preprocessor's result is malformed.
    """
    result = preprocessor.preprocess_columns(graph, columns, threads)
    if is_builtin(preprocessor):
        result.batch.validate(graph)
        return result
    method_name = f"{type(preprocessor).__name__}.preprocess_columns"
    _check_types(method_name, result)
    result.batch.validate(graph)
    _check_row_counts(method_name, result, len(columns[0]))
    return _cast_inputs(graph, result, len(columns[0]))


def _check_types(method_name: str, result: Any) -> None:
    def require_type(description: str, value: object, expected: type) -> None:
        if not isinstance(value, expected):
            raise ModelError(
                f"{method_name} must return {expected.__name__} as {description}, not {type(value).__name__}."
            )

    require_type("its result", result, PreprocessedBatch)
    require_type("batch", result.batch, Batch)
    require_type("errors", result.errors, Mapping)
    for row, error in result.errors.items():
        require_type(f"errors[{row!r}]", error, str)
    for name, array in result.batch.arrays.items():
        require_type(f"input {name!r}", array, np.ndarray)
        if array.dtype.kind not in NUMERIC_KINDS:
            raise ModelError(f"{method_name} must return numbers as input {name!r}, not {array.dtype}.")


def _check_row_counts(method_name: str, result: PreprocessedBatch, row_count: int) -> None:
    """Rejects a result that would give predictions to the wrong rows."""
    for row in result.errors:
        if row not in range(row_count):
            raise ModelError(
                f"{method_name} returned an error for row {row!r}, but was given {row_count} rows."
            )
    valid_count = row_count - len(result.errors)
    for name in _PER_ROW_FIELDS:
        values = getattr(result, name)
        if values is not None and len(values) != valid_count:
            raise ModelError(
                f"{method_name} returned {name} of length {len(values)} for {valid_count} valid rows."
            )
    expected = valid_count if result.segment_counts is None else sum(result.segment_counts)
    if result.batch.row_count != expected:
        raise ModelError(f"{method_name} returned a batch of {result.batch.row_count} rows, not {expected}.")


def _cast_inputs(graph: Graph, result: PreprocessedBatch, row_count: int) -> PreprocessedBatch:
    """Casts to the inputs' dtypes. A row with a non-finite, fractional or out-of-range value becomes invalid."""
    token_offsets = result.batch.token_offsets
    batch_errors = RowErrors()
    arrays = {}
    for name, input_type in graph.inputs.items():
        item_errors = RowErrors()
        arrays[name] = cast_numpy(result.batch.arrays[name], np.dtype(input_type.dtype), item_errors)
        if input_type.is_ragged and token_offsets is not None:
            batch_errors.merge_item_errors(item_errors, np.diff(token_offsets))
        else:
            batch_errors.update(item_errors)
    result = result._replace(batch=Batch(arrays, token_offsets))
    if not batch_errors:
        return result

    errors = RowErrors(result.errors)
    is_valid = errors.merge_batch_errors(batch_errors, row_count, result.segment_counts)
    is_valid_segment = np.repeat(is_valid, 1 if result.segment_counts is None else result.segment_counts)
    batch = result.batch.take_rows(graph, np.flatnonzero(is_valid_segment))
    fields = {name: filter_row_values(getattr(result, name), is_valid) for name in _PER_ROW_FIELDS}
    return PreprocessedBatch(batch, errors, **fields)


def filter_row_values(values: Any, is_valid: np.ndarray) -> Any:
    """Keeps the elements of a sequence or an array where `is_valid` is true. None stays None."""
    if isinstance(values, np.ndarray):
        return values[is_valid]
    return None if values is None else list(itertools.compress(values, is_valid))
