"""Results as Markdown tables, for the terminal and for docs/benchmarks.md."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.bigquant_models import CALIBRATED, MODES
from benchmarks.cases import HEADLINES
from benchmarks.results import TWO_THREADS, BenchmarkResult, Comparison, Entry, Results


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], aligned: bool = False) -> str:
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) * aligned for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n{format_markdown_table(header, rows, aligned=True)}", flush=True)


def format_number(value: float) -> str:
    """To three digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def _format_metric(result: BenchmarkResult, entry: Entry) -> str:
    return (
        format_number(result.get_metric(entry))
        + f" {result.unit}" * (not result.row_count)
        + "†" * (not entry.accurate)
    )


def _format_modes(by_mode: Mapping[str, str]) -> str:
    """Calibrated / no data."""
    return " / ".join(by_mode.get(mode, "-") for mode in MODES).removesuffix(" / -") if by_mode else ""


def _format_bigquant_metrics(comparison: Comparison) -> str:
    return _format_modes(
        {mode: _format_metric(comparison.result, entry) for mode, entry in comparison.entries_by_mode.items()}
    )


def _format_ratios(comparison: Comparison, baseline: Entry | None) -> str:
    return _format_modes(
        {mode: f"{ratio:.2f}" for mode, ratio in comparison.compute_ratios(baseline).items()}
    )


def _format_comparison(comparison: Comparison) -> list[str]:
    best = comparison.result.best_baseline
    baseline = f"{best.name}, {_format_metric(comparison.result, best)}" if best else ""
    return [
        _format_bigquant_metrics(comparison),
        _format_ratios(comparison, best),
        _format_ratios(comparison, comparison.result.float_baseline),
        baseline,
    ]


def _format_thread_speedup(comparison: Comparison) -> str:
    two_threads = Comparison(comparison.result, TWO_THREADS).entries_by_mode.get(CALIBRATED)
    return f"{comparison.entries_by_mode[CALIBRATED].median / two_threads.median:.2f}" if two_threads else ""


_BASELINE_COLUMNS = ("x best peer", "x float32 ONNX Runtime", "Best peer")
Table = tuple[list[str], list[list[str]]]


def build_headline_table(results: Results) -> Table:
    rows = []
    for headline in HEADLINES:
        scenarios = {
            "one thread": results.find_comparison(headline.one_thread, "predict"),
            f"`{headline.interface}` in `local[2]`": results.find_comparison(
                headline.end_to_end, headline.interface
            ),
        }
        rows += [
            [headline.title, scenario, *_format_comparison(comparison)]
            for scenario, comparison in scenarios.items()
            if comparison
        ]
    return ["Model", "Where", "Rows a second", *_BASELINE_COLUMNS], rows


def build_speed_table(results: Results) -> Table:
    rows = [
        [
            comparison.result.workload,
            comparison.interface,
            f"{comparison.result.row_count:,}",
            *_format_comparison(comparison),
            _format_thread_speedup(comparison),
        ]
        for comparison in results.sort_worst_first()
        if comparison.result.row_count
    ]
    return ["Workload", "Through", "Rows", "Rows a second", *_BASELINE_COLUMNS, "Gain from `threads=2`"], rows


def build_cost_table(results: Results) -> Table:
    comparisons = sorted(
        results.sort_worst_first(), key=lambda comparison: comparison.result.best_baseline is None
    )
    rows = [
        [comparison.result.workload, comparison.interface, *_format_comparison(comparison)]
        for comparison in comparisons
        if not comparison.result.row_count
    ]
    return ["Workload", "Cost", "Ours", *_BASELINE_COLUMNS], rows


def build_setup_table(results: Results) -> Table:
    setups = [outcome.setup for outcome in results.values()]
    names = [name for name in (setups[0] if setups else ()) if name != "build"]
    return names, [
        list(row) for row in dict.fromkeys(tuple(setup[name] for name in names) for setup in setups)
    ]


TABLES: dict[str, Callable[[Results], Table]] = {
    "speeds": build_speed_table,
    "costs": build_cost_table,
    "headlines": build_headline_table,
    "setup": build_setup_table,
}


def print_summary(results: Results) -> None:
    for name, build_table in TABLES.items():
        header, rows = build_table(results)
        if rows:
            print_table(name.capitalize(), header, rows)
    for result in results.list_results():
        for mode, reason in result.failures.items():
            print(f"{result.workload}, {mode}, did not start: {reason}")


def print_result(title: str, result: BenchmarkResult) -> None:
    best = result.best_baseline
    rows = (
        [
            entry.label,
            entry.setting,
            _format_metric(result, entry),
            f"{entry.relative_iqr:.0%}",
            f"{best.median / entry.median:.2f}" if best else "",
            "" if entry.error is None else f"{entry.error:.1%}",
        ]
        for entry in sorted(result.entries, key=lambda entry: entry.median)
    )
    metric_name = "rows/s" if result.row_count else "cost"
    print_table(title, ["contestant", "setting", metric_name, "spread", "x best peer", "L2 error"], rows)


def update_marked_tables(page: str, results: Results) -> str:
    """The page, with each table that it marks as `<!-- name -->` ... `<!-- end -->` written anew."""

    def render_table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{format_markdown_table(*TABLES[match[1]](results))}\n\n<!-- end -->"

    return re.sub(rf"<!-- ({'|'.join(TABLES)}) -->.*?<!-- end -->", render_table, page, flags=re.DOTALL)
