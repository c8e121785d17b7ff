"""The preprocessor of a model that has an imputer for some of its features."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column
from bigquant_spark.preprocessing.casts import cast_numpy
from bigquant_spark.preprocessing.categorical import Categories
from bigquant_spark.preprocessing.registry import register_processor
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors
from bigquant_spark.preprocessing.vectors import is_vector

# Marks a missing value while the columns are read, which rejects nulls and NaN.
_MISSING = np.finfo(np.float64).max


@register_processor("Imputation", keys=("inputs", "vocabulary", "fill_values"))
@dataclass(frozen=True)
class Imputation(Categories):
    """Replaces nulls and NaN with the values that the model's imputer would give them.

    The graph thus never sees NaN, and calibration and the input limits see the values that its layers do.

    Attributes:
        fill_values: Pairs of an input's name and the replacement for each of its elements. That is a number, the
            code of a category, or None if a missing value makes the row invalid.
    """

    fill_values: tuple[tuple[str, tuple[float | None, ...]], ...] = field(repr=False)

    accepts_nulls: ClassVar[bool] = True

    def check_graph(self, graph: Graph) -> None:
        super().check_graph(graph)
        for name, values in self.fill_values:
            input_type = graph.inputs.get(name)
            are_finite = all(value is None or math.isfinite(value) for value in values)
            if (
                not input_type
                or input_type.is_ragged
                or len(values) != input_type.item_size
                or not are_finite
            ):
                raise ModelError(
                    f"fill_values for {name!r} must have a finite number or None for each element of that input."
                )

    @cached_property
    def _fill_arrays(self) -> dict[str, np.ndarray]:
        """None becomes NaN."""
        return {name: np.array(values, np.float64) for name, values in self.fill_values}

    def _read_input(
        self, name: str, input_type: TensorType, columns: Sequence[Column], errors: RowErrors
    ) -> np.ndarray:
        is_one_array = len(columns) == 1 and input_type.item_size > 1
        if name not in self._fill_arrays or (is_one_array and isinstance(columns[0], pa.NullArray)):
            return super()._read_input(name, input_type, columns, errors)
        marked_columns = list(map(_mark_missing_values, columns))
        float64_type = dataclasses.replace(input_type, dtype="float64")
        values = super()._read_input(name, float64_type, marked_columns, errors)
        fill = self._fill_arrays[name].reshape(input_type.shape)
        is_missing = values == _MISSING
        detail = f"a feature of {name!r} that has no imputer is missing"
        errors.flag_elements(is_missing & np.isnan(fill), len(values), ErrorCause.NULL, detail)
        return cast_numpy(np.where(is_missing, fill, values), np.dtype(input_type.dtype), errors)


def _mark_missing_values(column: Column) -> Column:
    """Converts the numbers to float64, with `_MISSING` for nulls and NaN. A null list or vector stays null."""
    if isinstance(column, np.ndarray):
        values = column.astype(np.float64)
        values[values == _MISSING] = np.inf  # which is invalid, as any value beyond float32's range is
        values[np.isnan(values)] = _MISSING
        return values
    if is_vector(column.type):
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
        fields["values"] = _mark_missing_values(fields["values"])
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=column.is_null())
    return arrow.map_list_elements(_mark_missing_numbers, column)


def _mark_missing_numbers(numbers: pa.Array) -> pa.Array:
    values = arrow.view_numbers(numbers.cast(pa.float64(), safe=False))
    return arrow.build_number_array(
        _mark_missing_values(np.where(arrow.get_null_mask(numbers), np.nan, values))
    )
