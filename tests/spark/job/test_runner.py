"""The scoring job, through its command line, on the shared session."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models
from support.output_directories import list_hidden_names

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.spark.io.paths import escape_glob
from bigquant_spark.spark.job import staging
from bigquant_spark.spark.tasks import collect_results

pytestmark = pytest.mark.classic

ROWS = small_models.make_tabular_rows(10)
EXPECTED = small_models.build_tabular_model().predict(ROWS).tolist()


class Job:
    def __init__(self, directory):
        self.directory = directory
        self.output = directory / "out [1]"

    def run(self, source, *options, build_model=small_models.build_tabular_model, output=None):
        build_model().save(self.directory / "model.bq")
        paths = {"--model": self.directory / "model.bq", "--input": source, "--output": output or self.output}
        return main(["score", *(f"{flag}={path}" for flag, path in paths.items()), *map(str, options)])

    def read_output(self, sort_column="id"):
        return pq.read_table(self.output).sort_by(sort_column).to_pydict()

    @property
    def summary(self):
        return json.loads((self.output / "_summary.json").read_text())

    def write_input(self, rows, name="in.parquet"):
        features = pa.array(rows, pa.list_(pa.float32()))
        pq.write_table(
            pa.table({"id": pa.array(range(len(rows)), pa.int64()), "features": features}),
            self.directory / name,
        )
        return self.directory / name


@pytest.fixture
def job(spark, tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize("options", [[], ["--udf", "pandas"], ["--udf", "arrow"]])
def test_job_gives_same_bits_and_counts_with_every_reader(job, options, spark, capsys):
    assert job.run(job.write_input([*ROWS, None, [1.0]]), *options) == 0
    assert job.read_output()["prediction"] == [*EXPECTED, None, None]
    assert list(job.read_output()) == ["id", "prediction", "prediction_error"]
    summary = job.summary
    assert (summary["rows"], summary["errors_by_cause"]) == (12, {"null input": 1, "wrong length": 1})
    assert (summary["reader"] == "workers") == (not options)
    assert summary["kernel_sets"] == [bq.kernel_set().name]
    assert summary["model_hash"] == small_models.build_tabular_model().content_hash
    assert "12 rows, 2 errors, 0 " in capsys.readouterr().out
    assert len(list(job.output.glob("part-*"))) == 2  # a task for each core, from one small file


def test_job_scores_csv_and_counts_errors_by_cause(job):
    lines = [
        "\ufeffid;note;a;b;c;d;e;f",
        *(f'00{n};"x;""y""\nz";' + ";".join(map(str, ROWS[n].tolist())) for n in range(2)),
    ]
    lines += ["002;;1;2;3;4;5;", "003;;1;2;3;4;5;1,5", "004;a;b;1;2;3;4;5;6"]
    (job.directory / "in.csv").write_text("\r\n".join(lines))
    assert job.run(job.directory / "in.csv", "--column", "a,b,c", "d", "e", "f", "--separator", ";") == 0
    rows = job.read_output()
    assert rows["id"] == ["000", "001", "002", "003", "004"]
    assert rows["note"][0] == 'x;"y"\nz'
    assert rows["prediction"] == [*EXPECTED[:2], None, None, None]
    assert job.summary["errors_by_cause"] == {"null input": 1, "not a number": 1, "malformed line": 1}


@pytest.mark.parametrize(("encoding", "invalid_ids"), [("utf-8", []), ("latin-1", ["2", "3"])])
def test_job_flags_csv_line_that_is_not_utf_8(job, encoding, invalid_ids):
    lines = "id,text,note\n1,tea,\n2,café,\n3,or,né\n4,tea,\N{REPLACEMENT CHARACTER}\n"
    (job.directory / "in.csv").write_bytes(lines.encode(encoding, "replace"))
    assert (
        job.run(job.directory / "in.csv", "--column", "text", build_model=small_models.build_text_model) == 0
    )
    rows = job.read_output()
    reason = "malformed line: not UTF-8; pass the file's encoding with --encoding"
    assert rows["prediction_error"] == [reason if n in invalid_ids else None for n in "1234"]
    assert [row is None for row in rows["prediction"]] == [n in invalid_ids for n in "1234"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "text,année\ntea,1\n".encode("latin-1")),
        ("in.csv", "text\ntea\n".encode("utf-16")),
        ("in.jsonl", '{"text": "tea"}\n{"text": "茶"}\n'.encode("utf-16-le")),
    ],
    ids=["header", "utf-16 csv", "utf-16 json"],
)
def test_job_rejects_file_in_another_encoding(job, name, content, capsys):
    (job.directory / name).write_bytes(content)
    assert job.run(job.directory / name, "--column", "text", build_model=small_models.build_text_model) == 1
    assert "is not UTF-8" in capsys.readouterr().err


def test_job_scores_json_lines_with_options_from_config_file(job):
    lines = [json.dumps({"id": 2**63 - 1 - n, "x": ROWS[n].tolist(), "other": 1}) for n in range(2)]
    (job.directory / "in.jsonl").write_text(
        "\n".join([*lines, '{"id": 5, "x": "none"}', '{"id": 7, "x": [1'])
    )
    (job.directory / "job.toml").write_text(
        'column = "x"\nkeep = ["other"]\nmax_error_rate = 0.4\noverwrite = false'
    )
    assert job.run(job.directory / "in.jsonl", "--config", job.directory / "job.toml", "--keep", "id") == 3
    rows = job.read_output()
    assert list(rows) == ["id", "prediction", "prediction_error"]
    assert (
        dict(zip(rows["id"], rows["prediction"], strict=True)).items()
        >= {2**63 - 1: EXPECTED[0], 5: None}.items()
    )
    assert job.summary["errors_by_cause"] == {"not a number": 1, "malformed line": 1}


def test_job_scores_catalog_table_and_counts_truncated_texts(job, spark):
    texts = small_models.make_text_rows(4)
    spark.createDataFrame(enumerate(texts), "id long, text string").write.saveAsTable(
        "texts", mode="overwrite"
    )
    assert (
        job.run("texts", "--format", "table", "--column", "text", build_model=small_models.build_text_model)
        == 0
    )
    assert job.read_output()["text"] == texts
    assert job.read_output()["prediction"] == [
        row.tolist() for row in small_models.build_text_model().predict(texts)
    ]
    assert job.summary["truncated"] == 2
    assert list(job.read_output()) == ["id", "text", "prediction", "prediction_error"]


@pytest.mark.parametrize("options", [[], ["--udf", "pandas"]])
def test_job_scores_or_reports_every_file_of_image_directory(job, options, capsys):
    images = small_models.make_image_rows(3)
    files = {"A.PNG": images[0], "deep/er/é #1 100%.png": images[1], "_DSC1.JPG": images[2], "empty.jpg": b""}
    for name, content in {**files, "text.png": b"text", "labels.csv": b"a", ".cache/x.png": b""}.items():
        (job.directory / "in [x]" / name).parent.mkdir(parents=True, exist_ok=True)
        (job.directory / "in [x]" / name).write_bytes(content)
    assert (
        job.run(job.directory / "in [x]", "--show", "9", *options, build_model=small_models.build_image_model)
        == 0
    )
    rows = job.read_output("path")
    assert rows["path"] == [f"file:{job.directory}/in [x]/{name}" for name in sorted([*files, "text.png"])]
    first, deep, camera = small_models.build_image_model().predict(images).tolist()
    assert rows["prediction"] == [first, None if options else camera, deep, None, None]
    assert [error is None for error in rows["prediction_error"]] == [
        p is not None for p in rows["prediction"]
    ]
    skipped_paths = [file["path"] for file in job.summary["skipped"]]
    assert f"file:{job.directory}/in [x]/labels.csv" in skipped_paths
    assert job.summary["skipped_files"] == len(skipped_paths)
    printed = capsys.readouterr().out
    assert "A.PNG" in printed
    assert "labels.csv" in printed


@pytest.mark.parametrize(("rows", "options"), [(9, []), (3000, []), (9, ["--udf", "pandas"])])
def test_job_rejects_input_without_valid_row_and_writes_nothing(job, rows, options, capsys):
    assert job.run(job.write_input([[1.0]] * rows), *options) == 1
    assert "Every sampled row" in capsys.readouterr().err
    assert not job.output.exists()


@pytest.mark.parametrize("options", [[], ["--udf", "pandas"]])
def test_job_commits_empty_input(job, options):
    assert job.run(job.write_input([]), *options) == 0
    assert job.summary["rows"] == 0
    assert job.read_output() == {"id": [], "prediction": [], "prediction_error": []}


def test_job_reads_output_of_another_job(job):
    assert job.run(job.write_input(list(ROWS)), output=job.directory / "first") == 0
    second = ["--column", "prediction", "--output-column", "echo"]
    assert (
        job.run(
            job.directory / "first",
            *second,
            build_model=lambda: small_models.build_identity_model("float32", (5,)),
        )
        == 0
    )
    assert job.read_output()["echo"] == EXPECTED


def test_job_replaces_output_only_with_overwrite_and_on_success(job, capsys):
    source = job.write_input(list(ROWS))
    assert job.run(source) == 0
    assert job.run(source) == 1
    assert "add --overwrite" in capsys.readouterr().err
    corrupt = job.write_input(list(ROWS[:3]), "corrupt.parquet")
    corrupt.write_bytes(b"PAR1" + bytes(60) + corrupt.read_bytes()[64:])
    assert job.run(corrupt, "--overwrite", "--max-error-rate", "1") == 1
    assert "is unchanged" in capsys.readouterr().err
    assert job.read_output()["prediction"] == EXPECTED
    assert job.run(job.write_input(list(ROWS[:3])), "--overwrite") == 0
    assert job.read_output()["prediction"] == EXPECTED[:3]
    assert list_hidden_names(job.directory) == list_hidden_names(job.output) == []


def test_job_does_not_overwrite_input_or_unrelated_directory(job, capsys):
    (job.directory / "in").mkdir()
    source = job.write_input(list(ROWS), "in/part-0.parquet")
    (job.directory / "link").symlink_to(job.directory / "in")
    for output in (
        job.directory / "in",
        job.directory / "link",
        job.directory,
        job.directory / "in" / "scores",
    ):
        assert job.run(job.directory / "in", "--overwrite", output=output) == 1
        assert "overlaps the input" in capsys.readouterr().err
    job.output.mkdir()
    (job.output / "thesis.tex").touch()
    assert job.run(source, "--overwrite") == 1
    assert "'thesis.tex', which no scoring job wrote" in capsys.readouterr().err
    assert source.exists()


def test_job_rejects_input_symlink_into_output(job, capsys):
    job.output.mkdir()
    (job.directory / "in").mkdir()
    (job.directory / "in/a.parquet").symlink_to(
        job.write_input(list(ROWS), f"{job.output.name}/part-0.parquet")
    )
    assert job.run(job.directory / "in", "--overwrite") == 1
    assert "overlaps the input" in capsys.readouterr().err
    assert (job.directory / "in/a.parquet").exists()


@pytest.mark.parametrize("prefix", ["file:", "viewfs://hidden"])
def test_manifest_describes_input_and_output_files(job, spark, prefix):
    source = job.write_input(list(ROWS))
    spark.range(3).write.parquet(str(job.output))  # an earlier output with no manifest
    assert job.run(source, "--overwrite", "--keep", "id", output=f"{prefix}{job.output}") == 0
    assert job.read_output()["prediction"] == EXPECTED
    manifest = json.loads((job.output / "_manifest.json").read_text())
    assert manifest["model_hash"] == small_models.build_tabular_model().content_hash
    assert (
        manifest["options"].items() >= {"column": ["features"], "keep": ["id"], "format": "parquet"}.items()
    )
    assert manifest["options"]["encoding"] == "utf-8"
    size = source.stat().st_size
    modification_time = source.stat().st_mtime_ns // 10**6
    assert manifest["input_files"] == [
        {"path": f"file:{source}", "size": size, "modification_time": modification_time}
    ]
    paths = [job.output / f"part-0000{split}-{manifest['run_id']}-000.parquet" for split in range(2)]
    assert manifest["output_files"] == [
        {"path": path.name, "split": split, "size": path.stat().st_size, "rows": 5}
        for split, path in enumerate(paths)
    ]
    assert sorted(job.output.glob("part-*")) == paths
    assert (job.summary["writer"] == "workers") == (prefix == "file:")
    checksum_paths = [] if prefix == "file:" else [path.with_name(f".{path.name}.crc") for path in paths]
    assert sorted(job.output.glob(".part-*")) == checksum_paths


def test_rejected_result_does_not_replace_earlier_output(job, spark, capsys):
    assert job.run(job.write_input([])) == 0
    options = "--overwrite", "--max-error-rate", "0.1", "--summary", job.directory / "summary.json"
    assert job.run(job.write_input([*ROWS[:2], None]), *options) == 3  # the earlier output has no row to lose
    assert (job.summary["rows"], job.summary["rejected"]) == (3, None)
    for rows, reason in ([*ROWS[:3], None], "1 of 4 rows are invalid"), ([], "the input has 0 rows"):
        capsys.readouterr()
        assert job.run(job.write_input(rows), *options) == 3
        assert (job.read_output()["prediction"], job.summary["rows"]) == ([*EXPECTED[:2], None], 3)
        summary = json.loads((job.directory / "summary.json").read_text())
        assert summary["rejected"].startswith(reason)
        assert f"the rejected output is in {summary['output']}" in capsys.readouterr().err
        assert spark.read.parquet(escape_glob(summary["output"])).count() == len(rows)
    assert job.run(job.write_input([]), *options, "--allow-empty") == 0
    assert (job.read_output()["id"], list_hidden_names(job.output)) == ([], [])


def test_job_does_not_commit_if_reader_drops_rows(job, monkeypatch, capsys):
    monkeypatch.setattr(
        staging, "collect_results", lambda df, task: collect_results(df.where("task = 0"), task)
    )
    assert job.run(job.write_input(list(ROWS))) == 1
    assert "The input has 10 rows, but 5 were scored" in capsys.readouterr().err
    assert not job.output.exists()


def test_job_does_not_commit_if_staged_file_is_missing(job, monkeypatch, capsys):
    def collect_and_delete_file(df, task):
        results = collect_results(df, task)
        next(job.output.glob(".bigquant-checkpoint-*/data/part-*")).unlink()
        return results

    monkeypatch.setattr(staging, "collect_results", collect_and_delete_file)
    assert job.run(job.write_input(list(ROWS))) == 1
    assert "10 rows were scored, but the staged files have 5" in capsys.readouterr().err
    assert not job.output.exists()


def test_job_reports_worker_input_error_without_traceback(job, monkeypatch, capsys):
    message = "a.csv, line 3: ambiguous quote.\nPass a flag."

    def raise_input_error(batches):
        raise bq.InputError(message)

    monkeypatch.setattr(staging, "collect_results", lambda df, task: collect_results(df, raise_input_error))
    assert job.run(job.write_input(list(ROWS))) == 1
    assert capsys.readouterr().err.partition("bigquant: ")[2] == f"{message}\n{job.output} is unchanged.\n"


def test_summary_path_cannot_overlap_file_that_job_uses(job, capsys):
    (job.directory / "in").mkdir()
    job.output.mkdir()
    source, linked_source = (
        job.write_input(list(ROWS), "in/a.parquet"),
        job.write_input(list(ROWS), "b.parquet"),
    )
    (job.directory / "in/b.parquet").symlink_to(linked_source)
    (config := job.directory / "job.toml").touch()
    os.link(source, job.directory / "hard link")
    links = {
        "to input": source,
        "to model": "model.bq",
        "to output": job.output,
        "new": job.output / "new.json",
    }
    for name, target in links.items():
        (job.directory / name).symlink_to(target)
    expected_messages = {
        "overlaps the input": [source, "in/new.json", "to input", "hard link", linked_source],
        "overlaps the model": ["model.bq", "to model", "in/../model.bq"],
        "overlaps the config file": [config],
        "overlaps the output": [job.output / "_summary.json", "to output/summary.json", "new"],
        "is a directory": ["in"],
        "There is no directory": ["missing/summary.json"],
    }
    for message, paths in expected_messages.items():
        for path in paths:
            assert job.run(job.directory / "in", "--config", config, "--summary", job.directory / path) == 1
            assert message in capsys.readouterr().err, path
    assert list(job.output.iterdir()) == []


def test_quantize_command_calibrates_on_job_input(job):
    from onnx import helper, numpy_helper, save

    weight = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    x, y = (helper.make_tensor_value_info(name, 1, ["n", size]) for name, size in (("features", 6), ("y", 4)))
    nodes = [helper.make_node("MatMul", ["features", "w"], ["y"])]
    weights = [numpy_helper.from_array(weight, "w")]
    save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], weights)), job.directory / "m.onnx")
    source = job.write_input([*small_models.make_tabular_rows(100), None])
    command = [
        "quantize",
        f"{job.directory}/m.onnx",
        f"--calibration={source}",
        f"--output={job.directory}/m.bq",
    ]
    assert [main(command), main(command)] == [0, 1]
    actual = bq.load(job.directory / "m.bq").predict(ROWS)
    assert np.linalg.norm(actual - ROWS @ weight) < 0.05 * np.linalg.norm(actual)


@pytest.mark.parametrize("options", [[], ["--udf", "pandas"]])
def test_job_counts_truncated_rows_among_invalid_rows(job, options):
    texts = [None, "tea " * 5, "tea", None, "or " * 9]
    pq.write_table(pa.table({"id": range(5), "text": texts}), job.directory / "in.parquet")
    options = "--column", "text", "--truncated-column", "is_truncated", *options
    assert job.run(job.directory / "in.parquet", *options, build_model=small_models.build_text_model) == 0
    assert (job.summary["truncated"], job.summary["errors"]) == (2, 2)
    assert job.read_output()["is_truncated"] == [False, True, False, False, True]
