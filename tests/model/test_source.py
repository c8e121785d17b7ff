"""A model's source and revision, from the import to `inspect`."""

import hashlib
import json
import pickle
import shutil
import subprocess

import onnx
import pytest
from support import s3_server as s3
from support.checkpoints import write_bert
from support.random_onnx import RandomNetwork

import bigquant_spark as bq


@pytest.fixture
def onnx_path(tmp_path):
    path = tmp_path / "private-directory" / "network.onnx"
    path.parent.mkdir()
    onnx.save(RandomNetwork(0).build_model(), path)
    return path


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_source_survives_quantizing_options_pickling_and_saving(onnx_path, tmp_path, is_calibrated):
    expected = "network.onnx", f"sha256:{hashlib.sha256(onnx_path.read_bytes()).hexdigest()}"
    model = bq.quantize(onnx_path, RandomNetwork(0).make_rows(32) if is_calibrated else None)
    pickle.loads(pickle.dumps(model.with_options(postprocessor=bq.RawOutputs()))).save(tmp_path / "model.bq")
    loaded = bq.load(tmp_path / "model.bq")
    assert loaded.source == expected
    assert b"private-directory" not in (tmp_path / "model.bq").read_bytes()
    report = json.loads(bq.inspect(loaded).to_json())
    assert (report["source"], report["revision"]) == expected
    assert "network.onnx" in repr(bq.inspect(loaded))


def test_content_hash_is_independent_of_the_source(onnx_path, tmp_path):
    model = bq.import_model(shutil.copy(onnx_path, tmp_path / "renamed.onnx"))
    assert model.source.name == "renamed.onnx"
    assert model.content_hash == bq.import_model(onnx_path).content_hash
    model.source = None
    model.save(tmp_path / "model.bq")
    loaded = bq.load(tmp_path / "model.bq")
    assert (loaded.source, loaded.content_hash) == (None, bq.import_model(onnx_path).content_hash)


@pytest.mark.parametrize("original", [b"network.onnx", b'source\\"', b"source_checksum"])
def test_load_rejects_a_damaged_source(onnx_path, tmp_path, original):
    path = tmp_path / "model.bq"
    bq.import_model(onnx_path).save(path)
    path.write_bytes(path.read_bytes().replace(original, b"X" + original[1:]))
    with pytest.raises(bq.ModelError, match="damaged"):
        bq.load(path)


def test_directory_revision_is_the_hash_of_the_files_that_were_read(tmp_path):
    directory = tmp_path / "bert"
    directory.mkdir()
    write_bert(directory)
    names = sorted(path.name for path in directory.iterdir())
    listing = subprocess.run(["sha256sum", *names], cwd=directory, capture_output=True, check=True).stdout
    (directory / "unused.bin").write_bytes(b"1")
    assert bq.import_model(directory).source == ("bert", f"sha256:{hashlib.sha256(listing).hexdigest()}")


def test_import_from_s3_equals_import_from_disk(onnx_path, s3_directory, tmp_path):
    onnx.save(
        onnx.load(onnx_path), onnx_path, save_as_external_data=True, location="weights", size_threshold=0
    )
    (tmp_path / "bert").mkdir()
    write_bert(tmp_path / "bert")
    s3.upload_directory(tmp_path, s3_directory)
    for name in "private-directory/network.onnx", "bert/":
        expected = bq.import_model(tmp_path / name)
        for uri in f"{s3_directory}/{name}", (tmp_path / name).as_uri():
            actual = bq.import_model(uri)
            assert (actual.content_hash, actual.source) == (expected.content_hash, expected.source)
    with pytest.raises(bq.ModelError, match="no file or directory"):
        bq.import_model(f"{s3_directory}/missing.onnx")
