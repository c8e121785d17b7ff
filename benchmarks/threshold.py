"""Benchmarks the Threshold layer against np.where, from 10^3 elements up."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

import bigquant_spark as bq
from benchmarks.report import print_table
from benchmarks.timing import Timer

# Small arrays are run many times in a round, so that the clock's own cost does not count.
_ELEMENTS_PER_ROUND = 10**6


def measure_threshold(size: int, dtype: str, timer: Timer) -> list[str]:
    """A row of the table."""
    x = np.random.default_rng(0).random(size, np.dtype(dtype))
    gradient = x[::-1].copy()
    layer = bq.nn.Threshold(0.5)
    calls = range(max(1, _ELEMENTS_PER_ROUND // size))

    def make_repeated_job(call: Callable[[], object]) -> Callable[[], None]:
        def run_calls() -> None:
            for _ in calls:
                call()
            layer.clear_state()  # the result is freed, like np.where's, within the round

        return run_calls

    jobs = {
        "forward": lambda: layer.forward(x),
        "np.where, forward": lambda: np.where(x > 0.5, x, 0),
        "backward": lambda: layer.backward(x, gradient),
        "np.where, backward": lambda: np.where(x <= 0.5, 0, gradient),
    }
    times = timer.time_interleaved({name: make_repeated_job(job) for name, job in jobs.items()})
    seconds_per_call = {name: statistics.median(rounds) / len(calls) for name, rounds in times.items()}
    cells = (
        (
            f"{seconds_per_call[direction] * 1e6:,.1f}",
            f"{seconds_per_call[f'np.where, {direction}'] / seconds_per_call[direction]:.1f}",
        )
        for direction in ("forward", "backward")
    )
    return [dtype, f"{size:,}", *(cell for pair in cells for cell in pair)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threshold", description=__doc__)
    add = parser.add_argument
    add("--powers", type=int, nargs="+", default=range(3, 9), help="of ten; default: 3 to 8")
    add("--dtypes", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    add("--threads", type=int, default=1, help="the size of Engine.model")
    add("--seconds", type=float, default=0.1, help="the minimum time for each variant")
    add("--cpu-time", action="store_true", help="time by the process's CPU time, on a busy machine")
    arguments = parser.parse_args(argv)
    bq.Engine.model.pool_size = arguments.threads
    timer = Timer(arguments.seconds, time.process_time if arguments.cpu_time else time.perf_counter)
    rows = [
        measure_threshold(10**power, dtype, timer) for dtype in arguments.dtypes for power in arguments.powers
    ]
    header = ["dtype", "elements", "forward, µs", "x np.where", "backward, µs", "x np.where"]
    print_table(f"Threshold, threads: {arguments.threads}", header, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
