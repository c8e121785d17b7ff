"""A baseline behind `predict_batch_udf`. As a job: spark-submit baseline_job.py PICKLED_RUNNER INPUT OUTPUT."""

import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType

from benchmarks.baseline_preprocessing import ImagePreprocessor, TextPreprocessor
from benchmarks.baselines import Runner

Scorer = Callable[[Path], DataFrame]

_ELEMENTS_PER_BATCH = 1 << 19  # 2 MiB, the fastest size to transfer to Python


def make_baseline_scorer(spark: SparkSession, runner: Runner, row_shape: tuple[int, ...]) -> Scorer:
    """Sets the session's batch sizes to a multiple of `runner.batch_size`, and builds the scoring query."""
    if isinstance(runner.preprocessor, TextPreprocessor):
        batch_size = 4096  # large, so that sorting by length leaves little padding
    elif isinstance(runner.preprocessor, ImagePreprocessor):
        batch_size = 8
    else:
        batch_size = min(_ELEMENTS_PER_BATCH // math.prod(row_shape), 10_000)
    batch_size = max(1, batch_size // runner.batch_size) * runner.batch_size
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", batch_size)
    spark.conf.set("spark.sql.parquet.columnarReaderBatchSize", batch_size)
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")  # as `score` does
    udf = predict_batch_udf(
        lambda: runner,
        return_type=ArrayType(FloatType()),
        batch_size=batch_size,
        input_tensor_shapes=[list(row_shape)] if row_shape else None,
    )
    return lambda path: spark.read.parquet(str(path)).select("id", udf("input").alias("prediction"))


if __name__ == "__main__":
    runner_path, source, output = map(Path, sys.argv[1:])
    scorer = make_baseline_scorer(SparkSession.builder.getOrCreate(), *pickle.loads(runner_path.read_bytes()))
    scorer(source).write.parquet(str(output))
