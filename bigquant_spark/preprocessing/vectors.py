"""Reads Spark ML vectors, which reach Python as structs. A batch may mix dense and sparse vectors."""

import numpy as np

from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.casts import cast_arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors

_FIELDS = ("type", "size", "indices", "values")
_DENSE_TAG = 1  # in the field `type`


def is_vector(data_type: pa.DataType) -> bool:
    if not arrow.has_fields(data_type, _FIELDS):
        return False
    tag, size, indices, values = (data_type.field(name).type for name in _FIELDS)
    if not (arrow.is_list(indices) and arrow.is_list(values) and arrow.is_number(values.value_type)):
        return False
    return all(map(pa.types.is_integer, (tag, size, indices.value_type)))


def read_vectors(array: pa.StructArray, width: int, dtype: np.dtype, errors: RowErrors) -> np.ndarray:
    """Returns a dense [rows, width] matrix. The caller has flagged the null rows."""
    row_count = len(array)
    tags, sizes, indices, values = map(array.field, _FIELDS)
    is_dense = arrow.view_numbers(tags) == _DENSE_TAG
    value_counts = arrow.get_list_lengths(values)
    index_counts = arrow.get_list_lengths(indices)
    is_malformed = arrow.get_null_mask(tags) | arrow.get_null_mask(values)
    is_malformed |= ~is_dense & (arrow.get_null_mask(sizes) | (index_counts != value_counts))
    errors.flag_rows(np.flatnonzero(is_malformed), ErrorCause.MALFORMED_VECTOR)
    errors.flag_wrong_lengths(np.where(is_dense, value_counts, arrow.view_numbers(sizes)), width)

    elements = arrow.get_list_elements(values)
    element_errors = RowErrors()
    numbers = cast_arrow(elements, len(elements), dtype, element_errors).reshape(-1)
    errors.merge_item_errors(element_errors, value_counts)
    if not errors and is_dense.all():
        return numbers.reshape(row_count, width)

    # The valid sparse rows, in coordinate (COO) form.
    is_sparse = errors.get_valid_mask(row_count) & ~is_dense
    all_indices = arrow.get_list_elements(indices)
    is_selected = np.repeat(is_sparse, index_counts)
    rows = np.repeat(np.flatnonzero(is_sparse), value_counts[is_sparse])
    columns = arrow.view_numbers(all_indices)[is_selected]
    entries = numbers[np.repeat(is_sparse, value_counts)]
    is_invalid = arrow.get_null_mask(all_indices)[is_selected] | (columns < 0) | (columns >= width)
    is_invalid[1:] |= (columns[1:] <= columns[:-1]) & (rows[1:] == rows[:-1])
    detail = f"its indices must be strictly increasing, from 0 to at most {width - 1}"
    errors.flag_rows(rows[is_invalid], ErrorCause.MALFORMED_VECTOR, detail)

    matrix = np.zeros((row_count, width), dtype)
    matrix[rows[~is_invalid], columns[~is_invalid]] = entries[~is_invalid]
    is_dense &= errors.get_valid_mask(row_count)
    matrix[is_dense] = numbers[np.repeat(is_dense, value_counts)].reshape(-1, width)
    return matrix
