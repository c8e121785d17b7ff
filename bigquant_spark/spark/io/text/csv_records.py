"""Splits a delimited file into records with pyarrow or the csv module. Each line ends up in a record, or is blank."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.io.text import csv_quoting
from bigquant_spark.spark.io.text.csv_columns import parse_regular_lines, transpose_rows
from bigquant_spark.spark.io.text.csv_header import MAX_RECORD_LENGTH, NUMBER, Header, get_delimiter
from bigquant_spark.spark.io.text.files import BLOCK_SIZE, UNDECODABLE, replace_undecodable
from bigquant_spark.spark.io.text.options import Quoting, TextOptions

_FORMAT_PARAMETERS: dict[Quoting, dict[str, Any]] = {
    "double": {},
    "backslash": {},  # converted to doubled quotes line by line
    "escape": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
}


@dataclass
class Block:
    """Consecutive records, each as wide as the header. `errors` has the error of each malformed one."""

    rows: list[list[str]] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    line_count: int = 0
    blank_line_count: int = 0
    violation_count: int = 0  # records that are not valid in the quoting style that was tried
    ambiguous_lines: tuple[int, int] | None = None


class RecordReader:
    """Reads the records after `header` in blocks, and infers the quoting style unless `options` sets it."""

    def __init__(self, stream: TextIO, path: str, header: Header, options: TextOptions) -> None:
        self._stream = stream
        self._path = path
        self._header = header
        self._options = options
        self._delimiter = get_delimiter(header.separator)
        self._width = len(header.headings)
        self._blank_characters = f"{self._delimiter} \t\r\n\x1a"  # 0x1A is the end-of-file mark of DOS
        self._lines: list[str] = []  # read from the stream, and not yet part of a block
        self._line_number = header.last_line + 1  # of `_lines[0]`
        self._quoting = options.quoting
        self._assumed_quoting: Quoting | None = None  # determined a value while `_quoting` was unknown
        self._may_be_unquoted = True
        self._has_quoted_values: bool | None = None  # None until a multi-line value of one column needs it
        self.blank_line_count = 0  # lines outside quotes that have only spaces and separators

    def read_blocks(self) -> Iterator[tuple[list[pa.Array], dict[int, str]]]:
        """The columns of consecutive records, and the error of each malformed record."""
        for _ in range(self._header.last_line):
            self._stream.readline()
        while self._lines or self._read_lines():
            # After a search for a closing quote, far more than one block may be buffered.
            offsets = itertools.accumulate(map(len, self._lines), initial=0)
            line_count = len(list(itertools.takewhile(BLOCK_SIZE.__gt__, offsets)))
            lines = self._lines[:line_count]
            if columns := self._parse_regular_block(lines):
                block = Block(line_count=len(lines))
            else:
                block = self._parse_irregular_block(lines)
                columns = transpose_rows(block.rows) if block.rows else None
            del self._lines[: block.line_count]
            self._line_number += block.line_count
            self.blank_line_count += block.blank_line_count
            if columns:
                yield columns, block.errors | self._find_repeated_headers(columns)

    def _parse_regular_block(self, lines: list[str]) -> list[pa.Array] | None:
        text = "".join(lines)
        if ("\\" in text and self._quoting not in ("double", "none")) or self._has_blank_line(lines):
            return None
        columns = parse_regular_lines(text, len(lines), self._header, self._quoting != "none")
        if columns and '"' in text:
            self._may_be_unquoted = False
        return columns

    def _parse_irregular_block(self, lines: list[str]) -> Block:
        block = self._parse_block(lines, self._quoting) if self._quoting else self._infer_and_parse(lines)
        if block.ambiguous_lines:
            first, last = block.ambiguous_lines
            raise InputError(
                f"{self._path} is ambiguous: a quote opens on line {first} and closes on line {last}, and "
                "those lines look like separate records. Pass --quoting none if quotes are part of the "
                "text, or --quoting double (backslash for Spark's files) if the lines are one value."
            )
        self._restore_text(block)
        return block

    def _has_blank_line(self, lines: list[str]) -> bool:
        return not all(map(str.strip, lines, itertools.repeat(self._blank_characters)))

    def _read_lines(self) -> bool:
        lines = self._stream.readlines(BLOCK_SIZE)
        if self._delimiter != self._header.separator:
            lines = [line.replace(self._header.separator, self._delimiter) for line in lines]
        self._lines += lines
        return bool(lines)

    def _infer_and_parse(self, lines: list[str]) -> Block:
        text = "".join(lines)
        if self._may_be_unquoted and '"' in text:
            if len(self._lines) == len(lines):
                self._read_lines()  # a quote that opens at the end of this block may close in the next
            if csv_quoting.is_unquoted(self._lines, self._delimiter, self._width):
                self._quoting = "none" if self._delimiter == "\t" else None
                return self._parse_block(lines, "none")
            self._may_be_unquoted = False
        blocks = {
            style: self._parse_block(lines, style) for style in csv_quoting.list_styles(text, self._delimiter)
        }
        if all(block is blocks["double"] or block == blocks["double"] for block in blocks.values()):
            return blocks["double"]
        min_violation_count = min(block.violation_count for block in blocks.values())
        rows_by_style = {
            style: block.rows
            for style, block in blocks.items()
            if block.violation_count == min_violation_count
        }
        quoting = csv_quoting.select_style(
            rows_by_style, self._assumed_quoting, self._path, text, self._delimiter
        )
        if self._assumed_quoting not in (None, quoting):
            raise InputError(
                f"{self._path} is ambiguous: backslashes before line {self._line_number} were read as with "
                f"--quoting {self._assumed_quoting}, but later lines need --quoting {quoting}. Pass one."
            )
        if len(rows_by_style) == 1:
            self._quoting = quoting
        elif any(rows != rows_by_style[quoting] for rows in rows_by_style.values()):
            self._assumed_quoting = quoting
        return blocks[quoting]

    def _create_reader(self, lines: Any, quoting: Quoting, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self._delimiter,
            skipinitialspace=self._header.skips_spaces,
            strict=strict,
            **_FORMAT_PARAMETERS[quoting],
        )

    def _parse_block(self, lines: list[str], quoting: Quoting) -> Block:
        """The records that start in `lines`, which are the first of `_lines`."""
        if quoting == "backslash":
            lines = [csv_quoting.convert_backslash_escapes(line, self._delimiter, False) for line in lines]
        try:
            rows = list(self._create_reader(lines, quoting))
        except csv.Error:
            rows = []
        if (
            len(rows) == len(lines)
            and set(map(len, rows)) == {self._width}
            and not self._has_blank_line(lines)
        ):
            return Block(rows, line_count=len(lines))
        return self._parse_records_individually(quoting, len(lines))

    def _parse_records_individually(self, quoting: Quoting, line_count: int) -> Block:
        block = Block()
        reference = None  # the last valid single-line record
        start = rescan_stop = 0
        while start < line_count:
            if not self._lines[start].strip(self._blank_characters):
                block.blank_line_count += 1
                start += 1
                continue
            # Lines that a failed record spanned are parsed singly, which keeps the time linear.
            fields, stop = self._parse_record(start, quoting, is_single_line=start < rescan_stop - 1)
            if fields is not None and stop > start + 1 and self._spans_records(start, stop, reference):
                if len(fields) != self._width:
                    fields = None
                elif self._options.quoting is None and self._has_ambiguous_quotes(start, stop):
                    block.violation_count += 1
                    span = self._line_number + start, self._line_number + stop - 1
                    block.ambiguous_lines = block.ambiguous_lines or span
            error = None
            if fields is None:
                block.violation_count += 1
                rescan_stop = max(rescan_stop, stop)
                stop = start + 1
                fields, error = self._parse_misquoted_line(self._lines[start], quoting)
            elif len(fields) != self._width:
                block.violation_count += 1
                error = f"has {len(fields)} values, and the header has {self._width}"
            elif stop == start + 1:
                reference = fields
            if error:
                location = f"line {self._line_number + start} of {self._path}"
                block.errors[len(block.rows)] = ErrorCause.MALFORMED_LINE.format_error(f"{location} {error}")
                fields = (fields + [""] * self._width)[: self._width]
            block.rows.append(fields)
            start = stop
        block.line_count = start
        return block

    def _parse_record(
        self, start: int, quoting: Quoting, is_single_line: bool
    ) -> tuple[list[str] | None, int]:
        """The values, or None if the quotes are invalid, and the index after the last line that was read."""

        def iterate_lines() -> Iterator[str]:
            index = start
            length = 0
            while length < MAX_RECORD_LENGTH and (index < len(self._lines) or self._read_lines()):
                line = self._lines[index]
                if quoting == "backslash":
                    line = csv_quoting.convert_backslash_escapes(line, self._delimiter, index > start)
                yield line
                if is_single_line:
                    return
                index = index + 1
                length = length + len(line)

        reader = self._create_reader(iterate_lines(), quoting)
        try:
            return next(reader), start + reader.line_num
        except csv.Error:
            return None, start + reader.line_num

    def _spans_records(self, start: int, stop: int, reference: list[str] | None) -> bool:
        """Whether the lines of a multi-line record look like records themselves."""
        first, *others = self._lines[start:stop]
        first_fields = first.rstrip("\r\n").split(self._delimiter)
        if len(first_fields) < self._width and len(others) == 1:
            return False
        reference = reference or (first_fields + [""] * self._width)[: self._width]
        others = [line for line in others if line.strip(self._blank_characters)]
        count = sum(csv_quoting.resembles_record(line, self._delimiter, reference) for line in others)
        return count > 1 or (count == 1 and len(first_fields) >= self._width and len(others) <= 2)

    def _has_ambiguous_quotes(self, start: int, stop: int) -> bool:
        """Whether a valid multi-line record has a plausible second reading, as separate records."""
        if self._width > 1:
            *inner, last = (line.split(self._delimiter) for line in self._lines[start + 1 : stop])
            return len(last) >= self._width or any(map(NUMBER.fullmatch, itertools.chain(*inner)))
        # Any line is a record of one column, so only the other values can show that the writer quotes.
        if self._has_quoted_values is None:
            self._has_quoted_values = any(
                csv_quoting.needs_quotes(line, self._delimiter) for line in self._lines
            )
        return not self._has_quoted_values

    def _parse_misquoted_line(self, line: str, quoting: Quoting) -> tuple[list[str], str | None]:
        """A value such as `"Big" TV` is text with quotes in it. Any other misplaced quote is an error."""
        line = line.rstrip("\r\n")
        fields = next(self._create_reader([line], "none"))
        if len(fields) == self._width and '\\"' not in line and not any(f.count('"') % 2 for f in fields):
            return [self._unquote_value(value, quoting) for value in fields], None
        fields = next(self._create_reader([line[:BLOCK_SIZE]], quoting, strict=False))
        return fields, "has a quote that is not closed; if quotes are part of the text, pass --quoting none"

    def _unquote_value(self, value: str, quoting: Quoting) -> str:
        try:
            return next(self._create_reader([value.rstrip(" ")], quoting))[0] if value[:1] == '"' else value
        except csv.Error:
            return value

    def _restore_text(self, block: Block) -> None:
        """Restores a long separator inside values, and marks undecodable rows."""
        text = "".join(self._lines[: block.line_count])
        if self._delimiter != self._header.separator and '"' in text:
            separator = self._header.separator
            block.rows = [[value.replace(self._delimiter, separator) for value in row] for row in block.rows]
        if UNDECODABLE in text:
            for index, row in enumerate(block.rows):
                if any(UNDECODABLE in value for value in row):
                    block.rows[index] = list(map(replace_undecodable, row))
                    block.errors[index] = ErrorCause.MALFORMED_LINE.format_error(
                        self._options.describe_decode_error()
                    )

    def _find_repeated_headers(self, columns: list[pa.Array]) -> dict[int, str]:
        """Files that were concatenated have a header each. In one column, the heading may be a value."""
        matches = pa.repeat(self._width > 1, len(columns[0]))
        for column, heading in zip(columns, self._header.headings, strict=True):
            if not matches.true_count:
                return {}
            matches = pc.and_(matches, pc.equal(pc.utf8_trim(column.fill_null(""), "\ufeff "), heading))
        reason = ErrorCause.MALFORMED_LINE.format_error(f"{self._path} repeats its header")
        return dict.fromkeys(pc.indices_nonzero(matches).to_pylist(), reason)
