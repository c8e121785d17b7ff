"""Times entire tasks in local[2] against the best int8 baseline. See docs/benchmarks.md."""

import argparse
import dataclasses
import importlib
from collections.abc import Sequence

from benchmarks.tasks import harness
from benchmarks.workloads import parse_positive_integer, select_names

TASK_NAMES = ("chunked_embedding", "entities", "detection")

_TABLE_HEADER = (
    "| Task | Rows/s: `score` / `score_files` | x best baseline | Best baseline, rows/s "
    "| Agreement with float: bigquant_spark / baseline | Post-processing |\n|---|---|---|---|---|---|"
)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    add = parser.add_argument
    add("command", choices=("prepare", "run"), help="prepare needs no idle machine, and starts no Spark")
    add("tasks", nargs="*", help=f"names or patterns; the default is all of {', '.join(TASK_NAMES)}")
    add("--any-build", action="store_true", help="reuse models that earlier code quantized")
    add("--rounds", type=parse_positive_integer, default=3, help="the number of timed rounds")
    add(
        "--rows",
        type=parse_positive_integer,
        help="the number of rows in a job; the default depends on the task",
    )
    return parser


def _measure_table_row(prepared: harness.PreparedTask, round_count: int) -> str:
    workload = prepared.task.workload
    fraction = harness.measure_postprocessing_fraction(prepared.model, workload.get_rows(None))
    rates = harness.time_task(prepared, round_count)
    baseline_name = prepared.baseline.runner.baseline.name
    cells = (
        workload.name,
        " / ".join(f"{rates[name]:.1f}" for name in harness.INTERFACES),
        " / ".join(f"{rates[name] / rates[baseline_name]:.2f}" for name in harness.INTERFACES),
        f"{baseline_name}, {rates[baseline_name]:.1f}",
        f"{prepared.agreement:.4f} / {prepared.baseline.agreement:.4f}",
        f"{fraction:.1%}",
    )
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _build_parser().parse_args(argv)
    prepared_tasks = []
    for name in select_names(arguments.tasks, TASK_NAMES):
        task = importlib.import_module(f"benchmarks.tasks.{name}").TASK
        task = dataclasses.replace(task, row_count=arguments.rows or task.row_count)
        prepared_tasks.append(harness.prepare_task(task, arguments.any_build))
    if arguments.command == "run":
        rows = [_measure_table_row(prepared, arguments.rounds) for prepared in prepared_tasks]
        print(_TABLE_HEADER, *rows, sep="\n")


if __name__ == "__main__":
    main()
