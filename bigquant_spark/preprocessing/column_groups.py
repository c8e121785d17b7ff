"""Divides columns among a graph's inputs. An input takes one column, several scalar ones, or a struct's fields."""

from collections.abc import Sequence

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column
from bigquant_spark.preprocessing.column_names import order_column_names
from bigquant_spark.preprocessing.lazy_arrow import is_instance, pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors
from bigquant_spark.preprocessing.vectors import is_vector


def count_input_columns(graph: Graph, are_scalars: Sequence[bool]) -> list[int] | None:
    """The number of consecutive columns that each input takes, or None if the columns do not divide so.

    Args:
        graph: A single input takes all columns. Each of several takes one, or a scalar for each of its elements.
        are_scalars: For each column, whether it has a single value in a row.
    """
    if len(graph.inputs) == 1:
        return [len(are_scalars)]
    if len(graph.inputs) == len(are_scalars):
        return [1] * len(are_scalars)
    counts = []
    start = 0
    for input_type in graph.inputs.values():
        scalar_count = sum(are_scalars[start : start + input_type.item_size])
        counts.append(scalar_count if scalar_count == input_type.item_size else 1)
        start += counts[-1]
    return counts if start == len(are_scalars) else None


def group_columns(graph: Graph, columns: Sequence[Column], errors: RowErrors) -> list[list[Column]] | None:
    """The columns of each input, with structs replaced by their fields. Flags the rows whose struct is null."""
    has_structs = any(map(is_feature_struct, columns))
    if has_structs and len(columns) == 1 and len(graph.inputs) > 1:
        (struct,) = order_struct_fields(graph, columns)
        columns = _split_struct(struct, errors)
    if len(graph.inputs) == 1:
        groups = [list(columns)]
    elif counts := count_input_columns(graph, list(map(_is_scalar, columns))):
        remaining = iter(columns)
        groups = [[next(remaining) for _ in range(count)] for count in counts]
    else:
        return None
    return [_flatten_structs(group, errors) for group in groups] if has_structs else groups


def order_struct_fields(
    graph: Graph, columns: Sequence[Column], column_names: Sequence[str] | None = None
) -> Sequence[Column]:
    """If the only column is a struct of features, orders its fields as `order_column_names` orders columns."""
    if len(columns) != 1 or not is_feature_struct(columns[0]):
        return columns
    names = columns[0].type.names
    ordered_names = order_column_names(graph, names, column_names)
    if ordered_names == names or len(set(names)) < len(names) or not len(columns[0]):
        return columns
    struct = arrow.decode_array(columns[0])
    fields = [struct.field(name) for name in ordered_names]
    return [pa.StructArray.from_arrays(fields, ordered_names, mask=struct.is_null())]


def is_feature_struct(column: Column) -> bool:
    """Whether `column` is an Arrow struct other than a Spark ML vector."""
    if not is_instance(column, "pyarrow", "StructArray", "ChunkedArray"):
        return False
    return pa.types.is_struct(column.type) and not is_vector(column.type)


def _is_scalar(column: Column) -> bool:
    return column.ndim == 1 if isinstance(column, np.ndarray) else not pa.types.is_nested(column.type)


def _split_struct(struct: pa.StructArray, errors: RowErrors) -> list[Column]:
    if struct.null_count:
        errors.flag_rows(np.flatnonzero(arrow.get_null_mask(struct)), ErrorCause.NULL)
    return [arrow.decode_array(struct.field(index)) for index in range(struct.type.num_fields)]


def _flatten_structs(columns: Sequence[Column], errors: RowErrors) -> list[Column]:
    flattened = []
    for column in columns:
        if is_feature_struct(column):
            flattened += _flatten_structs(_split_struct(column, errors), errors)
        else:
            flattened.append(column)
    return flattened
