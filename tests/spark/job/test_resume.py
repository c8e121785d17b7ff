"""A run reuses the finished splits of an interrupted one, or says why it does not."""

import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import small_models
from support.jobs import ROWS, read_predictions, run_interrupted_job, write_rows
from support.output_directories import list_hidden_names
from support.spy_model import build_wide_model

import bigquant_spark as bq
from bigquant_spark.spark.io.parquet import dataset
from bigquant_spark.spark.job import runner, staging
from bigquant_spark.spark.job.filesystem import LocalFileSystem
from bigquant_spark.spark.tasks import collect_results

pytestmark = pytest.mark.classic

MODEL = small_models.build_tabular_model()
EXPECTED = MODEL.predict(ROWS).tolist()


@pytest.fixture
def paths(tmp_path):
    """The first of two splits ends inside a row group of the second file."""
    write_rows(tmp_path / "in/a.parquet", range(20))
    write_rows(tmp_path / "in/b.parquet", range(20, 100))
    return tmp_path / "in", tmp_path / "out"


def change_slot_count(monkeypatch, slot_count):
    for module in dataset, runner:
        monkeypatch.setattr(module, "count_task_slots", lambda spark: slot_count)


def test_empty_checkpoint_directory_is_not_an_interrupted_run(spark, paths):
    source, output = paths
    (output / ".bigquant-checkpoint-0123456789abcdef/data").mkdir(parents=True)
    assert bq.run_job(spark, MODEL, source, output).restart_reason is None
    assert list_hidden_names(output) == []


def test_resume_reuses_splits_with_other_core_count_and_new_file(spark, paths, monkeypatch):
    source, output = paths
    run_interrupted_job(spark, MODEL, source, output)
    (record,) = output.glob(".bigquant-checkpoint-*/records/*")
    (staged_file,) = output.glob(".bigquant-checkpoint-*/data/*")
    inode = staged_file.stat().st_ino
    # What a speculative attempt, and a task that was killed while it wrote, leave.
    shutil.copy(record, record.with_name("speculative.json"))
    record.with_name("killed.json").write_bytes(record.read_bytes()[:-9])
    shutil.copy(staged_file, staged_file.with_name("part-killed-0.parquet"))
    write_rows(source / "0.parquet", range(100, 120))
    change_slot_count(monkeypatch, 3)
    summary = bq.run_job(spark, MODEL, source, output)
    assert (summary.rows, summary.resumed_rows, summary.restart_reason) == (120, 50, None)
    assert read_predictions(output) == EXPECTED
    assert len(files := list(output.glob("part-*"))) == 1 + 3
    assert inode in [path.stat().st_ino for path in files]
    assert list_hidden_names(output) == []
    assert json.loads((output / "_summary.json").read_text())["resumed_rows"] == 50


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("model", "another model"),
        ("option", '--keep unset, not ["id"]'),
        ("file", "a.parquet has changed"),
        ("staged file", "no split that can be reused"),
        ("reader", "Spark reads the input, as the arrow UDF was requested"),
    ],
)
def test_run_starts_afresh_and_says_why(spark, paths, caplog, change, reason):
    source, output = paths
    run_interrupted_job(spark, MODEL, source, output)
    model = build_wide_model(6, 3) if change == "model" else MODEL
    options = {"option": {"keep": ["id"]}, "reader": {"udf": "arrow"}}.get(change, {})
    if change == "file":
        os.utime(source / "a.parquet", (0, 0))
    if change == "staged file":
        os.truncate(*output.glob(".bigquant-checkpoint-*/data/*"), 100)
    summary = bq.run_job(spark, model, source, output, **options)
    assert (summary.rows, summary.resumed_rows) == (100, 0)
    assert reason in summary.restart_reason
    assert reason in " ".join(caplog.messages)  # PySpark can format caplog.text as JSON
    assert read_predictions(output) == model.predict(ROWS[:100]).tolist()
    assert list_hidden_names(output) == []


def test_failed_commit_and_invalid_command_keep_finished_splits(spark, paths, monkeypatch):
    move_path = LocalFileSystem.move_path

    def fail_at_commit_point(file_system, source, destination):
        if destination == "_manifest.json":
            raise OSError("the storage is unavailable")
        move_path(file_system, source, destination)

    with monkeypatch.context() as patch, pytest.raises(bq.BigQuantError, match="storage is unavailable"):
        patch.setattr(LocalFileSystem, "move_path", fail_at_commit_point)
        bq.run_job(spark, MODEL, *paths)
    with pytest.raises(bq.InputError, match="no column 'typo'"):
        bq.run_job(spark, MODEL, *paths, columns="typo")
    assert bq.run_job(spark, MODEL, *paths).resumed_rows == 100
    assert read_predictions(paths[1]) == EXPECTED[:100]


def test_task_that_outlives_its_run_writes_nothing(spark, paths, monkeypatch):
    tasks = []

    def capture_tasks(df, function):
        tasks.extend([df, function])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "collect_results", capture_tasks)
        bq.run_job(spark, MODEL, *paths)
    with pytest.raises(Exception, match="so this task writes nothing"):
        collect_results(*tasks)
    assert not paths[1].exists()


def test_resume_of_images_keeps_error_counts(spark, tmp_path):
    model, images = small_models.build_image_model(), small_models.make_image_rows(3)
    (source := tmp_path / "in").mkdir()
    for index, content in enumerate([b"text", *images]):
        (source / f"{index}.png").write_bytes(content)
    run_interrupted_job(spark, model, source, tmp_path / "out")
    summary = bq.run_job(spark, model, source, tmp_path / "out")
    assert (summary.rows, summary.resumed_rows, sum(summary.errors_by_cause.values())) == (4, 2, 1)
    predictions = pq.read_table(tmp_path / "out")["prediction"].to_pylist()
    assert predictions == [None, *model.predict(images).tolist()]


@pytest.mark.parametrize(("extension", "is_shuffled"), [("csv", False), ("csv", True), ("jsonl", False)])
def test_resume_of_text_keeps_shards_with_other_core_count(
    spark, tmp_path, monkeypatch, extension, is_shuffled
):
    model = build_wide_model(6, 1024, 512, 2) if is_shuffled else MODEL
    (source := tmp_path / "in").mkdir()
    for file_index, ids in enumerate(np.array_split(range(100, 120), 4)):
        rows = [{"id": int(n), **dict(zip("abcdef", ROWS[n].tolist(), strict=True))} for n in ids]
        if extension == "csv":
            lines = [",".join(rows[0]), ",,,,,,", *(",".join(map(str, row.values())) for row in rows)]
        else:
            lines = map(json.dumps, rows)
        (source / f"{file_index}.{extension}").write_text("\n".join(lines))
    arguments = spark, model, source, tmp_path / "out"
    run_interrupted_job(*arguments, columns=list("abcdef"))
    change_slot_count(monkeypatch, 3)
    summary = bq.run_job(*arguments, columns=list("abcdef"))
    assert 0 < summary.resumed_rows < summary.rows == 20
    assert (summary.writer, summary.skipped_lines) == ("workers", 4 if extension == "csv" else 0)
    assert read_predictions(tmp_path / "out") == model.predict(ROWS[100:]).tolist()
    assert len(list(tmp_path.glob("out/part-*"))) == (8 if is_shuffled else 2)
