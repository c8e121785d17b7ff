"""Several runs on one output directory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.output_directories import (
    list_hidden_names,
    open_output_transaction,
    read_label,
    stage_files,
    write_output,
    write_spark_files,
)

from bigquant_spark.errors import BigQuantError, InputError
from bigquant_spark.spark.job import lock
from bigquant_spark.spark.job.filesystem import LocalFileSystem


@pytest.fixture(autouse=True)
def _shorten_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.03)


def test_lock_rejects_second_run_and_first_run_commits(tmp_path):
    with open_output_transaction(LocalFileSystem(tmp_path)) as transaction:
        commit = stage_files(transaction, "first")
        with pytest.raises(InputError, match="Another run is writing"):
            write_output(LocalFileSystem(tmp_path), "second")
        transaction.commit_output(commit)
    assert read_label(tmp_path) == "first"


@pytest.mark.parametrize("overwrite", [False, True])
def test_simultaneous_runs_commit_one_at_a_time(tmp_path, overwrite):
    barrier = threading.Barrier(6)

    def try_run(directory, label):
        barrier.wait()
        try:
            write_output(LocalFileSystem(directory), label, overwrite=overwrite)
        except InputError as error:
            assert "Another run is writing" in str(error) or "add --overwrite" in str(error)
            return None
        return label

    for attempt in range(5):
        directory = tmp_path / str(attempt)
        with ThreadPoolExecutor(6) as executor:
            committed_labels = set(executor.map(try_run, [directory] * 6, "abcdef")) - {None}
        assert read_label(directory) in committed_labels
        assert overwrite or len(committed_labels) == 1
        assert list_hidden_names(directory) == []


def test_lock_of_killed_run_on_another_host_expires(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lock, "TIMEOUT_SECONDS", 0.1)
    (tmp_path / ".bigquant-lock-0123456789ab-1-00ff").touch()
    write_spark_files(tmp_path / ".bigquant-staging-00ff/data", "killed")
    write_output(LocalFileSystem(tmp_path), "new", overwrite=False)
    assert "Waiting up to 0.1 s" in caplog.text
    assert (read_label(tmp_path), list_hidden_names(tmp_path)) == ("new", [])


def test_stalled_run_cannot_commit_after_losing_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(lock.OutputLock, "_send_heartbeats", lambda self: None)
    with (
        pytest.raises(BigQuantError, match="lost its lock"),
        open_output_transaction(LocalFileSystem(tmp_path)) as transaction,
    ):
        commit = stage_files(transaction, "stalled")
        write_output(LocalFileSystem(tmp_path), "second")
        transaction.commit_output(commit)
    assert (read_label(tmp_path), list_hidden_names(tmp_path)) == ("second", [])
