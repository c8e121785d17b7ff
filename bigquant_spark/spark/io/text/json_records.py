"""Splits JSON Lines text into records of exactly one object each, without parsing their values."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.preprocessing import ErrorCause
from bigquant_spark.spark.io.text.files import BLOCK_SIZE, UNDECODABLE
from bigquant_spark.spark.io.text.options import TextOptions

RECORD_SCHEMA = pa.schema({"text": pa.string(), "error": pa.string()})

# Commas, brackets and byte order marks separate the objects of an array, or of concatenated files.
_SEPARATOR = re.compile(r"[\s,\[\]\ufeff\x1e]*")
_DECODER = json.JSONDecoder(strict=False, parse_float=len, parse_int=len)  # only the end offset is needed
_STRING = r'"(?:[^"\\]|\\.)*"'
# One object, with up to four levels of nested objects.
_OBJECT = functools.reduce(lambda inner, _: rf'\{{(?:[^"{{}}]|{_STRING}|{inner})*\}}', range(5), _STRING)
_SINGLE_OBJECT = rf"\A{_OBJECT}[ \t\r\n]*\z"

# The text of an object, or else an error.
type _Record = tuple[str, None] | tuple[None, str]


def read_records(stream: TextIO, path: str, options: TextOptions) -> Iterator[pa.RecordBatch]:
    """Batches of RECORD_SCHEMA. Spark's parser would drop whatever follows the first object of a line."""
    decode_error = ErrorCause.MALFORMED_LINE.format_error(options.describe_decode_error())
    while lines := stream.readlines(BLOCK_SIZE):
        single_object_mask = [False] * len(lines)
        with contextlib.suppress(UnicodeEncodeError):  # raised for UNDECODABLE
            texts = pa.array(lines, pa.string())
            matches = pc.match_substring_regex(texts, _SINGLE_OBJECT)
            if not matches.false_count:
                yield pa.record_batch([texts, pa.nulls(len(texts), pa.string())], RECORD_SCHEMA)
                continue
            single_object_mask = matches.to_pylist()
        records: list[_Record] = []
        for line, is_single_object in zip(lines, single_object_mask, strict=True):
            if is_single_object:
                records.append((line, None))
            elif UNDECODABLE in line:
                records.append((None, decode_error))
            else:
                records += _split_line(line.strip(), path)
        if records:
            yield pa.record_batch(list(zip(*records, strict=True)), RECORD_SCHEMA)


def _split_line(line: str, path: str) -> Iterator[_Record]:
    """Each object of `line`, and then one error for the remainder if that is not an object."""
    stop = 0
    while (start := _SEPARATOR.match(line, stop).end()) < len(line):  # type: ignore[union-attr]
        stop = _find_object_end(line, start)
        if stop == start:
            detail = f"{line[start : start + 40]!r} in {path} is not a JSON object"
            yield None, ErrorCause.MALFORMED_LINE.format_error(detail)
            return
        yield line[start:stop], None


def _find_object_end(line: str, start: int) -> int:
    """Returns `start` if no valid object begins there."""
    if line[start] == "{":
        with contextlib.suppress(ValueError, RecursionError):
            return _DECODER.raw_decode(line, start)[1]
    return start
