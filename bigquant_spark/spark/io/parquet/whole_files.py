"""Reads every column of Parquet files in a worker, and converts them to one schema."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.parquet.file import create_reader, name_file_in_errors, read_footer
from bigquant_spark.spark.io.parquet.metadata import has_temporal_type, uses_legacy_calendar
from bigquant_spark.spark.tasks import Batches, read_task_indices
from bigquant_spark.storage import open_file

_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 8192


class PartitionedFile(NamedTuple):
    location: str
    partition_values: dict[str, str | None]


def read_whole_files(
    tasks: Sequence[Sequence[PartitionedFile]], schema: pa.Schema, task_batches: Batches
) -> Batches:
    """Reads the files of the tasks in a partition of `create_task_indices`. A lossy conversion raises InputError."""
    for task_index in read_task_indices(task_batches):
        for file in tasks[task_index]:
            with name_file_in_errors(file.location), open_file(file.location) as source:
                yield from _read_file(source, file, schema)


def _read_file(source: pa.NativeFile, file: PartitionedFile, schema: pa.Schema) -> Batches:
    reader = create_reader(source, read_footer(source))
    metadata = reader.metadata
    if any(map(has_temporal_type, reader.schema_arrow.types)) and uses_legacy_calendar(
        metadata.metadata or {}
    ):
        raise ValueError("it has dates in Spark's legacy calendar, which only Spark's reader converts")
    stored_names = {name.lower(): name for name in reader.schema_arrow.names}
    total_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    batch_size = max(1, min(_MAX_BATCH_ROWS, _BATCH_BYTES * metadata.num_rows // max(1, total_bytes)))
    for batch in reader.iter_batches(batch_size, use_threads=False):
        arrays = []
        for field in schema:
            if field.name in file.partition_values:
                value = pa.scalar(file.partition_values[field.name], pa.string())
                arrays.append(pa.repeat(value, batch.num_rows))
            elif name := stored_names.get(field.name.lower()):
                arrays.append(arrow.decode_array(batch.column(name)).cast(field.type))
            else:
                arrays.append(pa.nulls(batch.num_rows, field.type))
        yield pa.RecordBatch.from_arrays(arrays, schema=schema)
