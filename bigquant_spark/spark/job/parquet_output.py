"""Commits to a directory of Parquet files.

Every file is staged and moved inside that directory, which is never renamed. So it can be a mount point or have
a read-only parent, and it keeps its mode, owner and ACL.
"""

import json
import posixpath

from pyspark.sql import SparkSession

from bigquant_spark.spark.errors import SPARK_ERRORS
from bigquant_spark.spark.io.parquet.file import READ_ERRORS
from bigquant_spark.spark.job import layout
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.layout import MANIFEST, SUCCESS, SUMMARY
from bigquant_spark.spark.job.manifest import Manifest
from bigquant_spark.spark.job.output import Commit, Output
from bigquant_spark.spark.job.recovery import recover_output
from bigquant_spark.spark.job.row_counts import create_row_counter

_JOURNAL_MESSAGE = (
    "A bigquant job is committing to this directory, or was killed while it did. Run it again to recover."
)


class ParquetOutput(Output):
    prefers_spark_writer = True

    def __init__(self, spark: SparkSession, file_system: FileSystem) -> None:
        self._spark = spark
        self.file_system = file_system
        self.name = file_system.uri

    def check_directory(self) -> None:
        layout.list_output_entries(self.file_system)

    def check_replaceable(self) -> None:
        layout.list_output_files(self.file_system)

    def recover(self) -> None:
        recover_output(self.file_system)

    def exists(self) -> bool:
        return bool(layout.list_output_entries(self.file_system))

    def has_rows(self) -> bool:
        """An unreadable file is assumed to have a row."""
        paths = [path for path in layout.list_output_files(self.file_system) if path.endswith(".parquet")]
        try:
            return any(map(create_row_counter(self._spark, self.name), map(self.file_system.get_uri, paths)))
        except (*SPARK_ERRORS, *READ_ERRORS):
            return True

    def read_manifest(self) -> Manifest | None:
        if not self.file_system.exists(MANIFEST):
            return None
        return Manifest.from_json(self.file_system.read_bytes(MANIFEST))

    def commit(self, commit: Commit) -> None:
        """Moving the manifest is the commit point. `recover` then does the remaining steps."""
        file_system = self.file_system
        staging = layout.STAGING_PREFIX + commit.manifest.run_id
        previous_paths = self._list_replaced_files(commit.is_append)
        removed_paths = [path for path in previous_paths if path != SUCCESS]
        journal = {"message": _JOURNAL_MESSAGE, "removed": removed_paths, "added": commit.staged_paths}
        file_system.create_directory(f"{staging}/previous")
        documents = {
            MANIFEST: commit.manifest.to_json(),
            SUMMARY: commit.summary,
            "journal": json.dumps(journal, indent=2),
        }
        for name, text in documents.items():
            file_system.write_bytes(f"{staging}/{name}", text.encode())
            file_system.sync(f"{staging}/{name}")
        if previous_paths:  # the new data must be durable before the old data or manifest is deleted
            file_system.map_files(file_system.sync, commit.staged_paths.values())

        commit.check_lock()
        if SUCCESS in previous_paths:
            file_system.move_path(SUCCESS, f"{staging}/previous/{SUCCESS}")
        journal_name = layout.get_journal_name(commit.manifest.run_id)
        file_system.move_path(f"{staging}/journal", journal_name)
        partitions = layout.list_partition_directories([*removed_paths, *commit.staged_paths])
        self._mark_partitions(partitions, journal_name)
        file_system.map_files(file_system.sync, ["", *partitions])
        # All old files leave before a new one arrives, so not even a reader that skips the journal sees both.
        layout.move_files(file_system, {path: f"{staging}/previous/{path}" for path in removed_paths})
        layout.move_files(file_system, {source: path for path, source in commit.staged_paths.items()})
        file_system.map_files(file_system.sync, ["", *partitions])
        file_system.move_path(f"{staging}/{MANIFEST}", MANIFEST)

    def _list_replaced_files(self, is_append: bool) -> list[str]:
        if not is_append:
            return layout.list_output_files(self.file_system)
        documents = [SUCCESS, MANIFEST, SUMMARY]
        replaced_names = {*documents, *map(layout.get_checksum_path, documents)}
        return [name for name in layout.list_output_entries(self.file_system) if name in replaced_names]

    def _mark_partitions(self, directories: list[str], journal_name: str) -> None:
        """Spark ignores a file beside partition directories, and a reader may open one partition by its path."""

        def write_marker(directory: str) -> None:
            self.file_system.create_directory(directory)
            self.file_system.write_bytes(posixpath.join(directory, journal_name), _JOURNAL_MESSAGE.encode())

        self.file_system.map_files(write_marker, directories)
