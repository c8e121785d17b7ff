"""Prepares and runs a list of cases."""

import compileall
import importlib.metadata
import multiprocessing
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bigquant_spark as bq
from benchmarks import bigquant_models, machine, predict_benchmark, report, spark_benchmark, startup
from benchmarks.cases import CASES
from benchmarks.predict_benchmark import Options, TimedPhase
from benchmarks.results import CaseResult, Results

_SCENARIOS = {
    "predict": predict_benchmark.prepare_predict_benchmark,
    "spark": spark_benchmark.prepare_session_benchmark,
    "submit": spark_benchmark.prepare_submit_benchmark,
    "start": startup.prepare_startup_benchmark,
    "quantize": startup.prepare_quantization_benchmark,
}


def _describe_setup(options: Options) -> dict[str, str]:
    packages = ("onnxruntime", "openvino", "ctranslate2", "pyspark")
    return {
        "CPU": machine.get_cpu_name(),
        "Kernels": bq.kernel_set().name,
        **{package: importlib.metadata.version(package) for package in packages},
        "Clock": "CPU time" if options.cpu_time else "wall",
        "build": bigquant_models.compute_build_digest() + " with earlier models" * options.any_build,
    }


def _prepare_case(name: str, options: Options) -> TimedPhase:
    return _SCENARIOS[CASES[name].scenario](CASES[name], options)


def _prepare_cases(names: Sequence[str], options: Options) -> None:
    for name in names:
        _prepare_case(name, options)


def prepare_cases_in_parallel(names: Sequence[str], options: Options, process_count: int) -> None:
    by_model = defaultdict(list)  # a model's cases share their files, so one process takes them all
    for name in names:
        by_model[CASES[name].workload.model.name].append(name)
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_prepare_cases, by_model.values(), [options] * len(by_model)))


def run_cases(names: Sequence[str], options: Options, file: Path | None, rerun: bool) -> bool:
    """Whether every case ran. One that fails does not stop the others."""
    results = Results.read(file) if file and file.exists() else Results()
    setup = _describe_setup(options)
    compileall.compile_dir(Path(bq.__file__).parent, quiet=1)  # as pip does
    failed_names = []
    for name in names:
        if name in results and results[name].setup == setup and not rerun:
            continue
        started = time.perf_counter()
        try:
            results[name] = CaseResult(setup, _prepare_case(name, options)())
        except Exception:
            traceback.print_exc()
            failed_names.append(name)
            results.pop(name, None)
        else:
            for result in results[name].results:
                report.print_result(f"{name} ({time.perf_counter() - started:.0f} s)", result)
        if file:
            results.write(file)
    report.print_summary(results)
    if failed_names:
        print(f"\nThese cases failed: {' '.join(failed_names)}", file=sys.stderr)
    return not failed_names and not any(result.failures for result in results.list_results())
