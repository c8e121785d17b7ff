"""Runs a graph on the native kernels, from any number of threads."""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from bigquant_spark.errors import ReleasedError
from bigquant_spark.graph import Graph
from bigquant_spark.native import Engine, MemoryOwner
from bigquant_spark.native.plan_options import DEFAULT_PLAN_OPTIONS, PlanOptions
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.analysis import count_macs
from bigquant_spark.runtime.batch import Batch, RunResult
from bigquant_spark.runtime.micro_batches import choose_capacity, split_batch
from bigquant_spark.runtime.plan import Plan
from bigquant_spark.runtime.plan_description import PlanDescription, StepTiming
from bigquant_spark.runtime.planner import Planner
from bigquant_spark.runtime.saturation_retry import convert_to_dynamic_quantization
from bigquant_spark.runtime.weight_store import WeightStore

if TYPE_CHECKING:
    from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache

# Rescoring copies its rows, this many micro-batches for each thread at a time, which bounds the working memory.
_RESCORED_MICRO_BATCHES = 4

# Planning packs weights, which must happen once. A fork waits for it, so that the child does not inherit a held lock.
_planning_lock = threading.Lock()
os.register_at_fork(
    before=_planning_lock.acquire,
    after_in_parent=_planning_lock.release,
    after_in_child=_planning_lock.release,
)


class Session:
    """A graph's packed weights, and a plan for each thread that is running it. Both are created on first use.

    Args:
        graph: The graph, which must not change afterwards.
        options: The fast paths.
        weights: The packed weights of another session with the same nodes, to share them.
    """

    def __init__(
        self, graph: Graph, options: PlanOptions = DEFAULT_PLAN_OPTIONS, weights: WeightStore | None = None
    ) -> None:
        self.graph = graph
        self.options = options
        self.types = infer_types(graph)
        self.capacity = choose_capacity(graph, self.types)
        self._macs_per_row = 0
        self._macs_per_token = 0
        for node in graph.nodes:
            output_type = self.types[node.output]
            macs = count_macs(node, output_type) + output_type.item_size  # an output element counts as one
            if output_type.is_ragged:
                self._macs_per_token += macs
            else:
                self._macs_per_row += macs
        output_types = {name: self.types[value] for name, value in graph.outputs.items()}
        self._output_layouts = [
            (name, tensor_type.is_ragged, tensor_type.item_shape, np.dtype(tensor_type.dtype))
            for name, tensor_type in output_types.items()
        ]
        self._owner = MemoryOwner()
        self._weights = weights or self._owner.own(WeightStore(graph))
        self._idle_plans: list[Plan] = []
        self._has_planned = False

    def use_weight_cache(self, cache: SharedWeightCache) -> None:
        """Takes the weights that are not packed yet from `cache`, the entry of this graph's model."""
        self._weights.shared_cache = cache

    def prepare_plan(self) -> None:
        """Packs the weights and builds a plan now, if no run has done so."""
        if not self._has_planned:
            self._return_plan(self._acquire_plan())
            self._has_planned = True

    def estimate_macs(self, row_count: int, token_count: int) -> int:
        """Returns the approximate cost of scoring `row_count` rows that have `token_count` tokens in total."""
        return row_count * self._macs_per_row + token_count * self._macs_per_token

    def run(self, batch: Batch, threads: int | None = None) -> dict[str, np.ndarray]:
        """Scores `batch`, whose values must be finite.

        Args:
            batch: The inputs.
            threads: The maximum number of threads, by default `Engine.model.pool_size`.

        Returns:
            The outputs by name. An invalid row has NaN, infinity or the lowest integer in at least one.

        Raises:
            InputError: `batch` does not match the graph's inputs.
            ReleasedError: The session has been released.
        """
        batch.validate(self.graph)
        return self.run_with_status(batch, Engine.model.resolve_thread_count(threads)).outputs

    def run_with_status(self, batch: Batch, threads: int) -> RunResult:
        """As `run`, but also returns the invalid rows. The caller must have validated `batch`."""
        row_count = batch.row_count
        token_count = 0 if batch.token_offsets is None else int(batch.token_offsets[-1])
        result = RunResult({}, {})
        for name, is_ragged, item_shape, dtype in self._output_layouts:
            result.outputs[name] = np.empty((token_count if is_ragged else row_count, *item_shape), dtype)
        if threads > 1:
            macs = self.estimate_macs(row_count, token_count)
            threads = min(threads, 1 + macs // self.options.min_macs_per_thread)
        if threads == 1 or row_count < threads:
            micro_batches = iter(split_batch(batch, self.capacity, 1))
            saturated_rows = self._run_micro_batches(batch, micro_batches, result, threads)
        else:
            # The threads share one iterator, so a slow thread takes fewer micro-batches.
            micro_batches = iter(split_batch(batch, self.capacity, threads))
            tasks = [partial(self._run_micro_batches, batch, micro_batches, result)] * threads
            saturated_rows = [row for rows in Engine.model.invoke_and_wait(tasks, threads) for row in rows]
        if saturated_rows:
            self._saturation_retry_session.rescore_rows(batch, np.array(saturated_rows), result, threads)
        return result

    @cached_property
    def _saturation_retry_session(self) -> Session:
        """Threads that race here each create one, and the owner releases them all."""
        graph = convert_to_dynamic_quantization(self.graph)
        return self._owner.own(Session(graph, self.options, self._weights))

    def rescore_rows(self, batch: Batch, rows: np.ndarray, result: RunResult, threads: int) -> None:
        """Scores some rows of another session's batch again.

        Args:
            batch: The whole batch, already validated.
            rows: The indices of the rows to score.
            result: The other session's result, in which the outputs and the status of `rows` are replaced.
            threads: The maximum number of threads.
        """
        chunk_size = self.capacity.max_rows * threads * _RESCORED_MICRO_BATCHES
        for start in range(0, len(rows), chunk_size):
            self._rescore_chunk(batch, rows[start : start + chunk_size], result, threads)

    def _rescore_chunk(self, batch: Batch, rows: np.ndarray, result: RunResult, threads: int) -> None:
        outputs, invalid_rows = self.run_with_status(batch.take_rows(self.graph, rows), threads)
        for name, value in self.graph.outputs.items():
            result.outputs[name][batch.get_item_indices(self.types[value], rows)] = outputs[name]
        if result.invalid_rows:
            for row in rows.tolist():
                result.invalid_rows.pop(row, None)
        for index, reason in invalid_rows.items():
            result.invalid_rows[int(rows[index])] = reason

    def describe_plan(self) -> PlanDescription:
        """Describes the plan that `run` uses, with the paths that its steps have taken in the finished runs."""
        plan = self._acquire_plan()
        descriptions = [other.describe_steps() for other in (plan, *self._idle_plans)]
        self._return_plan(plan)
        steps = tuple(
            copies[0]._replace(paths=frozenset(path for step in copies for path in step.paths))
            for copies in zip(*descriptions, strict=True)
        )
        return PlanDescription(steps, plan.quantized_values)

    def time_steps(self, batches: Iterable[Batch]) -> list[StepTiming]:
        """Scores `batches` once on one thread, and returns the wall-clock time of each step of the plan.

        The times leave out the copies of inputs and outputs, and the retry of saturated rows.
        """
        plan = self._acquire_plan()
        try:
            start_statistics = plan.get_statistics()
            plan.set_timing(True)
            for batch in batches:
                batch.validate(self.graph)
                plan.run_for_effects(batch, split_batch(batch, self.capacity, 1))
            plan.set_timing(False)
        except BaseException:
            plan.release()
            raise
        timings = [
            StepTiming(step, (end.elapsed_ns - start.elapsed_ns) / 1e9)
            for step, start, end in zip(
                plan.describe_steps(), start_statistics, plan.get_statistics(), strict=True
            )
        ]
        self._return_plan(plan)
        return timings

    def _run_micro_batches(
        self, batch: Batch, micro_batches: Iterator[range], result: RunResult, threads: int = 1
    ) -> list[int]:
        """Returns the saturated rows."""
        plan = self._acquire_plan()
        saturated_rows = []
        try:
            for rows in micro_batches:
                saturated_rows += plan.run(batch, rows, result, threads)
        except BaseException:
            list(micro_batches)  # exhausts the iterator, so that the other threads stop too
            plan.release()  # after an interrupt, threads may still be running it, so it is never reused
            raise
        self._return_plan(plan)
        return saturated_rows

    def _acquire_plan(self) -> Plan:
        if self._owner.is_released:
            raise ReleasedError("This model has been released.")
        try:
            return self._idle_plans.pop()
        except IndexError:
            pass
        with _planning_lock:
            owner = self._owner.own(MemoryOwner())
            planner = Planner(self.graph, self.types, self.capacity, self.options, self._weights, owner)
            return planner.build_plan()

    def _return_plan(self, plan: Plan) -> None:
        if not self._owner.is_released:
            self._idle_plans.append(plan)

    def release(self) -> None:
        """Frees every plan. The graph's tensors keep their own descriptors until they are released too."""
        self._owner.release()
        self._idle_plans.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
