"""The benchmarks in local[2]: Parquet in, predictions out, in a warm session or from a cold `spark-submit`."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import bigquant_spark as bq
from benchmarks import baseline_tuning, bigquant_models
from benchmarks.baseline_job import Scorer, make_baseline_scorer
from benchmarks.baselines import ORT_FLOAT
from benchmarks.cache import compute_digest, get_or_create_path
from benchmarks.cases import Case
from benchmarks.data import Rows, cycle_rows
from benchmarks.predict_benchmark import Candidates, Options, TimedPhase
from benchmarks.results import BenchmarkResult
from benchmarks.timing import Job, Timer
from benchmarks.workloads import Workload

CORE_COUNT = 2
_PROJECT_ROOT = Path(__file__).parents[1]
_CONF = _PROJECT_ROOT / "conf/local.conf"
_ROW_GROUP_SIZE = 25_000
_MAX_SMALL_JOB_ROWS = 100
_WARM_UP_JOBS = 100
# Multiples of the `predict` benchmark's duration. A small job needs more, as its time varies by a sixth.
_DURATION_FACTOR = 3
_SMALL_JOB_DURATION_FACTOR = 10


def _set_environment() -> None:
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(_PROJECT_ROOT)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


@functools.cache
def _start_session() -> tuple[SparkSession, set[str]]:
    """Returns a session with conf/local.conf, shared by all engines, and the names of its initial settings."""
    _set_environment()
    lines = (line.strip() for line in _CONF.read_text().splitlines())
    settings: dict[str, Any] = dict(line.split(None, 1) for line in lines if line and line[0] != "#")
    settings |= {
        "spark.master": f"local[{CORE_COUNT}]",
        "spark.sql.files.maxPartitionBytes": "1024g",  # one task for each core, so that neither idles
        "spark.ui.showConsoleProgress": False,
    }
    warnings.filterwarnings("ignore", ".*not yet fully support pandas", FutureWarning)
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    atexit.register(spark.stop)
    _warm_up_jvm(spark)
    return spark, set(spark.conf.getAll)


def _warm_up_jvm(spark: SparkSession) -> None:
    """Jobs with no model, so that the first case does not share its cores with the JVM's compiler."""
    echo = F.pandas_udf(lambda values: values, "long")  # type: ignore[call-overload]
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(pa.table({"id": [0]}), file := Path(directory, "row.parquet"))
        for _ in range(_WARM_UP_JOBS):
            run_job(lambda path: spark.read.parquet(str(path)).withColumn("prediction", echo("id")), file)


def reset_session() -> SparkSession:
    """Without the batch sizes that scoring set for an earlier model."""
    spark, initial_settings = _start_session()
    for name in set(spark.conf.getAll) - initial_settings:
        spark.conf.unset(name)
    return spark


def get_parquet_directory(workload: Workload, row_count: int) -> Path:
    """A directory with a file for each core."""
    workload.get_rows(min(row_count, _ROW_GROUP_SIZE))  # rejects repeated texts and images
    pool = workload.get_pool()

    def write_files(directory: Path) -> None:
        directory.mkdir()
        for core, ids in enumerate(np.array_split(np.arange(row_count), min(row_count, CORE_COUNT))):
            schema = _build_table(pool, ids[:1]).schema
            with pq.ParquetWriter(directory / f"part-{core}.parquet", schema, use_dictionary=False) as writer:
                for start in range(0, len(ids), _ROW_GROUP_SIZE):
                    writer.write_table(_build_table(pool, ids[start : start + _ROW_GROUP_SIZE]))

    return get_or_create_path(
        f"parquet/{workload.model.name}-{row_count}-{compute_digest(pool)}", write_files
    )


def _build_table(pool: Rows, ids: np.ndarray) -> pa.Table:
    rows = cycle_rows(pool, ids)
    if isinstance(rows, np.ndarray):
        rows = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows[0].size).cast(pa.list_(pa.float32()))
    return pa.table({"id": ids, "input": rows})


def _get_row_shape(workload: Workload) -> tuple[int, ...]:
    return getattr(workload.get_rows(1), "shape", ())[1:]


def make_bigquant_scorer(spark: SparkSession, model: Any, interface: str) -> Scorer:
    if interface == "score_files":
        return lambda path: bq.score_files(spark, model, path, "input", keep=["id"])
    if interface == "predict_udf":
        udf = bq.predict_udf(model)
        return lambda path: spark.read.parquet(str(path)).withColumn("prediction", udf("input").prediction)
    if interface == "ML stage":
        stage = bq.BigQuantModel(model, inputCol="input")
        return lambda path: stage.transform(spark.read.parquet(str(path)))
    return lambda path: bq.score(spark.read.parquet(str(path)), model, "input")


def run_job(scorer: Scorer, path: Path) -> None:
    scorer(path).select("id", "prediction").write.format("noop").mode("overwrite").save()


def check_all_rows_scored(scorer: Scorer, path: Path, row_count: int) -> None:
    """An engine that fails rows must not appear faster."""
    if scorer(path).select(F.count("prediction")).collect()[0][0] != row_count:
        raise RuntimeError(f"Some rows of {path} were not scored.")


def prepare_session_benchmark(case: Case, options: Options) -> TimedPhase:
    assert case.row_count
    workload, row_count = case.workload, case.row_count
    is_small_job = row_count <= _MAX_SMALL_JOB_ROWS
    baselines = baseline_tuning.select_fastest_baselines(workload, row_count)
    if is_small_job:  # Spark's overhead hides the difference between two close baselines
        baselines = baselines[:1]
    candidates = Candidates(case, options, [*baselines, ORT_FLOAT])
    # An odd count per core, so that the baselines also compile for a partial batch.
    warm_up_row_count = CORE_COUNT * (row_count // 50 | 1)
    warm_up_input = get_parquet_directory(workload, warm_up_row_count)
    timed_input = get_parquet_directory(workload, row_count)

    def run_benchmark() -> list[BenchmarkResult]:
        spark = reset_session()
        shape = _get_row_shape(workload)
        scorers = {
            entry.label: make_bigquant_scorer(spark, bigquant_models.load_model(path), entry.interface)
            for entry, path in candidates.bigquant
        }
        scorers |= {
            entry.label: make_baseline_scorer(spark.newSession(), runner, shape)
            for entry, runner in candidates.baselines
        }
        for scorer in scorers.values():
            check_all_rows_scored(scorer, warm_up_input, warm_up_row_count)

        def make_jobs(path: Path) -> dict[str, Job]:
            return {label: functools.partial(run_job, scorer, path) for label, scorer in scorers.items()}

        # Between the rounds of a long benchmark, Spark may discard an idle worker and its model.
        warm_ups = None if is_small_job else make_jobs(warm_up_input)
        duration_factor = _SMALL_JOB_DURATION_FACTOR if is_small_job else _DURATION_FACTOR
        timer = Timer(duration_factor * options.seconds, min_rounds=options.rounds)
        return candidates.build_results(row_count, timer.time_interleaved(make_jobs(timed_input), warm_ups))

    return run_benchmark


def prepare_submit_benchmark(case: Case, options: Options) -> TimedPhase:
    """One round: nearly all of it is the start of Spark, which takes long and varies little."""
    assert case.row_count
    workload, row_count = case.workload, case.row_count
    candidates = Candidates(
        case, options, [baseline_tuning.select_fastest_baselines(workload, row_count)[0], ORT_FLOAT]
    )
    source = get_parquet_directory(workload, row_count)

    def run_benchmark() -> list[BenchmarkResult]:
        _set_environment()
        with tempfile.TemporaryDirectory() as directory:
            outputs = {entry.label: Path(directory, f"out-{n}") for n, entry in enumerate(candidates.entries)}
            jobs: dict[str, Job] = {}
            for entry, path in candidates.bigquant:
                flags = "--model", path, "--input", source, "--column", "input", "--keep", "id", "--output"
                jobs[entry.label] = functools.partial(
                    _submit_job, "jobs/score.py", *flags, outputs[entry.label]
                )
            for entry, runner in candidates.baselines:
                (runner_path := Path(directory, entry.name)).write_bytes(
                    pickle.dumps((runner, _get_row_shape(workload)))
                )
                arguments = runner_path, source, outputs[entry.label]
                jobs[entry.label] = functools.partial(_submit_job, "benchmarks/baseline_job.py", *arguments)
            times = Timer(0, min_rounds=1).time_interleaved(jobs)
            for label, output in outputs.items():
                if len(pq.read_table(output)["prediction"].drop_null()) != row_count:
                    raise RuntimeError(f"{label} did not score every row of {source}.")
        return candidates.build_results(row_count, times)

    return run_benchmark


def _submit_job(job: str, *arguments: str | Path) -> None:
    spark_submit = Path(_find_spark_home(), "bin/spark-submit")
    command = (
        spark_submit,
        "--properties-file",
        _CONF,
        "--master",
        f"local[{CORE_COUNT}]",
        _PROJECT_ROOT / job,
    )
    process = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{job} failed:\n{process.stdout}{process.stderr}")
