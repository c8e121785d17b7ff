"""The public functions that span layers: they import a source, and sample a Spark DataFrame."""

from collections.abc import Mapping, Sequence
from typing import Any

from bigquant_spark.errors import InputError
from bigquant_spark.importers import import_model_for_rows
from bigquant_spark.model import FloatModel, Model, QuantizedModel
from bigquant_spark.native import QuantParams
from bigquant_spark.preprocessing.lazy_arrow import is_instance
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.quantization.quantizer import quantize_model
from bigquant_spark.reports import comparison

ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_EXAMPLE_ROW_COUNT = 4


def quantize(
    source: Any,
    calibration: Any = None,
    *,
    columns: ColumnNames | None = None,
    sample_size: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    params: QuantParams = QuantParams(),  # noqa: B008
    **import_options: Any,
) -> QuantizedModel:
    """Quantizes a model.

    Args:
        source: A `FloatModel`, or anything that `import_model` takes.
        calibration: Rows as for `predict`, or a Spark DataFrame. They enable static quantization, which is
            faster, and validation against the float model.
        columns: The model's input columns in a Spark DataFrame. Defaults to all of its columns.
        sample_size: The number of rows to draw from a Spark DataFrame. The default depends on the model.
        tolerance: The maximum error of each output, relative to the float model.
        params: The largest quantized weight and activation.
        **import_options: Options of `import_model`, or of `with_options` if `source` is a `FloatModel`.

    Raises:
        InputError: An argument does not apply to `source`, or the rows do not match the model.
        ModelError: `source` cannot be imported.
        SetupError: `source` needs an extra that is not installed.
        AccuracyError: The outputs cannot be kept within `tolerance`.
    """
    if isinstance(source, QuantizedModel):
        raise InputError("source is already quantized. Pass the float model that it was made from.")
    if not isinstance(source, FloatModel):
        source = import_model_for_rows(
            source, _collect_examples(source, calibration, columns), **import_options
        )
    elif import_options:
        source = source.with_options(**import_options)
    rows = _collect_rows(source, calibration, columns, sample_size)
    return quantize_model(source, rows, tolerance=tolerance, params=params)


def compare(
    exact: Model,
    model: Model,
    rows: Any,
    *,
    columns: ColumnNames | None = None,
    sample_size: int | None = None,
) -> comparison.Comparison:
    """Measures the error of a model against a reference model: in its outputs, or for a task in its predictions.

    Args:
        exact: The reference, usually the float model.
        model: The model to measure.
        rows: Rows as for `predict`, or a Spark DataFrame.
        columns: The model's input columns in a Spark DataFrame. Defaults to all of its columns.
        sample_size: The number of rows to draw from a Spark DataFrame. The default depends on the model.

    Raises:
        InputError: The two models, or the rows and the models, do not match.
    """
    return comparison.compare(exact, model, _collect_rows(model, rows, columns, sample_size))


def _is_spark_frame(rows: Any) -> bool:
    return any(cls.__module__.startswith("pyspark.sql") for cls in type(rows).__mro__)


def _collect_examples(source: Any, rows: Any, columns: ColumnNames | None) -> Any:
    """Returns the first rows of a Spark DataFrame if `source` takes its input shapes from them, and else `rows`."""
    if not (_is_spark_frame(rows) and is_instance(source, "torch", "Module")):
        return rows
    from bigquant_spark.spark.sampling import collect_example_rows

    return collect_example_rows(rows, rows.columns if columns is None else columns, _EXAMPLE_ROW_COUNT)


def _collect_rows(model: Model, rows: Any, columns: ColumnNames | None, sample_size: int | None) -> Any:
    """Returns a sample of a Spark DataFrame, and any other `rows` as they are."""
    if not _is_spark_frame(rows):
        if columns is not None or sample_size is not None:
            raise InputError(
                f"columns and sample_size apply to a Spark DataFrame, not to {type(rows).__name__}. "
                "Pass only the rows to use."
            )
        return rows
    from bigquant_spark.spark.sampling import sample_rows

    if sample_size is None:
        sample_size = model.preprocessor.sample_size
    return sample_rows(rows, rows.columns if columns is None else columns, sample_size, model)
