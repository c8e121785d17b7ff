"""Merges small files. A split takes at most about a minute, so a slow model's splits have few bytes each."""

import posixpath
from collections import defaultdict

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from bigquant_spark.spark.io.splits import create_typed_batch
from bigquant_spark.spark.job.writing.file_writer import Destination, FileWriter, StagedFile
from bigquant_spark.spark.tasks import run_tasks
from bigquant_spark.storage import open_file

_MAX_SMALL_FILE_BYTES = 16 << 20
_TARGET_FILE_BYTES = 128 << 20
_MAX_MERGED_FILES = 256  # one task opens them in turn
_MIN_SAVED_FILES = 32  # fewer do not justify another Spark job

# A file, and the index of its split.
type SplitFile = tuple[int, StagedFile]


def merge_small_files(
    spark: SparkSession, destination: Destination, files: list[SplitFile]
) -> list[SplitFile]:
    """A merged file has the index of its first split. The originals stay in the checkpoint, for a resume."""
    groups = _group_files(files)
    if len(files) - len(groups) < _MIN_SAVED_FILES or destination.file_format.max_rows:
        return files
    merged_groups = [group for group in groups if len(group) > 1]

    def merge_group(index: int) -> list[SplitFile]:
        with FileWriter(destination) as writer:
            for _, file in merged_groups[index]:
                directory = file.path.removesuffix(posixpath.basename(file.path))
                with open_file(f"{destination.data_location}/{file.path}") as source:
                    reader = pq.ParquetFile(source, page_checksum_verification=True)
                    for batch in reader.iter_batches(use_threads=False):
                        writer.write_batch(
                            directory, create_typed_batch(batch.columns, destination.file_format.schema)
                        )
        return [(merged_groups[index][0][0], file) for file in writer.files]

    merged_files = [file for result in run_tasks(spark, merge_group, len(merged_groups)) for file in result]
    return sorted(merged_files + [group[0] for group in groups if len(group) == 1], key=lambda file: file[0])


def _group_files(files: list[SplitFile]) -> list[list[SplitFile]]:
    """Runs of consecutive small files in one directory. Every other file is a group of its own."""
    files_by_directory = defaultdict(list)
    for split_file in files:
        files_by_directory[posixpath.dirname(split_file[1].path)].append(split_file)
    groups: list[list[SplitFile]] = []
    for directory_files in files_by_directory.values():
        capacity = 0
        for split_file in directory_files:
            size = split_file[1].size
            is_small = size <= _MAX_SMALL_FILE_BYTES
            if not is_small or size >= capacity or len(groups[-1]) == _MAX_MERGED_FILES:
                groups.append([])
                capacity = _TARGET_FILE_BYTES if is_small else 0
            groups[-1].append(split_file)
            capacity -= size
    return groups
