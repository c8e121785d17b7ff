"""A baseline whose workers read and write Parquet with pyarrow, as `run_job` does. It has no commit protocol."""

import functools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks.baselines import Runner

_BATCH_ROWS = 2000  # 2 MB, which stays in the cache


def score_in_workers(spark: SparkSession, runner: Runner, source: Path, output: Path) -> None:
    """One task for each file of `source`."""
    files = sorted(source.glob("*.parquet"))
    output.mkdir()

    def score_files(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index in batch["id"].to_pylist():
                _score_file(_get_loaded_runner(runner), files[index], output / files[index].name)
            yield batch

    spark.range(len(files), numPartitions=len(files)).mapInArrow(score_files, "id long").collect()


@functools.cache
def _get_loaded_runner(runner: Runner) -> Runner:
    """An equal runner from an earlier task of this worker has its model loaded."""
    return runner


def _score_file(runner: Runner, source: Path, destination: Path) -> None:
    schema = pa.schema({"id": pa.int64(), "prediction": pa.list_(pa.float32())})
    batch_size = max(1, _BATCH_ROWS // runner.batch_size) * runner.batch_size
    reader = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
    settings = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(destination, schema, **settings) as writer:
        for batch in reader.iter_batches(batch_size, use_threads=False):
            outputs = runner(batch["input"].flatten().to_numpy().reshape(len(batch), -1))
            predictions = pa.FixedSizeListArray.from_arrays(outputs.ravel(), outputs.shape[1])
            writer.write_batch(pa.record_batch([batch["id"], predictions.cast(schema.types[1])], schema))
