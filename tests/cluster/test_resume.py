"""A job on the standalone cluster, whose driver is killed three times."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.cluster import kill_driver, prepare_job, submit_job, wait_for_job, wait_until
from support.spy_model import build_wide_model

import bigquant_spark as bq
from bigquant_spark.spark.job.filesystem import ArrowFileSystem, LocalFileSystem
from bigquant_spark.storage import resolve_location, write_file

pytestmark = pytest.mark.cluster

ROW_COUNT = 152_000  # eight splits
CORE_COUNT = 2


def read_finished_splits(file_system):
    """The row range in each record of the checkpoint."""
    splits = []
    for directory in filter(lambda name: "checkpoint" in name, file_system.list_directory()):
        for name in file_system.list_directory(f"{directory}/records"):
            content = file_system.read_bytes(f"{directory}/records/{name}")
            if content.endswith(b"}"):
                splits += [range(*entry[-2:]) for entry in json.loads(content)["ranges"]]
    return splits


def count_started_splits(log):
    """The tasks of the last stage in a driver's log. A retry has the same index."""
    tasks = set(re.findall(r"Starting task (\d+)\.\d+ in stage (\d+)", log))
    task_counts = Counter(int(stage) for _, stage in tasks)
    return task_counts[max(task_counts)]


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_job_resumes_after_each_kill_of_its_driver(cluster, tmp_path, request, storage):
    _, expected = prepare_job(tmp_path, bq.quantize(build_wide_model(16, 4096, 4096, 4)), ROW_COUNT)
    if storage == "s3":
        root, server = request.getfixturevalue("s3_directory"), request.getfixturevalue("s3_server")
        write_file(f"{root}/in.parquet", (tmp_path / "in.parquet").read_bytes())
        file_system = ArrowFileSystem(f"{root}/out")
    else:
        root, server, file_system = tmp_path, None, LocalFileSystem(tmp_path / "out")
    flags = [*cluster.get_submit_flags(), "--conf", "spark.log.level=INFO"]
    options = "--model", "model.bq", "--input", f"{root}/in.parquet", "--output", f"{root}/out"

    def wait_for_rows(job, row_count):
        wait_until(
            lambda: job.poll() is not None or sum(map(len, read_finished_splits(file_system))) >= row_count,
            f"{row_count} rows",
        )
        assert job.poll() is None, (tmp_path / "job.log").read_text()[-5000:]

    finished = []
    for fraction in 0.25, 0.5, 0.75:
        job = submit_job(tmp_path, flags, "score.py", *options)
        try:
            if server and fraction == 0.5:
                wait_for_rows(job, sum(map(len, finished)) + 1)
                server.stop()
                server.start()
            wait_for_rows(job, fraction * ROW_COUNT)
        finally:
            kill_driver(job)
        earlier, finished = finished, read_finished_splits(file_system)
        assert set(earlier) <= set(finished)
        rows = [row for split in finished for row in split]
        assert len(rows) == len(set(rows)), "a finished split was scored again"
        started_count = count_started_splits((tmp_path / "job.log").read_text())
        assert started_count - (len(finished) - len(earlier)) <= CORE_COUNT

    wait_for_job(submit_job(tmp_path, flags, "score.py", *options), tmp_path)
    summary = json.loads(file_system.read_bytes("_summary.json"))
    assert (summary["rows"], summary["restart_reason"]) == (ROW_COUNT, None)
    assert summary["resumed_rows"] >= sum(map(len, finished)) >= 0.75 * ROW_COUNT
    arrow_file_system, path = resolve_location(f"{root}/out")
    table = pq.read_table(path, filesystem=arrow_file_system)
    assert table["id"].to_pylist() == list(range(ROW_COUNT))
    assert np.stack(table["prediction"].to_numpy()).tobytes() == expected.tobytes()
    data_files = [
        file["path"] for file in json.loads(file_system.read_bytes("_manifest.json"))["output_files"]
    ]
    # S3 has only objects. After its restart, SeaweedFS may also list the empty directories of deleted ones.
    names = server.list_keys(f"{root}/out") if server else file_system.list_directory()
    assert set(names) == {"_SUCCESS", "_manifest.json", "_summary.json", *data_files}
