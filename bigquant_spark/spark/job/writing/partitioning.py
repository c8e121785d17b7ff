"""Divides rows among `column=value` directories, with the names that Spark's writer gives them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.paths import NULL_PARTITION_VALUE

# As in Spark's ExternalCatalogUtils.
_ESCAPED_CHARACTER = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")


def split_by_partition(batch: pa.RecordBatch, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Yields each partition's directory, with a trailing slash, and its rows in their order.

    Arrow formats strings, integers, booleans and dates as Spark does. The columns `names` must have these types.
    """
    if not names:
        yield "", batch
        return
    columns = [pc.dictionary_encode(batch[name].cast(pa.string()), null_encoding="encode") for name in names]
    codes = np.stack([arrow.view_numbers(column.indices) for column in columns])
    order = np.lexsort(codes)
    starts = np.flatnonzero(np.diff(codes[:, order], prepend=-1).any(axis=0))
    for rows in np.split(order, starts[1:]):
        values = [column[rows[0]].as_py() for column in columns]
        directory = "".join(map(_format_directory, names, values, strict=True))
        yield directory, batch if len(rows) == len(batch) else batch.take(arrow.build_number_array(rows))


def _format_directory(name: str, value: str | None) -> str:
    return f"{_escape_name(name)}={_escape_name(value) if value else NULL_PARTITION_VALUE}/"


def _escape_name(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", text)
