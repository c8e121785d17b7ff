"""Parquet on S3 with no jar, against Spark's reader on a local copy, and Delta tables, against deltalake's."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from support import s3_server as s3

from bigquant_spark import InputError
from bigquant_spark.spark.io.parquet.arrow_dataset import open_arrow_dataset
from bigquant_spark.spark.io.parquet.arrow_schema import infer_partition_type
from bigquant_spark.spark.io.scans import explain_plan

pytestmark = pytest.mark.classic  # a Connect server would not have the test server's endpoint

MOMENT = datetime.datetime(2024, 5, 6, 7, 8, 9, 123456)


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def assert_same_frame(actual, expected):
    assert actual.dtypes == expected.dtypes
    assert sorted(actual.collect(), key=lambda row: row.id) == sorted(
        expected.collect(), key=lambda row: row.id
    )


def test_s3_dataset_has_the_rows_and_types_of_sparks_reader(spark, s3_directory, tmp_path):
    for index, partition in enumerate(["day=2024-01-02/n=01", "day=__HIVE_DEFAULT_PARTITION__/n=a%2Fb c"]):
        columns = {
            "id": [2 * index, 2 * index + 1],
            "features": pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "category": pa.array(["x", None]).dictionary_encode(),
            "text": pa.array(["é", ""], pa.large_string()),
            "count": pa.array([255, 0], pa.uint8()),
            "large": pa.array([2**64 - 1, 0], pa.uint64()),
            "price": [decimal.Decimal("1.25"), None],
            "local": [MOMENT, None],
            "instant": pa.array([MOMENT, None], pa.timestamp("ms", "Asia/Tokyo")),
            "nested": [{"a": [1], "b": "c"}, None],
            "tags": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        }
        write_table(
            tmp_path / partition / "0.parquet", pa.table(columns | ({"added": [1, 2]} if index else {}))
        )
    expected = spark.read.parquet(str(tmp_path), mergeSchema=True)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_notes.parquet").write_text("not Parquet")
    s3.upload_directory(tmp_path, s3_directory)

    dataset = open_arrow_dataset(spark, [s3_directory])

    assert_same_frame(dataset.df, expected)
    assert [file.path for file in dataset.skipped_files] == [f"{s3_directory}/_notes.parquet"]
    assert dataset.select_files(dataset.files[:1]).df.dtypes[-2:] == [("day", "date"), ("n", "string")]
    plan = explain_plan(dataset.df, "extended") + str(spark.sparkContext.getConf().getAll())
    assert s3.SECRET_KEY not in plan and s3.ACCESS_KEY not in plan


def test_s3_dataset_keeps_the_types_that_spark_wrote(spark, s3_directory, tmp_path):
    rows = [(0, Vectors.dense(1, 2), MOMENT), (1, Vectors.sparse(2, {1: 3}), None)]
    spark.createDataFrame(rows, ["id", "features", "time"]).coalesce(1).write.parquet(str(tmp_path / "data"))
    s3.upload_directory(tmp_path, s3_directory)
    dataset = open_arrow_dataset(spark, [f"{s3_directory}/d*".replace("s3:", "s3a:")])
    assert_same_frame(dataset.df, spark.read.parquet(str(tmp_path / "data")))


def test_partition_types_match_sparks(spark, tmp_path):
    cases = [
        ("1", "-02"), ("1", "3000000000"), ("1", "1.5"), ("3000000000", "1.5"), ("1e3", "NaN"), ("1", "x"),
        ("2024-01-02", "2024-02-30"), ("2024-01-02", "2024-01-02 03%3A04%3A05"), ("true", "false"),
        ("2024-1-2", "2024-01-02"), ("1", "2024-01-02"), ("1_000", "1"),
    ]  # fmt: skip
    for values in zip(*cases, strict=True):
        directory = tmp_path.joinpath(*(f"c{index}={value}" for index, value in enumerate(values)))
        write_table(directory / "0.parquet", pa.table({"id": [0]}))
    expected = [field.dataType for field in spark.read.parquet(str(tmp_path)).drop("id").schema]
    assert [infer_partition_type(value.replace("%3A", ":") for value in case) for case in cases] == expected


def test_missing_s3_input_is_an_input_error(spark, s3_directory):
    with pytest.raises(InputError, match=f"{s3_directory}/missing does not exist"):
        open_arrow_dataset(spark, [f"{s3_directory}/missing"])


def test_local_parquet_is_left_to_spark(spark, tmp_path):
    write_table(tmp_path / "0.parquet", pa.table({"id": [0]}))
    assert open_arrow_dataset(spark, [str(tmp_path)]) is None


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_delta_dataset_has_only_the_live_rows(spark, tmp_path, request, storage):
    deltalake = pytest.importorskip("deltalake")
    path = tmp_path / "a b#"
    columns = {
        "id": [0, 1, 2, 3],
        "name": ["a b/c%20=é", "a b/c%20=é", None, "x"],
        "time": pa.array([MOMENT] * 4, pa.timestamp("us", "UTC")),
    }
    options = {"partition_by": ["name", "time"], "configuration": {"delta.enableDeletionVectors": "false"}}
    deltalake.write_deltalake(path.as_uri(), pa.table(columns), **options)
    deltalake.DeltaTable(path.as_uri()).delete("id = 1 OR id = 3")
    added_columns = columns | {"id": [4, 5, 6, 7], "added": [[1.5]] * 4}
    deltalake.write_deltalake(path.as_uri(), pa.table(added_columns), mode="append", schema_mode="merge")
    schema = pa.schema(deltalake.DeltaTable(path.as_uri()).schema().to_arrow())
    live_rows = deltalake.DeltaTable(path.as_uri()).to_pyarrow_table(engine="datafusion").cast(schema)
    expected = spark.createDataFrame(live_rows)
    if storage == "s3":
        uri = request.getfixturevalue("s3_directory")
        s3.upload_directory(path, uri)
    dataset = open_arrow_dataset(spark, [uri if storage == "s3" else str(path)])
    assert dataset.table_format == "delta"
    assert expected.count() == 6
    assert_same_frame(dataset.df, expected)


def test_delta_table_with_column_mapping_is_left_to_the_connector(spark, tmp_path, caplog):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(
        tmp_path, pa.table({"id": [0]}), configuration={"delta.columnMapping.mode": "name"}
    )
    assert open_arrow_dataset(spark, [str(tmp_path)]) is None
    assert "it has column mapping" in caplog.text


def test_delta_table_is_left_to_the_connector_once_a_file_has_a_deletion_vector(spark, tmp_path, caplog):
    deltalake = pytest.importorskip("deltalake")
    configuration = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, pa.table({"id": range(40)}), configuration=configuration)
    assert len(open_arrow_dataset(spark, [str(tmp_path)]).files) == 1

    log_directory = tmp_path / "_delta_log"
    entries = map(json.loads, (log_directory / f"{0:020}.json").read_text().splitlines())
    (action,) = (entry["add"] for entry in entries if "add" in entry)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "0" * 20,
        "offset": 1,
        "sizeInBytes": 34,
        "cardinality": 1,
    }
    changes = (
        {"remove": {"path": action["path"], "dataChange": True}},
        {"add": action | {"deletionVector": vector}},
    )
    (log_directory / f"{1:020}.json").write_text("\n".join(map(json.dumps, changes)))
    assert open_arrow_dataset(spark, [str(tmp_path)]) is None
    assert "it has deletion vectors" in caplog.text
