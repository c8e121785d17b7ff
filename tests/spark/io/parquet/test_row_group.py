"""The workers' Parquet reader on its own, with no Spark session."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import parquet_files, small_models

import bigquant_spark as bq
from bigquant_spark.spark.io.parquet import decompression, row_group
from bigquant_spark.spark.io.parquet.metadata import summarize_file
from bigquant_spark.spark.io.parquet.split import ParquetSource, RowGroupSplit


def plan_splits(path, schema):
    summary = summarize_file(str(path), list(schema))
    file = ParquetSource(str(path), summary.footer_digest, {}, summary.missing_columns)
    return [
        RowGroupSplit(file, index, range(row_count), 1 + size // row_count)
        for index, (row_count, size) in enumerate(summary.row_groups)
    ]


def read_rows(split, names, rows=None, batch_size=1000):
    split = RowGroupSplit(split.file, split.row_group_index, rows or split.rows, split.row_bytes)
    batches = (pa.table(columns) for columns, _ in split.read_batches(names, batch_size))
    return [row for batch in batches for row in batch.to_pylist()]


@pytest.fixture
def streamed_columns(monkeypatch):
    """Lowers the page size at which streaming begins, and records each column that is streamed."""
    paths = []
    stream_values = row_group.stream_values

    def record_column(source, column, *arguments):
        paths.append(column.path)
        return stream_values(source, column, *arguments)

    monkeypatch.setattr(row_group, "stream_values", record_column)
    monkeypatch.setattr(decompression, "_MAX_BUFFERED_BYTES", 100_000)
    monkeypatch.setattr(decompression, "_BLOCK_BYTES", 50_000)
    return paths


@pytest.mark.parametrize("data_page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_reader_continues_past_empty_data_pages(tmp_path, rng, data_page_version, use_dictionary):
    table = pa.table(
        {
            "id": range(120),
            "name": list(map(str, range(120))),
            "features": list(small_models.make_tabular_rows(120)),
        }
    )
    layouts = [[0, 1], [0, 11], [3, 4], [2, 7], [10, 11]]
    for _ in range(5):
        empty_pages = {name: layouts[rng.integers(len(layouts))] for name in table.column_names}
        path = tmp_path / "rows.parquet"
        expected = parquet_files.write_with_empty_pages(
            path, table, empty_pages, data_page_version=data_page_version, use_dictionary=use_dictionary
        )
        (split,) = plan_splits(path, table.schema)
        for batch_size, rows in itertools.product([1, 7, 10, 1000], [range(100), range(35, 90)]):
            actual = read_rows(split, table.column_names, rows, batch_size)
            assert actual == expected[rows.start : rows.stop].to_pylist(), (empty_pages, batch_size)


def test_reader_rejects_row_group_shorter_than_its_footer(tmp_path):
    path = tmp_path / "rows.parquet"
    table = pa.table({"id": range(100)})
    pq.write_table(table, path)
    # The row count of the file, then that of the row group, but not the column's value count between them.
    start, _, middle = path.read_bytes().partition(b"\x16\xc8\x01")
    middle, _, end = middle.rpartition(b"\x16\xc8\x01")
    path.write_bytes(b"\x16\xca\x01".join([start, middle, end]))
    (split,) = plan_splits(path, table.schema)
    with pytest.raises(bq.InputError, match=f"{re.escape(str(path))}: .* fewer than its footer's 101 rows"):
        read_rows(split, ["id"])


@pytest.mark.parametrize("value_bytes", [16, 40_000])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_reader_detects_flipped_bit_by_page_checksum(tmp_path, rng, value_bytes, use_dictionary):
    path = tmp_path / "rows.parquet"
    values = [rng.bytes(value_bytes) for _ in range(5)]
    table = pa.table({"content": values})
    pq.write_table(
        table, path, write_page_checksum=True, write_statistics=False, use_dictionary=use_dictionary
    )
    parquet_files.flip_bit(path, values[-1][:8])
    (split,) = plan_splits(path, table.schema)
    with pytest.raises(bq.InputError, match=f"{re.escape(str(path))}: .*CRC checksum"):
        read_rows(split, ["content"], range(1))


@pytest.mark.parametrize("new_ids", [range(5), range(10, 20), range(30)])
def test_reader_rejects_file_replaced_after_planning(tmp_path, new_ids):
    path = tmp_path / "rows.parquet"
    table = pa.table({"id": range(10)})
    pq.write_table(table, path)
    (split,) = plan_splits(path, table.schema)
    pq.write_table(table, path)
    assert read_rows(split, ["id"]) == table.to_pylist()
    pq.write_table(pa.table({"id": new_ids}), path)
    with pytest.raises(bq.InputError, match=f"{re.escape(str(path))}: the file was replaced"):
        read_rows(split, ["id"])


def create_large_values(rng, count):
    """Random and repetitive content, with duplicates, nulls and an empty value."""
    distinct = [rng.bytes(rng.integers(30_000, 90_000)) + b"ab" * 5000 + rng.bytes(70) * 9 for _ in range(20)]
    distinct += [None, None, b"", rng.integers(0, 3, 70_000, np.uint8).tobytes()]
    return [distinct[index] for index in rng.integers(len(distinct), size=count)]


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_page_version": "1.0", "write_batch_size": 12, "dictionary_pagesize_limit": 300_000},
        {"data_page_version": "1.0", "use_dictionary": False, "write_page_checksum": True},
        {"use_dictionary": False, "max_rows_per_page": 9},
    ],
)
def test_reader_streams_large_binary_values(tmp_path, rng, streamed_columns, compression, options):
    values = create_large_values(rng, 30)
    path = tmp_path / "rows.parquet"
    images = [None if row % 7 == 3 else {"data": value, "width": row} for row, value in enumerate(values)]
    table = pa.table({"id": range(30), "content": values, "image": images})
    table = table.append_column(
        pa.field("required", pa.binary(), False), [[value or b"" for value in values]]
    )
    level = {"compression_level": 1} if compression in ("gzip", "brotli") else {}
    pq.write_table(table, path, compression=compression, **level, **options)
    (split,) = plan_splits(path, table.schema)
    assert read_rows(split, table.column_names) == table.to_pylist()
    assert sorted(streamed_columns) == ["content", "image.data", "required"]
    assert read_rows(split, ["content"], range(13, 28), 4) == table.select(["content"])[13:28].to_pylist()


def test_snappy_reader_handles_copies_across_fragments(rng, streamed_columns):
    fragment = rng.bytes(1 << 16)
    literal = bytes([61 << 2, 0xFF, 0xFF]) + fragment
    copy_of_64_bytes = bytes([63 << 2 | 3]) + (2 << 16).to_bytes(4, "little")
    expected = fragment * 2 + fragment[:64]
    compressed = b"\xc0\x80\x08" + literal * 2 + copy_of_64_bytes
    assert pa.decompress(compressed, len(expected), "snappy").to_pybytes() == expected
    source = pa.BufferReader(compressed)
    read_at = decompression.open_compressed(source, range(len(compressed)), "SNAPPY", len(expected))
    assert read_at(len(expected), 0) == expected


def test_reader_raises_only_input_error_for_corrupt_large_pages(tmp_path, rng, streamed_columns):
    path = tmp_path / "rows.parquet"
    table = pa.table({"content": create_large_values(rng, 6)})
    pq.write_table(table, path, write_statistics=False)
    content = path.read_bytes()
    (split,) = plan_splits(path, table.schema)
    data_offset = pq.read_metadata(path).row_group(0).column(0).data_page_offset
    messages = []
    for offset, bit in itertools.product([*range(4, 30), *range(data_offset, data_offset + 28)], [1, 8, 128]):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ bit]) + content[offset + 1 :])
        try:
            assert len(read_rows(split, ["content"])) == len(table)
        except bq.InputError as error:
            messages.append(str(error))
    assert messages
    assert all(str(path) in message for message in messages)


_MEASURE_PEAK_MEMORY = """
import re, sys
import pyarrow as pa
from bigquant_spark.spark.io.parquet.metadata import summarize_file
from bigquant_spark.spark.io.parquet.split import ParquetSource, RowGroupSplit

def get_peak_bytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

before = get_peak_bytes()
digest, [(row_count, size)], _ = summarize_file(sys.argv[1], [pa.field("content", pa.binary())])
split = RowGroupSplit(ParquetSource(sys.argv[1], digest, {}, {}), 0, range(row_count), size // row_count)
print(sum(len(columns["content"]) for columns, _ in split.read_batches(["content"], 1000)), get_peak_bytes() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("distinct_count", [1, 100])
def test_reader_memory_is_independent_of_page_size(tmp_path, rng, distinct_count):
    values = [rng.bytes(1_500_000) for _ in range(distinct_count)] * (100 // distinct_count)
    pq.write_table(pa.table({"content": values}), tmp_path / "rows.parquet")
    command = [sys.executable, "-c", _MEASURE_PEAK_MEMORY, tmp_path / "rows.parquet"]
    row_count, added_bytes = map(int, subprocess.check_output(command).split())
    assert row_count == 100
    assert added_bytes < 60 << 20
