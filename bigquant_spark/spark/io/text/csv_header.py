"""Finds the separator and the header of a delimited file, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.listing import get_extension
from bigquant_spark.spark.io.text.column_names import normalize_heading
from bigquant_spark.spark.io.text.files import BLOCK_SIZE, UNDECODABLE
from bigquant_spark.spark.io.text.options import TextOptions

# The limit on one record, which is how far the parser looks for a closing quote.
MAX_RECORD_LENGTH = 64 << 20
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))

# The csv module takes a delimiter of one character, so this replaces a longer separator.
SEPARATOR_PLACEHOLDER = "\udcfe"
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")

_SEPARATORS = ",\t;|"
_MAX_PREAMBLE_LINES = 100
_SAMPLE_ROWS = 20
_MAX_SAMPLE_LENGTH = 16 * BLOCK_SIZE


@dataclass(frozen=True)
class Header:
    headings: tuple[str, ...]
    separator: str
    first_line: int  # counted from 1
    last_line: int
    skips_spaces: bool  # whether the spaces after a separator belong to the separator
    title: str | None = None  # the first line of text above the header


class _Candidate(NamedTuple):
    """A possible header, which spans the lines from index `start` to `stop`."""

    fields: list[str]
    separator: str
    start: int
    stop: int


class _HeaderScore(NamedTuple):
    """Candidates are ranked by these fields, in this order."""

    match_count: int  # of the requested names
    has_row_width: bool  # whether it has several fields, and as many as the rows below typically do
    first_line_width: int  # 0 for a later line


def get_delimiter(separator: str) -> str:
    return separator if len(separator) == 1 else SEPARATOR_PLACEHOLDER


def find_header(stream: TextIO, path: str, columns: Sequence[str], options: TextOptions) -> Header | None:
    """The header is the line that matches the largest number of `columns`. Returns None for a blank file."""
    lines = _read_first_lines(stream, (options.header_line or _MAX_PREAMBLE_LINES) + _SAMPLE_ROWS)
    if not any(map(str.strip, lines)):
        if any(map(str.strip, stream)):
            raise InputError(f"{path} starts with {len(lines)} blank lines. Pass --header-line.")
        return None
    preferred_separator = "\t" if get_extension(path) == ".tsv" else ","
    separators = list(dict.fromkeys(preferred_separator + _SEPARATORS))
    if declaration := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0], re.IGNORECASE):
        separators = [declaration[1]]  # Excel's convention
        lines[0] = "\n"
    if options.separator:
        separators = [options.separator]
    indices = [options.header_line - 1] if options.header_line else range(_MAX_PREAMBLE_LINES)
    starts = [index for index in indices if index < len(lines) and lines[index].strip()]
    if not starts:
        raise InputError(f"{path} has no header on line {options.header_line or 2}. Check --header-line.")
    requested = set(map(normalize_heading, columns))
    header = _select_candidate(lines, starts, separators, requested)
    text = "".join(lines[header.start : header.stop])
    if UNDECODABLE in text or "\0" in text:
        raise InputError(f"The header of {path} is {options.describe_decode_error()}.")
    if header.stop > header.start + 1 and _has_unclosed_quote(lines, header):
        raise InputError(f"The header on line {header.start + 1} of {path} has a quote that is not closed.")
    preamble = [line for line in lines[: header.start] if line.strip(f"{header.separator} \t\r\n")]
    if preamble and not options.header_line and not _is_title(lines, header, requested):
        raise InputError(
            f"Line {header.start + 1} of {path} has the requested column names, but the lines above it look "
            f"like part of the table. If it is the header, pass --header-line {header.start + 1}."
        )
    title = preamble[0].strip() if preamble and not options.header_line else None
    headings = tuple(_match_trailing_separator(lines, header))
    skips_spaces = _has_spaces_after_separators(lines, header)
    return Header(headings, header.separator, header.start + 1, header.stop, skips_spaces, title)


def _read_first_lines(stream: TextIO, count: int) -> list[str]:
    lines: list[str] = []
    length = 0
    while len(lines) < count and length < _MAX_SAMPLE_LENGTH:
        line = stream.readline(MAX_RECORD_LENGTH)
        if not line:
            break
        lines.append(line if lines else line.removeprefix("\ufeff"))
        length += len(line)
    return lines


def _parse_rows(lines: Sequence[str], separator: str) -> Iterator[tuple[list[str], int]]:
    """Each row that is not blank, with the number of lines read so far."""
    delimiter = get_delimiter(separator)
    translated = (line.replace(separator, delimiter) for line in lines)
    reader = csv.reader(translated, delimiter=delimiter, skipinitialspace=delimiter != " ")
    for fields in reader:
        if any(fields) or len(fields) > 1:
            yield [field.replace(delimiter, separator).strip() for field in fields], reader.line_num


def _parse_sample(lines: Sequence[str], header: _Candidate) -> list[list[str]]:
    return [fields for fields, _ in _parse_rows(lines[header.stop :][:_SAMPLE_ROWS], header.separator)]


def _select_candidate(
    lines: Sequence[str], starts: Sequence[int], separators: Sequence[str], requested: set[str]
) -> _Candidate:
    best = _Candidate([], separators[0], starts[0], starts[0] + 1)
    best_score = _HeaderScore(-1, False, 0)
    for start in starts:
        is_first_line = start == starts[0]
        for separator in separators:
            fields, line_count = next(_parse_rows(lines[start:], separator), ([], 1))
            candidate = _Candidate(fields, separator, start, start + line_count)
            match_count = len(requested.intersection(map(normalize_heading, fields)))
            if not is_first_line and (not match_count or match_count < best_score.match_count):
                continue
            widths = Counter(map(len, _parse_sample(lines, candidate))).most_common(1)
            has_row_width = len(fields) > 1 and (not widths or widths[0][0] == len(fields))
            score = _HeaderScore(match_count, has_row_width, len(fields) if is_first_line else 0)
            if score > best_score:
                best = candidate
                best_score = score
        if best_score.match_count == len(requested) and len(best.fields) > 1:
            break
    return best


def _has_unclosed_quote(lines: Sequence[str], header: _Candidate) -> bool:
    """Whether a multi-line header has absorbed data rows, rather than containing a heading with a line break."""
    delimiter = get_delimiter(header.separator)
    translated = [line.replace(header.separator, delimiter) for line in lines[header.start : header.stop]]
    try:
        next(csv.reader(translated, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True))
    except csv.Error:
        return True
    widths = [line.count(delimiter) + 1 for line in translated if line.strip()]
    return len(widths) > 2 and min(widths) >= len(header.fields) > 1


def _is_title(lines: Sequence[str], header: _Candidate, requested: set[str]) -> bool:
    """Whether the lines above `header` are a title, rather than the real header and its first rows."""
    width = len(header.fields)
    rows = [row for row, _ in _parse_rows(lines[: header.start], header.separator)]
    if any(NUMBER.fullmatch(field) and normalize_heading(field) not in requested for field in header.fields):
        return all(len(row) < width for row in rows)
    full_rows = [row for row in rows if len(row) == width == len(set(filter(None, row)))]
    return not full_rows or not lines[header.start - 1].strip(f"{header.separator} \t\r\n")


def _match_trailing_separator(lines: Sequence[str], header: _Candidate) -> list[str]:
    """The headings, adjusted if only the header or only the rows end with a separator."""
    rows = _parse_sample(lines, header)
    width = len(header.fields)
    if len(rows) > 1 and all(len(row) == width + 1 and not row[-1] for row in rows):
        return [*header.fields, ""]
    if rows and width > 1 and not header.fields[-1] and all(len(row) == width - 1 for row in rows):
        return header.fields[:-1]
    return header.fields


def _has_spaces_after_separators(lines: Sequence[str], header: _Candidate) -> bool:
    if header.separator.endswith(" ") or len(header.fields) == 1:
        return False
    unspaced = re.compile(rf"{re.escape(header.separator)}[^\s{re.escape(header.separator)}]")

    def is_spaced(line: str) -> bool:
        return f"{header.separator} " in line and not unspaced.search(re.sub(r'"[^"]*"', "x", line))

    rows = [line for line in lines[header.stop :][:_SAMPLE_ROWS] if line.strip()]
    if is_spaced(lines[header.start]):
        return True
    return len(header.fields) > 2 and bool(rows) and all(map(is_spaced, rows))
