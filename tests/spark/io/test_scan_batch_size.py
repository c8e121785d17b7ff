"""The batch size of Spark's Parquet and ORC readers, which `score` lowers for large rows."""

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from support import small_models

import bigquant_spark as bq
from bigquant_spark.spark.io import scan_batch_size

KEYS = {
    "parquet": "spark.sql.parquet.columnarReaderBatchSize",
    "orc": "spark.sql.orc.columnarReaderBatchSize",
    "arrow": "spark.sql.execution.arrow.maxBytesPerBatch",
}
LARGE_ROW_BYTES = 50_000


@pytest.fixture
def pop_settings(spark, monkeypatch):
    """A function that returns the settings made so far, and unsets them. 20.5 large rows fill a batch."""

    def pop_values():
        values = {name: spark.conf.get(key, None) for name, key in KEYS.items()}
        for key in KEYS.values():
            spark.conf.unset(key)
        return {name: int(value) for name, value in values.items() if value}

    monkeypatch.setattr(scan_batch_size, "_MAX_BATCH_BYTES", int(20.5 * LARGE_ROW_BYTES))
    pop_values()
    yield pop_values
    pop_values()


@pytest.fixture
def table(rng):
    large = [rng.bytes(LARGE_ROW_BYTES) for _ in range(60)]
    return pa.table({"id": range(60), "small": [b"a"] * 60, "large": large, "repeated": large[:1] * 60})


def test_score_lowers_batch_size_only_for_scan_of_large_input_column(spark, tmp_path, table, pop_settings):
    model = small_models.build_image_model()
    path = tmp_path / "images"
    path.mkdir()
    pq.write_table(table, path / "a.parquet")
    pq.write_table(table, tmp_path / "small_groups.parquet", row_group_size=10)
    pyarrow.orc.write_table(table.select(["large"]), tmp_path / "a.orc")
    df = spark.read.parquet(str(path))
    small_groups = spark.read.parquet(str(tmp_path / "small_groups.parquet"))
    image_files = spark.read.format("binaryFile").load(str(path))
    (tmp_path / "empty").mkdir()
    image_stream = (
        spark.readStream.format("binaryFile").schema(image_files.schema).load(str(tmp_path / "empty"))
    )
    cases = {
        "image stream": (image_stream, "content", {}),
        "memory": (spark.createDataFrame([], "content binary"), "content", {}),
        "image files": (image_files, "content", {}),
        "small column": (df, "small", {}),
        "small row groups": (small_groups, "large", {}),
        "large column": (df, "large", {"parquet": 20}),
        "dictionary": (df, "repeated", {"parquet": 20}),
        "renamed": (df.selectExpr("large AS content"), "content", {"parquet": 20}),
        "join": (small_groups.select("id").join(df, "id"), "large", {"parquet": 20}),
        "ORC": (spark.read.orc(str(tmp_path / "a.orc")), "large", {"orc": 20}),
        "Hadoop only": (spark.read.parquet(f"viewfs://hidden{path}"), "large", {"parquet": 20}),
        # The plan of a stream does not show which columns are read, so both large ones count.
        "stream": (spark.readStream.schema(df.schema).parquet(str(path)), "large", {"parquet": 10}),
    }
    for name, (frame, column, expected) in cases.items():
        bq.score(frame, model, column)
        assert pop_settings() == expected | {"arrow": 2 << 20}, name
    cached = df.select("large").cache()
    bq.score(cached, model, "large")
    cached.unpersist()
    assert pop_settings()["parquet"] == 20


def test_predict_udf_and_narrow_rows_leave_scan_batch_size_unchanged(spark, pop_settings):
    bq.predict_udf(small_models.build_image_model())
    assert pop_settings().keys() == {"arrow"}
    bq.score(spark.createDataFrame([], "x array<float>"), small_models.build_tabular_model(), "x")
    assert pop_settings() == {}
