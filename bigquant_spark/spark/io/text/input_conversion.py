"""Converts string columns to the types that a model takes: numbers, arrays of numbers, or known categories."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql.types import ArrayType, DataType, DoubleType, StringType, StructField

from bigquant_spark.model import Model
from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.preprocessing.column_groups import count_input_columns
from bigquant_spark.spark.column_selection import SelectedColumn
from bigquant_spark.spark.io.text.column_names import normalize_heading
from bigquant_spark.spark.io.text.number_parsing import NumberParser


@dataclass(frozen=True)
class CategoryMatcher:
    """Replaces another spelling of a category, such as `Tea ` for `tea`, with the one in `vocabulary`."""

    vocabulary: tuple[str, ...]

    @functools.cached_property
    def _categories_by_spelling(self) -> dict[str, str]:
        """Each category by its own text, and by its normalized text unless another category has the same."""
        keys = list(map(_normalize_category, self.vocabulary))
        counts = Counter(keys)
        unambiguous = {key: text for key, text in zip(keys, self.vocabulary, strict=True) if counts[key] == 1}
        return unambiguous | {text: text for text in self.vocabulary}

    def match_values(self, cells: pa.Array) -> pa.Array:
        encoded = cells.dictionary_encode()
        categories = self._categories_by_spelling
        matched = [
            categories.get(text)
            or categories.get(text.strip())
            or categories.get(_normalize_category(text), text)
            for text in encoded.dictionary.to_pylist()
        ]
        return pa.array(matched, cells.type).take(encoded.indices)


type Conversion = Literal["number", "number elements", "json array"] | CategoryMatcher | None


@dataclass(frozen=True)
class InputConverter:
    """`fields` are the model's input columns after conversion, and `conversions` has an entry for each."""

    fields: list[StructField]
    conversions: list[Conversion]

    @classmethod
    def from_model(cls, model: Model, inputs: Sequence[SelectedColumn]) -> InputConverter:
        """Raises InputError unless the model accepts the converted columns."""
        graph_inputs = list(model.graph.inputs.items())
        get_matcher = functools.cache(CategoryMatcher)  # inputs may share one large vocabulary
        fields: list[StructField] = []
        conversions: list[Conversion] = []
        are_scalars = [not isinstance(selected.field.dataType, ArrayType) for selected in inputs]
        column_counts = count_input_columns(model.graph, are_scalars) or [1] * len(graph_inputs)
        input_indices = np.repeat(range(len(graph_inputs)), column_counts)
        for index, selected in enumerate(inputs):
            # `check_columns` rejects any surplus columns, except the second text of a pair.
            input_name, tensor_type = graph_inputs[input_indices[min(index, len(input_indices) - 1)]]
            vocabulary = model.preprocessor.get_vocabulary(input_name)
            data_type = selected.field.dataType
            number_type = _replace_strings_with_doubles(data_type)
            conversion: Conversion
            if number_type == data_type:
                conversion = None
            elif vocabulary is not None:
                conversion = get_matcher(vocabulary)
            elif not model.preprocessor.takes_numbers(input_name):
                conversion = None
            elif isinstance(data_type, ArrayType):
                conversion = "number elements"
                data_type = number_type
            elif len(inputs) == len(graph_inputs) and (tensor_type.is_ragged or tensor_type.item_size > 1):
                conversion = "json array"
                data_type = ArrayType(DoubleType())
            else:
                conversion = "number"
                data_type = number_type
            fields.append(StructField(selected.name, data_type))
            conversions.append(conversion)
        model.check_columns([SelectedColumn(field).arrow_field for field in fields])
        return cls(fields, conversions)

    @functools.cached_property
    def number_indices(self) -> list[int]:
        """The inputs that hold one number in each cell."""
        return [index for index, conversion in enumerate(self.conversions) if conversion == "number"]

    def convert(
        self,
        columns: Sequence[pa.Array],
        errors: dict[int, str],
        number_parser: NumberParser,
        context: Sequence[pa.Array] = (),
    ) -> list[pa.Array]:
        """The converted `columns`. Adds to `errors` each row with a cell that does not parse as a number."""
        converted = list(columns)
        row_count = len(columns[0])
        if self.number_indices:  # in one call, since a wide table has thousands of columns
            cells = pa.concat_arrays([columns[index] for index in self.number_indices])
            values = number_parser.parse(cells, context)
            self._add_errors(errors, cells, values, self.number_indices)
            for position, index in enumerate(self.number_indices):
                converted[index] = values.slice(position * row_count, row_count)
        for index, conversion in enumerate(self.conversions):
            if conversion == "json array":
                converted[index] = _parse_json_arrays(columns[index])
                self._add_errors(errors, columns[index], converted[index], [index])
            elif conversion == "number elements":
                converted[index] = _map_elements(number_parser.parse, columns[index])
            elif isinstance(conversion, CategoryMatcher):
                converted[index] = _map_elements(conversion.match_values, columns[index])
        return converted

    def _add_errors(
        self, errors: dict[int, str], cells: pa.Array, values: pa.Array, indices: list[int]
    ) -> None:
        """`cells` and `values` are the columns `indices`, concatenated, before and after parsing."""
        if values.null_count == cells.null_count:
            return
        is_invalid = pc.and_(values.is_null(), pc.not_equal(pc.utf8_trim_whitespace(cells), ""))
        positions = pc.indices_nonzero(is_invalid)
        for position, text in zip(positions.to_pylist(), cells.take(positions).to_pylist(), strict=True):
            column, row = divmod(position, len(cells) // len(indices))
            detail = f"column {self.fields[indices[column]].name!r} has {text[:40]!r}"
            if text.strip("+-0123456789 ") in (".", ","):
                detail += "; if it has a decimal mark or a thousands separator, pass --decimal"
            errors.setdefault(row, ErrorCause.NOT_A_NUMBER.format_error(detail))


def _normalize_category(text: str) -> str:
    return normalize_heading(text).removesuffix(".") or text


def _replace_strings_with_doubles(data_type: DataType) -> DataType:
    if isinstance(data_type, ArrayType):
        return ArrayType(_replace_strings_with_doubles(data_type.elementType), data_type.containsNull)
    return DoubleType() if isinstance(data_type, StringType) else data_type


def _map_elements(function: Callable[[pa.Array], pa.Array], column: pa.Array) -> pa.Array:
    """Applies `function` to the innermost values of nested lists."""
    if not isinstance(column, pa.ListArray | pa.LargeListArray):
        return function(column)
    offsets = np.cumsum([0, *column.value_lengths().fill_null(0).to_pylist()], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, _map_elements(function, column.flatten()), mask=column.is_null())


def _parse_json_arrays(cells: pa.Array) -> pa.Array:
    def parse_cell(text: str | None) -> list[float | None] | None:
        try:
            values = json.loads(text or "null", parse_int=float)
        except ValueError, RecursionError:
            return None
        return values if isinstance(values, list) and set(map(type, values)) <= {float, type(None)} else None

    return pa.array(map(parse_cell, cells.to_pylist()), pa.list_(pa.float64()), size=len(cells))
