"""Reads a range of rows from one row group, and checks their number against the footer."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from bigquant_spark.preprocessing import arrow
from bigquant_spark.spark.io.binary_arrays import create_binary_array
from bigquant_spark.spark.io.parquet.file import READ_ERRORS, Footer, create_reader
from bigquant_spark.spark.io.parquet.large_values import should_stream, stream_values
from bigquant_spark.spark.io.parquet.pages import PageMaskingFile, read_pages

# A number of rows, and their columns by name.
Batch = tuple[int, dict[str, pa.Array]]

_MAX_STREAMED_BATCH_BYTES = 8 << 20


def find_leaves(reader: pq.ParquetFile, names: Collection[str]) -> dict[int, list[str]]:
    """The index and path of each leaf column of the top-level fields `names`."""
    return {leaf: path for leaf, path in enumerate(reader.reader.column_paths) if path[0] in names}


class RowGroupReader:
    def __init__(self, source: pa.NativeFile, footer: Footer, index: int, names: Sequence[str]) -> None:
        self._source = source
        self._footer = footer
        self._index = index
        self._metadata = footer.metadata.row_group(index)
        self._reader = create_reader(source, footer)
        self._leaves = find_leaves(self._reader, set(names))
        self._streamed_leaves = self._choose_streamed_leaves()

    def _choose_streamed_leaves(self) -> list[int]:
        """Top-level columns, and at most one field of a struct whose other fields give its validity."""
        streamed: dict[str, int] = {}
        for leaf, path in self._leaves.items():
            is_struct_field = len(path) == 2
            if len(path) > 2 or (is_struct_field and len(find_leaves(self._reader, path[:1])) == 1):
                continue
            column = self._footer.metadata.schema.column(leaf)
            if should_stream(self._source, column, self._metadata.column(leaf)):
                streamed.setdefault(path[0], leaf)
        return list(streamed.values())

    def read_batches(self, rows: range, batch_size: int) -> Iterator[Batch]:
        """Yields exactly `rows`, or raises one of READ_ERRORS."""
        leaves = [leaf for leaf in self._leaves if leaf not in self._streamed_leaves]
        batches = self._read_leaves(leaves, rows, batch_size)
        for leaf in self._streamed_leaves:
            batches = self._add_streamed_leaf(batches, leaf, rows.start)
        return batches

    def _read_leaves(self, leaves: list[int], rows: range, batch_size: int) -> Iterator[Batch]:
        if not leaves:
            yield from ((min(batch_size, rows.stop - start), {}) for start in rows[::batch_size])
            return
        try:
            for row_count, columns in self._read_with_pyarrow(self._reader, leaves, rows, batch_size):
                rows = rows[row_count:]
                yield row_count, columns
        except READ_ERRORS:
            # pyarrow can take a data page with no values for the end of its column. Spark continues.
            pages = (
                page for leaf in leaves for page in read_pages(self._source, self._metadata.column(leaf))
            )
            empty_pages = [page for page in pages if page.is_empty_data_page]
            if not empty_pages:
                raise
            masked = pa.PythonFile(PageMaskingFile(self._source, empty_pages), "r")
            yield from self._read_with_pyarrow(create_reader(masked, self._footer), leaves, rows, batch_size)

    def _read_with_pyarrow(
        self, reader: pq.ParquetFile, leaves: list[int], rows: range, batch_size: int
    ) -> Iterator[Batch]:
        position = 0
        # By index, since ParquetFile.iter_batches takes the name "a.b" for field b of a struct a too.
        for batch in reader.reader.iter_batches(batch_size, [self._index], leaves, use_threads=False):
            batch.validate()
            requested = batch[max(0, rows.start - position) : rows.stop - position]
            position += len(batch)
            if len(requested):
                yield len(requested), dict(zip(requested.schema.names, requested.columns, strict=True))
            if position >= rows.stop:
                return
        raise self._create_short_read_error()

    def _add_streamed_leaf(self, batches: Iterator[Batch], leaf: int, first_row: int) -> Iterator[Batch]:
        """Splits each batch by the actual sizes of the leaf's values."""
        column = self._footer.metadata.schema.column(leaf)
        values = stream_values(self._source, column, self._metadata.column(leaf), first_row)
        name, *field_path = self._leaves[leaf]
        for row_count, columns in batches:
            start = 0
            while start < row_count:
                array = _take_values(values, row_count - start)
                if not array:
                    raise self._create_short_read_error()
                sliced = {key: other.slice(start, len(array)) for key, other in columns.items()}
                start += len(array)
                if field_path:
                    field_names = arrow.get_value_type(self._reader.schema_arrow.field(name).type).names
                    array = _insert_field(arrow.decode_array(sliced[name]), field_names, field_path[0], array)
                yield len(array), sliced | {name: array}

    def _create_short_read_error(self) -> ValueError:
        return ValueError(
            f"row group {self._index} has fewer than its footer's {self._metadata.num_rows} rows"
        )


def _take_values(values: Iterator[bytes | None], max_count: int) -> pa.Array:
    taken = []
    size = 0
    for value in itertools.islice(values, max_count):
        taken.append(value)
        size += len(value or b"")
        if size >= _MAX_STREAMED_BATCH_BYTES:
            break
    return create_binary_array(taken)


def _insert_field(struct: pa.StructArray, names: list[str], name: str, array: pa.Array) -> pa.StructArray:
    fields = [array if other == name else struct.field(other) for other in names]
    return pa.StructArray.from_arrays(
        fields, names, mask=arrow.build_number_array(arrow.get_null_mask(struct))
    )
