"""A job's input: infers its format, and chooses the fastest reader that gives the correct rows."""

import contextlib
import dataclasses
import functools
import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast, get_args

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.spark.column_selection import (
    ColumnNames,
    SelectedColumn,
    list_input_names,
)
from bigquant_spark.spark.errors import translate_read_errors
from bigquant_spark.spark.io.binary_files.dataset import BinaryFileDataset
from bigquant_spark.spark.io.frames import plan_frame_inputs, repartition_input, score_frame, score_with_udf
from bigquant_spark.spark.io.listing import (
    BINARY_FORMAT,
    TABULAR_EXTENSIONS,
    InputFile,
    Listing,
    SkippedFile,
)
from bigquant_spark.spark.io.parquet.dataset import ParquetDataset
from bigquant_spark.spark.io.parquet.scan import ParquetScan, open_parquet
from bigquant_spark.spark.io.parquet.source import ParquetInput
from bigquant_spark.spark.io.parquet.table_formats import detect_table_format
from bigquant_spark.spark.io.paths import escape_glob, list_input_files, open_path
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired, TaskPlan, check_spark_can_read
from bigquant_spark.spark.io.text.csv_table import CsvTable
from bigquant_spark.spark.io.text.files import TextFiles
from bigquant_spark.spark.io.text.input_conversion import InputConverter
from bigquant_spark.spark.io.text.json_lines import JsonLinesTable
from bigquant_spark.spark.io.text.options import TextOptions
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.sampling import rename_sample_columns, sample_rows

InputFormat = Literal["parquet", "csv", "jsonl", "images", "table"]

_TEXT_FORMATS = "csv", "jsonl"


class ScoringPlan(NamedTuple):
    """How an input will be read and scored.

    Attributes:
        score_rows: Takes a sample size, or None for the whole input. A sample need not have the kept columns.
        plan_tasks: The unscored rows. Where Spark reads them, they may have only the model's inputs.
        spark_reader_reason: Why Spark's reader is used (empty if it is the only one), or None for the workers'.
        input_files: The files that are read. Empty for a catalog table.
        skipped_files: The other files of the input.
        row_count: The row count that the output must have, if it is known independently of scoring.
        count_skipped_lines: Takes the blank line counts of resumed splits. Valid once all rows have been scored.
    """

    score_rows: Callable[[int | None], DataFrame]
    plan_tasks: Callable[[], TaskPlan]
    spark_reader_reason: str | None
    input_files: list[InputFile]
    skipped_files: list[SkippedFile]
    row_count: int | None = None
    count_skipped_lines: Callable[[Mapping[str, int]], int] = lambda resumed_counts: 0

    def describe_reader(self) -> str:
        if self.spark_reader_reason is None:
            return "workers"
        return f"spark, since {self.spark_reader_reason}" if self.spark_reader_reason else "spark"


@dataclass(frozen=True)
class InputSource:
    """A file, a directory, a glob, or the name of a catalog table."""

    spark: SparkSession
    name: str
    format: InputFormat
    listing: Listing
    text_options: TextOptions
    table_format: str | None = None

    @classmethod
    def from_name(
        cls,
        spark: SparkSession,
        name: str,
        model: Model,
        format: InputFormat | None = None,
        text_options: TextOptions | None = None,
    ) -> InputSource:
        """Lists an input's files.

        Args:
            spark: A classic session.
            name: A path, a glob or a table name.
            model: The model, whose preprocessor may read whole files.
            format: The input format. The default is inferred from the files' extensions.
            text_options: The options for CSV and JSON Lines.

        Raises:
            InputError: The input does not exist, or its format is ambiguous.
        """
        if format not in (None, *get_args(InputFormat)):
            raise InputError(f"format must be one of {', '.join(get_args(InputFormat))}, not {format!r}.")
        text_options = text_options or TextOptions()
        if format == "table":
            return cls(spark, name, format, Listing(spark, []), text_options)
        with translate_read_errors(f"{name} cannot be opened"):
            path = open_path(spark, name)
            if path.exists():
                roots = [str(path)]
                name = escape_glob(str(path))
            else:
                roots = path.expand_glob()
            if not roots:
                raise InputError(f"The input {path} does not exist. For a catalog table, add --format table.")
            table_format = detect_table_format(spark, name)
            listing = Listing(spark, roots)
            format = format or ("parquet" if table_format else _infer_format(listing, model))
            return cls(spark, name, format, listing, text_options, table_format)

    def list_locations(self) -> list[str]:
        """The files and directories that the job must not overwrite."""
        if self.listing.roots:
            return self.listing.roots
        return sorted({posixpath.dirname(file) for file in list_input_files(self._read_table())})

    def list_data_files(self, model: Model) -> list[InputFile] | None:
        """The files that have rows, found without opening one. None if the rows do not follow from files alone."""
        if self.format == "table":
            return None
        if self.format == "parquet":
            return self._parquet_input.list_data_files()
        if self.format == BINARY_FORMAT:
            return self.listing.select_files(self.format, model.preprocessor.file_suffixes)[0]
        selected, _ = self.listing.select_files(self.format, TABULAR_EXTENSIONS[self.format])
        return [file for file in selected if file.size]

    def exclude_files(self, files: Iterable[InputFile]) -> InputSource:
        """The input without `files`, which come from `list_data_files`."""
        return dataclasses.replace(self, listing=self.listing.exclude_files(files))

    def plan_scoring(self, request: ScoringRequest, slot_count: int | None = None) -> ScoringPlan:
        """With the `slot_count` of an earlier run, a text input has the same shards as it had then."""
        udf_reason = f"the {request.udf} UDF was requested" if request.udf else None
        if self.format in _TEXT_FORMATS:
            return self._plan_text(request, udf_reason, slot_count)
        if self.format == BINARY_FORMAT:
            return self._plan_binary_files(request, udf_reason)
        if self.format == "parquet":
            return self._plan_parquet(request, udf_reason)
        return _plan_frame(self._read_table(), request, udf_reason or "", [], [])

    def sample_rows(self, model: Model, columns: ColumnNames, sample_size: int) -> pa.Table:
        """Up to `sample_size` valid rows of `columns`, for calibration or comparison."""
        if self.format in _TEXT_FORMATS:
            return self._sample_text(model, columns, sample_size)
        if self.format == BINARY_FORMAT:
            dataset = BinaryFileDataset(self.spark, self.listing, model.preprocessor.file_suffixes)
            df = dataset.read_sample(sample_size + sample_size // 8)  # allows for invalid files
        elif self.format == "parquet":
            df = open_parquet(self.spark, [self.name]).df
        else:
            df = self._read_table()
        return sample_rows(df, columns, sample_size, model)

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_read_errors(f"{self.name} cannot be read as {self.format}")

    def _read_table(self) -> DataFrame:
        with self._translate_errors():
            return self.spark.read.table(self.name)

    @property
    def _parquet_input(self) -> ParquetInput:
        return ParquetInput(self.spark, self.name, self.listing, self.table_format)

    def _plan_binary_files(self, request: ScoringRequest, spark_reason: str | None) -> ScoringPlan:
        dataset = BinaryFileDataset(self.spark, self.listing, request.model.preprocessor.file_suffixes)
        files, skipped_files = dataset.files, dataset.skipped_files
        if not spark_reason:
            try:
                score_rows, task_plan = dataset.plan_scoring(request)
                return ScoringPlan(score_rows, lambda: task_plan, None, files, skipped_files, len(files))
            except SparkReaderRequired as reason:
                spark_reason = str(reason)
        check_spark_can_read(self.spark, self.listing.roots[0], spark_reason)
        plan = _plan_frame(dataset.read_with_spark(), request, spark_reason, files, skipped_files)
        return plan._replace(row_count=len(files))

    def _plan_parquet(self, request: ScoringRequest, spark_reason: str | None) -> ScoringPlan:
        if not spark_reason and (opened := self._parquet_input.open_many_files()):
            with contextlib.suppress(SparkReaderRequired):
                return _plan_dataset(request, *opened)
        scan, files, skipped_files = self._parquet_input.open_scan()
        if not spark_reason:
            try:
                return _plan_dataset(request, scan, files, skipped_files)
            except SparkReaderRequired as reason:
                spark_reason = str(reason)
        return _plan_frame(scan.df, request, spark_reason, files, skipped_files)

    def _open_text(
        self, input_names: list[str], spark_reason: str | None = None, slot_count: int | None = None
    ) -> tuple[CsvTable | JsonLinesTable, TextFiles]:
        selected, skipped = self.listing.select_files(self.format, TABULAR_EXTENSIONS[self.format])
        with self._translate_errors():
            files = TextFiles(self.spark, selected, self.text_options.encoding, spark_reason, slot_count)
            files.skipped_files += skipped
            if self.format == "csv":
                return CsvTable(self.name, self.listing, files, input_names, self.text_options), files
            return JsonLinesTable(self.name, self.listing, files, self.text_options), files

    def _sample_text(self, model: Model, columns: ColumnNames, sample_size: int) -> pa.Table:
        input_names = list_input_names(model, columns)
        table, _ = self._open_text(input_names)
        inputs = table.columns.select_columns(input_names)
        converter = InputConverter.from_model(model, inputs)
        table.count_rows(converter, inputs)  # rejects a small ambiguous file before a task fails on it
        parsed = table.parse(converter, inputs, [], is_sample=False)
        parsed_names = [field.name for field in parsed.get_input_fields()]
        with self._translate_errors():
            sample = sample_rows(parsed.to_frame(), parsed_names, sample_size, model)
        return rename_sample_columns(sample, model, columns)

    def _plan_text(
        self, request: ScoringRequest, spark_reason: str | None, slot_count: int | None
    ) -> ScoringPlan:
        input_names = list_input_names(request.model, request.columns)
        table, files = self._open_text(input_names, spark_reason, slot_count)
        inputs = table.columns.select_columns(input_names)
        converter = InputConverter.from_model(request.model, inputs)
        request = request.with_inputs(list(map(SelectedColumn, converter.fields)))
        if request.kept_names is None:
            kept = request.select_kept_columns(table.columns.df, list(map(SelectedColumn, converter.fields)))
        else:  # two spellings may resolve to one column
            kept = list(
                {column.name: column for column in table.columns.select_columns(request.kept_names)}.values()
            )

        def score_rows(sample_size: int | None) -> DataFrame:
            if sample_size:
                parsed = table.parse(converter, inputs, [], is_sample=True).limit_rows(sample_size)
            else:
                parsed = table.parse(converter, inputs, kept, is_sample=False)
            if not request.udf:
                return parsed.score(request, is_sample=bool(sample_size))
            df = parsed.to_frame() if sample_size else repartition_input(parsed.to_frame(), request.model)
            parsed_inputs = list(map(SelectedColumn, parsed.get_input_fields()))
            return score_with_udf(df, request, parsed_inputs, list(map(SelectedColumn, parsed.kept_fields)))

        def plan_tasks() -> TaskPlan:
            return table.parse(converter, inputs, kept, is_sample=False).plan_tasks(request, files)

        row_count = table.count_rows(converter, inputs)
        plan = ScoringPlan(
            score_rows, plan_tasks, files.spark_reason, files.files, sorted(files.skipped_files), row_count
        )
        if isinstance(table, CsvTable):
            return plan._replace(count_skipped_lines=table.count_skipped_lines)
        return plan


def get_default_columns(model: Model) -> list[str]:
    columns = model.column_names or model.preprocessor.get_default_columns(model.graph)
    if columns is None:
        raise InputError("Name the model's input columns with --column (`columns` in run_job).")
    return list(columns)


def _plan_dataset(
    request: ScoringRequest, scan: ParquetScan, files: list[InputFile], skipped_files: list[SkippedFile]
) -> ScoringPlan:
    dataset = ParquetDataset(scan, request)
    plan_tasks = functools.partial(dataset.plan_tasks, files)
    return ScoringPlan(dataset.score_rows, plan_tasks, None, files, skipped_files, dataset.row_count)


def _plan_frame(
    df: DataFrame,
    request: ScoringRequest,
    reason: str,
    files: list[InputFile],
    skipped_files: list[SkippedFile],
) -> ScoringPlan:
    score_rows = functools.partial(score_frame, df, request)
    return ScoringPlan(
        score_rows, functools.partial(plan_frame_inputs, df, request), reason, files, skipped_files
    )


def _infer_format(listing: Listing, model: Model) -> InputFormat:
    extensions = listing.list_extensions()
    formats = [name for name, known in TABULAR_EXTENSIONS.items() if not extensions.isdisjoint(known)]
    # Of the tabular formats, only Parquet can hold the contents of files.
    file_suffixes = model.preprocessor.file_suffixes
    if file_suffixes and (not extensions.isdisjoint(file_suffixes) or "parquet" not in formats):
        return BINARY_FORMAT
    if len(formats) == 1:
        return cast(InputFormat, formats[0])
    if formats:
        contents = f"{' and '.join(sorted(formats))} files"
    else:
        contents = "no file with the extension of a format that the model reads"
    raise InputError(f"{listing.roots[0]} has {contents}. Pass --format, or select the files with a glob.")
