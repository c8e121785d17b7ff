"""The job and `score_files` on a real S3 server, with no jar."""

import json
import threading

import pyarrow.parquet as pq
import pytest
from support import s3_server as s3
from support.job_inputs import ROWS_PER_FILE, assert_scored_rows, make_table, write_input
from support.networks import build_mlp
from support.small_models import build_image_model, make_image_rows

import bigquant_spark as bq
from bigquant_spark import cli
from bigquant_spark.spark.job import staging
from bigquant_spark.spark.job.parquet_output import ParquetOutput
from bigquant_spark.storage import open_file, write_file

pytestmark = pytest.mark.classic  # a Connect server would not have the test server's endpoint


@pytest.fixture(scope="module")
def model():
    return bq.quantize(build_mlp())


def read_output(s3_server, uri):
    return pq.read_table(uri.partition("://")[2], filesystem=s3_server.create_client())


def test_command_reads_its_model_and_input_from_s3_and_appends(spark, model, s3_server, s3_directory, capfd):
    model.save(f"{s3_directory}/model.bq")
    source, output = write_input(f"{s3_directory}/input", 0, 1), f"{s3_directory}/output"
    arguments = ["score", "--model", f"{s3_directory}/model.bq", "--input", source, "--output", output]
    arguments += ["--column", "features", "--incremental", "--show", "1"]
    assert cli.main(arguments) == 0
    write_input(source, 2)
    assert cli.main([argument.replace("s3:", "s3a:") for argument in arguments]) == 0
    with pytest.raises(bq.InputError, match="overlaps the input"):
        bq.run_job(spark, model, output, output.replace("s3:", "s3a:"), overwrite=True)

    assert_scored_rows(read_output(s3_server, output), model, 0, 1, 2)
    documents = [open_file(f"{output}/{name}.json").read().decode() for name in ("_summary", "_manifest")]
    summary, manifest = map(json.loads, documents)
    assert (summary["rows"], summary["reader"], summary["writer"]) == (ROWS_PER_FILE, "workers", "workers")
    data_names = [file["path"] for file in manifest["output_files"]]
    assert s3_server.list_keys(output) == sorted(["_SUCCESS", "_manifest.json", "_summary.json", *data_names])
    text = "".join([*documents, *capfd.readouterr()])
    assert s3.SECRET_KEY not in text and s3.ACCESS_KEY not in text


@pytest.mark.slow
def test_score_files_filters_partitions_on_s3(spark, model, s3_directory):
    write_input(f"{s3_directory}/day=1", 0)
    write_input(f"{s3_directory}/day=2", 1)
    scored = bq.score_files(spark, model, s3_directory, "features", filter="day = 2").toArrow()
    assert_scored_rows(scored, model, 1)
    assert set(scored["day"].to_pylist()) == {2}


@pytest.mark.slow
def test_job_overwrites_s3_from_a_udf_and_from_json_lines(spark, model, s3_server, s3_directory):
    output = f"{s3_directory}/output"
    bq.run_job(
        spark, model, write_input(f"{s3_directory}/parquet", 0), output, columns="features", udf="arrow"
    )
    assert_scored_rows(read_output(s3_server, output), model, 0)
    write_file(f"{s3_directory}/rows.jsonl", "\n".join(map(json.dumps, make_table(1).to_pylist())).encode())
    bq.run_job(spark, model, f"{s3_directory}/*.jsonl", output, columns="features", overwrite=True)
    assert_scored_rows(read_output(s3_server, output), model, 1)


@pytest.mark.slow
def test_job_reads_images_from_s3(spark, s3_directory, tmp_path):
    model, images = build_image_model(), make_image_rows(3)
    for index, image in enumerate(images):
        write_file(f"{s3_directory}/{index}.png", image)
    bq.run_job(spark, model, s3_directory, tmp_path / "output")
    rows = pq.read_table(tmp_path / "output").sort_by("path")
    assert rows["path"].to_pylist() == [f"{s3_directory}/{index}.png" for index in range(3)]
    assert rows["prediction"].to_pylist() == model.predict(images).tolist()


def test_job_with_rejected_keys_names_the_cause_and_not_the_keys(
    spark, model, s3_directory, tmp_path, monkeypatch
):
    source = write_input(f"{s3_directory}/input", 0)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret := "an-incorrect-secret-0123456789")
    for paths in (
        (source, tmp_path / "output"),
        (write_input(tmp_path / "input", 0), f"{s3_directory}/output"),
    ):
        with pytest.raises(bq.BigQuantError, match=r"ACCESS_DENIED|SIGNATURE") as raised:
            bq.run_job(spark, model, *paths, columns="features")
        assert secret not in str(raised.value)


@pytest.mark.slow
def test_job_outlasts_server_restarts_and_resumes_on_s3(spark, model, s3_server, s3_directory, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "14")  # a busy machine may take over 25 s to start the server
    source, output = write_input(f"{s3_directory}/input", 0, 1, 2), f"{s3_directory}/output"
    restarted_functions = []

    def call_during_restart(function):
        def call(*arguments):
            s3_server.stop()
            restart = threading.Timer(2, s3_server.start)
            restart.start()
            try:
                return function(*arguments)
            finally:
                restart.join()
                restarted_functions.append(function.__name__)

        return call

    def fail_commit(*arguments):
        raise OSError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(bq.BigQuantError, match="interrupted"):
        patch.setattr(staging, "collect_results", call_during_restart(staging.collect_results))
        patch.setattr(ParquetOutput, "commit", fail_commit)
        bq.run_job(spark, model, source, output, columns="features")
    monkeypatch.setattr(ParquetOutput, "commit", call_during_restart(ParquetOutput.commit))
    summary = bq.run_job(spark, model, source, output, columns="features")

    assert restarted_functions == ["collect_results", "commit"]
    assert summary.resumed_rows == summary.rows == 3 * ROWS_PER_FILE
    assert_scored_rows(read_output(s3_server, output), model, 0, 1, 2)
    assert not [key for key in s3_server.list_keys(output) if key.startswith(".")]
