"""Delimited files as one table, whose columns are matched by name. Kept columns stay text."""

import concurrent.futures
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TextIO

import pyarrow as pa
from pyspark import AccumulatorParam
from pyspark.sql.types import StringType, StructField, StructType

from bigquant_spark.errors import InputError
from bigquant_spark.spark.column_selection import SelectedColumn, format_names
from bigquant_spark.spark.io.listing import EmptyInputError, InputFile, Listing
from bigquant_spark.spark.io.text.column_names import NamedColumns, make_unique_names, normalize_heading
from bigquant_spark.spark.io.text.csv_header import Header, find_header
from bigquant_spark.spark.io.text.csv_records import RecordReader
from bigquant_spark.spark.io.text.csv_totals import TotalRowDetector
from bigquant_spark.spark.io.text.files import StreamOpener, TextFiles
from bigquant_spark.spark.io.text.input_conversion import InputConverter
from bigquant_spark.spark.io.text.number_parsing import NumberParser
from bigquant_spark.spark.io.text.options import TextOptions
from bigquant_spark.spark.io.text.parsed_rows import ParsedRows, create_batch
from bigquant_spark.spark.tasks import Batches

_log = logging.getLogger(__name__)

_HEADER_THREAD_COUNT = 16
_MAX_SAMPLED_FILES = 64

# Identifies a column across files: its normalized heading, and its rank among the file's equal headings.
type _ColumnKey = tuple[str, int]


@dataclass(frozen=True)
class _FilePlan:
    """For each input and then each kept column, `sources` has its index in a record, or a constant value."""

    header: Header
    sources: tuple[int | str | None, ...]


class _CountsByPath(AccumulatorParam[dict[str, int]]):
    """A file's count replaces its earlier one, so a retried task or a sample does not count it twice."""

    def zero(self, value: dict[str, int]) -> dict[str, int]:
        return {}

    def addInPlace(self, value1: dict[str, int], value2: dict[str, int]) -> dict[str, int]:
        value1.update(value2)
        return value1


class CsvTable:
    def __init__(
        self, name: str, listing: Listing, files: TextFiles, input_names: list[str], options: TextOptions
    ) -> None:
        """`input_names` are the requested columns, by which each file's header is recognized."""
        self._files = files
        self._options = options
        self._headers = self._read_headers(input_names)
        self._blank_line_counts = files.spark.sparkContext.accumulator(dict[str, int](), _CountsByPath())
        files.skip_files([file.path for file in files.files if file not in self._headers], "it is empty")
        if not self._headers:
            raise EmptyInputError(f"{name} is empty. A CSV file begins with a line of column names.")
        self._partition_values = {file: listing.get_partition_values(file) for file in self._headers}
        headings: dict[_ColumnKey, str] = {}
        for names in dict.fromkeys(header.headings for header in self._headers.values()):
            headings |= {
                key: names[index] for key, index in _index_columns(names).items() if key not in headings
            }
        for heading in itertools.chain(*self._partition_values.values()):
            headings.setdefault((normalize_heading(heading), 0), heading)
        self._keys = dict(zip(make_unique_names(list(headings.values())), headings, strict=True))
        schema = StructType([StructField(column, StringType()) for column in self._keys])
        self.columns = NamedColumns(files.spark.createDataFrame([], schema), list(headings.values()))

    def _read_headers(self, input_names: list[str]) -> dict[InputFile, Header]:
        def read_header(file: InputFile) -> Header | None:
            with self._files.open_on_driver(file) as stream:
                return find_header(stream, file.path, input_names, self._options)

        headers = {}
        interned: dict[Header, Header] = {}  # equal headers are then pickled once
        with concurrent.futures.ThreadPoolExecutor(_HEADER_THREAD_COUNT) as pool:
            for file, header in zip(self._files.files, pool.map(read_header, self._files.files), strict=True):
                if header:
                    headers[file] = interned.setdefault(header, header)
        for file, header in headers.items():
            if header.title:
                message = "The header of %s is on line %d. The lines above it, from %r, are not rows."
                _log.warning(message, file.path, header.first_line, header.title[:60])
                break
        return headers

    def parse(
        self,
        converter: InputConverter,
        inputs: Sequence[SelectedColumn],
        kept: Sequence[SelectedColumn],
        is_sample: bool,
    ) -> ParsedRows:
        max_files = _MAX_SAMPLED_FILES if is_sample else None
        # A file is not split, since a quoted value can span any line break.
        source, open_streams = self._files.create_tasks(is_splittable=False, max_files=max_files)
        plans = self._plan_files(inputs, kept)
        accumulator = self._blank_line_counts
        task_counts: dict[str, int] = {}

        def report_blank_lines(counts: dict[str, int]) -> None:
            accumulator.add(counts)
            task_counts.update(counts)

        parse = functools.partial(
            _parse_task, open_streams, plans, converter, self._options, report_blank_lines
        )
        return ParsedRows(source, parse, converter.fields, [selected.field for selected in kept], task_counts)

    def count_rows(self, converter: InputConverter, inputs: Sequence[SelectedColumn]) -> int | None:
        """Parses a small input on the driver, so that it also fails there. None for a larger input."""
        if not self._files.is_small():
            return None
        plans = self._plan_files(inputs, [])
        row_count = 0
        for file in self._headers:
            with self._files.open_on_driver(file) as stream:
                batches = _parse_file(stream, file.path, plans[file.path], converter, self._options)
                row_count += sum(map(len, batches))
        return row_count

    def count_skipped_lines(self, resumed_counts: Mapping[str, int]) -> int:
        """The lines above the headers, and the blank lines that tasks of this run or an earlier one have parsed."""
        preamble_count = sum(header.first_line - 1 for header in self._headers.values())
        return preamble_count + sum({**resumed_counts, **self._blank_line_counts.value}.values())

    def _plan_files(
        self, inputs: Sequence[SelectedColumn], kept: Sequence[SelectedColumn]
    ) -> dict[str, _FilePlan]:
        keys = [self._keys[selected.name] for selected in (*inputs, *kept)]
        plans = {}
        plans_by_layout: dict[tuple, _FilePlan] = {}
        for file, header in self._headers.items():
            partition = tuple(self._partition_values[file].items())
            if (header, partition) not in plans_by_layout:
                constants = {(normalize_heading(name), 0): value for name, value in partition}
                sources = constants | _index_columns(header.headings)
                for selected, key in zip(inputs, keys, strict=False):
                    if key not in sources:
                        raise InputError(
                            f"{file.path} has no column {selected.name!r}, which other files of the "
                            f"input have. Its columns are: {format_names(header.headings)}."
                        )
                plans_by_layout[header, partition] = _FilePlan(header, tuple(map(sources.get, keys)))
            plans[file.path] = plans_by_layout[header, partition]
        return plans


def _index_columns(headings: Sequence[str]) -> dict[_ColumnKey, int]:
    """Headings that differ only in case are ranked by spelling, so that their order does not matter."""
    keys = {}
    counts: Counter[str] = Counter()
    for index in sorted(range(len(headings)), key=headings.__getitem__, reverse=True):
        name = normalize_heading(headings[index])
        keys[index] = name, counts[name]
        counts[name] += 1
    return {keys[index]: index for index in range(len(headings))}


def _parse_task(
    open_streams: StreamOpener,
    plans: dict[str, _FilePlan],
    converter: InputConverter,
    options: TextOptions,
    report_blank_lines: Callable[[dict[str, int]], None],
    batches: Batches,
) -> Batches:
    for path, stream in open_streams(batches):
        yield from _parse_file(stream, path, plans[path], converter, options, report_blank_lines)


def _parse_file(
    stream: TextIO,
    path: str,
    plan: _FilePlan,
    converter: InputConverter,
    options: TextOptions,
    report_blank_lines: Callable[[dict[str, int]], None] = lambda counts: None,
) -> Iterator[pa.RecordBatch]:
    input_count = len(converter.fields)
    # Spreadsheets write semicolons where the decimal mark is a comma.
    needs_evidence = plan.header.separator == ";" and not options.separator
    number_parser = NumberParser(path, options.decimal, needs_evidence)
    total_detector = TotalRowDetector(path, converter)
    reader = RecordReader(stream, path, plan.header, options)
    for file_columns, errors in reader.read_blocks():
        row_count = len(file_columns[0])
        columns = [
            file_columns[source]
            if isinstance(source, int)
            else pa.repeat(pa.scalar(source, pa.string()), row_count)
            for source in plan.sources
        ]
        inputs = converter.convert(columns[:input_count], errors, number_parser, file_columns)
        errors |= total_detector.find_errors(file_columns, inputs)
        yield create_batch(inputs, columns[input_count:], errors)
    if reader.blank_line_count:
        report_blank_lines({path: reader.blank_line_count})
