"""The function of a task that scores a split, writes its rows and records it in the checkpoint."""

import dataclasses
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import Accumulator

from bigquant_spark.errors import InputError
from bigquant_spark.native import kernel_set
from bigquant_spark.spark.io.splits import TaskInput, TaskReader, create_typed_batch, score_batch
from bigquant_spark.spark.job.statistics import CollectorFactory
from bigquant_spark.spark.job.writing.file_writer import Destination, FileWriter
from bigquant_spark.spark.job.writing.partitioning import split_by_partition
from bigquant_spark.spark.job.writing.split_record import RowCounts, SplitRecord
from bigquant_spark.spark.tasks import Batches, create_result_batch
from bigquant_spark.spark.worker import Scorer


@dataclass(frozen=True)
class ColumnSource:
    """Where a task finds the values of an output column.

    Attributes:
        index: The index among the kept and result columns, or None for a column of nulls.
        parsed_values: For a partition column of the input, its unparsed values and what Spark parses them to.
        non_null_error: For a column that fits the output's type only if all its values are null, the error message.
    """

    index: int | None
    parsed_values: tuple[pa.Array, pa.Array] | None = None
    non_null_error: str | None = None

    def get_values(self, columns: Sequence[pa.Array]) -> pa.Array:
        if self.index is None:
            return pa.nulls(len(columns[0]))
        if self.non_null_error:
            if pc.count(columns[self.index]).as_py():
                raise InputError(self.non_null_error)
            return pa.nulls(len(columns[0]))
        if self.parsed_values is None:
            return columns[self.index]
        texts, values = self.parsed_values
        return values.take(pc.index_in(columns[self.index].cast(texts.type), texts))


@dataclass(frozen=True)
class SplitWriter:
    """Takes the kept and result columns of each batch.

    Attributes:
        destination: Where and how to write.
        schema: The output's columns, including those of `partition_by`.
        sources: The source of each column of `schema`.
        partition_by: The columns that become directories.
        error_index, truncated_index: The indices of these result columns. The model may not report truncation.
        written_rows: The progress of the run.
    """

    destination: Destination
    schema: pa.Schema
    sources: list[ColumnSource]
    partition_by: list[str]
    error_index: int
    truncated_index: int | None
    written_rows: Accumulator[int]

    def write_rows(self, batches: Iterable[Sequence[pa.Array]]) -> SplitRecord:
        counts = RowCounts()
        stored_names = self.destination.file_format.schema.names
        with FileWriter(self.destination) as writer:
            for columns in filter(lambda columns: len(columns[0]), batches):
                is_truncated = None if self.truncated_index is None else columns[self.truncated_index]
                counts.add_batch(columns[self.error_index], is_truncated)
                batch = create_typed_batch(
                    [source.get_values(columns) for source in self.sources], self.schema
                )
                for directory, rows in split_by_partition(batch, self.partition_by):
                    writer.write_batch(directory, rows.select(stored_names))
        self.written_rows.add(counts.rows)
        return SplitRecord([], writer.files, counts, {}, kernel_set().name, b"")

    def write_scored_task(self, batches: Batches) -> Batches:
        """For rows that a UDF has scored. No record is stored, since their input ranges are unknown."""
        yield create_result_batch(self.write_rows(batch.columns for batch in batches).to_json())


@dataclass(frozen=True)
class ScoringTask:
    """Reads, scores and writes a split, and stores its record in the directory `records_location`."""

    read_task: TaskReader
    scorer: Scorer
    writer: SplitWriter
    records_location: str
    create_collector: CollectorFactory | None

    def run(self, batches: Batches) -> Batches:
        task_input = self.read_task(batches)
        record = self._score_split(task_input)
        if not record.counts.rows:  # an empty shard, or one that an earlier run finished
            return
        location = f"{self.records_location}/{secrets.token_hex(8)}.json"
        with self.writer.destination.create_file(location) as stream:
            stream.write(record.to_json())
        # The driver needs only the first range, to sort the splits. A split of images has thousands.
        yield create_result_batch(dataclasses.replace(record, ranges=record.ranges[:1]).to_json())

    def _score_split(self, task_input: TaskInput) -> SplitRecord:
        collector = self.create_collector() if self.create_collector else None

        def score_batches() -> Iterator[list[pa.Array]]:
            for batch in task_input.batches:
                observe_batch = collector.start_batch(batch.inputs) if collector else None
                yield score_batch(self.scorer, batch, observe_batch)

        record = self.writer.write_rows(score_batches())
        return dataclasses.replace(
            record,
            ranges=task_input.ranges,
            blank_line_counts=dict(task_input.blank_line_counts),
            statistics=collector.to_bytes() if collector else b"",
        )
