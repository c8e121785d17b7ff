"""Samples calibration rows from a DataFrame."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.preprocessing.rows import slice_columns
from bigquant_spark.spark.batch_sizes import configure_batch_sizes
from bigquant_spark.spark.column_selection import (
    ColumnNames,
    create_not_null_condition,
    list_input_names,
    list_names,
    select_columns,
    select_model_inputs,
)
from bigquant_spark.spark.io.scan_batch_size import limit_scan_batch_size

_log = logging.getLogger(__name__)

_VALIDATION_BATCH_ROWS = 64
_STREAMING_ERROR = "A streaming DataFrame cannot be sampled. Calibrate on a batch DataFrame."


def sample_rows(df: DataFrame, columns: ColumnNames, sample_size: int, model: Model) -> pa.Table:
    """Draws a seeded uniform sample of valid rows, and logs the counts of the rows that it excludes.

    Args:
        df: A batch DataFrame.
        columns: The model's input columns.
        sample_size: The maximum row count.
        model: The model whose preprocessor decides which rows are valid.

    Raises:
        InputError: `df` is a stream or has no valid row, or `sample_size` is not positive.
    """
    if sample_size < 1:
        raise InputError(f"sample_size must be at least 1, not {sample_size}.")
    if df.isStreaming:
        raise InputError(_STREAMING_ERROR)
    inputs = select_model_inputs(df, model, columns)
    configure_batch_sizes(df.sparkSession, model)
    limit_scan_batch_size(df, inputs, model)
    is_non_null = F.lit(True) if model.preprocessor.accepts_nulls else create_not_null_condition(inputs)
    ((row_count, non_null_count),) = df.agg(F.count(F.lit(1)), F.count(F.when(is_non_null, 1))).collect()
    non_null_rows = df.where(is_non_null).select(*(selected.udf_argument for selected in inputs))
    non_null_rows = non_null_rows.toDF(*(f"column {index}" for index in range(len(inputs))))
    # Oversamples by 10% for invalid rows, and by four standard deviations of the Bernoulli sample's size.
    fraction = min(1.0, (1.1 * sample_size + 4 * math.sqrt(sample_size)) / max(non_null_count, 1))
    candidates = non_null_rows.sample(fraction=fraction, seed=0).toArrow()

    errors = _find_row_errors(model, candidates)
    valid_indices = np.setdiff1d(np.arange(len(candidates)), list(errors))
    if not len(valid_indices):
        detail = f"; the first has the error {errors[0]!r}" if errors else ""
        raise InputError(
            f"There is no valid row in the columns {[column.name for column in inputs]}{detail}."
        )
    if non_null_count < row_count:
        null_count = row_count - non_null_count
        _log.warning("The sample excludes rows with a null input: %d of all %d.", null_count, row_count)
    for cause, count in Counter(map(parse_cause, errors.values())).most_common():
        _log.warning(
            "The sample excludes invalid rows (%s): %d of %d sampled.", cause, count, len(candidates)
        )
    sample = candidates.take(np.random.default_rng(0).permutation(valid_indices)[:sample_size])
    return rename_sample_columns(sample, model, columns)


def collect_example_rows(df: DataFrame, columns: ColumnNames, row_count: int) -> dict[str, list[Any]]:
    """The first rows without nulls, from which an importer takes the input shapes of a PyTorch module.

    Args:
        df: A batch DataFrame.
        columns: The model's input columns.
        row_count: The maximum row count.

    Returns:
        The values of each column, or of each named input. A vector, a struct or a list of columns gives lists.
    """
    if df.isStreaming:
        raise InputError(_STREAMING_ERROR)
    groups = columns if isinstance(columns, Mapping) else {name: name for name in list_names(columns)}
    inputs_by_group = [select_columns(df, list_names(names)) for names in groups.values()]
    is_non_null = create_not_null_condition([selected for inputs in inputs_by_group for selected in inputs])
    values = [
        inputs[0].column if len(inputs) == 1 else F.array(*(selected.column for selected in inputs))
        for inputs in inputs_by_group
    ]
    rows = df.where(is_non_null).select(*values).take(row_count)
    return {
        name: [row[index].toArray() if hasattr(row[index], "toArray") else row[index] for row in rows]
        for index, name in enumerate(groups)
    }


def rename_sample_columns(sample: pa.Table, model: Model, columns: ColumnNames) -> pa.Table:
    """Restores the user's column names, since a calibrated model stores them."""
    names = list_input_names(model, columns)
    if isinstance(columns, Mapping) and len(names) == len(model.graph.inputs):
        names = list(model.graph.inputs)
    return sample.rename_columns(names) if len(set(names)) == len(names) else sample


def _find_row_errors(model: Model, table: pa.Table) -> dict[int, str]:
    errors: dict[int, str] = {}
    for start in range(0, len(table), _VALIDATION_BATCH_ROWS):
        columns = slice_columns(table.columns, start, start + _VALIDATION_BATCH_ROWS)
        batch_errors = model.find_row_errors(columns)
        errors |= {start + row: error for row, error in batch_errors.items()}
    return errors
