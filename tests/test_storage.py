"""Locations, and models on local and S3 storage."""

import os
import traceback

import numpy as np
import onnx
import pytest
from support import s3_server as s3
from support.random_onnx import RandomNetwork
from support.small_models import FEATURE_COUNT, build_tabular_model

import bigquant_spark as bq
from bigquant_spark import cli, storage


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("a/b%20c", "a/b%20c"),
        ("a:b/c", "a:b/c"),
        ("/a/s3://b", "/a/s3://b"),
        ("file:/a b%20#?", "/a b%20#?"),
        ("file:///a%20b", "/a b"),
        ("file://localhost/a", "/a"),
        ("file://server/a", None),
        ("s3://bucket/a", None),
    ],
)
def test_get_local_path(location, expected):
    assert storage.get_local_path(location) == expected


def test_model_round_trips_through_file_uri(tmp_path):
    model = build_tabular_model()
    path = tmp_path / "a b%#é.bq"
    model.save(path.as_uri())
    assert list(tmp_path.iterdir()) == [path]
    assert bq.load(path.as_uri()).content_hash == bq.load(f"file:{path}").content_hash == model.content_hash


@pytest.mark.parametrize("name", ["model.bq", "a b%20#?+é.bq", "model.gz"])
def test_model_round_trips_through_s3(s3_server, s3_directory, tmp_path, name):
    model = build_tabular_model()
    model.save(tmp_path / "model.bq")
    model.save(f"{s3_directory}/{name}")
    assert s3_server.list_keys(s3_directory) == [name]
    with s3_server.create_client().open_input_file(f"{s3_directory.removeprefix('s3://')}/{name}") as file:
        assert file.read() == (tmp_path / "model.bq").read_bytes()
    loaded = bq.load(f"{s3_directory}/{name}".replace("s3:", "s3a:"))
    rows = np.ones((2, FEATURE_COUNT), np.float32)
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "does not exist"), (b"", "truncated"), (b"x" * 99, "damaged")]
)
def test_load_from_s3_names_the_uri_and_the_cause(s3_directory, content, message):
    uri = f"{s3_directory}/model.bq"
    if content is not None:
        storage.write_file(uri, content)
    with pytest.raises(bq.ModelError, match=f"Cannot load {uri}.*{message}"):
        bq.load(uri)


def test_rejected_credentials_are_not_in_the_error(s3_directory, monkeypatch):
    secret = "an-incorrect-secret-0123456789"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(bq.ModelError, match="Cannot save") as raised:
        build_tabular_model().save(f"{s3_directory}/model.bq")
    text = "".join(traceback.format_exception(raised.value))
    assert secret not in text and s3.ACCESS_KEY not in text


@pytest.mark.parametrize("template", ["s3://key:{}@{}/m.bq", "s3://{1}/m.bq?secret_key={0}"])
def test_s3_uri_with_credentials_is_rejected(s3_directory, template):
    secret = "pass/word"
    uri = template.format(secret, s3.BUCKET)
    for operation in bq.load, build_tabular_model().save:
        with pytest.raises(bq.BigQuantError, match="AWS_SECRET_ACCESS_KEY") as raised:
            operation(uri)
        assert secret not in "".join(traceback.format_exception(raised.value))


def test_unsupported_scheme_is_rejected():
    with pytest.raises(bq.ModelError, match="does not start with file:///, s3://"):
        bq.load("unknown://host/model.bq")


def test_commands_write_and_read_a_model_on_s3(s3_directory, tmp_path, capsys):
    onnx.save(RandomNetwork(0).build_model(), tmp_path / "network.onnx")
    uri = f"{s3_directory}/model.bq"
    arguments = ["quantize", str(tmp_path / "network.onnx"), "--output", uri]
    assert [cli.main(arguments), cli.main(arguments), cli.main([*arguments, "--overwrite"])] == [0, 1, 0]
    assert "already exists" in capsys.readouterr().err
    assert cli.main(["inspect", uri]) == 0
    assert "network.onnx" in capsys.readouterr().out


def test_start_writeback_advises_only_on_a_local_file(tmp_path, monkeypatch):
    (path := tmp_path / "part").write_bytes(b"rows")
    inodes = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda descriptor, *_: inodes.append(os.fstat(descriptor).st_ino)
    )
    for location in str(path), "s3://bucket/part":
        storage.start_writeback(location)
    assert inodes == [path.stat().st_ino]
