"""The costs before the first row: quantizing, importing and loading, in time and in memory."""

import dataclasses
import pickle
from collections.abc import Mapping

from benchmarks import baseline_tuning, bigquant_models, subprocess_measurement
from benchmarks.baselines import ORT_FLOAT
from benchmarks.cases import Case
from benchmarks.data import slice_rows
from benchmarks.predict_benchmark import Candidates, Options, TimedPhase
from benchmarks.results import BenchmarkResult

_ROWS_FOR_MEMORY = 100


def prepare_startup_benchmark(case: Case, options: Options) -> TimedPhase:
    """Every engine is timed, since the fastest to score is not always the fastest to start."""
    workload = case.workload
    fastest_by_engine = {
        baseline.engine: baseline for baseline in reversed(baseline_tuning.rank_baselines(workload))
    }
    candidates = Candidates(case, options, [*fastest_by_engine.values(), ORT_FLOAT])

    def run_benchmark() -> list[BenchmarkResult]:
        rows = pickle.dumps((workload.get_rows(1), slice_rows(workload.load_rows(), slice(_ROWS_FOR_MEMORY))))
        measurements: dict[str, list[subprocess_measurement.Metrics]] = {
            entry.label: [] for entry in candidates.entries
        }
        for _ in range(options.rounds):
            for entry, path in candidates.bigquant:
                measurements[entry.label].append(
                    subprocess_measurement.measure_in_subprocess(
                        subprocess_measurement.measure_bigquant_startup, path, rows, options.clock
                    )
                )
            for entry, runner in candidates.baselines:
                entry.setting = "batch 1"  # the fastest for one row, and the smallest in memory
                pickled_runner = pickle.dumps(dataclasses.replace(runner, batch_size=1))
                metrics = subprocess_measurement.measure_in_subprocess(
                    subprocess_measurement.measure_baseline_startup,
                    runner.baseline.package,
                    pickled_runner,
                    rows,
                    options.clock,
                )
                measurements[entry.label].append(metrics)
        return [
            _build_result(candidates, measurements, "import", "import the package"),
            _build_result(candidates, measurements, "first row", "import, load and score a row"),
            _build_result(candidates, measurements, "megabytes", "peak memory in scoring"),
        ]

    return run_benchmark


def prepare_quantization_benchmark(case: Case, options: Options) -> TimedPhase:
    """Against the int8 baseline that scores fastest. CPU time needs no idle machine, so it is measured now."""
    model = case.workload.model
    candidates = Candidates(
        case,
        options,
        [baseline for baseline in baseline_tuning.rank_baselines(case.workload) if baseline.is_int8][:1],
    )
    measurements = {
        entry.label: [bigquant_models.read_quantization_cost(path)] for entry, path in candidates.bigquant
    }
    measurements |= {
        entry.label: [baseline_tuning.get_conversion_cost(model, runner.baseline)]
        for entry, runner in candidates.baselines
    }
    for entry, _ in candidates.baselines:
        entry.setting = ""
    return lambda: [
        _build_result(candidates, measurements, "import_model", "import_model"),
        _build_result(candidates, measurements, "seconds", "import_model, quantize and save"),
        _build_result(candidates, measurements, "megabytes", "peak memory in quantizing"),
    ]


def _build_result(
    candidates: Candidates,
    measurements: Mapping[str, list[subprocess_measurement.Metrics]],
    metric_name: str,
    title: str,
) -> BenchmarkResult:
    entries = [
        dataclasses.replace(
            entry,
            interface=entry.interface and title,
            rounds=[round(metrics[metric_name], 4) for metrics in measurements[entry.label]],
        )
        for entry in candidates.entries
        if metric_name in measurements[entry.label][0]
    ]
    unit = "MB" if metric_name == "megabytes" else "s"
    return BenchmarkResult(candidates.case.workload.name, None, entries, unit, candidates.failures)
