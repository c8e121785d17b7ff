"""The benchmark of `predict`, and the candidate engines that every benchmark starts from."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import bigquant_spark as bq
from benchmarks import baseline_tuning, bigquant_models
from benchmarks.baseline_preprocessing import ImagePreprocessor
from benchmarks.baselines import ORT_FLOAT, Baseline, Runner
from benchmarks.cases import Case
from benchmarks.data import count_rows
from benchmarks.results import TWO_THREADS, BenchmarkResult, Entry
from benchmarks.timing import Job, Timer

# A scenario's function prepares a case, and returns the phase that needs an idle machine.
TimedPhase = Callable[[], list[BenchmarkResult]]


@dataclass(frozen=True)
class Options:
    seconds: float = 0.4
    rounds: int = 3
    cpu_time: bool = False
    any_build: bool = False
    all_baselines: bool = False

    @property
    def clock(self) -> Callable[[], float]:
        return time.process_time if self.cpu_time else time.perf_counter


class Candidates:
    """A case's entries: bigquant_spark's with their model files, and the baselines with their runners."""

    def __init__(self, case: Case, options: Options, baselines: Sequence[Baseline]) -> None:
        self.case = case
        self.bigquant: list[tuple[Entry, Path]] = []
        self.failures: dict[str, str] = {}
        model = case.workload.model
        for mode, interface in case.variants:
            if interface == TWO_THREADS and options.cpu_time:  # CPU time is summed over threads
                continue
            try:
                path = bigquant_models.get_quantized_path(model, mode, options.any_build)
                accuracy = bigquant_models.get_accuracy(model, path)
            except bq.BigQuantError as error:
                self.failures[mode] = str(error)
            else:
                self.bigquant.append(
                    (Entry(mode, interface, "", accuracy.relative_error, accuracy.is_acceptable), path)
                )
        baselines = baseline_tuning.list_baselines(model) if options.all_baselines else baselines
        self.baselines = [self._prepare_baseline(baseline) for baseline in dict.fromkeys(baselines)]

    def _prepare_baseline(self, baseline: Baseline) -> tuple[Entry, Runner]:
        workload = self.case.workload
        runner = baseline_tuning.tune_batch_size(workload, baseline, self.case.row_count)
        accuracy = baseline_tuning.get_accuracy(workload.model, baseline)
        entry = Entry(
            baseline.name,
            setting=f"batch {runner.batch_size}",
            error=accuracy.relative_error,
            accurate=accuracy.is_acceptable,
            eligible=baseline_tuning.is_eligible(workload.model, baseline),
        )
        return entry, runner

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry, _ in (*self.bigquant, *self.baselines)]

    def build_results(self, row_count: int, times: dict[str, list[float]]) -> list[BenchmarkResult]:
        for entry in self.entries:
            entry.rounds = [float(f"{seconds:.4g}") for seconds in times[entry.label]]
        return [BenchmarkResult(self.case.workload.name, row_count, self.entries, failures=self.failures)]


def prepare_predict_benchmark(case: Case, options: Options) -> TimedPhase:
    # Float32 ONNX Runtime is the reference at the default size. Elsewhere it runs only if it is among the fastest.
    baselines = baseline_tuning.select_fastest_baselines(case.workload, case.row_count)
    if case.row_count is None:
        baselines.append(ORT_FLOAT)
    candidates = Candidates(case, options, baselines)

    def run_benchmark() -> list[BenchmarkResult]:
        workload = case.workload
        preprocessor = case.workload.model.preprocessor
        rows = workload.get_rows(case.row_count)
        if workload.is_predecoded and isinstance(preprocessor, ImagePreprocessor):
            rows = preprocessor.decode_images(rows)
        jobs: dict[str, Job] = {}
        two_thread_jobs: dict[str, Job] = {}
        for entry, path in candidates.bigquant:
            predict = functools.partial(bigquant_models.load_model(path).predict, rows)
            if entry.interface == TWO_THREADS:
                two_thread_jobs[entry.label] = functools.partial(predict, threads=2)
            else:
                jobs[entry.label] = functools.partial(predict, threads=1)
        for entry, runner in candidates.baselines:
            jobs[entry.label] = functools.partial(
                runner, baseline_tuning.get_timed_input(workload, case.row_count)[1]
            )
        timer = Timer(options.seconds, options.clock, options.rounds)
        times = timer.time_after_warm_up(jobs)
        # Timed separately and for longer: on a virtual machine, a core that has idled is slow for half a second.
        times |= replace(timer, seconds=5 * options.seconds).time_after_warm_up(two_thread_jobs)
        return candidates.build_results(count_rows(rows), times)

    return run_benchmark
