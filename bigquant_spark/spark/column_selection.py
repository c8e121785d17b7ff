"""Resolves the column names that a user passes, and validates the columns on the driver."""

import difflib
import functools
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, StructField, UserDefinedType

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.preprocessing.column_names import order_column_names

# One column name, a list of names, or a mapping from each of the model's input names to either.
ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_MAX_LISTED_COLUMNS = 30  # in an error message

# PySpark 4.1 assumes UTC, and has no such parameter. Later versions require it.
_HAS_TIMEZONE_PARAMETER = "timezone" in inspect.signature(to_arrow_type).parameters


@dataclass(frozen=True)
class SelectedColumn:
    """A resolved column.

    Attributes:
        field: Its type, and its name in the DataFrame's spelling or the path of a nested field.
        expression: None for a top-level column that is used unchanged.
    """

    field: StructField
    expression: Column | None = None

    @property
    def name(self) -> str:
        return self.field.name

    @functools.cached_property
    def column(self) -> Column:
        """Created lazily, since a Column costs a dozen Py4J round trips."""
        return get_column(self.name) if self.expression is None else self.expression

    @property
    def udf_argument(self) -> Column | str:
        """The column in a form that every UDF type accepts: an ML vector is unwrapped to its struct."""
        if isinstance(self.field.dataType, UserDefinedType):
            return F.unwrap_udt(self.column)
        return quote_name(self.name) if self.expression is None else self.expression

    @property
    def arrow_field(self) -> pa.Field:
        try:
            return pa.field(self.name, convert_to_arrow_type(self.field.dataType))
        except PySparkException as error:
            raise InputError(
                f"Column {self.name!r} has the type {self.field.dataType}, which has no Arrow equivalent."
            ) from error


def convert_to_arrow_type(data_type: DataType) -> pa.DataType:
    return to_arrow_type(data_type, timezone="UTC") if _HAS_TIMEZONE_PARAMETER else to_arrow_type(data_type)


def get_column(name: str) -> Column:
    """The top-level column `name`. Unlike `F.col`, this does not interpret dots or backticks."""
    return F.col(quote_name(name))


def quote_name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def select_columns(df: DataFrame, names: Sequence[str]) -> list[SelectedColumn]:
    """Resolves each name as a top-level column, preferring the same case, or else as a nested field's path."""
    fields_by_lowercase_name = defaultdict(list)
    for field in df.schema.fields:
        fields_by_lowercase_name[field.name.lower()].append(field)
    columns = []
    for name in names:
        if not isinstance(name, str):
            raise InputError(
                f"A column name must be a string, not {type(name).__name__}. Add an expression to the "
                "DataFrame with withColumn first."
            )
        candidates = fields_by_lowercase_name[name.lower()]
        matches = [field for field in candidates if field.name == name] or candidates
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are named {name!r}. Rename or drop all but one.")
        columns.append(SelectedColumn(matches[0]) if matches else _select_nested_field(df, name))
    return columns


def _select_nested_field(df: DataFrame, path: str) -> SelectedColumn:
    if "." in path and "*" not in path:
        try:
            return SelectedColumn(StructField(path, df.select(path).schema[0].dataType), F.col(path))
        except AnalysisException:
            pass
    close_matches = difflib.get_close_matches(path, df.columns, 1)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise InputError(f"There is no column {path!r}.{suggestion} The columns are: {format_names(df.columns)}.")


def format_names(names: Sequence[str]) -> str:
    """A bounded list of column names for an error message."""
    listed = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS]))
    return f"{listed}, ..." if len(names) > _MAX_LISTED_COLUMNS else listed


def list_input_names(model: Model, columns: ColumnNames) -> list[str]:
    """The names in `columns`, in the order in which `model` reads them."""
    if isinstance(columns, Mapping):
        if columns.keys() != model.graph.inputs.keys():
            raise InputError(
                f"columns has the keys {list(columns)}, but the model's inputs are {list(model.graph.inputs)}."
            )
        return [column for name in model.graph.inputs for column in _list_group(model, name, columns[name])]
    names = list_names(columns)
    if not all(isinstance(name, str) for name in names):
        return names  # `select_columns` rejects them
    return order_column_names(model.graph, names, model.column_names)


def list_names(names: str | Sequence[str]) -> list[Any]:
    return list(names) if isinstance(names, Sequence) and not isinstance(names, str) else [names]


def _list_group(model: Model, input_name: str, names: str | Sequence[str]) -> list[str]:
    """The columns of one input. The groups are concatenated, so each must be as long as the model expects."""
    group = list_names(names)
    input_type = model.graph.inputs[input_name]
    if len(model.graph.inputs) > 1 and len(group) not in (1, input_type.item_size):
        raise InputError(
            f"columns[{input_name!r}] lists {len(group)} columns, but that input is {input_type}. Pass one "
            "array, vector or struct column, or a column for each of its values."
        )
    return group


def select_model_inputs(df: DataFrame, model: Model, columns: ColumnNames) -> list[SelectedColumn]:
    """Resolves `columns`, and raises InputError unless `model` accepts their types."""
    inputs = select_columns(df, list_input_names(model, columns))
    model.check_columns([column.arrow_field for column in inputs])
    return inputs


def create_not_null_condition(inputs: Sequence[SelectedColumn]) -> Column:
    """True where no input is null. A chain of ANDs would be as deep as the table is wide."""
    return F.array_min(F.array(*(selected.column.isNotNull() for selected in inputs)))
