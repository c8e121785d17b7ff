"""`incremental` appends the rows of new input files."""

import contextlib
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models
from support.jobs import ROWS, read_manifest, read_predictions, read_with_spark, write_rows
from support.output_directories import list_hidden_names
from support.spy_model import build_wide_model

import bigquant_spark as bq
from bigquant_spark import cli
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.job import incremental, runner
from bigquant_spark.spark.job.errors import QualityError

pytestmark = pytest.mark.classic

MODEL = small_models.build_tabular_model()
EXPECTED = MODEL.predict(ROWS).tolist()


def get_file_versions(directory, pattern):
    """A move or a link changes a file's ctime."""
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in directory.rglob(pattern)}


@pytest.mark.parametrize("day_count", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_incremental_runs_equal_one_full_run(spark, tmp_path, day_count):
    source, output = tmp_path / "in", tmp_path / "out"
    for day in range(day_count):
        earlier_files = get_file_versions(output, "part-*")
        write_rows(source / f"day=2027-01-{day + 1:02}/a.parquet", range(4 * day, 4 * day + 4))
        assert bq.run_job(spark, MODEL, source, output, incremental=True, partition_by="day").rows == 4
        assert get_file_versions(output, "part-*").items() > earlier_files.items()
    bq.run_job(spark, MODEL, source, tmp_path / "full", partition_by="day")
    assert read_with_spark(spark, output) == read_with_spark(spark, tmp_path / "full")
    assert read_predictions(output) == EXPECTED[: 4 * day_count]
    manifest = read_manifest(output)
    assert manifest["input_files"] == read_manifest(tmp_path / "full")["input_files"]
    assert {output / file["path"] for file in manifest["output_files"]} == set(output.rglob("part-*"))
    assert list_hidden_names(output) == []


def test_run_with_nothing_new_reads_no_input_and_changes_no_file(spark, tmp_path):
    source, output = write_rows(tmp_path / "in/a.parquet", range(4)), tmp_path / "out"
    (tmp_path / "in/README.md").write_text("skipped")
    (tmp_path / "in/uploading.parquet").touch()
    bq.run_job(spark, MODEL, source.parent, output)
    status = source.stat()
    source.write_bytes(bytes(status.st_size))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    files = get_file_versions(output, "*")
    job_ids = spark.sparkContext.statusTracker().getJobIdsForGroup()
    assert bq.run_job(spark, MODEL, source.parent, output, incremental=True).rows == 0
    assert spark.sparkContext.statusTracker().getJobIdsForGroup() == job_ids
    assert get_file_versions(output, "*") == files
    write_rows(tmp_path / "in/uploading.parquet", range(4, 6))
    assert bq.run_job(spark, MODEL, source.parent, output, incremental=True).rows == 2
    assert read_predictions(output) == EXPECTED[:6]


def test_incompatible_append_names_the_way_out_and_changes_nothing(spark, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    write_rows(source / "a.parquet", range(4))
    bq.run_job(spark, MODEL, source, output, incremental=True)
    files = get_file_versions(output, "*")

    def check_error(message, model=MODEL, **options):
        with pytest.raises(bq.InputError, match=f"{message}.*--overwrite"):
            bq.run_job(spark, model, source, output, incremental=True, **options)

    check_error("another model", build_wide_model(6, 3))
    check_error(r'--partition-by unset, not \["id"\]', partition_by="id")
    check_error("appends to the output", overwrite=True)
    write_rows(source / "b.parquet", range(4), added=list("abcd"))
    check_error("add the column 'added'")
    write_rows(source / "b.parquet", range(4), id=[0.5] * 4)
    check_error("type double in the new files, and bigint in the output")
    write_rows(source / "b.parquet", range(4), features=pa.array([None, *ROWS[:3]]))
    with pytest.raises(QualityError, match="1 of 4 rows are invalid") as error:
        bq.run_job(spark, MODEL, source, output, incremental=True, max_error_rate=0.1)
    assert error.value.summary.output.endswith(".bigquant-rejected")
    os.utime(source / "a.parquet", (0, 0))
    check_error("a.parquet has changed")
    assert get_file_versions(output, "*").items() >= files.items()
    (output / "_manifest.json").unlink()
    check_error("has no manifest")


def test_append_gives_new_files_the_types_of_the_output(spark, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    first = write_rows(source / "store=north/a.parquet", range(2), note=["a", "b"])
    bq.run_job(spark, MODEL, source, output, incremental=True)
    write_rows(source / "store=007/a.parquet", range(2, 4), id=pa.array([2, 3], pa.int32()))
    bq.run_job(spark, MODEL, source, tmp_path / "full")
    first.unlink()
    bq.run_job(spark, MODEL, source, output, incremental=True, allow_deleted_files=True)
    assert read_with_spark(spark, output) == read_with_spark(spark, tmp_path / "full")


def test_rewritten_or_moved_files_are_not_appended_twice(spark, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    scored = write_rows(source / "day=1/hour=0/a.parquet", range(4))
    bq.run_job(spark, MODEL, source, output, incremental=True)
    rewritten = "day=1/hour=0/b", "day=1/b", "day=1/hour=0/minute=0/b", "day=2/hour=0/b", "archive/b"
    for name in *rewritten, "month=1/hour=0/b", "day=2/hour=0/a":
        (path := source / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        scored = scored.rename(path)
        with pytest.raises(
            bq.InputError, match=rf"hour=0/a\.parquet was scored.*{name}\.parquet repeats.*--overwrite"
        ):
            bq.run_job(spark, MODEL, source, output, incremental=True)
    assert read_predictions(output) == EXPECTED[:4]


def test_old_files_may_expire(spark, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    path = write_rows(source / "day=1/a.parquet", range(2))
    bq.run_job(spark, MODEL, source, output, incremental=True)
    path.unlink()
    path = write_rows(source / "day=10/a.parquet", range(2, 5))
    bq.run_job(spark, MODEL, source, output, incremental=True, allow_deleted_files=True)
    path.unlink()
    write_rows(source / "day=10/b.parquet", range(5, 6))
    MODEL.save(model_path := tmp_path / "model.bq")
    arguments = ["score", f"--model={model_path}", f"--input={source}", f"--output={output}"]
    assert cli.main([*arguments, "--allow-deleted-files"]) == 1
    assert cli.main([*arguments, "--incremental", "--allow-deleted-files"]) == 0
    write_rows(source / "day=10/c.parquet", range(6, 8))
    bq.run_job(spark, MODEL, source, output, incremental=True)
    assert read_predictions(output) == EXPECTED[:8]


@pytest.mark.parametrize(
    ("format", "table_format", "new_path", "is_rejected"),
    [
        ("parquet", None, "/in/2027/02/b", True),
        ("parquet", "delta", "/in/2027/02/b", True),
        ("images", None, "/in/2027/01/b", False),
        ("images", None, "/in/2027/02/a", True),
    ],
)
def test_deleted_file_is_judged_by_the_input_format(format, table_format, new_path, is_rejected):
    source = InputSource(None, "/in", format, None, None, table_format)
    changes = incremental.InputChanges([], [InputFile(new_path, 9, 1)], [InputFile("/in/2027/01/a", 9, 1)])
    with pytest.raises(bq.InputError, match="duplicates") if is_rejected else contextlib.nullcontext():
        incremental.reject_replaced_files(source, changes)


@pytest.mark.parametrize("udf", [None, "arrow"])
def test_manifest_of_first_release_serves_append(spark, tmp_path, udf):
    """The fixture's keys and options, with the names and sizes of real files."""
    source, output = tmp_path / "in", tmp_path / "out"
    first = write_rows(source / "day=1/a.parquet", range(4))
    bq.score_files(spark, MODEL, source, "features", top_k=3).coalesce(1).write.parquet(str(output))
    manifest = json.loads((Path(__file__).parents[2] / "data/manifests/format_1.json").read_text())
    manifest |= {"model_hash": MODEL.content_hash, "input": f"file:{source}"}
    modification_time = first.stat().st_mtime_ns // 10**6
    manifest["input_files"][0] = {
        "path": f"file:{first}",
        "size": first.stat().st_size,
        "modification_time": modification_time,
    }
    manifest["output_files"][0]["path"] = next(output.glob("part-*")).name
    (output / "_manifest.json").write_text(json.dumps(manifest))
    write_rows(source / "day=2/a.parquet", range(4, 6))
    assert bq.run_job(spark, MODEL, source, output, top_k=3, udf=udf, incremental=True).rows == 2
    expected = bq.score_files(spark, MODEL, source, "features", top_k=3)
    assert read_with_spark(spark, output) == (expected.dtypes, sorted(expected.collect(), key=repr))


@pytest.mark.parametrize("extension", ["csv", "png"])
def test_append_of_text_files_and_images(spark, tmp_path, extension):
    (source := tmp_path / "in").mkdir()
    if extension == "csv":
        model, options, rows = small_models.build_text_model(), {"columns": "text"}, ["tea", "or"]
        contents = [f"text\n{row}\n".encode() for row in rows]
    else:
        model, options = small_models.build_image_model(), {}
        contents = rows = small_models.make_image_rows(2)
    for index, content in enumerate(contents):
        (source / f"{index}.{extension}").write_bytes(content)
        assert bq.run_job(spark, model, source, tmp_path / "out", incremental=True, **options).rows == 1
    (source / "blank.csv").write_text("\n")
    assert bq.run_job(spark, model, source, tmp_path / "out", incremental=True, **options).rows == 0
    actual = [row.prediction for row in read_with_spark(spark, tmp_path / "out")[1]]
    assert sorted(actual) == sorted(row.tolist() for row in model.predict(rows))


def test_input_under_another_path_is_not_appended_twice(spark, tmp_path):
    source, output = write_rows(tmp_path / "in/a.parquet", range(4)).parent, tmp_path / "out"
    bq.run_job(spark, MODEL, source, output, incremental=True)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(bq.InputError, match=r"would be duplicates.*--overwrite"):
        bq.run_job(spark, MODEL, tmp_path / "link", output, incremental=True)
    with pytest.raises(bq.InputError, match="one path, glob or table name, not a list"):
        bq.run_job(spark, MODEL, [source], output, incremental=True)
    other_source = write_rows(tmp_path / "other/a.parquet", range(4, 6)).parent
    bq.run_job(spark, MODEL, other_source, output, incremental=True)
    assert read_predictions(output) == EXPECTED[:6]


def test_file_that_is_filled_after_the_listing_is_scored_once(spark, tmp_path, monkeypatch):
    source, output = write_rows(tmp_path / "in/a.parquet", range(4)).parent, tmp_path / "out"
    (source / "b.parquet").touch()
    with monkeypatch.context() as patch:
        patch.setattr(runner, "check_overlap", lambda *_: write_rows(source / "b.parquet", range(4, 6)))
        bq.run_job(spark, MODEL, source, output, incremental=True)
    bq.run_job(spark, MODEL, source, output, incremental=True)
    assert read_predictions(output) == EXPECTED[:6]


def test_append_converts_json_key_of_only_nulls_and_rejects_text(spark, tmp_path):
    (source := tmp_path / "in").mkdir()

    def append_row(row_id, discount):
        row = {"id": row_id, "features": ROWS[row_id].tolist(), "discount": discount}
        (source / f"{row_id}.jsonl").write_text(json.dumps(row))
        options = {"keep": ["id", "discount"], "truncated_column": "is_cut", "partition_by": "is_cut"}
        bq.run_job(spark, MODEL, source, tmp_path / "out", incremental=True, **options)

    append_row(0, 0.5)
    append_row(1, None)
    with pytest.raises(bq.InputError, match="type string in the new files, and double in the output"):
        append_row(2, "007")
    assert pq.read_table(tmp_path / "out").sort_by("id")["discount"].to_pylist() == [0.5, None]
