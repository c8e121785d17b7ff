"""The `filter` of `score_files`, and its lists of paths, against Spark's reader."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F
from support import parquet_files, small_models
from support.jobs import ROWS, write_rows

import bigquant_spark as bq

MODEL = small_models.build_tabular_model()
EXPECTED = MODEL.predict(ROWS).tolist()


def check_scored_ids(scored, expected_ids):
    assert sorted((row.id, row.prediction) for row in scored.collect()) == [
        (n, EXPECTED[n % len(ROWS)]) for n in expected_ids
    ]


def test_filter_skips_corrupt_partitions_and_row_groups(spark, tmp_path, caplog):
    for day, ids in enumerate([range(30), range(30, 60), range(60, 90)], 8):
        (path := tmp_path / f"day={day}" / "a 1%.parquet").parent.mkdir()
        table = pa.table({"id": ids, "features": list(ROWS[ids])})
        pq.write_table(table, path, 10, write_page_checksum=True, compression="none", use_dictionary=False)
    parquet_files.flip_bit(tmp_path / "day=8/a 1%.parquet", ROWS[15].tobytes())
    conditions = {
        "day > 8": range(30, 90),  # as numbers, not as text
        "id < 10 OR (id >= 20 AND id % 7 = 0)": [*range(10), *range(21, 90, 7)],
        "day = 8 AND id >= 25": range(25, 30),
        "day = 11": [],
    }
    for condition, expected_ids in conditions.items():
        check_scored_ids(bq.score_files(spark, MODEL, tmp_path, "features", filter=condition), expected_ids)
    scored = bq.score_files(spark, MODEL, tmp_path, "features", filter=F.col("id") == 61)
    assert [(row.id, row.day) for row in scored.collect()] == [(61, 10)]
    assert "Spark's reader" not in caplog.text
    with pytest.raises(bq.InputError, match="filter is not a condition"):
        bq.score_files(spark, MODEL, tmp_path, "features", filter="missing = 1")


def test_filter_selects_rows_across_bitmaps(spark, tmp_path):
    ids = np.arange(70_000)
    features = pa.array(list(ROWS)).take(ids % len(ROWS))
    pq.write_table(pa.table({"id": ids, "features": features}), tmp_path / "a.parquet", row_group_size=30_000)
    scored = bq.score_files(spark, MODEL, tmp_path, "features", filter="id BETWEEN 32000 AND 65540 OR id = 3")
    check_scored_ids(scored, [3, *range(32_000, 65_541)])
    overlapping_paths = [tmp_path, tmp_path / "a.parquet"]
    assert bq.score_files(spark, MODEL, overlapping_paths, "features", filter="id % 2 = 0").count() == 35_000


def test_list_of_paths_and_filter_on_mixed_layout(spark, tmp_path, caplog):
    first = write_rows(tmp_path / "a.parquet", range(20))
    write_rows(tmp_path / "more/day=1/b.parquet", range(20, 40), prediction=range(20))
    write_rows(tmp_path / "unlisted.parquet", range(40, 50))
    paths = [first, str(tmp_path / "more"), first]
    check_scored_ids(bq.score_files(spark, MODEL, paths, "features", keep=["id"]), range(40))
    scored = bq.score_files(spark, MODEL, paths, "features", filter="id = 9 OR prediction > 16", keep=["id"])
    check_scored_ids(scored, [9, 37, 38, 39])
    check_scored_ids(
        bq.score_files(spark, MODEL, [first, tmp_path / "*.parquet"], "features"),
        [*range(20), *range(40, 50)],
    )
    assert "Spark's reader" not in caplog.text
    with pytest.raises(bq.InputError, match="empty list"):
        bq.score_files(spark, MODEL, [], "features")


def test_partition_values_alone_decide_only_a_function_of_them(spark, tmp_path):
    """`user` is also a SQL function, and `*` expands to the columns that a DataFrame has."""
    write_rows(tmp_path / "day=1/a.parquet", range(60), user=["ann", "bob", None] * 20)
    write_rows(tmp_path / "day=2/a.parquet", range(60, 90), user=["ann"] * 30)
    df = spark.read.parquet(str(tmp_path))
    for condition in "day = 1 AND user != 'ann'", "day = 1 AND hash(*) > 0":
        expected_ids = sorted(row.id for row in df.where(condition).collect())
        assert 0 < len(expected_ids) < 60
        check_scored_ids(bq.score_files(spark, MODEL, tmp_path, "features", filter=condition), expected_ids)
