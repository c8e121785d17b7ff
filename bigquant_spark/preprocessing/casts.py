"""Casts numbers to an input's dtype, with an error for each row whose value the cast would change."""

import functools

import numpy as np

from bigquant_spark.native.bounds import is_all_finite
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors

# A larger double may be a rounded integer.
_MAX_SAFE_INTEGER = np.float64(2**53 - 1)
_MAX_DECIMAL_PRECISION = 76


def flag_non_finite_rows(values: np.ndarray, errors: RowErrors) -> None:
    if not is_all_finite(values):
        errors.flag_elements(~np.isfinite(values), len(values), ErrorCause.NOT_FINITE, "NaN or infinity")


def cast_numpy(values: np.ndarray, dtype: np.dtype, errors: RowErrors) -> np.ndarray:
    """Casts [rows, ...]. The values of a flagged row are undefined."""
    converted = values
    is_same_dtype = values.dtype == dtype
    if not is_same_dtype:
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
    if (is_same_dtype or dtype.kind == "f") and is_all_finite(converted):
        return converted
    flag_non_finite_rows(values, errors)
    if np.can_cast(values.dtype, dtype):
        return converted
    detail = _describe_dtype(dtype)
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            is_out_of_range = np.isinf(converted)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if values.dtype.kind == "f":
                errors.flag_elements(values != np.trunc(values), len(values), ErrorCause.NOT_INTEGER, detail)
                low, high = np.clip([float(low), float(high)], -_MAX_SAFE_INTEGER, _MAX_SAFE_INTEGER)
            is_out_of_range = (values < low) | (values > high)
    errors.flag_elements(is_out_of_range, len(values), ErrorCause.OUT_OF_RANGE, detail)
    return converted


def cast_arrow(array: pa.Array, row_count: int, dtype: np.dtype, errors: RowErrors) -> np.ndarray:
    """Casts a flat array that divides evenly into `row_count` rows to [row_count, elements per row]."""
    if array.null_count:
        errors.flag_elements(arrow.get_null_mask(array), row_count, ErrorCause.NULL_ELEMENT)
    if pa.types.is_null(array.type) or not len(array):
        return np.zeros((row_count, len(array) // max(row_count, 1)), dtype)
    if pa.types.is_decimal(array.type):
        if dtype.kind == "f":
            array = array.cast(pa.float64())
        else:
            array = _cast_decimals_to_int64(array, row_count, _describe_dtype(dtype), errors)
    return cast_numpy(arrow.view_numbers(array).reshape(row_count, -1), dtype, errors)


def _cast_decimals_to_int64(array: pa.Array, row_count: int, detail: str, errors: RowErrors) -> pa.Array:
    import pyarrow.compute as pc

    def cast_checked(source: pa.Array, data_type: pa.DataType, cause: ErrorCause) -> pa.Array:
        result = source.cast(data_type, safe=False)
        is_changed = pc.not_equal(result.cast(source.type, safe=False), source)
        errors.flag_elements(arrow.view_numbers(is_changed), row_count, cause, detail)
        return result

    widened = array.cast(pa.decimal256(_MAX_DECIMAL_PRECISION, array.type.scale))
    truncated = cast_checked(widened, pa.decimal256(_MAX_DECIMAL_PRECISION, 0), ErrorCause.NOT_INTEGER)
    return cast_checked(truncated, pa.int64(), ErrorCause.OUT_OF_RANGE)


@functools.cache  # formatting a dtype takes microseconds, and every cast of integers needs it
def _describe_dtype(dtype: np.dtype) -> str:
    return f"the model takes {dtype}"
