"""Commits a job's files to a Delta table, in one transaction, through the `deltalake` package.

The manifest must change in the same commit as the rows. So it is written first, under a number, and the commit
records that number as the version of an application transaction, which the log keeps even after it is cleaned up.
"""

import contextlib
import json
import posixpath
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql.types import BinaryType, StructType, TimestampType

from bigquant_spark.errors import BigQuantError, InputError, SetupError
from bigquant_spark.spark.column_selection import convert_to_arrow_type
from bigquant_spark.spark.io.delta import (
    get_storage_options,
    get_table_uri,
    has_column_mapping,
    has_deltalake,
    open_delta_table,
)
from bigquant_spark.spark.io.paths import NULL_PARTITION_VALUE
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.layout import SUMMARY
from bigquant_spark.spark.job.manifest import Manifest, OutputFile
from bigquant_spark.spark.job.output import Commit, Output

if TYPE_CHECKING:
    from deltalake import DeltaTable, Schema

_APPLICATION_ID = "bigquant_spark"
_LOG_DIRECTORY = "_delta_log"
_STATE_DIRECTORY = "_bigquant"  # VACUUM skips names that start with an underscore
_JOURNAL = f"{_STATE_DIRECTORY}/journal.json"
# After these, the manifest no longer says which input files the table has rows for.
_REPLACING_OPERATIONS = "RESTORE", "TRUNCATE", "REPLACE TABLE", "CREATE OR REPLACE TABLE", "CLONE"
# The prefixes of table properties and column metadata that a writer must enforce or compute.
_WRITER_RULES = "delta.constraints.", "delta.invariants", "delta.generationExpression", "delta.identity."


class DeltaOutput(Output):
    """The table whose root is that of `file_system`."""

    def __init__(self, file_system: FileSystem) -> None:
        if not has_deltalake():
            raise SetupError("The Delta output format needs deltalake. Install bigquant_spark[deltalake].")
        location = file_system.get_location("")
        if location is None:
            raise InputError(
                f"deltalake cannot reach {file_system.uri}, as only Hadoop can. Write the table through Spark's "
                "Delta connector with --output-table."
            )
        self.file_system = file_system
        self.name = file_system.uri
        self._location = location.rstrip("/")

    def check_directory(self) -> None:
        try:
            names = self.file_system.list_directory()
        except NotADirectoryError:
            raise InputError(f"The output {self.name} is not a directory. Choose another path.") from None
        if _LOG_DIRECTORY in names or _STATE_DIRECTORY in names:
            return
        if other_names := [name for name in names if not name.startswith(".") and name != "lost+found"]:
            raise InputError(
                f"{self.name} holds {min(other_names)!r} and is not a Delta table, so it is not replaced. Remove "
                "it yourself, or choose another output directory."
            )

    def check_schema(self, schema: StructType, partition_by: Sequence[str], is_append: bool) -> None:
        delta_schema = _convert_schema(schema)
        for name in partition_by:
            # A directory's name has no time zone, and Delta's readers would each assume another.
            if isinstance(schema[name].dataType, TimestampType | BinaryType):
                raise InputError(
                    f"The Delta output cannot be partitioned by {name!r}, which has the type "
                    f"{schema[name].dataType.simpleString()}. Use a date, a string or a number."
                )
        table = self._open_table()
        if table is None:
            return
        keys = [
            *table.metadata().configuration,
            *(key for field in table.schema().fields for key in field.metadata),
        ]
        if has_column_mapping(table) or any(key.startswith(_WRITER_RULES) for key in keys):
            raise InputError(
                f"The table {self.name} has column mapping, constraints or generated columns, which only Spark's "
                "Delta connector applies. Write it with --output-table."
            )
        if is_append and not _has_layout(table, delta_schema, partition_by):
            raise InputError(
                f"The columns or partitions of the table {self.name} are not those of this run, "
                f"{schema.simpleString()}. Add --overwrite instead of --incremental to score all the input again."
            )

    def recover(self) -> None:
        """Moves the files of a commit that did not reach the log back to the checkpoint."""
        file_system = self.file_system
        if not file_system.exists(_STATE_DIRECTORY):
            return
        sequence_number = _get_sequence_number(self._open_table())
        if file_system.exists(_JOURNAL):
            journal = json.loads(file_system.read_bytes(_JOURNAL))
            if journal["sequence_number"] == sequence_number:
                file_system.write_bytes(SUMMARY, journal["summary"].encode())
            else:
                file_system.map_files(
                    lambda paths: self._restore_file(*paths), journal["staged_paths"].items()
                )
            file_system.delete_path(_JOURNAL)
        for name in file_system.list_directory(_STATE_DIRECTORY):
            if f"{_STATE_DIRECTORY}/{name}" != _get_manifest_path(sequence_number):
                file_system.delete_path(f"{_STATE_DIRECTORY}/{name}")

    def exists(self) -> bool:
        return self._open_table() is not None

    def has_rows(self) -> bool:
        """A file without statistics is assumed to have a row."""
        table = self._open_table()
        if table is None:
            return False
        return any(count != 0 for count in pa.table(table.get_add_actions())["num_records"].to_pylist())

    def read_manifest(self) -> Manifest | None:
        table = self._open_table()
        path = _get_manifest_path(_get_sequence_number(table))
        if table is None or not self.file_system.exists(path):
            return None
        manifest = Manifest.from_json(self.file_system.read_bytes(path))
        with self._translate_errors():
            for entry in table.history():
                if entry.get("bigquantRunId") == manifest.run_id:
                    break
                if _replaces_rows(entry):
                    return None
        return manifest

    def commit(self, commit: Commit) -> None:
        self.check_schema(commit.schema, commit.partition_by, commit.is_append)
        file_system = self.file_system
        table = self._open_table()
        sequence_number = _get_sequence_number(table) + 1
        new_files = [file for file in commit.manifest.output_files if file.path in commit.staged_paths]
        staged_paths = {file.path: commit.staged_paths[file.path] for file in new_files}
        journal = {
            "sequence_number": sequence_number,
            "staged_paths": staged_paths,
            "summary": commit.summary,
        }
        commit.check_lock()
        file_system.create_directory(_STATE_DIRECTORY)
        file_system.replace_file(_get_manifest_path(sequence_number), commit.manifest.to_json().encode())
        file_system.replace_file(_JOURNAL, json.dumps(journal).encode())
        file_system.map_files(lambda path: self._move_file(staged_paths[path], path), staged_paths)
        directories = {"", *map(posixpath.dirname, staged_paths)}
        file_system.map_files(file_system.sync, [*staged_paths, *directories])
        commit.check_lock()
        with self._translate_errors():
            self._write_log_entry(table, commit, new_files, sequence_number)

    def _write_log_entry(
        self, table: DeltaTable | None, commit: Commit, files: Sequence[OutputFile], sequence_number: int
    ) -> None:
        from deltalake.transaction import (
            AddAction,
            CommitProperties,
            Transaction,
            create_table_with_add_actions,
        )

        now = time.time_ns() // 1_000_000
        actions = [
            AddAction(
                file.path,
                file.size,
                _parse_partition_values(file.path, commit.partition_by),
                now,
                data_change=True,
                stats=json.dumps({"numRecords": file.rows}),
            )
            for file in files
        ]
        properties = CommitProperties(
            custom_metadata={
                "bigquantRunId": commit.manifest.run_id,
                "bigquantModelHash": commit.manifest.model_hash,
            },
            app_transactions=[Transaction(_APPLICATION_ID, sequence_number)],
        )
        schema = _convert_schema(commit.schema)
        if table is not None and _has_layout(table, schema, commit.partition_by):
            mode = "append" if commit.is_append else "overwrite"
            table.create_write_transaction(
                [*actions], mode, schema, commit.partition_by, commit_properties=properties
            )
            return
        metadata = None if table is None else table.metadata()
        create_table_with_add_actions(
            get_table_uri(self._location),
            schema,
            actions,
            mode="error" if table is None else "overwrite",
            partition_by=commit.partition_by,
            name=metadata.name if metadata else None,
            description=metadata.description if metadata else None,
            configuration=metadata.configuration if metadata else None,
            storage_options=get_storage_options(self._location),
            commit_properties=properties,
        )

    def _open_table(self) -> DeltaTable | None:
        from deltalake.exceptions import TableNotFoundError

        if not self.file_system.exists(_LOG_DIRECTORY):
            return None
        with self._translate_errors(), contextlib.suppress(TableNotFoundError):  # its first commit was killed
            return open_delta_table(self._location)
        return None

    def _move_file(self, source: str, destination: str) -> None:
        self.file_system.create_directory(posixpath.dirname(destination))
        self.file_system.move_path(source, destination)

    def _restore_file(self, final_path: str, staged_path: str) -> None:
        if self.file_system.exists(final_path):
            self._move_file(final_path, staged_path)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from deltalake.exceptions import DeltaError

        try:
            yield
        except DeltaError as error:
            raise BigQuantError(f"deltalake failed on the table {self.name}: {error}") from error


def _get_sequence_number(table: DeltaTable | None) -> int:
    """The number of runs that have committed."""
    return 0 if table is None else table.transaction_version(_APPLICATION_ID) or 0


def _get_manifest_path(sequence_number: int) -> str:
    return f"{_STATE_DIRECTORY}/manifest-{sequence_number}.json"


def _replaces_rows(history_entry: dict[str, Any]) -> bool:
    is_overwrite = history_entry.get("operationParameters", {}).get("mode") == "Overwrite"
    return is_overwrite or history_entry.get("operation", "").startswith(_REPLACING_OPERATIONS)


def _convert_schema(schema: StructType) -> Schema:
    from deltalake import Schema

    for field in schema.toNullable():
        try:
            Schema.from_arrow(pa.schema([(field.name, convert_to_arrow_type(field.dataType))]))
        except Exception as error:  # deltalake raises the base class
            raise InputError(
                f"Delta has no type for column {field.name!r} ({field.dataType.simpleString()}). Omit it from --keep."
            ) from error
    return Schema.from_arrow(pa.schema(convert_to_arrow_type(schema.toNullable())))


def _has_layout(table: DeltaTable, schema: Schema, partition_by: Sequence[str]) -> bool:
    """Ignores the columns' comments."""
    has_columns = pa.schema(table.schema().to_arrow()).equals(pa.schema(schema.to_arrow()))
    return has_columns and table.metadata().partition_columns == list(partition_by)


def _parse_partition_values(path: str, partition_by: Sequence[str]) -> dict[str, str | None]:
    values = (directory.partition("=")[2] for directory in path.split("/")[:-1])
    return {
        name: None if value == NULL_PARTITION_VALUE else unquote(value)
        for name, value in zip(partition_by, values, strict=True)
    }
