"""Times `run_job` in local[2], from Parquet to Parquet, on table rows with a 384-float output."""

import argparse
import dataclasses
import functools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import bigquant_spark as bq
from benchmarks import baseline_tuning, bigquant_models, models, spark_benchmark
from benchmarks.baseline_job import make_baseline_scorer
from benchmarks.baseline_worker_job import score_in_workers
from benchmarks.report import format_number, print_table
from benchmarks.timing import Job, Timer
from benchmarks.workloads import WORKLOADS, parse_positive_integer
from bigquant_spark.spark.io.listing import Listing
from bigquant_spark.spark.io.splits import InputRange
from bigquant_spark.spark.job import checkpoint
from bigquant_spark.spark.job.filesystem import LocalFileSystem
from bigquant_spark.spark.job.writing.split_record import RowCounts, SplitRecord
from bigquant_spark.storage import create_file

_WIDTHS = 256, 1024, 512, 384
_WARM_UP_ROWS = 20_000
_JOB, _AUDITED_JOB = "run_job", "run_job with a 0.1% audit"


def _export_model(path: Path) -> None:
    from benchmarks.exports import (
        export_random_mlp,  # imports PyTorch, which a run from the cache does not need
    )

    export_random_mlp(_WIDTHS, path)


_MODEL = dataclasses.replace(models.MLP, name="mlp-384", export=_export_model)
_WORKLOAD = dataclasses.replace(WORKLOADS["mlp"], name=_MODEL.name, model=_MODEL)


def _time_checkpoint(spark: SparkSession, source: Path, output: Path) -> float:
    """Repeats the work that only a resume needs, for as many splits as the job in `output` had.

    The job cannot run without that work, and it is far below the noise in a job's time.
    """
    files = json.loads((output / "_manifest.json").read_text())["output_files"]
    listing = Listing(spark, [f"file:{source}"])
    record = SplitRecord([InputRange(file, 0, 1) for file in listing.files], [], RowCounts(), {}, "", b"")
    file_system = LocalFileSystem(output)
    start_time = time.perf_counter()
    key = checkpoint.CheckpointKey(bq.__version__, "", {}, checkpoint.compute_listing_digest(listing), 2)
    checkpoint.load_checkpoint(file_system)
    directory = checkpoint.create_checkpoint(file_system, "0", key).records_directory
    for split in {file["split"] for file in files}:
        with create_file(file_system.get_location(f"{directory}/{split}.json")) as stream:
            stream.write(record.to_json())
    checkpoint.delete_checkpoints(file_system)
    return time.perf_counter() - start_time


def _check_and_delete_output(output: Path, row_count: int) -> None:
    """An engine that drops or fails rows must not appear faster."""
    value_count = 0
    for metadata in map(pq.read_metadata, output.glob("part-*.parquet")):
        leaf = next(i for i, column in enumerate(metadata.schema) if column.path.startswith("prediction."))
        value_count += sum(
            metadata.row_group(i).column(leaf).num_values for i in range(metadata.num_row_groups)
        )
    if value_count != row_count * _WIDTHS[-1]:
        raise RuntimeError(
            f"{output} has {value_count:,} values, not {_WIDTHS[-1]} for each of {row_count:,} rows."
        )
    shutil.rmtree(output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job", description=__doc__)
    parser.add_argument("--rows", type=parse_positive_integer, default=1_000_000)
    parser.add_argument(
        "--rounds", type=parse_positive_integer, default=2, help="of all but the slow UDF job"
    )
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    options = parser.parse_args(argv)
    baseline = baseline_tuning.select_fastest_baselines(_WORKLOAD, options.rows)[0]
    runner = baseline_tuning.tune_batch_size(_WORKLOAD, baseline, options.rows)
    model = bq.load(bigquant_models.get_quantized_path(_MODEL, bigquant_models.CALIBRATED))
    float_model = bigquant_models.import_float_model(_MODEL)
    sources = {
        row_count: spark_benchmark.get_parquet_directory(WORKLOADS["mlp"], row_count)
        for row_count in (min(_WARM_UP_ROWS, options.rows), options.rows)
    }
    if options.prepare:
        return 0

    spark = spark_benchmark.reset_session()
    udf_scorer = make_baseline_scorer(spark.newSession(), runner, _WIDTHS[:1])
    run_job = functools.partial(bq.run_job, spark, model, columns="input")
    udf_label = f"{baseline.name} in predict_batch_udf"
    engines: dict[str, Callable[..., object]] = {
        _JOB: run_job,
        _AUDITED_JOB: functools.partial(run_job, audit_model=float_model, audit_fraction=0.001),
        f"{baseline.name}, pyarrow in the workers": functools.partial(score_in_workers, spark, runner),
        udf_label: lambda source, output: udf_scorer(source).write.parquet(str(output)),
    }
    times: dict[str, list[float]] = {label: [] for label in engines}
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        for round_index in range(options.rounds):
            for label in list(engines)[:: -1 if round_index % 2 else 1]:
                if label == udf_label and round_index:
                    continue
                for row_count, source in sources.items():  # the first is the warm-up
                    job: Job = functools.partial(engines[label], source, output)
                    (seconds,) = Timer(0, min_rounds=1).time_interleaved({label: job})[label]
                    if label == _JOB:
                        checkpoint_seconds = _time_checkpoint(spark, source, output)
                    _check_and_delete_output(output, row_count)
                times[label].append(seconds)

    medians = {label: statistics.median(samples) for label, samples in times.items()}
    rows = [
        [
            label,
            ", ".join(f"{sample:.2f}" for sample in times[label]),
            format_number(options.rows / median),
            f"{median / medians[_JOB]:.2f}",
        ]
        for label, median in medians.items()
    ]
    title = f"MLP {'-'.join(map(str, _WIDTHS))}, {options.rows:,} rows from Parquet to Parquet"
    print_table(title, ["Job", "Seconds", "Rows/s", "Time / run_job's"], rows)
    print(
        f"Checkpointing: {1000 * checkpoint_seconds:.1f} ms, {checkpoint_seconds / medians[_JOB]:.3%} of the job"
    )
    print(f"Audit: {medians[_AUDITED_JOB] / medians[_JOB] - 1:.1%} of the job")
    return 0


if __name__ == "__main__":
    sys.exit(main())
