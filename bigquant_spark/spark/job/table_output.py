"""Writes a job's staged files to a table through Spark's catalog. A table name is only ever parsed as a name.

A catalog cannot commit the manifest together with the rows. So the manifest stays in the staging directory, and is
trusted only while the table has the number of rows that it lists.
"""

import collections
import functools
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from bigquant_spark.errors import BigQuantError, InputError
from bigquant_spark.spark.column_selection import quote_name
from bigquant_spark.spark.errors import SPARK_ERRORS, get_error_message, translate_read_errors
from bigquant_spark.spark.io.paths import escape_glob
from bigquant_spark.spark.job.errors import wait_for_cancelled_tasks
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.manifest import Manifest
from bigquant_spark.spark.job.output import Commit, Output
from bigquant_spark.spark.job.table_backup import TableBackup, count_table_rows, insert_rows

# Hidden, like the lock and the checkpoint.
_MANIFEST = ".bigquant-table-manifest.json"
_PENDING_MANIFEST = ".bigquant-table-pending.json"


class TableOutput(Output):
    """The table `name`.

    Args:
        spark: A session whose catalog has the table, or can create it.
        name: The table's name, which may include its catalog and database.
        file_system: The staging directory, which Spark must be able to read.
        provider: The format of a new table. The default is the catalog's.
    """

    def __init__(
        self, spark: SparkSession, name: str, file_system: FileSystem, provider: str | None = None
    ) -> None:
        self._spark = spark
        self._provider = provider
        self.name = name
        self.file_system = file_system
        self._backup = TableBackup(spark, name, file_system)

    def check_directory(self) -> None:
        try:
            names = [name for name in self.file_system.list_directory() if not name.startswith(".")]
        except NotADirectoryError:
            raise InputError(f"{self.file_system.uri} is not a directory. Choose another path.") from None
        if names:
            raise InputError(
                f"With --output-table, {self.file_system.uri} is only a staging directory, but it holds "
                f"{min(names)!r}. Choose an empty directory."
            )

    def check_schema(self, schema: StructType, partition_by: Sequence[str], is_append: bool) -> None:
        """An existing table keeps its definition, so it must have this run's columns."""
        if not self.exists():
            database = ".".join(map(quote_name, parse_table_name(self._spark, self.name)[:-1]))
            if database and not self._spark.catalog.databaseExists(database):
                raise InputError(
                    f"There is no database {database} for the table {self.name}. Create it first."
                )
            return
        table_schema = self._spark.table(self.name).schema
        if _get_column_types(table_schema) != _get_column_types(schema):
            raise InputError(
                f"The table {self.name} has the columns {table_schema.simpleString()}, but this run writes "
                f"{schema.simpleString()}. Drop the table, or choose another name."
            )
        columns = self._spark.catalog.listColumns(self.name) if partition_by else []
        partition_names = [column.name for column in columns if column.isPartition]
        if set(map(str.lower, partition_names)) != set(map(str.lower, partition_by)):
            raise InputError(
                f"The table {self.name} is partitioned by {partition_names}, not by {list(partition_by)}. Drop the "
                "table, or omit --partition-by to keep its partitioning."
            )

    def recover(self) -> None:
        """Undoes an interrupted overwrite, and adopts the manifest of an append whose rows arrived."""
        self._backup.recover()
        if self.file_system.exists(_PENDING_MANIFEST):
            if self._read_matching_manifest(_PENDING_MANIFEST):
                self.file_system.move_path(_PENDING_MANIFEST, _MANIFEST)
            else:
                self.file_system.delete_path(_PENDING_MANIFEST)

    def exists(self) -> bool:
        with translate_read_errors(f"The table {self.name} cannot be opened"):
            return self._spark.catalog.tableExists(self.name)

    def has_rows(self) -> bool:
        return self.exists() and not self._spark.table(self.name).isEmpty()

    def read_manifest(self) -> Manifest | None:
        return self._read_matching_manifest(_MANIFEST)

    def commit(self, commit: Commit) -> None:
        self.check_schema(commit.schema, commit.partition_by, commit.is_append)
        rows = self._read_staged_rows(commit)
        row_count = _count_rows(commit.manifest)
        if self.exists() and not commit.is_append:
            self._backup.save_rows(row_count)
        commit.check_lock()
        if commit.is_append:
            self._write_manifest(_PENDING_MANIFEST, commit.manifest)
        elif (previous := self._load_manifest(_MANIFEST)) and _count_rows(previous) == row_count:
            self.file_system.delete_path(_MANIFEST)  # it would match both the old rows and the new
        try:
            if self.exists():
                with wait_for_cancelled_tasks(self._spark):  # they share a directory with the restore
                    insert_rows(self._spark, self.name, rows, overwrite=not commit.is_append)
            else:
                rows.write.saveAsTable(self.name, self._provider, partitionBy=commit.partition_by or None)
        except SPARK_ERRORS as error:
            raise BigQuantError(
                f"Spark could not write the table {self.name}: {get_error_message(error)}\n"
                "Run the job again, which resumes its finished splits."
            ) from error
        self._write_manifest(_MANIFEST, commit.manifest)
        self.file_system.delete_path(_PENDING_MANIFEST)
        self._backup.delete_rows()

    def _read_staged_rows(self, commit: Commit) -> DataFrame:
        uris_by_base = collections.defaultdict(list)
        for file in commit.manifest.output_files:
            if staged_path := commit.staged_paths.get(file.path):
                uri = self.file_system.get_uri(staged_path)
                uris_by_base[uri.rsplit("/", len(commit.partition_by) + 1)[0]].append(escape_glob(uri))
        frames = [
            self._spark.read.schema(commit.schema).option("basePath", base).parquet(*uris)
            for base, uris in uris_by_base.items()
        ]
        return functools.reduce(DataFrame.union, frames or [self._spark.createDataFrame([], commit.schema)])

    def _write_manifest(self, path: str, manifest: Manifest) -> None:
        self.file_system.replace_file(path, manifest.to_json().encode())

    def _load_manifest(self, path: str) -> Manifest | None:
        return (
            Manifest.from_json(self.file_system.read_bytes(path)) if self.file_system.exists(path) else None
        )

    def _read_matching_manifest(self, path: str) -> Manifest | None:
        manifest = self._load_manifest(path)
        if not (manifest and self.exists()):
            return None
        return manifest if count_table_rows(self._spark, self.name) == _count_rows(manifest) else None


def parse_table_name(spark: SparkSession, name: str) -> list[str]:
    """The unquoted parts of `name`. Raises InputError if it is anything but a name."""
    with translate_read_errors(f"{name!r} is not a table name"):
        parts = spark._jsparkSession.sessionState().sqlParser().parseMultipartIdentifier(name)
    return [parts.apply(index) for index in range(parts.size())]


def _count_rows(manifest: Manifest) -> int:
    return sum(file.rows for file in manifest.output_files)


def _get_column_types(schema: StructType) -> dict[str, str]:
    """Ignores nullability, and the case of names."""
    return {field.name.lower(): field.dataType.simpleString().lower() for field in schema}
