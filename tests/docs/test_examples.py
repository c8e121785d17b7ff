"""Runs every example in the docs. docs/testing.md describes how an example is marked."""

import contextlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import DataFrame
from support import example_files
from support.doc_examples import ROOT, iterate_examples

import bigquant_spark as bq
from bigquant_spark import cli

pytestmark = pytest.mark.classic

EXAMPLES = list(iterate_examples())
NOT_RUN = [example for example in EXAMPLES if example.mark.startswith("not run: ")]


def list_cases(language):
    selected = (example for example in EXAMPLES if example.language == language and example not in NOT_RUN)
    return [
        pytest.param(
            example, id=example.location, marks=[getattr(pytest.mark, name) for name in example.mark.split()]
        )
        for example in selected
    ]


def parse_commands(example):
    lines = example.code.replace("\\\n", " ").splitlines()
    # Unlike a shell, shlex would also take a # inside a word for a comment.
    return [words for line in lines if (words := shlex.split(re.sub(r"(^|\s)#.*", "", line)))]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    example_files.write_examples(directory := tmp_path_factory.mktemp("examples"))
    return directory


@pytest.fixture
def working_directory(example, example_directory, tmp_path, monkeypatch):
    """Contains every example file, except those that the example writes with -o."""
    written = re.findall(r" -o (\S+)", example.code)
    shutil.copytree(example_directory, tmp_path, ignore=shutil.ignore_patterns(*written), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if "hub" not in example.mark:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def session(spark, working_directory):
    """The shared session, whose JVM has its own working directory."""
    hadoop = spark._jvm.org.apache.hadoop.fs
    filesystem = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())

    def change_directory(path):
        filesystem.setWorkingDirectory(hadoop.Path(path))
        return spark._jvm.System.setProperty("user.dir", path)  # a stream's checkpoint paths use this

    previous_directory = change_directory(str(working_directory))
    yield spark
    change_directory(previous_directory)


def test_every_code_block_has_a_known_language_and_mark():
    assert {example.language for example in EXAMPLES} == {"python", "sh"}
    assert {example.mark for example in EXAMPLES if example not in NOT_RUN} <= {"", "hub", "slow"}


@pytest.mark.parametrize("example", list_cases("python"))
def test_python_example_runs(example, session):
    names = {"bq": bq, "np": np, "spark": session, "rows": example_files.ROWS, "model": bq.load("churn.bq")}
    with contextlib.ExitStack() as cleanup:
        if re.search(r"\bdf\b", example.code):
            names["df"] = session.read.parquet("events")
        if '"events"' in example.code:
            session.catalog.createTable("events", os.path.abspath("events"), "parquet")
            cleanup.callback(session.sql, "DROP TABLE events")
        exec(compile(example.code, example.location, "exec"), names)

        # Spark is lazy, so nothing may have been scored yet.
        for stream in session.streams.active:
            cleanup.callback(stream.stop)
            stream.processAllAvailable()
        for frame in names.values():
            if isinstance(frame, DataFrame) and "prediction" in frame.columns and not frame.isStreaming:
                assert {row.prediction_error for row in frame.collect()} == {None}


def run_in_process(words, monkeypatch):
    """Runs a command in this process, without spark-submit's own options. Returns its exit status."""
    if words[0] == "bigquant":
        return cli.main(words[1:])
    assert words[0] == "spark-submit", "mark the block `not run`, with the reason"
    job_index = next(index for index, word in enumerate(words) if word.endswith(".py"))
    assert all(Path(word).is_file() for word in words[:job_index] if word.endswith(".conf"))
    monkeypatch.setattr(sys, "argv", words[job_index:])
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(words[job_index], run_name="__main__")
    return exit.value.code


@pytest.mark.parametrize("example", list_cases("sh"))
def test_shell_example_runs_in_process(example, session, monkeypatch):
    for words in parse_commands(example):
        assert run_in_process(words, monkeypatch) == 0


@pytest.mark.cluster
@pytest.mark.parametrize("example", list_cases("sh"))
def test_shell_example_runs_in_bash(example, working_directory):
    environment = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    script = f'bigquant() {{ "$PYSPARK_PYTHON" -m bigquant_spark.cli "$@"; }}\n{example.code}'
    subprocess.run(["bash", "-ec", script], env=os.environ | environment, check=True)


@pytest.mark.parametrize("example", NOT_RUN, ids=lambda example: example.location)
def test_unrunnable_example_has_valid_syntax_and_flags(example, monkeypatch):
    if example.language == "python":
        compile(example.code, example.location, "exec")
        return
    monkeypatch.chdir(ROOT)
    for name in cli.COMMANDS:  # only the flags are parsed
        monkeypatch.setattr(f"bigquant_spark.cli.{name}.run", lambda options: 0)
    for words in parse_commands(example):
        if words[0] in ("bigquant", "spark-submit"):
            assert run_in_process(words, monkeypatch) == 0
        elif words[0] == "make":
            assert f"\n{words[1]}:" in Path("Makefile").read_text()
        elif words[:2] == ["python", "-m"]:
            module = Path(*words[2].split("."))
            source = (module / "__main__.py" if module.is_dir() else module.with_suffix(".py")).read_text()
            assert not [word for word in words if word.startswith("--") and f'"{word}"' not in source]
        else:
            assert words[0] in ("export", "pip") or shutil.which(words[0])
