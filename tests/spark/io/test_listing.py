"""Each file under an input is read, or reported as skipped."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models

import bigquant_spark as bq
from bigquant_spark.spark.io.listing import _list_local
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.request import ScoringRequest

IDENTITY_MODEL = small_models.build_identity_model("float32", (2,))


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table({"a": [1.0], "b": [2.0], **content}), directory / name)
        else:
            (directory / name).write_bytes(content)


def plan_job(spark, directory, model=IDENTITY_MODEL, columns=("a", "b")):
    """The plan, and the names of the files that it reads and of those that it skips."""
    plan = InputSource.from_name(spark, str(directory), model).plan_scoring(ScoringRequest(model, columns))
    groups = plan.input_files, plan.skipped_files
    return plan, *({file.path.removeprefix(f"file:{directory}/") for file in files} for files in groups)


@pytest.mark.classic
def test_csv_files_are_read_at_any_depth(spark, tmp_path):
    data_files = {
        name: f"id,a,b\n{name},1,2\n".encode() for name in ("a.csv", "_b.csv", "sub/c.CSV", "day=07/d.csv")
    }
    other_files = dict.fromkeys(["README.md", "._a.csv", "_temporary/0/e.csv"], b"id,a,b\n0,1,2\n") | {
        "empty.csv": b""
    }
    write_files(tmp_path, data_files | other_files | {"_SUCCESS": b"", ".a.csv.crc": b""})
    plan, read_names, skipped_names = plan_job(spark, tmp_path)
    assert (read_names, skipped_names, plan.row_count) == (data_files.keys(), other_files.keys(), 4)
    expected = {name: "07" if "=" in name else None for name in data_files}
    assert {row.id: row.day for row in plan.score_rows(None).collect()} == expected
    assert len(plan_job(spark, tmp_path / "*")[1]) == len(data_files)


def test_parquet_files_are_read_at_any_depth_with_all_columns(spark, tmp_path):
    data_files = {
        "a.parquet": {"id": pa.array([1], pa.int32())},
        "sub [1]/b.parquet": {"id": [2**40], "note": ["late"]},
        "day=7/c.parquet": {"id": [3]},
    }
    write_files(tmp_path, data_files | {"sub [1]/README.md": b"text", "day=7_$folder$": b""})
    rows = bq.score_files(spark, IDENTITY_MODEL, tmp_path, ["a", "b"]).collect()
    assert {row.id: (row.day, row.note, row.prediction) for row in rows} == {
        1: (None, None, [1, 2]),
        2**40: (None, "late", [1, 2]),
        3: (7, None, [1, 2]),
    }


@pytest.mark.classic
def test_parquet_files_hidden_from_spark_are_reported_as_skipped(spark, tmp_path):
    data_files = {"a.parquet": {"id": [1]}, "b.parquet": {"id": [2], "note": ["late"]}}
    write_files(tmp_path, data_files | {"_c.parquet": {"id": [3]}})
    plan, read_names, skipped_names = plan_job(spark, tmp_path)
    assert (read_names, skipped_names, plan.row_count) == (data_files.keys(), {"_c.parquet"}, 2)
    assert {row.id: row.note for row in plan.score_rows(None).collect()} == {1: None, 2: "late"}


@pytest.mark.classic
def test_file_name_that_is_not_utf_8_is_reported_as_skipped(spark, tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["a.mpo", os.fsdecode(b"caf\xe9.png")], small_models.make_image_rows(1)[0])
    )
    plan, read_names, skipped_names = plan_job(spark, tmp_path, small_models.build_image_model(), ["content"])
    assert (read_names, skipped_names) == ({"a.mpo"}, {"caf\\xe9.png"})
    assert [row.prediction_error for row in plan.score_rows(None).collect()] == [None]


def test_listing_does_not_follow_symlink_cycle(tmp_path):
    (tmp_path / "a.csv").touch()
    for name in "current", "latest":
        (tmp_path / name).symlink_to(".")
    assert [file.path for file in _list_local("file:/input", str(tmp_path))] == ["file:/input/a.csv"]


@pytest.mark.classic
def test_format_inference_considers_only_formats_that_model_reads(spark, tmp_path):
    write_files(tmp_path, {"rows.csv": b"a,b\n1,2\n", "chart.png": small_models.make_image_rows(1)[0]})
    assert plan_job(spark, tmp_path)[1:] == ({"rows.csv"}, {"chart.png"})
    assert plan_job(spark, tmp_path, small_models.build_image_model(), ["content"])[1:] == (
        {"chart.png"},
        {"rows.csv"},
    )
    write_files(tmp_path, {"rows.jsonl": b"{}"})
    with pytest.raises(bq.InputError, match=r"has csv and jsonl files\. Pass --format"):
        plan_job(spark, tmp_path)


@pytest.mark.classic
def test_file_deleted_after_listing_gives_invalid_row(spark, tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png"], small_models.make_image_rows(1)[0]))
    plan, _, _ = plan_job(spark, tmp_path, small_models.build_image_model(), ["content"])
    (tmp_path / "b.png").unlink()
    rows = plan.score_rows(None).collect()
    assert [row.prediction_error for row in rows] == [None, "unreadable file: FileNotFoundError", None]
    assert [row.prediction is None for row in rows] == [False, True, False]
