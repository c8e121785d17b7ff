"""Converts the `rows` argument of `predict`, in any of its forms, to columns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column, Preprocessor
from bigquant_spark.preprocessing.column_groups import is_feature_struct, order_struct_fields
from bigquant_spark.preprocessing.column_names import order_column_names
from bigquant_spark.preprocessing.lazy_arrow import is_instance, pa
from bigquant_spark.preprocessing.tensor import NUMERIC_KINDS, TENSOR_PREPROCESSOR, TensorPreprocessor

_ROWS_TO_INFER_NESTING = 16


def read_rows(
    graph: Graph, preprocessor: Preprocessor, rows: Any, column_names: Sequence[str] | None = None
) -> tuple[Preprocessor, list[Column]]:
    """Returns the preprocessor that reads `rows`, and their validated columns.

    That is `preprocessor`, unless the rows are numeric arrays that bypass it. `column_names` are those that the
    model was calibrated on.
    """
    if preprocessor.is_bypassed_by_arrays and len(graph.inputs) == 1 and not graph.max_tokens:
        if type(rows) is np.ndarray and _is_numeric_array(rows):
            return TENSOR_PREPROCESSOR, [rows]  # preprocessing checks its shape
        if preprocessor == TENSOR_PREPROCESSOR and is_instance(rows, "pandas", "DataFrame"):
            matrix = _convert_frame_to_matrix(graph, rows, column_names)
            if matrix is not None:
                return preprocessor, [matrix]

    named_columns = _get_named_columns(rows)
    if named_columns is None:
        columns = _build_columns(preprocessor, rows)
        names = ["rows"] if len(columns) == 1 else [f"column {index}" for index in range(len(columns))]
    else:
        names = order_column_names(graph, list(named_columns), column_names)
        are_graph_inputs = set(names) == graph.inputs.keys() and all(map(_is_nested, named_columns.values()))
        if preprocessor.is_bypassed_by_arrays and are_graph_inputs:
            preprocessor = TENSOR_PREPROCESSOR
        columns = [
            column
            for name in names
            for column in _build_columns(preprocessor, named_columns[name], is_one_column=True)
        ]
        if len(columns) != len(names):
            raise InputError(f"Each of the columns {names} must hold one value for each row, not a tuple.")
    columns = list(order_struct_fields(graph, columns, column_names))
    if len(columns) == 1 and not len(columns[0]):
        return preprocessor, columns  # an empty list has no type to check
    are_numpy_arrays = bool(columns) and all(isinstance(column, np.ndarray) for column in columns)
    if preprocessor.is_bypassed_by_arrays and are_numpy_arrays:
        preprocessor = TENSOR_PREPROCESSOR
    # A Python list has no type to check: each value is validated as it is preprocessed.
    if len(columns) != preprocessor.column_count or not all(isinstance(column, list) for column in columns):
        preprocessor.check_columns(graph, list(map(_infer_field, names, columns, strict=True)))
    check_lengths(columns)
    return preprocessor, columns


def get_column_names(graph: Graph, rows: Any) -> list[str] | None:
    """The names of the columns of `rows`, if the graph's input names do not determine their order."""
    columns = _get_named_columns(rows) or {"rows": rows}
    names = list(columns)
    if len(names) == 1 and is_feature_struct(columns[names[0]]):
        names = columns[names[0]].type.names
    return names if len(names) > 1 and graph.inputs.keys() != set(names) else None


def check_lengths(columns: Sequence[Column]) -> None:
    lengths = set(map(len, columns))
    if len(lengths) > 1:
        raise InputError(f"The columns differ in length: {sorted(lengths)} rows.")


def slice_columns(columns: Sequence[Column], start: int, stop: int) -> list[Column]:
    """Rows `start` to `stop` of each column, in the form that `preprocess_columns` takes."""
    slices = [column if stop - start == len(column) else column[start:stop] for column in columns]
    return [column if _is_decoded(column) else arrow.decode_array(column) for column in slices]


def _is_decoded(column: Column) -> bool:
    # Two tests, so that NumPy arrays and lists do not import pyarrow.
    return isinstance(column, np.ndarray | list) or isinstance(column, pa.NumericArray)  # noqa: SIM101


def _is_numeric_array(array: np.ndarray) -> bool:
    return array.ndim > 0 and array.dtype.kind in NUMERIC_KINDS


def _is_arrow_array(values: Any) -> bool:
    return is_instance(values, "pyarrow", "Array", "ChunkedArray")


def _is_nested(values: Any) -> bool:
    """Whether the column's values are lists or arrays."""
    if _is_arrow_array(values):
        return arrow.is_list(arrow.get_value_type(values.type))
    if not isinstance(values, list | np.ndarray):
        return False
    return any(isinstance(row, list | np.ndarray) for row in values[:_ROWS_TO_INFER_NESTING])


def _convert_frame_to_matrix(
    graph: Graph, frame: Any, column_names: Sequence[str] | None
) -> np.ndarray | None:
    """A fast path for a DataFrame with one numeric dtype and no nulls: pandas is slow to return each column."""
    (input_type,) = graph.inputs.values()
    dtypes = set(frame.dtypes)
    if not frame.columns.is_unique or len(dtypes) != 1 or frame.shape[1] != input_type.item_size:
        return None
    dtype = dtypes.pop()
    if not isinstance(dtype, np.dtype) or dtype.kind not in NUMERIC_KINDS:
        return None
    matrix = frame.to_numpy()
    if column_names:
        names = [str(name) for name in frame.columns.tolist()]
        if names != list(column_names):
            indices = {name: index for index, name in enumerate(names)}
            if len(indices) < len(names):
                return None
            matrix = matrix[:, [indices[name] for name in order_column_names(graph, names, column_names)]]
    # To pandas, NaN is a null. The sum needs no copy, and an overflow only selects the slow path.
    with np.errstate(all="ignore"):
        return matrix if np.isfinite(matrix.sum()) else None


def _get_named_columns(rows: Any) -> Mapping[str, Any] | None:
    if isinstance(rows, Mapping) or is_instance(rows, "pandas", "DataFrame"):
        pairs = list(rows.items())
    elif is_instance(rows, "pyarrow", "Table", "RecordBatch"):
        pairs = list(zip(rows.column_names, rows.columns, strict=True))
    elif isinstance(rows, np.ndarray) and rows.dtype.names:
        pairs = [(name, rows[name]) for name in rows.dtype.names]
    else:
        return None
    named_columns = {str(name): column for name, column in pairs}
    if len(named_columns) < len(pairs):
        names = [str(name) for name, _ in pairs]
        raise InputError(f"Two columns have the same name, {max(names, key=names.count)!r}. Rename one.")
    return named_columns


def _build_columns(preprocessor: Preprocessor, values: Any, is_one_column: bool = False) -> list[Column]:
    if _is_arrow_array(values):
        return [values]
    if is_instance(values, "pandas", "Series") and values.dtype.kind in NUMERIC_KINDS:
        return [pa.array(values)]  # NumPy would convert nullable integers to floats
    if isinstance(preprocessor, TensorPreprocessor) and (columns := preprocessor.convert_array(values)):
        return columns
    if is_instance(values, "numpy", "MaskedArray"):
        values = values.tolist()
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
        if not _is_numeric_array(values):
            values = values.tolist()
        elif preprocessor.is_bypassed_by_arrays:
            return [values]
        else:
            return [arrow.build_nested_array(values.astype(values.dtype.newbyteorder("="), copy=False))]
    if isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        raise InputError(
            f"rows must be an array, a list, a table or a dict of columns, not {type(values).__name__}. "
            "Put a single row in a list."
        )
    if is_one_column and preprocessor.accepts_lists:  # a list is then one value, and not a pair of texts
        values = (value if isinstance(value, tuple) else (value,) for value in values)
    return preprocessor.build_columns(list(values))


def _infer_field(name: str, column: Column) -> pa.Field:
    if isinstance(column, list):  # of images or texts, both of which may be binary
        return pa.field(name, pa.binary())
    if not isinstance(column, np.ndarray):
        return pa.field(name, arrow.get_value_type(column.type))
    data_type = pa.string() if column.dtype.kind in "OU" else pa.from_numpy_dtype(column.dtype)
    for _ in column.shape[1:]:
        data_type = pa.list_(data_type)
    return pa.field(name, data_type)
