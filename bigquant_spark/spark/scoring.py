"""Scores a DataFrame through a UDF."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from bigquant_spark.errors import SetupError
from bigquant_spark.model import Model
from bigquant_spark.preprocessing.column_names import match_column_names
from bigquant_spark.spark.batch_sizes import configure_batch_sizes
from bigquant_spark.spark.broadcast.model_handle import MAX_CACHED_MODELS
from bigquant_spark.spark.column_selection import ColumnNames, SelectedColumn, select_model_inputs
from bigquant_spark.spark.io.scan_batch_size import limit_scan_batch_size
from bigquant_spark.spark.request import ScoringRequest, UdfType
from bigquant_spark.spark.session import is_connect
from bigquant_spark.spark.worker import Scorer

_RESULT_COLUMN = "bigquant_result"


def score(
    df: DataFrame,
    model: Model,
    columns: ColumnNames,
    *,
    top_k: int | None = None,
    udf: UdfType | None = None,
    output_column: str = "prediction",
    truncated_column: str | None = None,
    one_pass: bool = False,
) -> DataFrame:
    """Scores each row of a DataFrame. An invalid row gets a null prediction and an error message.

    Args:
        df: A batch or streaming DataFrame.
        model: A float or quantized model.
        columns: The input column's name, a list of names, or a dict from the model's input names to column names.
        top_k: If set, the prediction lists this many of the most probable labels.
        udf: The UDF type, "arrow" (the default) or "pandas".
        output_column: The name of the prediction column. The error column has this name followed by `_error`.
        truncated_column: If set, the name of a further column, which is true where a text was truncated.
        one_pass: Prevents Spark from scoring a row again for a filter on its prediction. Rows are then scored
            even if the query does not use the prediction.

    Returns:
        `df` with the prediction column and the error column added.

    Raises:
        InputError: A column is missing or has an unsupported type, or an option is invalid.
    """
    request = ScoringRequest(
        model, columns, top_k=top_k, udf=udf, output_column=output_column, truncated_column=truncated_column
    )
    return score_columns(df, request, select_model_inputs(df, model, columns), kept=None, one_pass=one_pass)


def score_columns(
    df: DataFrame,
    request: ScoringRequest,
    inputs: Sequence[SelectedColumn],
    kept: Sequence[SelectedColumn] | None,
    one_pass: bool = False,
) -> DataFrame:
    """The `kept` columns, or all columns if that is None, followed by the result columns."""
    spark = df.sparkSession
    request = request.with_inputs(inputs)
    request.check_name_conflicts(df.columns if kept is None else [selected.name for selected in kept])
    result_type = request.get_result_type()
    column_names = {
        field.name: column.name
        for field, column in zip(result_type, request.get_result_fields(), strict=True)
    }
    configure_batch_sizes(spark, request.model, request.postprocessor, request.list_inputs)
    udf = _get_cached_udf(request.create_scorer(spark), request.udf, result_type)
    result = udf(*(selected.udf_argument for selected in inputs))
    limit_scan_batch_size(df, inputs, request.model, request.postprocessor)
    if one_pass:  # the optimizer pushes other filters below a generator, but never duplicates the generator
        result = F.explode_outer(F.array(result))
    elif kept is None and not is_connect(spark):  # Connect would send the UDF, and its model, for each field
        # Spark evaluates identical calls once. One projection saves re-analyzing the query for further ones.
        return df.withColumns({name: result[field] for field, name in column_names.items()})
    kept_columns = ["*"] if kept is None else [selected.column.alias(selected.name) for selected in kept]
    results = (F.col(f"{_RESULT_COLUMN}.{field}").alias(name) for field, name in column_names.items())
    return df.select(*kept_columns, result.alias(_RESULT_COLUMN)).select("*", *results).drop(_RESULT_COLUMN)


def predict_udf(
    model: Model,
    *,
    top_k: int | None = None,
    udf: UdfType = "pandas",
    mark_truncated: bool = False,
    list_inputs: bool = False,
) -> Callable[..., Column]:
    """Creates a scoring UDF for the active session. `spark.udf.register` makes it a SQL function.

    Args:
        model: A float or quantized model.
        top_k: If set, the prediction lists this many of the most probable labels.
        udf: The UDF type, "pandas" or "arrow".
        mark_truncated: Whether the struct has a third field, `truncated`, which is true where a text was truncated.
        list_inputs: Whether an argument is an `array<string>` column, each element of which gets a prediction.

    Returns:
        A function from the model's input columns to a struct of `prediction` and `prediction_error`.

    Raises:
        InputError: An option is invalid.
        SetupError: There is no active SparkSession.
    """
    request = ScoringRequest(
        model, (), top_k=top_k, udf=udf, reports_truncation=mark_truncated, list_inputs=list_inputs
    )
    try:
        spark = SparkSession.active()
    except RuntimeError as error:
        raise SetupError("Start a SparkSession first: predict_udf broadcasts the model with it.") from error
    result_type = request.get_result_type()
    configure_batch_sizes(spark, model, request.postprocessor, list_inputs)
    # Not cached, since the caller's `asNondeterministic` mutates it.
    function = _create_udf(request.create_scorer(spark), udf, result_type)
    return _match_arguments_by_name(function, model) if model.column_names else function


def _match_arguments_by_name(function: Any, model: Model) -> Any:
    """Wraps a UDF to reorder its arguments as the columns that `model` was calibrated on."""

    @functools.wraps(function)  # copies the attributes that `spark.udf.register` reads
    def call_udf(*columns: Column | str) -> Column:
        names = [str(column).removeprefix("Column<'").removesuffix("'>").strip("`") for column in columns]
        columns_by_name = dict(zip(names, columns, strict=True))
        if len(columns_by_name) < len(columns):
            return function(*columns)
        return function(*(columns_by_name[name] for name in match_column_names(names, model.column_names)))

    wrapper: Any = call_udf
    wrapper.asNondeterministic = lambda: _match_arguments_by_name(function.asNondeterministic(), model)
    return wrapper


def _create_udf(scorer: Scorer, udf_type: UdfType | None, result_type: StructType) -> Any:
    if udf_type == "pandas":
        import pandas as pd

        def predict_pandas(*columns: pd.Series) -> pd.DataFrame:
            return scorer.score_pandas(columns)

        return F.pandas_udf(predict_pandas, result_type)  # type: ignore[call-overload]

    def predict_arrow(*columns: pa.Array) -> pa.Array:
        return scorer.score(columns)

    return F.arrow_udf(predict_arrow, result_type)  # type: ignore[call-overload]


# Creating a UDF costs many Py4J round trips. A scorer's broadcast makes the key specific to one SparkContext.
_get_cached_udf = functools.lru_cache(MAX_CACHED_MODELS)(_create_udf)
