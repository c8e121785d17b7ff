"""`score_files` gives the rows of Spark's reader followed by `score`."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import parquet_files, small_models
from support.parquet_files import write_features
from support.spark_sessions import collect_predictions, create_feature_frame

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.spark.io.parquet.large_values import should_stream
from bigquant_spark.spark.session import is_connect

ROWS = small_models.make_tabular_rows(50)


@pytest.fixture(scope="module")
def model():
    return small_models.build_tabular_model()


def assert_equals_score(spark, model, path, caplog, fallback_reason=None):
    actual = bq.score_files(spark, model, path, "features")
    expected = bq.score(spark.read.parquet(path), model, "features").drop("features")
    assert actual.dtypes == expected.dtypes
    assert sorted(actual.collect(), key=repr) == sorted(expected.collect(), key=repr)
    if fallback_reason:
        assert fallback_reason in caplog.text
    else:
        assert "Spark's reader" not in caplog.text


def test_score_files_matches_spark_on_types_written_by_pyarrow(spark, model, tmp_path, caplog):
    event_time = datetime.datetime(2024, 3, 31, 1, 30, 0, 123000)
    path = write_features(
        tmp_path / "a file #1.parquet",
        big=[2**63 - 1, None],
        code=pa.array(["007", None]).dictionary_encode(),
        large=pa.array(["é", ""], pa.large_string()),
        small=pa.array([255, 0], pa.uint8()),
        price=[decimal.Decimal("1.10"), None],
        local=pa.array([event_time, None], pa.timestamp("ms")),
        zoned=pa.array([event_time, None], pa.timestamp("us", "Asia/Tokyo")),
        day=[datetime.date(1600, 1, 1), None],
        nested=[{"a": [1, None], "b": b"x"}, None],
        pairs=pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int32())),
        features=pa.array(list(ROWS[:2]), pa.list_(pa.float32(), 6)),
        **{"nested.a": [1.5, 2.5]},
    )
    assert_equals_score(spark, model, path, caplog)


def test_score_files_matches_spark_on_partitioned_files(spark, model, tmp_path, caplog):
    df = create_feature_frame(spark, ROWS[:4]).selectExpr(
        "id",
        "if(id = 2, null, features) features",
        "timestamp'2020-01-02 03:04:05.678901' event_time",
        "array('a/b=c', '50% +x:', null, '007')[id] region",
        "date_add(date'2024-02-28', int(id)) day",
        "int(id) * 7 number",
    )
    df.write.partitionBy("region", "day", "number").parquet(str(tmp_path / "id=1"))
    assert_equals_score(spark, model, str(tmp_path / "id=1"), caplog)


def test_score_files_splits_one_row_group_among_tasks(spark, model, tmp_path):
    pq.write_table(pa.table({"id": range(50), "features": list(ROWS)}), tmp_path / "one.parquet")
    scored = bq.score_files(spark, model, tmp_path, "features", keep=["id"])
    assert scored.columns == ["id", "prediction", "prediction_error"]
    assert collect_predictions(scored).tobytes() == model.predict(ROWS).tobytes()
    assert {row[0] for row in scored.selectExpr("spark_partition_id()").collect()} == {0, 1}


@pytest.mark.parametrize(("text_length", "is_broadcast"), [(1, True), (1 << 19, False)])
def test_join_broadcasts_scored_rows_only_if_small(spark, model, tmp_path, capsys, text_length, is_broadcast):
    path = write_features(
        tmp_path / "rows.parquet", text=[f"{row:0{text_length}}" for row in range(len(ROWS))]
    )
    scored = bq.score_files(spark, model, path, "features")
    scored.join(spark.range(10**9), "id").explain()
    assert ("BroadcastExchange" in capsys.readouterr().out) == is_broadcast
    assert collect_predictions(scored.drop("text")).tobytes() == model.predict(ROWS).tobytes()


def test_score_files_reads_all_depths_and_merges_columns(spark, model, tmp_path, caplog):
    write_features(tmp_path / "root.parquet", id=[0])
    write_features(tmp_path / "more" / "a.parquet", id=[1])
    write_features(tmp_path / "day=1" / "_day=2.parquet", id=[2])
    write_features(tmp_path / "day=2" / "z.parquet", id=[3], added=["a"])
    rows = bq.score_files(spark, model, tmp_path, "features", keep=["id", "day", "added"]).collect()
    assert sorted(row[:3] for row in rows) == [(0, None, None), (1, None, None), (2, 1, None), (3, 2, "a")]
    assert [row.prediction for row in rows] == model.predict(ROWS[:1]).tolist() * 4
    assert "Spark's reader" not in caplog.text


def test_score_files_matches_spark_on_empty_data_pages(spark, model, tmp_path, caplog):
    table = pa.table({"id": range(110), "features": list(small_models.make_tabular_rows(110))})
    parquet_files.write_with_empty_pages(
        tmp_path / "a.parquet", table, {"id": [0], "features": [4]}, data_page_version="1.0"
    )
    assert spark.read.parquet(str(tmp_path)).count() == 100
    assert_equals_score(spark, model, str(tmp_path), caplog)


def test_score_files_streams_large_images_written_by_spark(spark, tmp_path, rng):
    model = small_models.build_image_model()
    images = small_models.make_image_rows(5)
    padded = [image + rng.bytes(40_000) for image in images]  # a PNG decoder stops before the padding
    df = spark.createDataFrame(list(enumerate([*padded, None])), "id long, content binary")
    df.coalesce(1).write.parquet(str(tmp_path / "images"))
    (path,) = (tmp_path / "images").glob("*.parquet")
    with pa.OSFile(str(path)) as source:
        metadata = pq.read_metadata(path)
        assert should_stream(source, metadata.schema.column(1), metadata.row_group(0).column(1))
    rows = sorted(bq.score_files(spark, model, path, "content", keep=["id", "content"]).collect())
    assert [row.content for row in rows] == [*padded, None]
    assert [row.prediction for row in rows] == [*model.predict(images).tolist(), None]


def test_score_files_falls_back_to_spark_for_encrypted_columns(spark, model, tmp_path, caplog):
    table = pa.table({"id": range(len(ROWS)), "features": list(ROWS), "secret": range(len(ROWS))})
    parquet_files.write_with_encrypted_column(tmp_path / "a.parquet", table, "secret")
    scored = bq.score_files(spark, model, tmp_path, "features", keep=["id"])
    assert collect_predictions(scored).tobytes() == model.predict(ROWS).tobytes()
    assert "a.parquet: it has encrypted columns" in caplog.text


def test_score_files_keeps_time_partition_type_except_over_connect(spark, model, tmp_path):
    write_features(tmp_path / "at=12%3A30%3A00" / "a.parquet")
    scored = bq.score_files(spark, model, tmp_path, "features")
    expected_type = "string" if is_connect(spark) else dict(spark.read.parquet(str(tmp_path)).dtypes)["at"]
    assert dict(scored.dtypes)["at"] == expected_type
    assert [row[0] for row in scored.selectExpr("string(at)").collect()] == ["12:30:00"] * len(ROWS)


@pytest.mark.classic
def test_job_writes_time_partition_and_names_corrupt_file(spark, model, tmp_path, capsys):
    def run_job(name):
        paths = {"model": "model.bq", "input": name, "output": f"{name} scores"}
        return main(["score", *(f"--{flag}={tmp_path / path}" for flag, path in paths.items())])

    model.save(tmp_path / "model.bq")
    write_features(tmp_path / "times" / "at=12%3A30%3A00" / "a.parquet")
    assert run_job("times") == 0
    assert pq.read_table(tmp_path / "times scores")["at"].to_pylist() == ["12:30:00"] * len(ROWS)

    table = pa.table({"features": list(ROWS)})
    pq.write_table(table, tmp_path / "corrupt.parquet", write_page_checksum=True, compression="none")
    parquet_files.flip_bit(tmp_path / "corrupt.parquet", ROWS[7].tobytes())
    assert run_job("corrupt.parquet") != 0
    assert "CRC checksum" in "".join(capsys.readouterr().err.partition("corrupt.parquet: ")[2:])


def test_score_files_falls_back_to_spark_for_legacy_calendar(spark, model, tmp_path, caplog):
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    try:
        create_feature_frame(spark, ROWS[:1]).selectExpr("*", "date'1000-01-01' day").write.parquet(
            str(tmp_path / "t")
        )
    finally:
        spark.conf.unset("spark.sql.parquet.datetimeRebaseModeInWrite")
    assert_equals_score(spark, model, str(tmp_path / "t"), caplog, "legacy calendar")


def test_score_files_falls_back_to_spark_for_hadoop_only_storage(spark, model, tmp_path, caplog):
    path = write_features(tmp_path / "a.parquet")
    assert_equals_score(spark, model, f"viewfs://hidden{path}", caplog, "only Hadoop can reach")


def test_score_files_reads_streaming_sink_through_its_log(spark, model, tmp_path):
    write_features(tmp_path / "in" / "a.parquet")
    stream = spark.readStream.schema("id long, features array<float>").parquet(str(tmp_path / "in"))
    writer = stream.writeStream.trigger(availableNow=True).option(
        "checkpointLocation", str(tmp_path / "state")
    )
    writer.start(str(tmp_path / "sink")).awaitTermination()
    write_features(tmp_path / "sink" / "part-never-committed.parquet")
    assert bq.score_files(spark, model, tmp_path / "sink", "features").count() == len(ROWS)


@pytest.mark.parametrize(
    ("table_format", "marker"), [("delta", "_delta_log/0.json"), ("iceberg", "metadata/v1.metadata.json")]
)
def test_score_files_rejects_table_without_connector_and_path_inside_table(
    spark, model, tmp_path, table_format, marker
):
    write_features(tmp_path / "data" / "a.parquet")
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(bq.SetupError, match=f"is a {table_format} table"):
        bq.score_files(spark, model, tmp_path, "features")
    for part in tmp_path / "data", tmp_path / "data" / "*.parquet":
        with pytest.raises(bq.InputError, match=f"inside the {table_format} table"):
            bq.score_files(spark, model, part, "features")


def test_score_files_rejects_invalid_arguments_on_driver(spark, model, tmp_path):
    path = write_features(tmp_path / "a.parquet", prediction=[1, 2])
    with pytest.raises(bq.InputError, match="already a column 'prediction'"):
        bq.score_files(spark, model, path, "features")
    with pytest.raises(bq.InputError, match="no column 'idd'"):
        bq.score_files(spark, model, path, "features", keep=["idd"])
    with pytest.raises(bq.InputError, match="cannot be read as Parquet"):
        bq.score_files(spark, model, tmp_path / "missing", "features")
