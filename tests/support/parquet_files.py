"""Writes Parquet test files, including those that pyarrow's writer does not produce by default."""

import base64

import pyarrow as pa
import pyarrow.parquet as pq
from support import small_models

from bigquant_spark.spark.io.parquet.pages import PageType, read_pages

PAGE_ROWS = 10


def write_features(path, **columns):
    """Writes `id`, the tabular model's `features` and `columns`, which set the row count (50 by default)."""
    row_count = len(next(iter(columns.values()))) if columns else 50
    features = pa.array(list(small_models.make_tabular_rows(row_count)))
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({"id": range(row_count), "features": features} | columns), path, row_group_size=20
    )
    return str(path)


def _encode_thrift_i64(value):
    """A field header for the next field id, then a zigzag varint of two bytes."""
    assert 64 <= value < 8192
    return bytes([0x16, value * 2 & 0x7F | 0x80, value * 2 >> 7])


def write_with_empty_pages(path, table, empty_pages, **options):
    """Empties the data pages `empty_pages[name]` of each column, and returns the rows that remain.

    Every column must lose the same number of pages.
    """
    pq.write_table(table, path, max_rows_per_page=PAGE_ROWS, write_statistics=False, **options)
    content = bytearray(path.read_bytes())
    metadata = pq.read_metadata(path)
    footer_start = len(content) - 8 - metadata.serialized_size
    remaining = {}
    for leaf, name in enumerate(table.column_names):
        chunk = metadata.row_group(0).column(leaf)
        pages = [
            p for p in read_pages(pa.BufferReader(bytes(content)), chunk) if p.type != PageType.DICTIONARY
        ]
        for index in empty_pages[name]:
            page = pages[index]
            value_count_field = bytes([0x15, 2 * page.value_count])
            struct_header = b"\x2c" if page.type == PageType.DATA else b"\x5c"
            content[content.index(struct_header + value_count_field, page.header_offset) + 2] = 0
        rows = [row for row in range(len(table)) if row // PAGE_ROWS not in empty_pages[name]]
        remaining[name] = table[name].take(rows)
        counts = chunk.num_values, chunk.num_values * len(rows) // len(table)
        content[footer_start:] = content[footer_start:].replace(*map(_encode_thrift_i64, counts))
    path.write_bytes(content)
    return pa.table(remaining)


def write_with_encrypted_column(path, table, column):
    """The footer stays plaintext."""
    from pyarrow.parquet import encryption

    class InMemoryKmsClient(encryption.KmsClient):
        def wrap_key(self, key, master_key_id):
            return base64.b64encode(key)

    configuration = encryption.EncryptionConfiguration(
        footer_key="footer", column_keys={"column": [column]}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda connection: InMemoryKmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    pq.write_table(table, path, encryption_properties=properties)


def flip_bit(path, value):
    """Corrupts the first occurrence of the bytes `value`."""
    content = bytearray(path.read_bytes())
    content[content.index(value)] ^= 1
    path.write_bytes(content)
