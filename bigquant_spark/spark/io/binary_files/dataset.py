"""Plans the scan of a directory in which each file is one row.

Spark's binaryFile source drops empty files, and files whose names start with an underscore, as those of many
cameras do. So the driver lists the files, and the workers read them.
"""

import functools
from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import BinaryType, StringType, StructField, StructType

from bigquant_spark.errors import InputError
from bigquant_spark.native import split_evenly
from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.column_selection import select_model_inputs
from bigquant_spark.spark.io.binary_files.split import BinaryFile, BinaryFileSplit
from bigquant_spark.spark.io.listing import BINARY_FORMAT, InputFile, Listing
from bigquant_spark.spark.io.paths import escape_glob, resolve_arrow_location
from bigquant_spark.spark.io.split_scheduler import (
    SparkReaderRequired,
    TaskPlan,
    choose_task_count,
    create_split_reader,
    read_splits,
)
from bigquant_spark.spark.io.splits import InputRange, Task, TaskReader
from bigquant_spark.spark.request import READ_ERROR_COLUMN, ScoringRequest
from bigquant_spark.spark.session import count_task_slots
from bigquant_spark.spark.tasks import create_task_indices, map_on_executors, sample_evenly
from bigquant_spark.storage import is_reachable

_SCHEMA = StructType([StructField("path", StringType()), StructField("content", BinaryType())])


class BinaryFileDataset:
    """The files of `listing` that have one of `suffixes` or no suffix. `skipped_files` has the others."""

    def __init__(self, spark: SparkSession, listing: Listing, suffixes: Sequence[str]) -> None:
        self._spark = spark
        self._roots = listing.roots
        self.files, self.skipped_files = listing.select_files(BINARY_FORMAT, suffixes)
        if not self.files:
            raise InputError(
                f"{', '.join(self._roots[:3])} has no file with an extension that the model reads "
                f"({', '.join(suffixes) or 'it reads no whole files'})."
            )

    def plan_scoring(self, request: ScoringRequest) -> tuple[Callable[[int | None], DataFrame], TaskPlan]:
        """A function from a sample size, or None for all files, to scored rows, and the plan of the tasks.

        Raises:
            SparkReaderRequired: The workers cannot open the files.
        """
        empty_df = self._spark.createDataFrame([], _SCHEMA)
        inputs = select_model_inputs(empty_df, request.model, request.columns)
        kept_fields = [selected.field for selected in request.select_kept_columns(empty_df, inputs)]
        request.check_name_conflicts([field.name for field in kept_fields])
        files = self._locate_files()
        versions = {file.path: file for file in self.files}

        def create_tasks(finished: Sequence[InputRange]) -> tuple[DataFrame, TaskReader]:
            finished_paths = {input_range.file.path for input_range in finished}
            groups = self._divide_files([file for file in files if file.path not in finished_paths], request)
            tasks = (
                Task([BinaryFileSplit(group)], [InputRange(versions[file.path], 0, 1) for file in group])
                for group in groups
            )
            reader = create_split_reader(tasks, kept_fields, request, ["content"])
            return create_task_indices(self._spark, len(groups)), reader.read_task

        score_rows = functools.partial(self._score_files, files, kept_fields, request)
        return score_rows, TaskPlan(request, kept_fields, create_tasks)

    def read_sample(self, sample_size: int) -> DataFrame:
        """`sample_size` evenly spaced files, or all files if only Spark can read them."""
        try:
            files = sample_evenly(self._locate_files(), sample_size)
        except SparkReaderRequired:
            return self.read_with_spark()
        return read_splits(self._spark, [[BinaryFileSplit(files)]], _SCHEMA.fields)

    def read_with_spark(self) -> DataFrame:
        """Also has a row for each file that Spark's source drops, and READ_ERROR_COLUMN."""
        root_depth = min(root.count("/") for root in self._roots)

        def is_dropped(file: InputFile) -> bool:
            *directories, name = file.path.split("/")
            segments = *directories[root_depth + 1 :], name
            return not file.size or any(segment.startswith("_") for segment in segments)

        readable_paths = [(file.path,) for file in self.files if not is_dropped(file)]
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", True)
        df = reader.load([escape_glob(root) for root in self._roots]).select("path", "content")
        df = df.join(
            F.broadcast(self._spark.createDataFrame(readable_paths, "path string")), "path", "left_semi"
        )
        df = df.withColumn(READ_ERROR_COLUMN, F.lit(None).cast("string"))
        error = ErrorCause.UNREADABLE_FILE.format_error(
            "Spark's reader skips names that start with an underscore"
        )
        dropped_rows = [
            (file.path, None, error) if file.size else (file.path, b"", None)
            for file in filter(is_dropped, self.files)
        ]
        if not dropped_rows:
            return df
        return df.unionByName(self._spark.createDataFrame(dropped_rows, df.schema))

    def _locate_files(self) -> list[BinaryFile]:
        # All roots come from one path or glob, so they are on one file system.
        root = self._roots[0]
        root_location = resolve_arrow_location(self._spark, root)
        if not root_location:
            raise SparkReaderRequired(f"only Hadoop can reach {root}")
        scheme, _, root_without_scheme = root.partition(":")
        prefix = root_location.removesuffix(root_without_scheme)
        files = [
            BinaryFile(file.path, prefix + file.path.removeprefix(f"{scheme}:"), file.size)
            for file in self.files
        ]
        probed_locations = [file.location for file in sample_evenly(files, count_task_slots(self._spark))]
        if not all(map_on_executors(self._spark, is_reachable, probed_locations)):
            raise SparkReaderRequired(f"the workers cannot open {root}")
        return files

    def _score_files(
        self,
        files: list[BinaryFile],
        kept_fields: list[StructField],
        request: ScoringRequest,
        sample_size: int | None,
    ) -> DataFrame:
        groups = [sample_evenly(files, sample_size)] if sample_size else self._divide_files(files, request)
        tasks = [[BinaryFileSplit(group)] for group in groups]
        return read_splits(self._spark, tasks, kept_fields, request, ["content"])

    def _divide_files(self, files: list[BinaryFile], request: ScoringRequest) -> list[list[BinaryFile]]:
        task_count = choose_task_count(request.model, len(files), count_task_slots(self._spark))
        return [files[indices.start : indices.stop] for indices in split_evenly(len(files), task_count)]
