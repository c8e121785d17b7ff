"""Times how `run_job` plans many Parquet files, and an incremental run that finds no new one."""

import argparse
import contextlib
import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import bigquant_spark as bq
from benchmarks.report import print_table
from benchmarks.workloads import parse_positive_integer
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.job.checkpoint import compute_listing_digest
from bigquant_spark.spark.job.manifest import Manifest
from bigquant_spark.spark.job.overlap import check_overlap
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.session import start_session

_FILES_PER_DIRECTORY = 100


def _write_files(directory: Path, file_count: int) -> None:
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": [0], "features": [[0.0] * 4]}), stream)
    content = stream.getvalue().to_pybytes()
    for index in range(file_count):
        path = directory / f"day={index // _FILES_PER_DIRECTORY}" / f"part-{index}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@contextlib.contextmanager
def _append_seconds(row: list[str]) -> Iterator[None]:
    """The elapsed time, and the CPU time of this process, the JVM and the workers."""

    def get_cpu_seconds() -> float:
        processes = psutil.Process(), *psutil.Process().children(recursive=True)
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    yield
    row.append(f"{time.perf_counter() - start_time:.1f} ({get_cpu_seconds() - start_cpu_seconds:.1f})")


def _get_peak_megabytes() -> str:
    """Of the Python driver and of the JVM, which in local mode is also the executor. Linux only."""
    (jvm,) = psutil.Process().children()
    jvm_kilobytes = int(Path(f"/proc/{jvm.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} + {jvm_kilobytes // 1024}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job_planning", description=__doc__)
    parser.add_argument("file_counts", nargs="*", type=parse_positive_integer, default=[10_000, 100_000])
    file_counts = parser.parse_args(argv).file_counts
    spark = start_session("job planning", "local[2]")
    model = bq.quantize(bq.nn.Sequential(bq.nn.Linear(4, 2)), input_shape=(4,))
    rows = []
    for file_count in 2000, *file_counts:  # the first warms up the JVM
        with tempfile.TemporaryDirectory() as directory:
            source_path, output = Path(directory, "input"), Path(directory, "output")
            _write_files(source_path, file_count)
            rows.append(row := [f"{file_count:,}"])
            with _append_seconds(row):
                source = InputSource.from_name(spark, str(source_path), model)
                plan = source.plan_scoring(ScoringRequest(model, "features"))
                check_overlap(f"file:{output}", None, [file.path for file in plan.input_files])
                compute_listing_digest(source.listing)
                plan.plan_tasks().create_tasks([])
            row.append(_get_peak_megabytes())
            options = {
                "column": ["features"],
                "output_column": "prediction",
                "format": "parquet",
                "encoding": "utf-8",
            }
            manifest = Manifest("0", model.content_hash, source.name, options, plan.input_files, [])
            output.mkdir()
            (output / "_manifest.json").write_text(manifest.to_json())
            del source, plan, manifest
            with _append_seconds(row):
                InputSource.from_name(spark, str(source_path), model)
            with _append_seconds(row):
                bq.run_job(spark, model, source_path, output, columns="features", incremental=True)
    header = ["Files", "Planning, s (CPU)", "Peak MB, Python + JVM", "Listing", "Run with nothing new"]
    print_table("Planning a job", header, rows[1:])
    return 0


if __name__ == "__main__":
    sys.exit(main())
