"""A lowered graph with its buffers, which runs one micro-batch at a time."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from bigquant_spark.native import MemoryOwner, Program
from bigquant_spark.native.program import StepStatistics
from bigquant_spark.native.steps import Step
from bigquant_spark.ops.validity import SENTINELS
from bigquant_spark.runtime.batch import Batch, RunResult
from bigquant_spark.runtime.plan_description import StepDescription
from bigquant_spark.runtime.python_steps import BufferView, PythonStep, find_invalid_elements
from bigquant_spark.runtime.row_status import RowFlag, RowStatus


class PlannedStep(NamedTuple):
    """A step, the names of the nodes that it serves, and the fast paths that lowering chose for it."""

    step: Step | PythonStep
    nodes: tuple[str, ...]
    paths: frozenset[str] = frozenset()


class _PythonProgram:
    """Gives a Python step the interface of `Program`."""

    def __init__(self, step: PythonStep) -> None:
        self._step = step
        self._is_timed = False
        self._elapsed_ns = 0

    def run(self, row_count: int, token_offsets: np.ndarray | None, threads: int) -> None:
        start_ns = time.perf_counter_ns() if self._is_timed else 0
        self._step.run(row_count, token_offsets)
        if self._is_timed:
            self._elapsed_ns += time.perf_counter_ns() - start_ns

    def set_timing(self, is_timed: bool) -> None:
        self._is_timed = is_timed

    def get_statistics(self) -> list[StepStatistics]:
        return [StepStatistics(self._elapsed_ns, frozenset())]


class Plan:
    """One thread's workspace and steps. Consecutive native steps run as one `Program`.

    Args:
        steps: The steps, in execution order.
        inputs: The buffer of each graph input.
        outputs: The buffer of each graph output.
        quantized_values: The values that are stored as u8.
        status: The array in which the steps flag rows.
        owner: Owns the buffers and the data descriptors.
    """

    def __init__(
        self,
        steps: Sequence[PlannedStep],
        inputs: dict[str, BufferView],
        outputs: dict[str, BufferView],
        quantized_values: frozenset[str],
        status: RowStatus,
        owner: MemoryOwner,
    ) -> None:
        self.quantized_values = quantized_values
        self._steps = steps
        self._inputs = inputs
        self._outputs = outputs
        self._status = status
        self._owner = owner
        self._programs: list[Program | _PythonProgram] = []
        all_steps = [planned.step for planned in steps]
        for is_native, group in itertools.groupby(all_steps, lambda step: isinstance(step, Step)):
            if is_native:
                self._programs.append(Program(cast(list[Step], list(group)), owner))
            else:
                self._programs += [_PythonProgram(cast(PythonStep, step)) for step in group]

    def run(self, batch: Batch, rows: range, result: RunResult, threads: int = 1) -> list[int]:
        """Scores one micro-batch.

        Args:
            batch: The whole batch.
            rows: The rows of the micro-batch, within the plan's capacity.
            result: The result for the whole batch, which receives the outputs and the status of `rows`.
            threads: The number of threads that divide each step among them.

        Returns:
            The saturated rows, which must be scored again.
        """
        row_slice = token_slice = slice(rows.start, rows.stop)
        token_offsets = batch.token_offsets
        if token_offsets is not None:
            token_slice = slice(token_offsets[rows.start], token_offsets[rows.stop])
            token_offsets = (token_offsets[rows.start : rows.stop + 1] - token_slice.start).astype(np.int32)
        for name, view in self._inputs.items():
            values = batch.arrays[name][token_slice if view.is_ragged else row_slice]
            view.array[: len(values)] = values
        for program in self._programs:
            program.run(len(rows), token_offsets, threads)
        for name, view in self._outputs.items():
            values = result.outputs[name][token_slice if view.is_ragged else row_slice]
            values[...] = view.array[: len(values)]
            is_invalid = find_invalid_elements(values)
            if is_invalid is not None:
                offsets = token_offsets if view.is_ragged else None
                reason = f"output {name!r} overflowed or is NaN"
                self._status.flag_elements(is_invalid, offsets, RowFlag.NON_FINITE_OUTPUT, reason)
        flagged_rows = self._status.list_flagged_rows(len(rows))
        return self._collect_status(flagged_rows, batch, rows.start, result) if flagged_rows else []

    def run_for_effects(self, batch: Batch, micro_batches: Sequence[range]) -> list[int]:
        """Runs each of the `micro_batches` of `batch`, discards the outputs, and returns the saturated rows."""
        outputs = {
            name: np.empty(batch.get_array_shape(view.type), view.type.dtype)
            for name, view in self._outputs.items()
        }
        result = RunResult(outputs, {})
        return [row for rows in micro_batches for row in self.run(batch, rows, result)]

    def _collect_status(
        self, flagged_rows: list[int], batch: Batch, first_row: int, result: RunResult
    ) -> list[int]:
        """Moves the micro-batch's status to `result`, and returns its saturated rows."""
        saturated_rows = []
        for row in flagged_rows:
            flags = self._status.flags.item(row)
            if flags & RowFlag.SATURATED:  # the retry decides whether the row is valid
                saturated_rows.append(first_row + row)
            elif flags != RowFlag.UNKNOWN_ID:
                result.invalid_rows[first_row + row] = self._status.describe_row(row)
                if flags & RowFlag.NON_FINITE_ACTIVATION:
                    self._write_sentinels(batch, first_row + row, result)
        self._status.clear()
        return saturated_rows

    def _write_sentinels(self, batch: Batch, row: int, result: RunResult) -> None:
        """Overwrites outputs that look ordinary only because quantization hid a NaN."""
        for name, view in self._outputs.items():
            output = result.outputs[name]
            if output.dtype.name in SENTINELS:
                output[batch.get_item_slice(view.type, range(row, row + 1))] = SENTINELS[output.dtype.name]

    def set_timing(self, is_timed: bool) -> None:
        """Switches the timing of steps on or off."""
        for program in self._programs:
            program.set_timing(is_timed)

    def get_statistics(self) -> list[StepStatistics]:
        """Returns the statistics of each step."""
        return [statistics for program in self._programs for statistics in program.get_statistics()]

    def describe_steps(self) -> list[StepDescription]:
        """Describes each step, with the paths that it has taken in this plan."""
        return [
            StepDescription(
                kernel=step.kernel,
                nodes=nodes,
                precision=step.get_precision() if isinstance(step, Step) else None,
                paths=paths | statistics.paths,
                is_native=isinstance(step, Step),
            )
            for (step, nodes, paths), statistics in zip(self._steps, self.get_statistics(), strict=True)
        ]

    def release(self) -> None:
        self._owner.release()
