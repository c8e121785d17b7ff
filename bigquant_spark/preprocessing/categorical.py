"""The preprocessor of a model that takes numbers and string categories."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.native import kernel_set
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column, build_arrow_columns
from bigquant_spark.preprocessing.lazy_arrow import is_instance
from bigquant_spark.preprocessing.registry import register_processor
from bigquant_spark.preprocessing.tensor import NUMERIC_KINDS, TensorPreprocessor

_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError)


@register_processor("Categories", keys=("inputs", "vocabulary"))
@dataclass(frozen=True)
class Categories(TensorPreprocessor):
    """Encodes strings as ordinal codes, then reads the columns as `TensorPreprocessor` does.

    Attributes:
        inputs: The names of the graph inputs that take codes.
        vocabulary: The known strings. A string's code is its index, or `len(vocabulary)` if it is unknown.
    """

    inputs: tuple[str, ...]
    vocabulary: tuple[str, ...] = field(repr=False)

    is_bypassed_by_arrays: ClassVar[bool] = False  # or numbers would be taken for codes

    def __post_init__(self) -> None:
        for value in (*self.inputs, *self.vocabulary):
            if not isinstance(value, str):
                raise ModelError(f"inputs and vocabulary must hold strings, not {value!r}.")

    def check_graph(self, graph: Graph) -> None:
        for name in self.inputs:
            if name not in graph.inputs or graph.inputs[name].dtype != "int32":
                raise ModelError(
                    f"The categorical input {name!r} is not an int32 input of the model, whose inputs are "
                    f"{list(graph.inputs)}."
                )

    def _get_number_type(self, name: str, data_type: pa.DataType) -> pa.DataType:
        encoded_type = _get_encoded_type(data_type) if name in self.inputs else data_type
        if encoded_type is None:
            raise InputError(f"The model's input {name!r} takes text, but was given a column of {data_type}.")
        return encoded_type

    def _convert_to_numbers(self, name: str, columns: Sequence[Column]) -> Sequence[Column]:
        return list(map(self._encode_column, columns)) if name in self.inputs else columns

    def build_columns(self, rows: Sequence[Any]) -> list[Column]:
        """A row that is a tuple, or a list that mixes strings and numbers, has a value per column."""
        first_row = next(iter(rows), None)
        is_array = isinstance(first_row, list) and len({isinstance(value, str) for value in first_row}) == 1
        if not is_array and all(isinstance(row, tuple | list) for row in rows):
            return build_arrow_columns(rows)
        if isinstance(first_row, str) and set(map(type, rows)) == {str}:
            return [np.fromiter(rows, object, len(rows))]
        return build_arrow_columns([(row,) for row in rows])

    def convert_array(self, values: Any) -> list[Column] | None:
        """An array of numbers or strings stays one, so that no row becomes a Python list."""
        if is_instance(values, "pandas", "Series"):
            if is_instance(values.dtype, "pandas", "StringDtype", "CategoricalDtype", "ArrowDtype"):
                with contextlib.suppress(*_CONVERSION_ERRORS):
                    return [pa.array(values)]
            if values.dtype != object:
                return None
            values = values.to_numpy()
        if type(values) is not np.ndarray or not values.ndim or not values.size:
            return None
        if values.dtype.kind in NUMERIC_KINDS + "U":
            return [values] if values.dtype.isnative else None
        if values.dtype.kind not in "OT":
            return None
        values = values.astype(object, copy=False)
        is_string = [isinstance(value, str) for value in values[:1].flat]
        if all(is_string):
            return [values]
        if values.ndim == 2 and any(is_string):  # a table
            pairs = zip(values.T, is_string, strict=True)
            return [column if has_strings else _convert_objects(column) for column, has_strings in pairs]
        return None

    def takes_numbers(self, input_name: str) -> bool:
        return input_name not in self.inputs

    def get_vocabulary(self, input_name: str) -> tuple[str, ...] | None:
        return self.vocabulary if input_name in self.inputs else None

    @cached_property
    def _vocabulary_array(self) -> pa.Array:
        array = arrow.build_string_array(dict(enumerate(self.vocabulary)), len(self.vocabulary))
        return array.cast(pa.large_string())

    @cached_property
    def _codes_by_string(self) -> dict[str, int]:
        return {string: code for code, string in reversed(list(enumerate(self.vocabulary)))}

    @cached_property
    def _sorted_vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        """The strings that NumPy's `str_` can hold, which never end in NUL, and their codes."""
        strings = sorted({"", *(string for string in self.vocabulary if not string.endswith("\0"))})
        codes = [self._codes_by_string.get(string, len(self.vocabulary)) for string in strings]
        return np.array(strings), np.array(codes, np.int32)

    def _encode_column(self, column: Column) -> Column:
        return self._encode_numpy(column) if isinstance(column, np.ndarray) else self._encode_arrow(column)

    def _encode_numpy(self, values: np.ndarray) -> Column:
        unknown_code = len(self.vocabulary)
        if values.dtype.kind == "U":
            strings, known_codes = self._sorted_vocabulary
            indices = strings.searchsorted(values, "right") - 1  # never negative, since "" is first
            return np.where(strings[indices] == values, known_codes[indices], np.int32(unknown_code))
        objects = np.ascontiguousarray(values, object)
        codes = np.empty(values.shape, np.int32)
        if kernel_set().module.encode_strings(
            objects.ctypes.data, objects.size, self._codes_by_string, unknown_code, codes.ctypes.data
        ):
            return codes
        array = _convert_objects(objects.ravel())  # it has missing values
        if _get_encoded_type(array.type) != pa.int32():
            raise InputError(
                f"The rows do not form columns of one type each: strings are mixed with {array.type}."
            )
        for axis in reversed(range(1, values.ndim)):
            array = arrow.build_list_array(np.full(math.prod(values.shape[:axis]), values.shape[axis]), array)
        return self._encode_arrow(array)

    def _encode_arrow(self, column: pa.Array) -> pa.Array:
        return arrow.map_list_elements(self._encode_strings, column)

    def _encode_strings(self, strings: pa.Array) -> pa.Array:
        indices = pc.index_in(strings.cast(pa.large_string()), value_set=self._vocabulary_array)
        codes = arrow.view_numbers(indices)
        if indices.null_count:
            codes = np.where(arrow.get_null_mask(indices), np.int32(len(self.vocabulary)), codes)
        if not strings.null_count:
            return arrow.build_number_array(codes)
        is_valid = ~arrow.get_null_mask(strings)
        return arrow.scatter_values(arrow.build_number_array(codes[is_valid]), is_valid)


def _convert_objects(values: np.ndarray) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except _CONVERSION_ERRORS as error:
        raise InputError(f"The rows do not form columns of one type each: {error}") from error


def _get_encoded_type(data_type: pa.DataType) -> pa.DataType | None:
    """The type after encoding, or None if the elements are not strings."""
    data_type = arrow.get_value_type(data_type)
    if arrow.is_list(data_type):
        element_type = _get_encoded_type(data_type.value_type)
        return None if element_type is None else pa.list_(element_type)
    return pa.int32() if data_type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()) else None
