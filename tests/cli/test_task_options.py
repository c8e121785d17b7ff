import pytest
from support import task_models

import bigquant_spark as bq
from bigquant_spark.cli import main

CONFIG = """
prefix = "passage: "
chunking = { overlap = 4, max_tokens = 20 }

[postprocessor]
dimensions = 8
kind = "Embedding"
dtype = "int8"
ranges = [-0.5, 0.5]
"""
FLAGS = [
    *("--prefix", "passage: ", "--chunking", "overlap=4", "max_tokens=20"),
    *("--postprocessor", "Embedding", "dimensions=8", "dtype=int8", "ranges=[-0.5,0.5]"),
]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task_models.write_embedder(tmp_path / "model")
    return ["quantize", "model", "-o", "model.bq"]


@pytest.mark.parametrize("arguments", [FLAGS, ["--config", "options.toml"]])
def test_quantize_takes_task_options(command, arguments, tmp_path):
    (tmp_path / "options.toml").write_text(CONFIG)
    assert main([*command, *arguments]) == 0
    expected = bq.quantize(
        "model",
        prefix="passage: ",
        chunking=bq.Chunking(overlap=4, max_tokens=20),
        postprocessor=bq.Embedding(dimensions=8, dtype="int8", ranges=(-0.5, 0.5)),
    )
    assert bq.load("model.bq").content_hash == expected.content_hash


def test_chunking_flag_needs_no_settings(command):
    assert main([*command, "--chunking"]) == 0
    assert bq.load("model.bq").preprocessor.chunking == bq.Chunking()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chunking", "32"], "NAME=VALUE"),
        (["--chunking", "stride=32"], "takes overlap and max_tokens"),
        (["--postprocessor", "Embeddings"], "Answer, CandidateLabels, Detections, Embedding, Entities"),
        (["--postprocessor", "Embedding", "size=8"], "dimensions, dtype"),
        (["--postprocessor", "dimensions=8"], "needs a name"),
        (["--postprocessor", "TopK"], "'k'"),
    ],
)
def test_invalid_task_option_is_reported(command, arguments, message, capsys):
    assert main([*command, *arguments]) != 0
    assert message in capsys.readouterr().err
