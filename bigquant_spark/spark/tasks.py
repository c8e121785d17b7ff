"""Runs Python functions on the executors as indexed Spark tasks, also over Spark Connect."""

import itertools
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from bigquant_spark.native import split_evenly
from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.binary_arrays import create_binary_array
from bigquant_spark.spark.session import count_task_slots, is_local

# The input and the output of a `mapInArrow` function.
Batches = Iterator[pa.RecordBatch]

# When an input is repartitioned, this many tasks for each slot balance the load.
TASKS_PER_SLOT = 4

# In local mode, the driver handles this many items in less time than a Spark job takes.
_MAX_DRIVER_ITEMS = 256
# Spark sends a task's input after its closure, and Nagle's algorithm delays a short second write by 40 ms.
_PADDING_BYTES = 256 << 10
_MAX_SIZE_ESTIMATE_BYTES = 1 << 30  # far above any practical broadcast join threshold
_RANGE_ROW_BYTES = 16  # in Spark's size estimate


def serialize_value(value: object) -> bytes:
    """Compressed, since the JVM holds several copies of a closure or a result, and lists of files are repetitive."""
    return zlib.compress(pickle.dumps(value), 1)


def deserialize_value(serialized: bytes) -> Any:
    return pickle.loads(zlib.decompress(serialized))


def map_on_executors[T](spark: SparkSession, function: Callable[[str], T], items: Sequence[str]) -> list[T]:
    """`function(item)` for each item, computed on the executors, whose storage may not be the driver's."""
    if is_local(spark) and len(items) <= _MAX_DRIVER_ITEMS:
        return list(map(function, items))
    ranges = split_evenly(len(items), count_task_slots(spark))
    partitions = [serialize_value(items[indices.start : indices.stop]) for indices in ranges]

    def map_partition(task_index: int) -> list[T]:
        return list(map(function, deserialize_value(partitions[task_index])))

    return list(itertools.chain(*run_tasks(spark, map_partition, len(partitions))))


def run_tasks[T](spark: SparkSession, function: Callable[[int], T], task_count: int) -> list[T]:
    """`function(index)` for each index below `task_count`, each in a Spark task of its own."""

    def run_task(batches: Batches) -> Batches:
        for task_index in read_task_indices(batches):
            yield create_result_batch(serialize_value(function(task_index)))

    return list(map(deserialize_value, collect_results(create_task_indices(spark, task_count), run_task)))


def collect_results(df: DataFrame, function: Callable[[Batches], Batches]) -> list[bytes]:
    """Runs `function`, which yields batches of `create_result_batch`, on each partition of `df`."""
    return [bytes(row.result) for row in df.mapInArrow(function, "result binary").collect()]


def create_result_batch(result: bytes) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([create_binary_array([result])], ["result"])


def create_task_indices(spark: SparkSession, task_count: int, result_bytes: int = 0) -> DataFrame:
    """A DataFrame with one partition for each task, whose only row holds the task's index.

    Spark estimates the size of a `mapInArrow` result as that of its input, and a join broadcasts a side that
    seems small. So the underlying range has about `result_bytes`, and each task keeps only its first row.
    """
    partition_count = max(1, task_count)
    stride = 1 + min(result_bytes, _MAX_SIZE_ESTIMATE_BYTES) // (_RANGE_ROW_BYTES * partition_count)
    padding = f"space({_PADDING_BYTES} + int(id div {stride}))"  # a constant would be inlined in the plan
    rows = f"range(0, {task_count * stride}, 1, {partition_count}) WHERE id % {stride} = 0"
    return spark.sql(f"SELECT id div {stride} AS task, {padding} AS padding FROM {rows}")


def read_task_indices(batches: Batches) -> list[int]:
    """The indices in a partition of `create_task_indices`. Spark discards a worker that leaves input unread."""
    return [int(index) for batch in batches for index in arrow.view_numbers(batch.column(0))]


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Up to `count` evenly spaced items."""
    return [items[partition.start] for partition in split_evenly(len(items), count)]
