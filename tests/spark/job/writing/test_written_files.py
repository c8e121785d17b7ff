"""The files that workers write, against those of Spark's writer."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models
from support.jobs import ROWS, read_manifest, read_predictions, read_with_spark, write_rows

import bigquant_spark as bq
from bigquant_spark.spark.job.writing import compaction, file_writer
from bigquant_spark.spark.job.writing.file_format import FileFormat

pytestmark = pytest.mark.classic

MODEL = small_models.build_tabular_model()


def list_partitions(directory):
    return {path.parent.relative_to(directory) for path in directory.rglob("part-*")}


def test_workers_and_spark_write_same_schema_and_rows(spark, tmp_path):
    event_time = datetime.datetime(1500, 3, 31, 1, 30, 0, 123456)
    write_rows(
        tmp_path / "in/hour=2027-01-02 03%3A00%3A00/rate=1.50/a.parquet",
        range(2),
        small=pa.array([255, None], pa.uint8()),
        price=[decimal.Decimal("-1.10"), None],
        local=pa.array([event_time, None], pa.timestamp("us")),
        zoned=pa.array([datetime.datetime(2027, 1, 1), None], pa.timestamp("us", "Asia/Tokyo")),
        day=[datetime.date(1000, 1, 1), None],
        nested=[{"a": [1, None], "b": b"x"}, None],
        pairs=pa.array([[("k", 1.5)], None], pa.map_(pa.string(), pa.float32())),
        **{"a b.c": pa.array(["é", None]).dictionary_encode()},
    )
    summaries = [
        bq.run_job(spark, MODEL, tmp_path / "in", tmp_path / str(udf), top_k=2, udf=udf)
        for udf in (None, "arrow")
    ]
    assert [summary.writer for summary in summaries] == ["workers", "spark, since it reads the input"]
    assert read_with_spark(spark, tmp_path / "None") == read_with_spark(spark, tmp_path / "arrow")
    assert spark.read.parquet(f"{tmp_path}/None").schema == spark.read.parquet(f"{tmp_path}/arrow").schema


def test_workers_and_spark_name_partitions_alike(spark, tmp_path):
    names = ["".join(map(chr, range(1, 64))), "".join(map(chr, range(64, 128))), "é 茶", "", None, "é 茶"]
    columns = {
        "a:b": names,
        "flag": [True, False, None] * 2,
        "day": [datetime.date(987, 6, 5)] * 6,
        "number": [-1, 2**40] * 3,
    }
    source = write_rows(tmp_path / "in.parquet", range(6), **columns)
    for udf in None, "arrow":
        bq.run_job(
            spark, MODEL, source, tmp_path / str(udf), keep=["id"], partition_by=list(columns), udf=udf
        )
    assert list_partitions(tmp_path / "None") == list_partitions(tmp_path / "arrow")
    assert read_with_spark(spark, tmp_path / "None") == read_with_spark(spark, tmp_path / "arrow")
    summary = bq.run_job(spark, MODEL, source, tmp_path / "arrow", partition_by="FLAG", overwrite=True)
    assert (summary.writer, len(list(tmp_path.glob("arrow/*=*")))) == ("workers", 3)


def test_spark_writes_what_pyarrow_cannot_and_invalid_partitions_are_rejected(spark, tmp_path):
    source = write_rows(tmp_path / "in.parquet", range(2), rate=[1e10, 0.5])
    summary = bq.run_job(spark, MODEL, source, tmp_path / "out", partition_by="rate")
    assert summary.writer == "spark, since partition column 'rate' has the type double"
    assert {path.name for path in list_partitions(tmp_path / "out")} == {"rate=1.0E10", "rate=0.5"}
    for name, message in ("missing", "no such column"), ("prediction", "cannot be named"):
        with pytest.raises(bq.InputError, match=message):
            bq.run_job(spark, MODEL, source, tmp_path / "other", partition_by=name)


def test_small_files_are_merged_within_partitions_with_session_codec(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_MIN_SAVED_FILES", 3)
    source = write_rows(tmp_path / "in.parquet", range(30), day=[0, 1, 2] * 10)
    spark.conf.set("spark.sql.parquet.compression.codec", "zstd")
    try:
        bq.run_job(spark, MODEL, source, output := tmp_path / "out", partition_by="day")
    finally:
        spark.conf.unset("spark.sql.parquet.compression.codec")
    assert [file["rows"] for file in read_manifest(output)["output_files"]] == [10] * 3
    assert read_predictions(output) == MODEL.predict(ROWS[:30]).tolist()
    metadata = pq.read_metadata(next(output.glob("day=1/part-*")))
    assert metadata.row_group(0).column(1).compression == "ZSTD"


@pytest.mark.parametrize("max_rows", [None, 70])
def test_file_writer_bounds_files_and_keeps_row_order(tmp_path, monkeypatch, max_rows):
    for name, value in {"_MAX_FILE_BYTES": 6000, "_MAX_BUFFERED_BYTES": 4000, "_MAX_OPEN_FILES": 2}.items():
        monkeypatch.setattr(file_writer, name, value)
    schema = pa.schema({"id": pa.int64()})
    file_format = FileFormat(schema, {}, {"use_dictionary": False, "compression": "none"}, max_rows)
    with file_writer.FileWriter(file_writer.Destination(str(tmp_path), __file__, file_format)) as writer:
        for start in range(0, 3000, 100):
            for directory in "a=1/", "a=2/", "a=3/":
                writer.write_batch(directory, pa.record_batch([range(start, start + 100)], schema))
    assert all(file.size == (tmp_path / file.path).stat().st_size <= 6000 for file in writer.files)
    assert max(file.rows for file in writer.files) <= (max_rows or 750)
    tables = [
        pq.ParquetFile(tmp_path / file.path).read() for file in writer.files if file.path.startswith("a=2/")
    ]
    assert pa.concat_tables(tables)["id"].to_pylist() == list(range(3000))


def test_spark_filter_finds_nan_in_written_files(spark, tmp_path):
    source = write_rows(tmp_path / "in.parquet", range(4), ratio=[float("nan"), 1.0] * 2)
    assert bq.run_job(spark, MODEL, source, tmp_path / "out").writer == "workers"
    assert spark.read.parquet(f"{tmp_path}/out").where("ratio > 2").count() == 2
