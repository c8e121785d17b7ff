"""The interface between the job and an output format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql.types import StructType

from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.manifest import Manifest


@dataclass(frozen=True)
class Commit:
    """The verified result of a run.

    Attributes:
        manifest: Describes the whole output. After an append, it also lists the files of earlier runs.
        summary: The content of `_summary.json`.
        staged_paths: The current path of each new file by its final path, both relative to the file system's root.
            The files are Parquet, in `column=value` directories that replace the `partition_by` columns. Hadoop's
            hidden checksum files are included here, but not in `manifest.output_files`.
        schema: All columns, including those of `partition_by`.
        partition_by: The partition columns.
        is_append: Whether the earlier rows remain. Otherwise the commit replaces them.
        check_lock: Raises BigQuantError if the run has lost its lock. Call it just before the first visible change.
    """

    manifest: Manifest
    summary: str
    staged_paths: dict[str, str]
    schema: StructType
    partition_by: list[str]
    is_append: bool
    check_lock: Callable[[], None]


class Output(ABC):
    """Where a job commits its rows. The job calls every method but `check_directory` under the lock.

    Attributes:
        file_system: Its root holds the lock, the checkpoint and a rejected result, all under hidden names.
        name: The output's URI or table name, for the summary and for messages.
        prefers_spark_writer: Whether Spark writes the rows that it reads. Its timestamps are INT96 by default.
    """

    file_system: FileSystem
    name: str
    prefers_spark_writer = False

    @abstractmethod
    def check_directory(self) -> None:
        """Raises InputError if the directory holds unrelated data, before the job writes a lock file into it."""

    def check_replaceable(self) -> None:  # noqa: B027 (optional)
        """Raises InputError if `overwrite` would delete unrelated data. Called before scoring."""

    def check_schema(self, schema: StructType, partition_by: list[str], is_append: bool) -> None:  # noqa: B027
        """Raises InputError if `commit` would reject these fields of Commit. Called before scoring."""

    @abstractmethod
    def recover(self) -> None:
        """Completes or undoes an interrupted commit. Called at the start and at the end of every run."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is an earlier output, which only `overwrite` or `incremental` may change."""

    @abstractmethod
    def has_rows(self) -> bool:
        """Whether the earlier output has a row, so that a result of poor quality must not replace it."""

    @abstractmethod
    def read_manifest(self) -> Manifest | None:
        """The manifest of the last commit, or None if the output has none."""

    @abstractmethod
    def commit(self, commit: Commit) -> None:
        """Publishes the rows and the manifest atomically. The job then deletes any files that remain staged."""
