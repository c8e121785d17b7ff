"""Selects a task's best baseline, and times it beside bigquant_spark."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from benchmarks import baseline_tuning, bigquant_models, spark_benchmark
from benchmarks.baseline_job import Scorer
from benchmarks.baselines import ORT_FLOAT, Baseline
from benchmarks.cache import compute_digest, get_or_create_path
from benchmarks.machine import get_cpu_name
from benchmarks.tasks.baseline_runner import TaskRunner
from benchmarks.tasks.workload import TaskWorkload
from benchmarks.timing import Job, Timer
from bigquant_spark.model import Model, nested_scoring

INTERFACES = ("score", "score_files")


class TunedBaseline(NamedTuple):
    runner: TaskRunner
    agreement: float
    seconds: float


class PreparedTask(NamedTuple):
    task: TaskWorkload
    model: Model
    agreement: float
    baseline: TunedBaseline
    warm_up_input: Path
    timed_input: Path


def prepare_task(task: TaskWorkload, any_build: bool) -> PreparedTask:
    """Quantizes, converts, validates and tunes. Every result is cached on disk, and needs no idle machine."""
    workload = task.workload
    workload.get_rows(task.row_count)  # rejects repeated rows
    model = bigquant_models.load_model(
        bigquant_models.get_quantized_path(workload.model, task.mode, any_build)
    )
    rows = workload.get_rows(None)

    def measure_agreement() -> float:
        expected = bigquant_models.import_float_model(workload.model).predict(rows, threads=1)
        return task.measure_agreement(expected, model.predict(rows, threads=1))

    return PreparedTask(
        task,
        model,
        _get_or_compute_json(task, f"bigquant-{model.content_hash[:12]}", measure_agreement),
        _select_baseline(task),
        spark_benchmark.get_parquet_directory(workload, spark_benchmark.CORE_COUNT),
        spark_benchmark.get_parquet_directory(workload, task.row_count),
    )


def _get_or_compute_json(task: TaskWorkload, name: str, compute: Callable[[], Any]) -> Any:
    workload = task.workload
    key = compute_digest(workload.get_rows(None), workload.batch_sizes, get_cpu_name())
    path = get_or_create_path(
        f"tasks/{workload.name}/{name}-{key}.json", lambda path: path.write_text(json.dumps(compute()))
    )
    return json.loads(path.read_text())


def _create_runner(task: TaskWorkload, baseline: Baseline, batch_size: int) -> TaskRunner:
    directory = baseline_tuning.get_converted_path(task.workload.model, baseline)
    return TaskRunner(baseline, directory, task.run_baseline, batch_size, task.has_fixed_shapes)


def _select_baseline(task: TaskWorkload) -> TunedBaseline:
    rows = task.workload.get_rows(None)
    batch_sizes = task.workload.batch_sizes
    get_expected = functools.cache(lambda: _create_runner(task, ORT_FLOAT, batch_sizes[0]).predict(rows))

    def tune_baseline(baseline: Baseline) -> tuple[float, int, float]:
        runners = {size: _create_runner(task, baseline, size) for size in batch_sizes}
        agreement = task.measure_agreement(get_expected(), runners[batch_sizes[0]].predict(rows))
        jobs = {size: functools.partial(runner.predict, rows) for size, runner in runners.items()}
        times = Timer(0, time.process_time, min_rounds=2).time_interleaved(jobs)
        batch_size = min(times, key=lambda size: min(times[size]))
        return agreement, batch_size, min(times[batch_size])

    tuned = []
    for baseline in task.baselines:
        name = baseline_tuning.get_converted_path(task.workload.model, baseline).name
        agreement, batch_size, seconds = _get_or_compute_json(
            task, name, functools.partial(tune_baseline, baseline)
        )
        tuned.append(TunedBaseline(_create_runner(task, baseline, batch_size), agreement, seconds))
    eligible = [entry for entry in tuned if entry.agreement >= task.min_agreement]
    return min(eligible or tuned, key=lambda entry: entry.seconds)


def measure_postprocessing_fraction(model: Model, rows: list[Any]) -> float:
    """The fraction of `score_arrow`'s time, on one thread, that builds the predictions from the graph's outputs."""
    elapsed = 0.0

    def time_calls(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any) -> Any:
            nonlocal elapsed
            start = time.process_time()
            result = function(*arguments)
            elapsed += time.process_time() - start
            return result

        return call_function

    columns = [pa.array(rows)]
    model.score_arrow(columns, threads=1)
    with contextlib.ExitStack() as stack:
        for owner, name in (type(model.postprocessor), "build_predictions"), (nested_scoring, "nest_results"):
            stack.enter_context(mock.patch.object(owner, name, time_calls(getattr(owner, name))))
        start = time.process_time()
        model.score_arrow(columns, threads=1)
        return elapsed / (time.process_time() - start)


def time_task(prepared: PreparedTask, round_count: int) -> dict[str, float]:
    """The rows per second of each interface, and of the baseline, by name. Each is the median of the rounds."""
    spark = spark_benchmark.reset_session()
    scorers = {name: spark_benchmark.make_bigquant_scorer(spark, prepared.model, name) for name in INTERFACES}
    scorers[prepared.baseline.runner.baseline.name] = _make_baseline_scorer(spark.newSession(), prepared)
    for scorer in scorers.values():
        spark_benchmark.check_all_rows_scored(scorer, prepared.warm_up_input, spark_benchmark.CORE_COUNT)

    def make_jobs(path: Path) -> dict[str, Job]:
        return {
            name: functools.partial(spark_benchmark.run_job, scorer, path) for name, scorer in scorers.items()
        }

    timer = Timer(0, min_rounds=round_count)
    times = timer.time_interleaved(make_jobs(prepared.timed_input), make_jobs(prepared.warm_up_input))
    return {name: prepared.task.row_count / statistics.median(seconds) for name, seconds in times.items()}


def _make_baseline_scorer(spark: SparkSession, prepared: PreparedTask) -> Scorer:
    """An Arrow UDF, since `predict_batch_udf` cannot return lists of structs, and a pandas UDF is slower."""
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", prepared.task.udf_batch_size)
    spark.conf.set("spark.sql.parquet.columnarReaderBatchSize", prepared.task.udf_batch_size)
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")  # as `score` does
    runner = prepared.baseline.runner
    prediction_type = prepared.model.result_type().field("prediction").type

    def predict_rows(rows: pa.Array) -> pa.Array:
        return runner.predict_arrow(rows, prediction_type)

    udf = F.arrow_udf(predict_rows, from_arrow_type(prediction_type))  # type: ignore[call-overload]
    return lambda path: spark.read.parquet(str(path)).select("id", udf("input").alias("prediction"))
