"""The job's output through Spark's catalog."""

import pytest
from pyspark.sql import functions as F
from support.job_inputs import ROWS_PER_FILE, assert_scored_rows, write_input
from support.networks import build_mlp

import bigquant_spark as bq
from bigquant_spark.spark.job.table_backup import TableBackup
from bigquant_spark.spark.job.table_output import TableOutput

pytestmark = [pytest.mark.classic, pytest.mark.slow]


@pytest.fixture
def model():
    return bq.quantize(build_mlp())


@pytest.fixture
def run_job(spark, model, tmp_path):
    def run_job(name="default.scores", **options):
        return bq.run_job(spark, model, tmp_path, columns="features", output_table=name, **options)

    yield run_job
    spark.sql("DROP TABLE IF EXISTS scores")


def test_table_is_created_appended_to_and_overwritten(spark, model, run_job, tmp_path):
    write_input(tmp_path, 0)
    run_job(incremental=True, partition_by="region")
    write_input(tmp_path, 1)
    assert run_job("`Scores`", incremental=True, partition_by="region").rows == ROWS_PER_FILE
    assert_scored_rows(spark.table("scores").toArrow(), model, 0, 1)

    with pytest.raises(bq.InputError, match="already exists"):
        run_job()
    with pytest.raises(bq.InputError, match="has the columns"):
        run_job(overwrite=True, top_k=2)
    spark.sql("TRUNCATE TABLE scores PARTITION (region = 'x')")
    with pytest.raises(bq.InputError, match="--overwrite"):
        run_job(incremental=True, partition_by="region")

    (tmp_path / "0.parquet").unlink()
    run_job(overwrite=True)
    assert_scored_rows(spark.table("scores").toArrow(), model, 1)
    assert [column.name for column in spark.catalog.listColumns("scores") if column.isPartition] == ["region"]


def test_failed_overwrite_restores_the_earlier_rows(spark, model, run_job, tmp_path, monkeypatch):
    read_staged_rows = TableOutput._read_staged_rows

    def read_failing_rows(output, commit):
        return read_staged_rows(output, commit).filter(F.assert_true(F.col("id") < 0, "disk full").isNull())

    def run_failing_overwrite():
        with monkeypatch.context() as patch, pytest.raises(bq.BigQuantError, match="disk full"):
            patch.setattr(TableOutput, "_read_staged_rows", read_failing_rows)
            run_job(overwrite=True, partition_by="region")

    write_input(tmp_path, 0)
    run_job(partition_by="region")
    write_input(tmp_path, 1)
    run_failing_overwrite()
    assert_scored_rows(spark.table("scores").toArrow(), model, 0)

    with monkeypatch.context() as patch:  # as if the driver were killed
        patch.setattr(TableBackup, "recover", lambda backup: None)
        run_failing_overwrite()
    spark.catalog.refreshTable("scores")
    assert spark.table("scores").isEmpty()
    spark.createDataFrame([[None] * len(schema := spark.table("scores").schema)], schema).write.insertInto(
        "scores"
    )
    with pytest.raises(bq.BigQuantError, match="truncate the table"):
        run_job(incremental=True, partition_by="region")
    spark.sql("TRUNCATE TABLE scores")
    assert run_job(incremental=True, partition_by="region").rows == ROWS_PER_FILE
    assert_scored_rows(spark.table("scores").toArrow(), model, 0, 1)


def test_invalid_table_name_is_rejected(spark, run_job, tmp_path):
    write_input(tmp_path, 0)
    for name in "scores AS SELECT 1", "", "missing_database.scores":
        with pytest.raises(bq.InputError, match="table"):
            run_job(name)
    assert not spark.catalog.tableExists("scores")
