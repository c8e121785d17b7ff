"""Runs the scoring job: locks the output, stages the scored rows, and commits or rejects them."""

import collections
import dataclasses
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from pyspark.sql.types import StructType

from bigquant_spark import __version__
from bigquant_spark.errors import BigQuantError, InputError
from bigquant_spark.progress import show_progress
from bigquant_spark.spark.io.listing import EmptyInputError
from bigquant_spark.spark.io.parquet.scan import open_parquet
from bigquant_spark.spark.io.paths import escape_glob
from bigquant_spark.spark.io.source import InputSource, ScoringPlan
from bigquant_spark.spark.job import incremental, layout, preflight, preview
from bigquant_spark.spark.job.audit import Audit
from bigquant_spark.spark.job.checkpoint import CheckpointKey, compute_listing_digest, load_checkpoint
from bigquant_spark.spark.job.errors import wait_for_cancelled_tasks
from bigquant_spark.spark.job.manifest import Manifest, OutputFile
from bigquant_spark.spark.job.options import JobOptions
from bigquant_spark.spark.job.output import Commit, Output
from bigquant_spark.spark.job.overlap import check_overlap
from bigquant_spark.spark.job.row_counts import check_row_counts
from bigquant_spark.spark.job.staging import StagedRows, Stager
from bigquant_spark.spark.job.summary import Summary
from bigquant_spark.spark.job.transaction import Transaction, open_transaction
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.session import count_task_slots


class JobRunner:
    def __init__(
        self,
        source: InputSource,
        request: ScoringRequest,
        output: Output,
        options: JobOptions,
        audit: Audit | None,
    ) -> None:
        self._spark = source.spark
        self._source = source
        self._output = output
        self._options = options
        self._audit = audit
        self._manifest_options = _get_manifest_options(source, request, options)
        keep = request.kept_names
        if keep is not None:
            result_names = [field.name for field in request.get_result_fields()]
            output_names = {name.lower() for name in keep + result_names}
            keep += [name for name in options.partition_by if name.lower() not in output_names]
        self._request = dataclasses.replace(
            request, keep=keep, reports_truncation=request.model.preprocessor.can_truncate
        )

    def run(self) -> tuple[Summary, str | None]:
        """The summary, and the reason why the result failed a quality check, if it did."""
        source, output, model = self._source, self._output, self._request.model
        check_overlap(output.file_system.uri, self._options.summary_path, source.list_locations())
        with open_transaction(output) as transaction, wait_for_cancelled_tasks(self._spark):
            previous = self._read_appended_manifest()
            if previous and incremental.has_every_file(previous, source):
                return self._skip_run(transaction), None
            files = incremental.list_data_files(source, model) if self._options.incremental else []
            if previous:
                changes = incremental.compare_input_files(source, files, previous)
                if not changes.new:
                    return self._skip_run(transaction), None
                if self._options.allow_deleted_files:
                    deleted_paths = [*previous.deleted_files, *(file.path for file in changes.deleted)]
                    previous = dataclasses.replace(previous, deleted_files=deleted_paths)
                else:
                    incremental.reject_replaced_files(source, changes)
                source = source.exclude_files(changes.scored)
            try:
                plan, stager, staged = self._score_input(transaction, source, previous)
            except EmptyInputError:
                if previous is None:
                    raise
                return self._skip_run(transaction), None
            return self._publish_rows(transaction, plan, stager, staged, previous)

    def _skip_run(self, transaction: Transaction) -> Summary:
        """For an incremental run with no new row."""
        transaction.discard_checkpoint()
        return Summary(model_hash=self._request.model.content_hash, output=self._output.name)

    def _read_appended_manifest(self) -> Manifest | None:
        """None unless the run appends. Raises InputError if it may not change the earlier output."""
        output = self._output
        if not output.exists():
            return None
        if self._options.incremental:
            return incremental.check_appendable(
                output.read_manifest(), output.name, self._request.model, self._manifest_options
            )
        if not self._options.overwrite:
            raise InputError(
                f"{output.name} already exists. Choose another output, add --overwrite to replace it, or add "
                "--incremental to append the rows of new input files."
            )
        output.check_replaceable()
        return None

    def _score_input(
        self, transaction: Transaction, source: InputSource, previous: Manifest | None
    ) -> tuple[ScoringPlan, Stager, StagedRows]:
        spark, request, options, audit = self._spark, self._request, self._options, self._audit
        key = CheckpointKey(
            __version__,
            request.model.content_hash,
            self._manifest_options | (audit.get_options() if audit else {}),
            compute_listing_digest(source.listing),
            count_task_slots(spark),
        )
        interrupted = load_checkpoint(self._output.file_system)
        if interrupted:
            key = dataclasses.replace(key, slot_count=interrupted.get_slot_count(key))
        plan = source.plan_scoring(request, key.slot_count)
        # A file in an input directory may be a symbolic link into the output.
        check_overlap(
            self._output.file_system.uri, options.summary_path, [file.path for file in plan.input_files]
        )
        previous_schema = self._read_schema(previous) if previous else None
        stager = Stager(spark, transaction, plan, request, options.partition_by, previous_schema)
        self._output.check_schema(stager.schema.output, stager.schema.partition_by, previous is not None)
        requires_valid_row = options.max_error_rate != 1
        if requires_valid_row and not preflight.is_small_input(plan):
            preflight.require_valid_row(plan, request.error_column, source.name)
        create_collector = audit.create_collector_factory(spark, request, plan.row_count) if audit else None
        with show_progress("Scoring", log_unit="rows") as report_progress:
            staged = stager.stage_rows(key, interrupted, create_collector, report_progress)
        counts = staged.counts
        try:
            check_row_counts(plan.row_count, counts.rows, sum(file.rows for _, file in staged.files))
            if requires_valid_row and preflight.is_small_input(plan) and counts.errors == counts.rows > 0:
                preflight.require_valid_row(plan, request.error_column, source.name)
        except BigQuantError:
            transaction.discard_checkpoint()
            raise
        return plan, stager, staged

    def _read_schema(self, manifest: Manifest) -> StructType | None:
        """The schema of the earlier output. Manifests of the first release do not have it."""
        if manifest.schema:
            return StructType.fromJson(manifest.schema)
        if not manifest.output_files:
            return None
        uri = self._output.file_system.get_uri(manifest.output_files[0].path)
        return open_parquet(self._spark, [escape_glob(uri)]).df.schema

    def _publish_rows(
        self,
        transaction: Transaction,
        plan: ScoringPlan,
        stager: Stager,
        staged: StagedRows,
        previous: Manifest | None,
    ) -> tuple[Summary, str | None]:
        file_system = self._output.file_system
        audit_result, audit_failure = self._audit.evaluate(staged.statistics) if self._audit else (None, None)
        summary = dataclasses.replace(self._create_summary(plan, stager, staged), audit=audit_result)
        failure = summary.describe_excess_errors(self._options.max_error_rate) or audit_failure
        rejection = failure
        if not (failure or summary.rows or previous or self._options.allow_empty):
            rejection = "the input has 0 rows, and --allow-empty is not set"
        if self._options.show:
            uris = [file_system.get_uri(f"{staged.directory}/{file.path}") for _, file in staged.files]
            preview.print_rows(preview.read_first_rows(self._spark, uris, self._options.show))
        output_files, staged_paths = self._name_files(transaction.run_id, staged)
        manifest = Manifest(
            transaction.run_id,
            summary.model_hash,
            self._source.name,
            self._manifest_options,
            plan.input_files,
            output_files,
            stager.schema.output.jsonValue(),
        )
        is_rejected = rejection is not None and self._output.exists() and self._output.has_rows()
        if is_rejected:
            directory = file_system.get_uri(layout.REJECTED_DIRECTORY)
            summary = dataclasses.replace(summary, output=directory, rejected=rejection)
        elif previous:
            manifest = manifest.append_to(previous)
        commit = Commit(
            manifest,
            summary.to_json(),
            staged_paths,
            stager.schema.output,
            stager.schema.partition_by,
            previous is not None,
            transaction.check_lock,
        )
        (transaction.reject_output if is_rejected else transaction.commit_output)(commit)
        return summary, summary.rejected or failure

    def _create_summary(self, plan: ScoringPlan, stager: Stager, staged: StagedRows) -> Summary:
        writer_reason = stager.spark_writer_reason
        return Summary(
            **dataclasses.asdict(staged.counts),
            resumed_rows=staged.resumed_rows,
            restart_reason=staged.restart_reason,
            skipped_files=len(plan.skipped_files),
            skipped_lines=plan.count_skipped_lines(staged.blank_line_counts),
            seconds=round(staged.seconds, 3),
            rows_per_second=round((staged.counts.rows - staged.resumed_rows) / staged.seconds, 1),
            reader=plan.describe_reader(),
            writer=f"spark, since {writer_reason}" if writer_reason else "workers",
            kernel_sets=staged.kernel_sets,
            model_hash=self._request.model.content_hash,
            output=self._output.name,
            skipped=[file._asdict() for file in plan.skipped_files],
        )

    def _name_files(self, run_id: str, staged: StagedRows) -> tuple[list[OutputFile], dict[str, str]]:
        """The files under their final paths, and `Commit.staged_paths`."""
        existing_paths = self._output.file_system.list_files(staged.directory)
        file_counts: collections.Counter[int] = collections.Counter()
        output_files = []
        sources = {}
        for split, file in staged.files:
            name = layout.get_data_file_name(run_id, split, file_counts[split])
            path = posixpath.join(posixpath.dirname(file.path), name)
            file_counts[split] += 1
            output_files.append(OutputFile(path, split, file.size, file.rows))
            sources[path] = file.path
            if (checksum_path := layout.get_checksum_path(file.path)) in existing_paths:
                sources[layout.get_checksum_path(path)] = checksum_path
        return output_files, {path: f"{staged.directory}/{source}" for path, source in sources.items()}


def _get_manifest_options(
    source: InputSource, request: ScoringRequest, job_options: JobOptions
) -> dict[str, Any]:
    """The options that affect the output's rows, by the names of their flags. Omits those that are unset."""
    columns = request.columns
    options = {
        "column": [columns]
        if isinstance(columns, str)
        else dict(columns)
        if isinstance(columns, Mapping)
        else columns,
        "keep": request.kept_names,
        "top_k": request.top_k,
        "output_column": request.output_column,
        "truncated_column": request.truncated_column,
        "udf": request.udf,
        "format": source.format,
        "partition_by": job_options.partition_by or None,
        **dataclasses.asdict(source.text_options),
    }
    # As they are read back, with lists for tuples.
    return json.loads(json.dumps({name: value for name, value in options.items() if value is not None}))
