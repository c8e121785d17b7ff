"""Converts, validates, tunes and ranks the baselines for a workload. Every result is cached on disk."""

import dataclasses
import functools
import importlib.metadata
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import subprocess_measurement
from benchmarks.baseline_preprocessing import (
    BaselinePreprocessor,
    ImagePreprocessor,
    TensorPreprocessor,
    TextPreprocessor,
)
from benchmarks.baselines import BASELINES, MAY_SATURATE, ORT_FLOAT, Baseline, Runner, SourceModel
from benchmarks.cache import compute_digest, compute_file_digest, get_or_compute_array, get_or_create_path
from benchmarks.data import Rows, count_rows
from benchmarks.machine import get_cpu_name, is_restricted_to_avx2
from benchmarks.metrics import Accuracy, measure_accuracy
from benchmarks.models import Model
from benchmarks.timing import Timer
from benchmarks.workloads import Workload

# The second-fastest baseline is also timed if its time is within this ratio of the fastest's.
_MAX_RUNNER_UP_RATIO = 1.1
_MAX_ERROR_WITHOUT_SATURATION = 0.1


def _get_cache_key(model: Model, baseline: Baseline) -> str:
    version = importlib.metadata.version(baseline.package)
    return f"{model.name}/{baseline.name}-{version}-{compute_file_digest(model.get_onnx_path())}"


def _build_source_model(model: Model) -> SourceModel:
    is_batched = isinstance(model.preprocessor, TensorPreprocessor) and not model.has_fixed_batch_size
    batch_size = 128 if is_batched else 1
    calibration = [
        batch for _, batch in model.preprocessor.iterate_batches(model.load_calibration_rows(), batch_size)
    ]
    return SourceModel(model.get_onnx_path(), model.family, model.preprocessor, calibration)


def get_converted_path(model: Model, baseline: Baseline) -> Path:
    return get_or_create_path(
        _get_cache_key(model, baseline),
        lambda directory: baseline.convert(_build_source_model(model), directory),
    )


def get_conversion_cost(model: Model, baseline: Baseline) -> subprocess_measurement.Metrics:
    """The CPU time and peak memory of converting the model in a new process."""

    def write_cost(path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            metrics = subprocess_measurement.measure_in_subprocess(
                subprocess_measurement.measure_baseline_quantization,
                baseline,
                _build_source_model(model),
                Path(directory, "model"),
            )
        path.write_text(json.dumps(metrics))

    return json.loads(
        get_or_create_path(
            f"{_get_cache_key(model, baseline)}-cost-{compute_digest(get_cpu_name())}.json", write_cost
        ).read_text()
    )


def get_outputs(model: Model, baseline: Baseline, rows: Rows) -> np.ndarray:
    """Cached for each CPU, since the baselines' arithmetic depends on it."""

    def compute_outputs() -> np.ndarray:
        preprocessor = model.preprocessor
        directory = get_converted_path(model, baseline)
        batch_size = 256 if isinstance(preprocessor, TensorPreprocessor) else 4
        if model.has_fixed_batch_size:
            batch_size = 1
        if isinstance(preprocessor, ImagePreprocessor):
            runner = Runner(baseline, directory, TensorPreprocessor(), batch_size)
            return runner(_preprocess_images(preprocessor, tuple(rows)))
        return Runner(baseline, directory, preprocessor, batch_size)(rows)

    return get_or_compute_array(
        f"{_get_cache_key(model, baseline)}-outputs-{compute_digest(rows, model.preprocessor, get_cpu_name())}",
        compute_outputs,
    )


@functools.lru_cache(maxsize=1)
def _preprocess_images(preprocessor: ImagePreprocessor, images: tuple[bytes, ...]) -> np.ndarray:
    return preprocessor.normalize_pixels(preprocessor.decode_images(images))


@functools.cache
def get_accuracy(model: Model, baseline: Baseline) -> Accuracy:
    dataset = model.load_validation_set()
    return measure_accuracy(
        get_outputs(model, baseline, dataset.rows), get_outputs(model, ORT_FLOAT, dataset.rows), dataset
    )


def list_baselines(model: Model) -> list[Baseline]:
    """The model's baselines. One that loses accuracy and may have saturated is also listed with 7-bit weights."""
    baselines = []
    for baseline in BASELINES[model.family]:
        if baseline.name in model.unsupported_baselines:
            continue
        baselines.append(baseline)
        if baseline not in MAY_SATURATE:
            continue
        accuracy = get_accuracy(model, baseline)
        if not accuracy.is_acceptable or accuracy.relative_error > _MAX_ERROR_WITHOUT_SATURATION:
            baselines.append(dataclasses.replace(baseline, seven_bit=True))
    return baselines


def is_eligible(model: Model, baseline: Baseline) -> bool:
    """Whether it may count as the best baseline. ONNX Runtime cannot be restricted to AVX2."""
    return get_accuracy(model, baseline).is_acceptable and not (
        is_restricted_to_avx2() and baseline.engine == "ort"
    )


@functools.lru_cache(maxsize=1)
def get_timed_input(workload: Workload, row_count: int | None) -> tuple[BaselinePreprocessor, Rows]:
    preprocessor = workload.model.preprocessor
    rows = workload.get_rows(row_count)
    if workload.is_predecoded and isinstance(preprocessor, ImagePreprocessor):
        return TensorPreprocessor(), preprocessor.normalize_pixels(preprocessor.decode_images(rows))
    return preprocessor, rows


def _get_tuning_row_count(workload: Workload, row_count: int | None) -> int | None:
    """None selects the workload's default rows, whose best batch size also suits more rows.

    A few texts are tuned separately, because they need more padding than many.
    """
    limit = (
        100
        if isinstance(workload.model.preprocessor, TextPreprocessor)
        else count_rows(workload.load_rows()) - 1
    )
    return row_count if row_count and row_count <= limit else None


def tune_batch_size(workload: Workload, baseline: Baseline, row_count: int | None) -> Runner:
    """The baseline at its fastest batch size for an input of `row_count` rows."""
    row_count = _get_tuning_row_count(workload, row_count)
    preprocessor = TensorPreprocessor() if workload.is_predecoded else workload.model.preprocessor
    make_runner = functools.partial(
        Runner, baseline, get_converted_path(workload.model, baseline), preprocessor
    )
    if row_count and (row_count == 1 or not isinstance(preprocessor, TextPreprocessor)):
        return make_runner(row_count)

    def search_batch_sizes() -> np.ndarray:
        rows = get_timed_input(workload, row_count)[1]
        jobs = {batch: functools.partial(make_runner(batch), rows) for batch in workload.batch_sizes}
        times = Timer(0.1, time.process_time, min_rounds=2).time_interleaved(jobs)
        return np.array(min(times, key=lambda batch: min(times[batch])))

    if len(workload.batch_sizes) == 1:
        return make_runner(workload.batch_sizes[0])
    search_key = compute_digest(workload.get_rows(row_count), workload.batch_sizes, get_cpu_name())
    return make_runner(
        int(
            get_or_compute_array(
                f"{_get_cache_key(workload.model, baseline)}-batch-{search_key}", search_batch_sizes
            )
        )
    )


@functools.cache
def _time_baselines(workload: Workload, row_count: int | None) -> dict[Baseline, float]:
    """The eligible baselines' times on one thread, fastest first. Of an 8-bit and a 7-bit variant, one runs."""
    model = workload.model
    eligible = [baseline for baseline in list_baselines(model) if is_eligible(model, baseline)]
    baselines = list({(baseline.engine, baseline.mode): baseline for baseline in reversed(eligible)}.values())
    if row_count and row_count > count_rows(workload.load_rows()):
        baselines = select_fastest_baselines(workload, None)

    def measure_min_times() -> np.ndarray:
        rows = get_timed_input(workload, row_count)[1]
        jobs = {
            baseline: functools.partial(tune_batch_size(workload, baseline, row_count), rows)
            for baseline in baselines
        }
        return np.array(
            [min(times) for times in Timer(0.2, time.process_time).time_interleaved(jobs).values()]
        )

    key = compute_digest(
        [_get_cache_key(model, baseline) for baseline in baselines],
        workload.get_rows(row_count),
        workload.is_predecoded,
        model.preprocessor,
    )
    times = get_or_compute_array(
        f"{model.name}/times-{compute_digest(key, get_cpu_name())}", measure_min_times
    )
    return dict(sorted(zip(baselines, times, strict=True), key=lambda pair: pair[1]))


def rank_baselines(workload: Workload) -> list[Baseline]:
    return list(_time_baselines(workload, None))


def select_fastest_baselines(workload: Workload, row_count: int | None) -> list[Baseline]:
    """The fastest eligible baseline for an input of `row_count` rows, and the second if it was close."""
    times = _time_baselines(workload, _get_tuning_row_count(workload, row_count))
    max_seconds = _MAX_RUNNER_UP_RATIO * min(times.values())
    return [baseline for baseline, seconds in times.items() if seconds <= max_seconds][:2]
