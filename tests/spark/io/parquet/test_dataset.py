"""Planning the workers' scan of a DataFrame's Parquet files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models
from support.parquet_files import write_features
from support.spark_sessions import collect_predictions

import bigquant_spark as bq
from bigquant_spark.spark.io.parquet.dataset import ParquetDataset
from bigquant_spark.spark.io.parquet.scan import ParquetScan, open_parquet
from bigquant_spark.spark.io.split_scheduler import SparkReaderRequired
from bigquant_spark.spark.request import ScoringRequest

ROWS = small_models.make_tabular_rows(50)


@pytest.fixture(scope="module")
def model():
    return small_models.build_tabular_model()


def test_dataset_reads_every_file_and_column_of_union(spark, model, tmp_path):
    root_file = write_features(tmp_path / "root.parquet", added=["a", "b"])
    write_features(tmp_path / "day=1" / "_day=2.parquet")
    write_features(tmp_path / "day=2" / "a.parquet", nested=[{"a": [1]}, None])
    pq.write_table(pa.table({"other": [1, 2, 3]}), tmp_path / "day=2" / "b.parquet")
    schema = spark.read.parquet(str(tmp_path / "day=*"), basePath=str(tmp_path), mergeSchema=True).schema
    (tmp_path / "day=2" / "empty.parquet").touch()  # Spark 4.1 cannot merge its schema
    df = spark.read.schema(schema).parquet(str(tmp_path / "day=*"), basePath=str(tmp_path)).drop("other")
    df = df.unionByName(spark.read.parquet(root_file), allowMissingColumns=True)
    dataset = ParquetDataset(ParquetScan.from_frame("input", df), ScoringRequest(model, "features"))
    actual = dataset.score_rows()
    expected = bq.score(df, model, "features").drop("features")
    assert actual.dtypes == expected.dtypes
    assert sorted(actual.collect(), key=repr) == sorted(expected.collect(), key=repr)
    assert dataset.row_count == 2 + len(ROWS) + 2 + 3


def test_dataset_requires_spark_reader_for_converted_and_nested_columns(spark, model, tmp_path):
    path = write_features(
        tmp_path / "a.parquet", Name=["a"], event=[{"kind": 1}], count=pa.array([1], pa.int32())
    )
    df = spark.read.schema(
        "features array<float>, name string, event struct<kind: long>, count long"
    ).parquet(path)
    for name, reason in ("name", "converts"), ("count", "converts"), ("event.kind", "struct's field"):
        with pytest.raises(SparkReaderRequired, match=reason):
            ParquetDataset(ParquetScan.from_frame(path, df), ScoringRequest(model, "features", keep=[name]))


def test_dataset_ignores_deleted_and_corrupt_files_only_if_configured(spark, model, tmp_path):
    write_features(tmp_path / "a.parquet")
    write_features(tmp_path / "b.parquet")
    arguments = open_parquet(spark, [str(tmp_path)]), ScoringRequest(model, "features")
    strict = ParquetDataset(*arguments)
    try:
        spark.conf.set("spark.sql.files.ignoreMissingFiles", "true")
        lenient = ParquetDataset(*arguments)
        spark.conf.set("spark.sql.files.ignoreCorruptFiles", "true")
        with pytest.raises(SparkReaderRequired, match="ignoreCorruptFiles is set"):
            ParquetDataset(*arguments)
    finally:
        spark.conf.unset("spark.sql.files.ignoreMissingFiles")
        spark.conf.unset("spark.sql.files.ignoreCorruptFiles")
    (tmp_path / "b.parquet").unlink()
    assert (strict.row_count, lenient.row_count) == (2 * len(ROWS), None)
    assert collect_predictions(lenient.score_rows()).tobytes() == model.predict(ROWS).tobytes()
    with pytest.raises(Exception, match=r"Cannot read .*b\.parquet"):
        strict.score_rows().collect()
