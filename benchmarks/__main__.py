"""Benchmarks bigquant_spark against ONNX Runtime, OpenVINO and CTranslate2. See docs/benchmarks.md."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, report, suite
from benchmarks.cases import CASES, HEADLINES
from benchmarks.predict_benchmark import Options
from benchmarks.results import Results
from benchmarks.workloads import parse_positive_integer, select_names

_DOCS = Path(__file__).parents[1] / "docs"


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="list the case names")
    prepare = commands.add_parser("prepare", help="export, quantize and tune; needs no idle machine")
    run = commands.add_parser("run", help="time the cases, and print the worst ratios first")
    reporting = commands.add_parser("report", help="print saved results")
    for command in listing, prepare, run:
        command.add_argument("cases", nargs="*", help="names, patterns such as 'mlp/*', or 'headlines'")
    for add in prepare.add_argument, run.add_argument:
        add("--avx2", action="store_true", help="restrict the engines to AVX2")
        add("--any-build", action="store_true", help="reuse models that earlier code quantized")
        add(
            "--all-peers",
            dest="all_baselines",
            action="store_true",
            help="time every baseline, not only the fastest",
        )
    prepare.add_argument("--jobs", type=parse_positive_integer, default=1, help="models to prepare at once")
    add = run.add_argument
    add("--results", type=Path, metavar="FILE", help="save each case here, and skip those that it contains")
    add("--again", action="store_true", help="run the cases even if the file contains them")
    add("--seconds", type=float, default=Options.seconds, help="the minimum time for each engine")
    add("--rounds", type=parse_positive_integer, default=Options.rounds, help="the minimum number of rounds")
    add("--cpu-time", action="store_true", help="outside Spark, use the process's CPU time")
    reporting.add_argument("results", type=Path, metavar="FILE")
    reporting.add_argument("--docs", action="store_true", help="rewrite the docs' tables and chart")
    return parser


def _select_cases(patterns: Sequence[str]) -> list[str]:
    headlines = [h.one_thread for h in HEADLINES] + [h.end_to_end for h in HEADLINES]
    return select_names(
        [name for pattern in patterns for name in (headlines if pattern == "headlines" else [pattern])], CASES
    )


def _report_results(results: Results, docs: bool) -> None:
    report.print_summary(results)
    if docs:
        from benchmarks import chart

        report.update_docs(results, _DOCS)
        chart.draw_chart(results, _DOCS / "speed.svg")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    fields = {field.name for field in dataclasses.fields(Options)}
    options = Options(**{name: value for name, value in vars(arguments).items() if name in fields})
    if getattr(arguments, "avx2", False):
        machine.restrict_to_avx2()
    if arguments.command == "run":
        succeeded = suite.run_cases(
            _select_cases(arguments.cases), options, arguments.results, arguments.again
        )
        return 0 if succeeded else 1
    if arguments.command == "prepare":
        suite.prepare_cases_in_parallel(_select_cases(arguments.cases), options, arguments.jobs)
    elif arguments.command == "report":
        _report_results(Results.read(arguments.results), arguments.docs)
    else:
        print(*_select_cases(arguments.cases), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
