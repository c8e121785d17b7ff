"""Sizes Spark's Arrow batches for a model's rows. Spark's defaults assume rows of a few numbers."""

from pyspark.sql import SparkSession

from bigquant_spark.model import Model
from bigquant_spark.postprocessing import Postprocessor
from bigquant_spark.spark.session import lower_size_limit, set_default

COLUMNAR_INPUT_KEY = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"

# Small enough to stay in cache on both sides of the socket, and large enough to amortize a call's overhead.
_INPUT_BATCH_BYTES = 2 << 20
_MAX_OUTPUT_BATCH_BYTES = 32 << 20
_DEFAULT_BATCH_ROWS = 10_000  # Spark's maxRecordsPerBatch
_LIST_ELEMENT_BYTES = 32  # a short sentence


def get_max_batch_rows(model: Model, postprocessor: Postprocessor | None) -> int:
    """The row count at which a batch of predictions reaches its size limit."""
    return max(1, _MAX_OUTPUT_BATCH_BYTES // max(1, model.estimate_prediction_bytes(postprocessor)))


def configure_batch_sizes(
    spark: SparkSession, model: Model, postprocessor: Postprocessor | None = None, list_inputs: bool = False
) -> None:
    """Limits the Arrow batches to and from the workers, if `model`'s rows would make them too large."""
    max_rows = get_max_batch_rows(model, postprocessor)
    row_bytes = model.preprocessor.estimate_row_bytes(model.graph)
    if row_bytes * _DEFAULT_BATCH_ROWS > _INPUT_BATCH_BYTES:
        max_bytes = _INPUT_BATCH_BYTES
        # The size of these predictions is proportional to that of their inputs, so no row limit bounds it.
        if model.preprocessor.splitter:
            max_bytes = min(max_bytes, max_rows * row_bytes)
        elif list_inputs:
            max_bytes = min(max_bytes, max_rows * _LIST_ELEMENT_BYTES)
        lower_size_limit(spark, "spark.sql.execution.arrow.maxBytesPerBatch", max_bytes)
    # With columnar input, Spark converts a file's columns to rows and back around the UDF, value by value.
    set_default(spark, COLUMNAR_INPUT_KEY, "false")
    if max_rows < _DEFAULT_BATCH_ROWS:
        lower_size_limit(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", max_rows)
