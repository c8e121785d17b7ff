"""Processes that open the same model, as Spark's workers do, but without Spark."""

import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from support.graphs import quantize_weights, quantize_weights_to_int8
from support.spy_model import build_wide_model

import bigquant_spark as bq
from bigquant_spark.runtime import shared_weight_cache
from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache
from bigquant_spark.spark.broadcast.model_handle import ModelHandle
from bigquant_spark.spark.broadcast.serialization import deserialize_model, serialize_model

WORKER_SCRIPT = """
import hashlib, pathlib, sys
import numpy as np
from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache
from bigquant_spark.spark.broadcast.serialization import deserialize_model

directory = pathlib.Path(sys.argv[1])
cache = SharedWeightCache("hash", (directory / "serialized").read_bytes, directory / sys.argv[2])
model = deserialize_model(cache.serialized_model)
model.use_weight_cache(cache)
print(hashlib.sha256(model.predict(np.ones((3, 2048)))).hexdigest(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def private_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def open_through_cache(model, scratch_directory):
    cache = SharedWeightCache("hash", lambda: serialize_model(model), scratch_directory)
    mapped_model = deserialize_model(cache.serialized_model)
    mapped_model.use_weight_cache(cache)
    return mapped_model


def measure_pss_bytes(pid, directory):
    """Returns the process's proportional set size for the files under `directory` that it maps."""
    total = 0
    is_in_directory = False
    with open(f"/proc/{pid}/smaps") as smaps:
        for line in smaps:
            name, value = line.split()[:2]
            if not name.endswith(":"):  # the header of a mapping
                is_in_directory = str(directory) in line
            elif is_in_directory and name == "Pss:":
                total += 1024 * int(value)
    return total


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="reads /proc")
def test_eight_concurrent_workers_share_one_copy(tmp_path):
    model = bq.FloatModel(quantize_weights_to_int8(build_wide_model(2048, 2048, 2048, 2048, 2048).graph))
    model_bytes = (tmp_path / "serialized").write_bytes(serialize_model(model))
    executors = ["0", "1"]
    for executor in executors:
        (tmp_path / executor).mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, tmp_path, executor], **pipes)
        for executor in executors * 4
    ]
    try:
        digests = {worker.stdout.readline().strip() for worker in workers}
        assert digests == {hashlib.sha256(model.predict(np.ones((3, 2048)))).hexdigest()}
        total_bytes = sum(measure_pss_bytes(worker.pid, tmp_path) for worker in workers)
        assert 0.9 * model_bytes < total_bytes < 1.3 * model_bytes
    finally:
        for worker in workers:
            worker.communicate()
    assert len(list(tmp_path.glob("?/bigquant/*"))) == 1
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.glob("?/bigquant/**/*"))


@pytest.mark.parametrize("precision", ["int8", "int16", "float32"])
def test_each_large_layer_is_packed_into_the_cache_once(tmp_path, precision):
    model = build_wide_model(256, 256, 256)
    if precision != "float32":
        model = bq.FloatModel(quantize_weights(model.graph, precision))
    rows = np.ones((2, 256))
    for _ in range(2):  # a miss, then a hit
        mapped_model = open_through_cache(model, tmp_path)
        assert mapped_model.predict(rows).tobytes() == model.predict(rows).tobytes()
        assert mapped_model.content_hash == model.content_hash
        assert len(list(tmp_path.glob("bigquant/*/*"))) == 3  # the serialized model, and two packed layers


def test_another_release_does_not_use_the_entry(tmp_path, monkeypatch):
    SharedWeightCache("hash", lambda: b"old", tmp_path)
    monkeypatch.setattr(shared_weight_cache, "__version__", "999")
    monkeypatch.setattr(
        shared_weight_cache, "_compute_build_id", shared_weight_cache._compute_build_id.__wrapped__
    )
    assert SharedWeightCache("hash", lambda: b"new", tmp_path).serialized_model == b"new"


def test_process_killed_while_writing_leaves_no_readable_file(tmp_path):
    script = """
import os, pathlib, signal, sys
from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache
content = sys.argv[2].encode()
if content == b"partial":
    os.rename = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
sys.stdout.buffer.write(SharedWeightCache("hash", lambda: content, pathlib.Path(sys.argv[1])).serialized_model)
"""
    # Both are subprocesses, since a sanitized kernel binary in this process would select another entry.
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.run([*command, "partial"]).returncode == -signal.SIGKILL
    assert subprocess.check_output([*command, "complete"]) == b"complete"
    assert [path.name for path in tmp_path.glob("bigquant/*/*")] == ["model"]


def test_entries_are_bounded_and_removed_with_their_executor(tmp_path):
    for executor in "first", "second":
        (tmp_path / executor).mkdir()
    model = build_wide_model(256, 256)
    mapped_model = open_through_cache(model, tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    np.testing.assert_array_equal(mapped_model.predict(np.ones((1, 256))), model.predict(np.ones((1, 256))))
    for index in range(20):
        SharedWeightCache(f"hash{index}", lambda: b"bytes", tmp_path / "second")
    assert len(list(tmp_path.glob("second/bigquant/*"))) == len(list(tmp_path.glob("bigquant-*/*"))) == 8


def test_directory_that_other_users_can_access_is_not_used(tmp_path, monkeypatch):
    link_directory = tmp_path / f"bigquant-{os.getuid()}"
    link_directory.mkdir()
    link_directory.chmod(0o777)
    with pytest.raises(PermissionError):
        SharedWeightCache("hash", lambda: b"bytes", tmp_path)
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    model = build_wide_model(256, 255)
    private_model = ModelHandle(model.content_hash, serialize_model(model), can_use_disk=True).get_model()
    np.testing.assert_array_equal(private_model.predict(np.ones((1, 256))), model.predict(np.ones((1, 256))))
    assert not (tmp_path / "bigquant").exists()


def test_forked_child_does_not_keep_the_lock(tmp_path):
    tmp_path.chmod(0o700)
    with shared_weight_cache._lock_directory(tmp_path) as descriptor:
        inherited_descriptor = os.dup(descriptor)  # shares the lock, as a child's does
    new_descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        assert fcntl.flock(new_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
    finally:
        os.close(inherited_descriptor)
        os.close(new_descriptor)
