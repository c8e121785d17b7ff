"""A baseline with a task's pipeline, in this process or behind a UDF."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.baselines import Baseline, Infer


@dataclass(frozen=True)
class TaskRunner:
    """Its pickle holds only paths and a function's name. A process loads each model once."""

    baseline: Baseline
    directory: Path
    run_pipeline: Callable[[Infer, int, list[Any]], list[Any]]
    batch_size: int
    has_fixed_shapes: bool

    def predict(self, rows: list[Any]) -> list[Any]:
        infer = _load_baseline(
            self.baseline, self.directory, self.batch_size if self.has_fixed_shapes else None
        )
        return self.run_pipeline(infer, self.batch_size, rows)

    def predict_arrow(self, rows: pa.Array, prediction_type: pa.DataType) -> pa.Array:
        return pa.array(self.predict(rows.to_pylist()), prediction_type)


@functools.lru_cache(maxsize=2)
def _load_baseline(baseline: Baseline, directory: Path, batch_size: int | None) -> Infer:
    return baseline.load(directory, batch_size)
