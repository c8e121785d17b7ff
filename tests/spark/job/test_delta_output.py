"""The job's Delta output, read back with deltalake's own engine."""

import json
from urllib.parse import quote

import pyarrow as pa
import pytest
from support.job_inputs import ROWS_PER_FILE, assert_scored_rows, make_table, write_input
from support.networks import build_mlp

import bigquant_spark as bq
from bigquant_spark.spark.job.delta_output import DeltaOutput

deltalake = pytest.importorskip("deltalake")
pytestmark = [pytest.mark.classic, pytest.mark.slow]


@pytest.fixture(scope="module")
def model():
    return bq.quantize(build_mlp())


def open_table(location):
    is_s3 = str(location).startswith("s3:")
    return deltalake.DeltaTable(location, storage_options={"AWS_ALLOW_HTTP": "true"} if is_s3 else None)


def read_rows(location):
    return pa.table(open_table(location).scan().read_all())


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_each_run_is_one_commit(spark, model, tmp_path, request, storage):
    root = request.getfixturevalue("s3_directory") if storage == "s3" else tmp_path
    source, output = f"{root}/input", f"{root}/output"

    def run_job(**options):
        return bq.run_job(spark, model, source, output, columns="features", output_format="delta", **options)

    write_input(source, 0, 1)
    run_job(incremental=True, partition_by="region")
    assert run_job(incremental=True, partition_by="region").rows == 0
    write_input(source, 2)
    assert run_job(incremental=True, partition_by="region").rows == ROWS_PER_FILE
    table = open_table(output)
    assert (table.version(), table.metadata().partition_columns) == (1, ["region"])
    assert_scored_rows(read_rows(output), model, 0, 1, 2)
    with pytest.raises(bq.InputError, match="already exists"):
        run_job()

    run_job(overwrite=True)
    table = open_table(output)
    assert (table.version(), table.metadata().partition_columns) == (2, [])
    assert_scored_rows(read_rows(output), model, 0, 1, 2)


@pytest.mark.parametrize("name", ["output", "a b%20#é"])
def test_s3a_output_has_its_log_beside_its_files(spark, model, tmp_path, s3_server, s3_directory, name):
    source, output = write_input(tmp_path, 0), f"{s3_directory}/{name}".replace("s3:", "s3a:")
    bq.run_job(spark, model, source, output, columns="features", output_format="delta")
    assert {key.partition("/")[0] for key in s3_server.list_keys(s3_directory)} == {name}
    assert_scored_rows(read_rows(f"{s3_directory}/{quote(name)}"), model, 0)


def test_incremental_run_follows_the_history_of_the_output(spark, model, tmp_path):
    source, output = tmp_path / "input", tmp_path / "output"

    def run_job(**options):
        return bq.run_job(spark, model, source, output, columns="features", output_format="delta", **options)

    deltalake.write_deltalake(source, make_table(0))
    run_job()
    run_job(overwrite=True)
    open_table(output).optimize.compact()
    open_table(output).vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    deltalake.write_deltalake(source, make_table(1), mode="append")
    summary = run_job(incremental=True)
    assert (summary.rows, summary.reader) == (ROWS_PER_FILE, "workers")
    assert json.loads((output / "_summary.json").read_text())["rows"] == ROWS_PER_FILE
    assert_scored_rows(read_rows(output), model, 0, 1)

    deltalake.write_deltalake(output, read_rows(output)[:1], mode="overwrite")
    with pytest.raises(bq.InputError, match="--overwrite"):
        run_job(incremental=True)


def test_failed_commit_is_invisible_and_resumes_without_scoring(spark, model, tmp_path, monkeypatch):
    def fail_commit(*arguments):
        raise OSError("the log is unreachable")

    source, output = write_input(tmp_path / "input", 0), tmp_path / "output"
    options = {"columns": "features", "output_format": "delta", "incremental": True}
    bq.run_job(spark, model, source, output, **options)
    write_input(source, 1)
    with monkeypatch.context() as patch, pytest.raises(bq.BigQuantError, match="unreachable"):
        patch.setattr(DeltaOutput, "_write_log_entry", fail_commit)
        bq.run_job(spark, model, source, output, **options)
    assert_scored_rows(read_rows(output), model, 0)

    assert bq.run_job(spark, model, source, output, **options).resumed_rows == ROWS_PER_FILE
    assert_scored_rows(read_rows(output), model, 0, 1)
    live_names = {uri.rpartition("/")[2] for uri in open_table(output).file_uris()}
    assert {path.name for path in output.iterdir()} == {
        *live_names,
        "_bigquant",
        "_delta_log",
        "_summary.json",
    }


def test_unsuitable_output_is_rejected_before_scoring(spark, model, tmp_path):
    source = write_input(tmp_path / "input", 0)
    deltalake.write_deltalake(tmp_path / "constrained", make_table(0))
    open_table(tmp_path / "constrained").alter.add_constraint({"positive": "id >= 0"})
    write_input(tmp_path / "plain", 0)
    for name, message in {"constrained": "constraints", "plain": "is not a Delta table"}.items():
        before = sorted((tmp_path / name).rglob("*"))
        with pytest.raises(bq.InputError, match=message):
            bq.run_job(
                spark,
                model,
                source,
                tmp_path / name,
                columns="features",
                output_format="delta",
                overwrite=True,
            )
        assert sorted((tmp_path / name).rglob("*")) == before
