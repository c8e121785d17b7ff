"""Scores a job's input into a checkpoint directory, with the fastest writer that gives the correct files."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import convert_to_arrow_type
from bigquant_spark.spark.io.paths import requires_arrow
from bigquant_spark.spark.io.source import ScoringPlan
from bigquant_spark.spark.io.split_scheduler import TaskPlan
from bigquant_spark.spark.job import spark_writer
from bigquant_spark.spark.job.checkpoint import Checkpoint, CheckpointKey, create_checkpoint
from bigquant_spark.spark.job.progress import ProgressCallback, count_spark_output_rows, poll_progress
from bigquant_spark.spark.job.row_counts import count_staged_rows
from bigquant_spark.spark.job.schema import OutputSchema
from bigquant_spark.spark.job.statistics import CollectorFactory
from bigquant_spark.spark.job.transaction import Transaction
from bigquant_spark.spark.job.writing.compaction import SplitFile, merge_small_files
from bigquant_spark.spark.job.writing.file_format import create_file_format, find_unsupported_feature
from bigquant_spark.spark.job.writing.file_writer import Destination, FileWriter
from bigquant_spark.spark.job.writing.split_record import RowCounts, SplitRecord
from bigquant_spark.spark.job.writing.split_writer import ScoringTask, SplitWriter
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.session import count_task_slots
from bigquant_spark.spark.tasks import Batches, collect_results, create_result_batch, map_on_executors
from bigquant_spark.spark.worker import get_kernel_set_name
from bigquant_spark.storage import is_reachable

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagedRows:
    """The result of scoring, including the splits that were resumed.

    Attributes:
        directory: The directory to which the paths of `files` are relative.
        files: Their row counts come from their footers.
        counts: What the scoring tasks counted.
        kernel_sets: The names of the kernel sets that scored the rows.
        statistics: The result of each StatisticsCollector.
        blank_line_counts: Those of the splits' CSV files, by path.
        resumed_rows: The number of rows that an earlier run scored.
        restart_reason: Why the splits of an interrupted run were discarded, or None.
        seconds: The duration of scoring and writing.
    """

    directory: str
    files: list[SplitFile]
    counts: RowCounts
    kernel_sets: list[str]
    statistics: list[bytes]
    blank_line_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    resumed_rows: int = 0
    restart_reason: str | None = None
    seconds: float = 0


class Stager:
    """Chooses the writer and the output's schema.

    Args:
        spark: The session.
        transaction: The locked output.
        plan: The input.
        request: The request of `plan`.
        partition_by: The partition columns of the output.
        previous_schema: The schema to append to, or None.

    Attributes:
        schema: The output's columns.
        spark_writer_reason: Why Spark writes the files, or None if the workers do.
    """

    def __init__(
        self,
        spark: SparkSession,
        transaction: Transaction,
        plan: ScoringPlan,
        request: ScoringRequest,
        partition_by: Sequence[str],
        previous_schema: StructType | None,
    ) -> None:
        self._spark = spark
        self._transaction = transaction
        self._file_system = transaction.output.file_system
        self._plan = plan
        self._request = request
        self._is_append = previous_schema is not None
        self._task_plan = plan.plan_tasks() if plan.spark_reader_reason is None else None
        self._scored: DataFrame | None = None
        if self._task_plan:
            fields = [*self._task_plan.kept_fields, *self._task_plan.request.get_result_fields()]
            self.schema = OutputSchema.from_fields(
                fields, partition_by, previous_schema, is_cast_by_workers=True
            )
            self.spark_writer_reason = self._find_spark_writer_reason()
            if self.spark_writer_reason is None:
                return
        self._scored = plan.score_rows(None)
        self.schema = OutputSchema.from_fields(
            self._scored.schema.fields, partition_by, previous_schema, is_cast_by_workers=False
        )
        if not self._task_plan:
            self.spark_writer_reason = self._find_spark_writer_reason()

    def _find_spark_writer_reason(self) -> str | None:
        uri = self._file_system.uri
        can_spark_write = not requires_arrow(self._spark, uri)
        if not self._task_plan and can_spark_write and self._transaction.output.prefers_spark_writer:
            return "it reads the input"
        reason = find_unsupported_feature(self._spark, self.schema.output, self.schema.partition_by)
        if not (reason or self._can_workers_open_output()):
            reason = f"the workers cannot open {uri}"
        if reason and not can_spark_write:
            raise InputError(
                f"Only Spark can write this output, since {reason}, but Spark cannot open {uri}."
            )
        return reason

    def _can_workers_open_output(self) -> bool:
        location = self._file_system.get_location(self._transaction.lock_path)
        if location is None or not is_reachable(location):
            return False
        return all(map_on_executors(self._spark, is_reachable, [location] * count_task_slots(self._spark)))

    def stage_rows(
        self,
        key: CheckpointKey,
        interrupted: Checkpoint | None,
        create_collector: CollectorFactory | None,
        report_progress: ProgressCallback,
    ) -> StagedRows:
        """Resumes `interrupted` if `key` matches it, and otherwise deletes it."""
        checkpoint, restart_reason = self._open_checkpoint(key, interrupted)
        if restart_reason:
            _log.warning("Not resuming the interrupted run, since %s.", redact_credentials(restart_reason))
        start_time = time.monotonic()
        if self._scored is None:
            staged = self._stage_tasks(checkpoint, create_collector, report_progress)
        else:
            stage = self._stage_with_spark if self.spark_writer_reason else self._stage_scored_rows
            staged = stage(self._scored, checkpoint, report_progress)
            if create_collector:
                staged = dataclasses.replace(staged, statistics=self._collect_statistics(create_collector))
        return dataclasses.replace(
            staged, restart_reason=restart_reason, seconds=time.monotonic() - start_time
        )

    def _open_checkpoint(
        self, key: CheckpointKey, interrupted: Checkpoint | None
    ) -> tuple[Checkpoint, str | None]:
        run_id = self._transaction.run_id
        if self._task_plan is None or self._scored is not None:
            if self._task_plan:
                reason = f"Spark writes the output, as {self.spark_writer_reason}"
            else:
                reason = (
                    f"Spark reads the input, as {self._plan.spark_reader_reason or 'it is a catalog table'}"
                )
            return create_checkpoint(self._file_system, run_id, None), reason if interrupted else None
        key = dataclasses.replace(
            key, schema=self.schema.output.json(), shard_count=self._task_plan.shard_count
        )
        mismatch = interrupted.find_mismatch(key, self._plan.input_files) if interrupted else None
        if interrupted and not mismatch:
            return interrupted, None
        return create_checkpoint(self._file_system, run_id, key), mismatch

    def _stage_tasks(
        self,
        checkpoint: Checkpoint,
        create_collector: CollectorFactory | None,
        report_progress: ProgressCallback,
    ) -> StagedRows:
        """Each task reads, scores and writes its split."""
        task_plan = self._task_plan
        assert task_plan
        source, read_task = task_plan.create_tasks(
            [item for record in checkpoint.records for item in record.ranges]
        )
        writer = self._create_writer(checkpoint, task_plan)
        scorer = task_plan.request.create_scorer(self._spark)
        records_location = self._get_location(checkpoint.records_directory)
        task = ScoringTask(read_task, scorer, writer, records_location, create_collector)
        return self._run_writer(
            source, lambda batches: task.run(batches), writer, checkpoint, report_progress
        )

    def _stage_scored_rows(
        self, scored: DataFrame, checkpoint: Checkpoint, report_progress: ProgressCallback
    ) -> StagedRows:
        """Spark reads the rows and passes them to a UDF, and the workers write the result."""
        writer = self._create_writer(checkpoint, None)
        return self._run_writer(
            scored, lambda batches: writer.write_scored_task(batches), writer, checkpoint, report_progress
        )

    def _stage_with_spark(
        self, scored: DataFrame, checkpoint: Checkpoint, report_progress: ProgressCallback
    ) -> StagedRows:
        spark, directory = self._spark, checkpoint.data_directory
        kernel_sets = map_on_executors(spark, get_kernel_set_name, [""] * count_task_slots(spark))
        with poll_progress(
            spark, report_progress, lambda: count_spark_output_rows(spark), self._plan.row_count
        ):
            counts = spark_writer.write_with_spark(
                scored, self._request, self.schema, self._file_system.get_uri(directory)
            )
        files = spark_writer.list_written_files(spark, self._file_system, directory)
        return StagedRows(directory, files, counts, sorted(set(kernel_sets)), [])

    def _create_writer(self, checkpoint: Checkpoint, task_plan: TaskPlan | None) -> SplitWriter:
        destination = Destination(
            self._get_location(checkpoint.data_directory),
            self._get_location(self._transaction.lock_path),
            create_file_format(self._spark, self.schema.stored, self._request.output_column),
        )
        error_index = self.schema.scored.names.index(self._request.error_column)
        return SplitWriter(
            destination,
            pa.schema(convert_to_arrow_type(self.schema.output)),
            self.schema.create_sources(self._spark, task_plan.partition_values if task_plan else {}),
            self.schema.partition_by,
            error_index,
            error_index + 1 if self._request.reports_truncation else None,
            self._spark.sparkContext.accumulator(0),
        )

    def _run_writer(
        self,
        source: DataFrame,
        run_task: Callable[[Batches], Batches],
        writer: SplitWriter,
        checkpoint: Checkpoint,
        report_progress: ProgressCallback,
    ) -> StagedRows:
        """Spark returns one attempt's record for each task. No other new file in the directory is used."""
        resumed_rows = sum(record.counts.rows for record in checkpoint.records)
        with poll_progress(
            self._spark,
            report_progress,
            lambda: writer.written_rows.value,
            self._plan.row_count,
            resumed_rows,
        ):
            new_records = map(SplitRecord.from_json, collect_results(source, run_task))
        records = sorted([*checkpoint.records, *new_records], key=lambda record: record.ranges[:1])
        files = [(split, file) for split, record in enumerate(records) for file in record.files]
        if not (files or self._is_append or self.schema.partition_by):  # a reader needs the schema
            with FileWriter(writer.destination) as file_writer:
                file_writer.write_empty_file()
            files = [(0, file) for file in file_writer.files]
        files = merge_small_files(self._spark, writer.destination, files)
        return StagedRows(
            checkpoint.data_directory,
            count_staged_rows(self._file_system, writer.destination.data_location, files),
            RowCounts.merge(record.counts for record in records),
            sorted({record.kernel_set for record in records}),
            [record.statistics for record in records if record.statistics],
            {path: count for record in records for path, count in record.blank_line_counts.items()},
            resumed_rows,
        )

    def _collect_statistics(self, create_collector: CollectorFactory) -> list[bytes]:
        """A second pass over the model's inputs, for rows that no ScoringTask has read."""
        source, read_task = (self._task_plan or self._plan.plan_tasks()).create_tasks([])

        def collect_task(batches: Batches) -> Batches:
            collector = create_collector()
            for batch in read_task(batches).batches:
                collector.add_batch(batch.inputs)
            yield create_result_batch(collector.to_bytes())

        return collect_results(source, collect_task)

    def _get_location(self, path: str) -> str:
        location = self._file_system.get_location(path)
        assert location
        return location
