"""Directories whose Parquet files have different schemas."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.parquet_files import write_features

from bigquant_spark.spark.io.parquet import layout


def test_read_all_files_casts_integers_losslessly_to_merged_type(spark, tmp_path):
    pq.write_table(pa.table({"x.y": [1.5], "id": ["a"], "large": [0.5]}), tmp_path / "a.parquet")
    pq.write_table(
        pa.table({"x.y": [3, None], "id": [7, 8], "large": [2**53 + 1, 0]}), tmp_path / "b.parquet"
    )
    df = layout.read_all_files(spark, str(tmp_path))
    assert sorted(map(tuple, df.select("id", "`x.y`").collect())) == [("7", 3), ("8", None), ("a", 1.5)]
    with pytest.raises(Exception, match="'large' has an integer that would be rounded"):
        df.collect()


@pytest.mark.classic
def test_read_all_files_merges_schemas_only_if_footers_differ(spark, tmp_path):
    paths = [write_features(tmp_path / name, id=[0]) for name in ("a.parquet", "b.parquet")]
    files = [f"file:{tmp_path}/{name}.parquet" for name in "abc"]
    assert layout._list_local_files(spark, [str(tmp_path)]) == files[:2]
    assert layout._has_uniform_schema(spark, files[:2])
    pq.write_metadata(pq.read_schema(paths[0]).remove(0), tmp_path / "_common_metadata")
    assert sorted(layout.read_all_files(spark, str(tmp_path)).columns) == ["features", "id"]
    (tmp_path / "_common_metadata").unlink()
    write_features(tmp_path / "c.parquet", id=[1], added=["a"])
    assert "added" in layout.read_all_files(spark, str(tmp_path)).columns
