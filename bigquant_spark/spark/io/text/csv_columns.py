"""Turns the records of a delimited file into Arrow columns of text, in which an empty value is null."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigquant_spark.spark.io.text.csv_header import Header
from bigquant_spark.spark.io.text.files import UNDECODABLE


def transpose_rows(rows: Sequence[Sequence[str]]) -> list[pa.Array]:
    cells = pa.array(list(itertools.chain.from_iterable(rows)), pa.string())
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    by_column = cells.take(np.arange(len(cells)).reshape(len(rows), -1).T.ravel())
    return [by_column.slice(start, len(rows)) for start in range(0, len(cells), len(rows))]


def parse_regular_lines(text: str, line_count: int, header: Header, is_quoted: bool) -> list[pa.Array] | None:
    """The fast path, through pyarrow's parser. Returns None unless each line is one valid record."""
    separator = header.separator
    if header.skips_spaces or len(separator.encode()) > 1 or UNDECODABLE in text:
        return None
    data = text.encode()
    if is_quoted and '"' in text:  # pyarrow would drop a misplaced quote instead of rejecting it
        value = rf'("([^"\r\n]|"")*"|[^"\r\n{re.escape(separator)}]*)'
        pattern = rf"\A({value}[\r\n{re.escape(separator)}])*{value}\z"
        if not pc.match_substring_regex(pa.scalar(data), pattern).as_py():
            return None
    names = [str(index) for index in range(len(header.headings))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char='"' if is_quoted else False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != line_count:
        return None
    return [column.combine_chunks() for column in table.columns]
