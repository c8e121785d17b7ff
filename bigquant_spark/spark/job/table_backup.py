"""Keeps a copy of a table's rows during an overwrite, as Spark deletes a plain table's files before it writes."""

import json

from pyspark.sql import DataFrame, SparkSession

from bigquant_spark.errors import BigQuantError
from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.errors import SPARK_ERRORS, get_error_message
from bigquant_spark.spark.io.paths import escape_glob
from bigquant_spark.spark.job.filesystem import FileSystem

_DIRECTORY = ".bigquant-table-backup"
_ROWS_DIRECTORY = f"{_DIRECTORY}/rows"
_JOURNAL = f"{_DIRECTORY}/journal.json"  # exists only while the copy is complete
_TRANSACTIONAL_PROVIDERS = "delta", "hudi", "iceberg"


class TableBackup:
    """The backup of the table `name`, in the staging directory `file_system`."""

    def __init__(self, spark: SparkSession, name: str, file_system: FileSystem) -> None:
        self._spark = spark
        self._name = name
        self._file_system = file_system
        self._rows_uri = file_system.get_uri(_ROWS_DIRECTORY)
        self._is_from_this_run = False

    def save_rows(self, new_row_count: int) -> None:
        """Call it before an overwrite with `new_row_count` rows. A transactional table needs no backup."""
        if self._get_provider() in _TRANSACTIONAL_PROVIDERS:
            return
        row_count = count_table_rows(self._spark, self._name)
        if not row_count:
            return
        self._spark.table(self._name).write.parquet(self._rows_uri)
        paths = [f"{_ROWS_DIRECTORY}/{name}" for name in self._file_system.list_files(_ROWS_DIRECTORY)]
        self._file_system.map_files(self._file_system.sync, [*paths, _ROWS_DIRECTORY])
        journal = {"row_count": row_count, "new_row_count": new_row_count}
        self._file_system.replace_file(_JOURNAL, json.dumps(journal).encode())
        self._is_from_this_run = True

    def recover(self) -> None:
        """Restores the rows if an overwrite was interrupted, and then deletes the backup.

        Raises:
            BigQuantError: The rows cannot be restored, or the table may have another writer's. The backup remains.
        """
        if self._file_system.exists(_JOURNAL) and self._spark.catalog.tableExists(self._name):
            try:
                self._restore_rows(**json.loads(self._file_system.read_bytes(_JOURNAL)))
            except SPARK_ERRORS as error:
                raise BigQuantError(
                    f"An overwrite of the table {self._name} was interrupted, and its earlier rows could not be "
                    f"restored: {get_error_message(error)}\nThey are in {self._rows_uri}. Run the job again."
                ) from error
        self.delete_rows()

    def delete_rows(self) -> None:
        self._file_system.delete_path(_JOURNAL)
        self._file_system.delete_path(_DIRECTORY)

    def _restore_rows(self, row_count: int, new_row_count: int) -> None:
        actual_row_count = count_table_rows(self._spark, self._name)
        if actual_row_count in (row_count, new_row_count):  # the overwrite did not start, or it finished
            return
        if actual_row_count and not self._is_from_this_run:
            raise BigQuantError(
                f"An overwrite of the table {self._name} was interrupted, and the table now has "
                f"{actual_row_count:,} rows. Its {row_count:,} earlier rows are in {self._rows_uri}. To restore "
                "them, truncate the table and run the job again. To discard them, delete "
                f"{self._file_system.get_uri(_DIRECTORY)}."
            )
        rows = self._spark.read.parquet(escape_glob(self._rows_uri))
        insert_rows(self._spark, self._name, rows, overwrite=True)

    def _get_provider(self) -> str:
        description = self._spark.sql("DESCRIBE TABLE EXTENDED IDENTIFIER(:name)", {"name": self._name})
        # The table's properties follow its columns, one of which may have the same name.
        properties = {row.col_name: row.data_type for row in description.collect()}
        return properties.get("Provider", "").lower()


def count_table_rows(spark: SparkSession, name: str) -> int:
    spark.catalog.refreshTable(name)
    return spark.table(name).count()


def insert_rows(spark: SparkSession, name: str, rows: DataFrame, overwrite: bool) -> None:
    """Matches the columns by name. With `overwrite`, it replaces all partitions."""
    columns = map(get_column, spark.table(name).columns)
    rows.select(*columns).write.option("partitionOverwriteMode", "static").insertInto(name, overwrite)
