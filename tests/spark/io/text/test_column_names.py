"""Spark column names for CSV headings."""

from bigquant_spark.spark.io.text.column_names import make_unique_names


def test_make_unique_names_renames_blank_and_duplicate_headings():
    assert make_unique_names(["", "a", "a", "ID", "id", "a1"]) == ["_c0", "a1_", "a2", "ID3", "id", "a1"]
