"""Measurements that need a process of their own. Heavy imports are deferred, so that they are measured."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Metrics = dict[str, float]


def measure_in_subprocess(measure: Callable[..., Metrics], *arguments: Any) -> Metrics:
    """Runs a function of this module in a new interpreter. Adds the peak of its resident `megabytes`."""
    with tempfile.TemporaryDirectory() as directory:
        message_path = Path(directory, "letter")
        message_path.write_bytes(pickle.dumps((measure.__name__, arguments)))
        subprocess.run(
            [sys.executable, "-m", __name__, message_path], cwd=Path(__file__).parents[1], check=True
        )
        reply = pickle.loads(message_path.read_bytes())
    if isinstance(reply, Exception):
        raise reply
    return reply


def measure_bigquant_startup(path: Path, pickled_rows: bytes, clock: Callable[[], float]) -> Metrics:
    started = clock()
    from bigquant_spark import load

    return _measure_startup(
        started, lambda: functools.partial(load(path).predict, threads=1), pickled_rows, clock
    )


def measure_baseline_startup(
    package: str, pickled_runner: bytes, pickled_rows: bytes, clock: Callable[[], float]
) -> Metrics:
    started = clock()
    importlib.import_module("numpy")
    importlib.import_module(package)
    return _measure_startup(started, lambda: pickle.loads(pickled_runner), pickled_rows, clock)


def _measure_startup(
    started: float, load: Callable[[], Any], pickled_rows: bytes, clock: Callable[[], float]
) -> Metrics:
    imported = clock()
    first_row, other_rows = pickle.loads(pickled_rows)
    resumed = clock()
    predict = load()
    predict(first_row)
    first_row_finished = clock()
    predict(other_rows)
    return {"import": imported - started, "first row": imported - started + first_row_finished - resumed}


def measure_bigquant_quantization(
    source: Any, options: dict[str, Any], calibration: Any, path: Path
) -> Metrics:
    import bigquant_spark as bq

    bq.Engine.model.pool_size = 1
    started = time.process_time()
    float_model = bq.import_model(source, **options)
    imported = time.process_time()
    bq.quantize(float_model, calibration).save(path)
    return {"import_model": imported - started, "seconds": time.process_time() - started}


def measure_baseline_quantization(baseline: Any, source: Any, directory: Path) -> Metrics:
    # On one core, or the idle threads of the baselines' calibration would spin, and count.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    started = time.process_time()
    baseline.convert(source, directory)
    return {"seconds": time.process_time() - started}


def _read_peak_megabytes() -> float:
    """Not `getrusage`, whose peak includes the parent's memory from before the `exec`."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _handle_request(message_path: Path) -> None:
    name, arguments = pickle.loads(message_path.read_bytes())
    try:
        reply = globals()[name](*arguments) | {"megabytes": _read_peak_megabytes()}
    except Exception as error:
        reply = error
    message_path.write_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    _handle_request(Path(sys.argv[1]))
