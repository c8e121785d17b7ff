"""spark-submit, in local mode and on a standalone master with two workers on loopback."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.cluster import PROJECT, kill_driver, prepare_job, submit_job, wait_for_job, wait_until
from support.output_directories import list_hidden_names
from support.spy_model import build_wide_model

import bigquant_spark as bq

pytestmark = pytest.mark.cluster


def read_predictions(directory):
    return np.stack(pq.read_table(directory / "out").sort_by("id")["prediction"].to_numpy())


@pytest.mark.parametrize("encrypted", [False, True])
def test_job_scores_a_400_mb_model(tmp_path, encrypted):
    options, expected = prepare_job(tmp_path, build_wide_model(5000, 5000, 5000, 5000, 5000, 4), 16)
    settings = ["--properties-file", PROJECT / "conf/local.conf", "--master", "local[2]"]
    settings += [
        "--conf",
        f"spark.io.encryption.enabled={encrypted}",
        "--conf",
        f"spark.local.dir={tmp_path}",
    ]
    wait_for_job(submit_job(tmp_path, settings, "score.py", *options), tmp_path)
    assert read_predictions(tmp_path).tobytes() == expected.tobytes()
    # Only a link is left, and only if it was made.
    assert bool(list(tmp_path.glob("bigquant-*"))) != encrypted
    wait_until(lambda: not list(tmp_path.glob("blockmgr-*")), "Spark to remove the shared weight cache")


LOCAL_SETTINGS = ["--properties-file", PROJECT / "conf/local.conf", "--master", "local[2]"]


def test_the_run_after_a_killed_driver_succeeds_and_deletes_its_files(tmp_path):
    options, expected = prepare_job(tmp_path, build_wide_model(16, 64, 4), 1000)
    job = submit_job(tmp_path, LOCAL_SETTINGS, "score.py", *options)
    try:
        wait_until(
            lambda: list(tmp_path.glob("out/.bigquant-checkpoint-*")) or job.poll() is not None, "the write"
        )
    finally:
        kill_driver(job)
    assert [name.rsplit("-")[1] for name in list_hidden_names(tmp_path / "out")] == ["checkpoint", "lock"]
    wait_for_job(submit_job(tmp_path, LOCAL_SETTINGS, "score.py", *options), tmp_path)
    assert read_predictions(tmp_path).tobytes() == expected.tobytes()
    assert list_hidden_names(tmp_path / "out") == []


def test_a_failed_task_prints_no_java_trace(tmp_path):
    options, _ = prepare_job(tmp_path, build_wide_model(16, 64, 4), 16)
    content = (tmp_path / "in.parquet").read_bytes()
    (tmp_path / "in.parquet").write_bytes(b"PAR1" + bytes(60) + content[64:])
    log = wait_for_job(submit_job(tmp_path, LOCAL_SETTINGS, "score.py", *options), tmp_path, status=1)
    assert "bigquant: " in log
    assert "\tat " not in log
    assert "Traceback" not in log
    assert not (tmp_path / "out").exists()


def test_killing_a_python_worker_and_an_executor_changes_no_bit(cluster, tmp_path):
    options, expected = prepare_job(tmp_path, bq.quantize(build_wide_model(16, 4096, 4096, 4)), 100_000)
    job = submit_job(tmp_path, cluster.get_submit_flags(), "score.py", *options)
    try:
        wait_until(
            lambda: list(tmp_path.glob("out/.bigquant-checkpoint-*")) or job.poll() is not None, "the write"
        )
        before = cluster.get_worker_cpu_times(1) | cluster.get_worker_cpu_times(2)

        def list_busy_workers(executor):  # the death of an idle worker would go unnoticed
            assert job.poll() is None, "the job ended before anything was killed"
            return [
                w for w, used in cluster.get_worker_cpu_times(executor).items() if used > before.get(w, 0) + 1
            ]

        busy = wait_until(lambda: list_busy_workers(2) and list_busy_workers(1), "both tasks to be scoring")
        for process in *busy, *cluster.find_descendants(2, "CoarseGrainedExecutorBackend"):
            process.kill()
        assert len(list(cluster.directory.glob("**/blockmgr-*/bigquant/*/model"))) == 1  # for both executors
    finally:
        log = wait_for_job(job, tmp_path)
    assert "Python worker exited unexpectedly" in log
    assert "Lost executor" in log
    assert read_predictions(tmp_path).tobytes() == expected.tobytes()
    summary = json.loads((tmp_path / "out/_summary.json").read_text())
    assert (summary["rows"], summary["reader"]) == (100_000, "workers")


def test_doctor_checks_each_executor(cluster, tmp_path):
    log = wait_for_job(submit_job(tmp_path, cluster.get_submit_flags(), "doctor.py"), tmp_path)
    assert log.count("ok      executor") == 2
    log = wait_for_job(
        submit_job(tmp_path, cluster.get_submit_flags(archive=False), "doctor.py"), tmp_path, status=1
    )
    assert "FAILED  executor" in log
    assert "bigquant package" in log
