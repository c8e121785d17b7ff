"""What the task benchmark needs to know about a task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.baselines import Baseline, Infer
from benchmarks.bigquant_models import NO_DATA
from benchmarks.workloads import Workload

# From a loaded baseline, its batch size and some rows, to each row's prediction as bigquant_spark's `predict` gives it.
type BaselinePipeline = Callable[[Infer, int, list[Any]], list[Any]]


@dataclass(frozen=True)
class TaskWorkload:
    """A task, in a module of this package that `__main__.TASK_NAMES` lists, under the name `TASK`.

    Attributes:
        workload: Its model, which has the task options among its import options; a few rows, on which the baselines
            are validated and tuned; the batch sizes to try; and the pool of distinct rows for Spark.
        row_count: The number of rows of the pool that a timed job scores.
        baselines: The int8 baselines to choose from.
        run_baseline: The baselines' pipeline: a function of a module, since Spark's workers import it.
        measure_agreement: From the float predictions and the int8 predictions of one engine, a fraction.
        min_agreement: The agreement that a baseline needs to count as the best. If none has it, all count.
        udf_batch_size: The number of rows in each of a baseline's Arrow batches.
        mode: Whether bigquant_spark's model is calibrated.
        has_fixed_shapes: Whether the baselines can be compiled for one shape of input.
    """

    workload: Workload
    row_count: int
    baselines: tuple[Baseline, ...]
    run_baseline: BaselinePipeline
    measure_agreement: Callable[[list[Any], list[Any]], float]
    min_agreement: float
    udf_batch_size: int
    mode: str = NO_DATA
    has_fixed_shapes: bool = False
