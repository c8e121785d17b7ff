"""Times the tabular models against float32 ONNX Runtime on one thread. It needs no other baseline engine."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Sequence

import bigquant_spark as bq
from benchmarks import baseline_tuning, bigquant_models
from benchmarks.baselines import ORT_FLOAT, Runner
from benchmarks.report import print_table
from benchmarks.timing import Job, Timer
from benchmarks.workloads import WORKLOADS, Workload, select_names

_TABLE_WORKLOADS = [
    name for name, workload in WORKLOADS.items() if workload.model.family in ("dense", "recurrent")
]


def measure_workload(workload: Workload, timer: Timer) -> list[str]:
    """A row of the table. ONNX Runtime counts at its best batch size."""
    model = workload.model
    rows = workload.load_rows()
    float_model = bigquant_models.import_float_model(model)
    calibration = model.load_calibration_rows()
    started = time.process_time()
    calibrated = bq.quantize(float_model, calibration)
    calibration_seconds = time.process_time() - started
    variants = {"calibrated": calibrated, "no data": bq.quantize(float_model), "float32": float_model}
    jobs: dict[str | int, Job] = {
        name: functools.partial(variant.predict, rows, 1) for name, variant in variants.items()
    }
    for size in workload.batch_sizes:
        runner = Runner(
            ORT_FLOAT, baseline_tuning.get_converted_path(model, ORT_FLOAT), model.preprocessor, size
        )
        jobs[size] = functools.partial(runner, rows)
    seconds = {key: statistics.median(times) for key, times in timer.time_after_warm_up(jobs).items()}
    baseline = min(seconds[size] for size in workload.batch_sizes)
    ratios = (
        baseline / seconds["calibrated"],
        baseline / seconds["no data"],
        seconds["float32"] / seconds["no data"],
    )
    return [f"`{workload.name}`", *(f"{ratio:.2f}" for ratio in ratios), f"{calibration_seconds:.1f}"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table_speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all of: {', '.join(_TABLE_WORKLOADS)}")
    names = select_names(parser.parse_args(argv).workloads, _TABLE_WORKLOADS)
    timer = Timer(0, time.process_time, min_rounds=11)
    header = [
        "Workload",
        "Calibrated: x float32 ONNX Runtime",
        "No data (int16): x float32 ONNX Runtime",
        "No data: x bigquant_spark float32",
        "Calibrating, s",
    ]
    print_table(
        "Tabular models on one thread", header, [measure_workload(WORKLOADS[name], timer) for name in names]
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
