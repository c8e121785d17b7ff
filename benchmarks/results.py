"""Benchmark results, their ratios, and their JSON file."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.baselines import ORT_FLOAT
from bigquant_spark.atomic_write import write_atomically

TWO_THREADS = "predict(threads=2)"


@dataclass
class Entry:
    """One engine's timings. An entry of bigquant_spark is named by its mode, and has an `interface`."""

    name: str
    interface: str = ""
    setting: str = ""
    error: float | None = None  # relative L2, against float
    accurate: bool = True  # retains 99% of the float model's score
    eligible: bool = True  # a baseline that may count as the best
    rounds: list[float] = field(default_factory=list)  # in the result's unit; lower is better

    @property
    def label(self) -> str:
        return f"bigquant-{self.name} {self.interface}" if self.interface else self.name

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def relative_iqr(self) -> float:
        """The rounds' interquartile range, as a fraction of their median."""
        if len(self.rounds) == 1:
            return 0
        low, _, high = statistics.quantiles(self.rounds, method="inclusive")
        return (high - low) / self.median


@dataclass
class BenchmarkResult:
    workload: str
    row_count: int | None  # in a round; None if the rounds measure a cost, and not a speed
    entries: list[Entry] = field(default_factory=list)
    unit: str = "s"
    # The error message of each mode that failed to quantize.
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_baseline(self) -> Entry | None:
        baselines = [entry for entry in self.entries if not entry.interface and entry.eligible]
        return min(baselines, key=lambda entry: entry.median, default=None)

    @property
    def float_baseline(self) -> Entry | None:
        return next((entry for entry in self.entries if entry.name == ORT_FLOAT.name), None)

    def get_metric(self, entry: Entry) -> float:
        """Rows per second, or the cost."""
        return self.row_count / entry.median if self.row_count else entry.median

    def iterate_comparisons(self) -> Iterator[Comparison]:
        for interface in dict.fromkeys(entry.interface for entry in self.entries if entry.interface):
            yield Comparison(self, interface)


@dataclass(frozen=True)
class Comparison:
    """One interface of bigquant_spark against the baselines, in each mode that ran."""

    result: BenchmarkResult
    interface: str

    @property
    def entries_by_mode(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.result.entries if entry.interface == self.interface}

    def compute_ratios(self, baseline: Entry | None) -> dict[str, float]:
        """By mode. A ratio above 1 means that bigquant_spark is faster."""
        return (
            {mode: baseline.median / entry.median for mode, entry in self.entries_by_mode.items()}
            if baseline
            else {}
        )

    @property
    def worst_ratio(self) -> float:
        return min(self.compute_ratios(self.result.best_baseline).values(), default=0)


@dataclass
class CaseResult:
    """The results of one case, and the machine and versions that produced them."""

    setup: dict[str, str]
    results: list[BenchmarkResult]


class Results(dict[str, CaseResult]):
    """By the case's name."""

    @classmethod
    def read(cls, path: Path) -> Self:
        def parse_result(stored: dict[str, Any]) -> BenchmarkResult:
            entries = [Entry(**entry) for entry in stored.pop("entries")]
            return BenchmarkResult(entries=entries, **stored)

        stored = json.loads(path.read_text())
        return cls(
            {
                name: CaseResult(stored_case["setup"], [*map(parse_result, stored_case["results"])])
                for name, stored_case in stored.items()
            }
        )

    def write(self, path: Path) -> None:
        """Writes one case per line, atomically, so that an interrupted run can resume."""
        lines = (f"{json.dumps(name)}: {json.dumps(asdict(outcome))}" for name, outcome in self.items())
        with write_atomically(path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def list_results(self) -> list[BenchmarkResult]:
        return [result for outcome in self.values() for result in outcome.results]

    def sort_worst_first(self) -> list[Comparison]:
        comparisons = (
            comparison
            for result in self.list_results()
            for comparison in result.iterate_comparisons()
            if comparison.interface != TWO_THREADS
        )
        return sorted(comparisons, key=lambda comparison: comparison.worst_ratio)

    def find_comparison(self, case: str, interface: str) -> Comparison | None:
        results = self[case].results if case in self else []
        return next(
            (
                comparison
                for result in results
                for comparison in result.iterate_comparisons()
                if comparison.interface == interface
            ),
            None,
        )
