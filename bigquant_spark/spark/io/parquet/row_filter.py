"""Finds the rows of Parquet files that satisfy a SQL condition, so that the workers read and score no others.

Spark evaluates the condition, in a query that reads only its columns and returns a bitmap of the matching rows.
"""

import dataclasses
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import LongType, StringType, StructField

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.parquet.split import RowGroupSplit, repeat_string
from bigquant_spark.spark.io.paths import normalize_uri
from bigquant_spark.spark.io.splits import SplitBatch

FILE_FIELD = StructField("bigquant_file", StringType())
ROW_INDEX_FIELD = StructField("bigquant_row_index", LongType())

_BITMAP_BITS = 32768  # the size of the result of bitmap_construct_agg

# By file path and bitmap index. None stands for a bitmap in which every bit is set.
type RowBitmaps = dict[tuple[str, int], bytes | None]


def list_mentioned_columns(df: DataFrame, condition: str | Column) -> list[str]:
    """Includes every column of `df` that `condition` names, and possibly others."""
    text = str(condition).replace("``", "`").lower()
    return [name for name in df.columns if re.search(rf"(?<!\w){re.escape(name.lower())}(?!\w)", text)]


def has_star_argument(condition: str | Column) -> bool:
    """As in `hash(*)`. The text of a Column has `*(a, b)` for a product."""
    return re.search(r"[(,]\s*\*(?!\()", str(condition)) is not None


def apply_condition(df: DataFrame, condition: str | Column) -> DataFrame | None:
    """`df.where(condition)`, or None if `df` lacks one of its columns."""
    try:
        filtered = df.where(condition)
        _ = filtered.schema  # Spark Connect analyzes lazily
    except AnalysisException:
        return None
    return filtered


def add_row_positions(df: DataFrame) -> DataFrame | None:
    """Adds FILE_FIELD and ROW_INDEX_FIELD from the scan's metadata. None if `df` is not one Parquet scan."""
    try:
        metadata = df.metadataColumn("_metadata")
        located = df.withColumns(
            {FILE_FIELD.name: metadata["file_path"], ROW_INDEX_FIELD.name: metadata["row_index"]}
        )
        _ = located.schema
    except AnalysisException:
        return None
    return located


def collect_row_bitmaps(rows: DataFrame, has_encoded_paths: bool) -> RowBitmaps:
    """The positions in FILE_FIELD and ROW_INDEX_FIELD of `rows`."""
    row_index = ROW_INDEX_FIELD.name
    aggregate = f"bitmap_construct_agg({row_index} % {_BITMAP_BITS})"
    # Not `count(*)`: Spark scans a file twice if two paths include it.
    bitmap = F.expr(f"if(bitmap_count({aggregate}) = {_BITMAP_BITS}, NULL, {aggregate})")
    bitmaps = rows.groupBy(FILE_FIELD.name, F.expr(f"{row_index} div {_BITMAP_BITS}")).agg(bitmap)
    return {
        (normalize_uri(path) if has_encoded_paths else path, index): bits and bytes(bits)
        for path, index, bits in bitmaps.collect()
    }


@dataclass(frozen=True)
class PositionedSplit:
    """Also reads FILE_FIELD and ROW_INDEX_FIELD."""

    split: RowGroupSplit

    @property
    def row_count(self) -> int:
        return self.split.row_count

    @property
    def estimated_bytes(self) -> int:
        return self.split.estimated_bytes

    def read_batches(self, names: Sequence[str], max_rows: int) -> Iterator[SplitBatch]:
        stored_names = [name for name in names if name not in (FILE_FIELD.name, ROW_INDEX_FIELD.name)]
        start = self.split.file_rows.start
        for row_count, columns in self.split.read_columns(stored_names, max_rows):
            columns[FILE_FIELD.name] = repeat_string(self.split.file.path, row_count)
            columns[ROW_INDEX_FIELD.name] = arrow.build_number_array(np.arange(start, start + row_count))
            start += row_count
            yield SplitBatch(columns, {})


@dataclass(frozen=True)
class FilteredSplit:
    """The `row_count` rows of `split` whose bits are set in the compressed `bitmap`."""

    split: RowGroupSplit
    bitmap: bytes
    row_count: int

    @classmethod
    def from_mask(cls, split: RowGroupSplit, mask: np.ndarray) -> FilteredSplit:
        """`mask` must have a true element. The split ends at the last one."""
        indices = np.flatnonzero(mask)
        start, stop = int(indices[0]), int(indices[-1]) + 1
        bitmap = zlib.compress(np.packbits(mask[start:stop]).tobytes(), 1)
        return cls(dataclasses.replace(split, rows=split.rows[start:stop]), bitmap, len(indices))

    @property
    def estimated_bytes(self) -> int:
        return self.split.estimated_bytes

    def _get_mask(self) -> np.ndarray:
        packed = np.frombuffer(zlib.decompress(self.bitmap), np.uint8)
        return np.unpackbits(packed, count=self.split.row_count).view(bool)

    def slice_rows(self, start: int, stop: int) -> FilteredSplit:
        mask = np.zeros(self.split.row_count, bool)
        mask[np.flatnonzero(self._get_mask())[start:stop]] = True
        return self.from_mask(self.split, mask)

    def read_batches(self, names: Sequence[str], max_rows: int) -> Iterator[SplitBatch]:
        mask = self._get_mask()
        for row_count, columns in self.split.read_columns(names, max_rows):
            batch_mask, mask = mask[:row_count], mask[row_count:]
            if batch_mask.all():
                yield SplitBatch(columns, {})
            elif batch_mask.any():
                is_selected = arrow.build_number_array(batch_mask)
                selected = {name: arrow.decode_array(columns[name]).filter(is_selected) for name in names}
                yield SplitBatch(selected, {})


def filter_row_groups(row_groups: Sequence[RowGroupSplit], bitmaps: RowBitmaps) -> list[FilteredSplit]:
    """Omits the row groups that have no row in `bitmaps`."""
    splits = []
    for row_group in row_groups:
        rows = row_group.file_rows
        indices = range(rows.start // _BITMAP_BITS, (rows.stop - 1) // _BITMAP_BITS + 1)
        masks = [_unpack_bitmap(bitmaps.get((row_group.file.path, index), b"")) for index in indices]
        mask = np.concatenate(masks)[rows.start % _BITMAP_BITS :][: len(rows)]
        if mask.any():
            splits.append(FilteredSplit.from_mask(row_group, mask))
    return splits


def _unpack_bitmap(bitmap: bytes | None) -> np.ndarray:
    if not bitmap:
        return np.full(_BITMAP_BITS, bitmap is None)
    return np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little").view(bool)
