"""Runs a sequence of steps in one native call, without the GIL."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bigquant_spark.errors import ReleasedError
from bigquant_spark.native.isa import kernel_set
from bigquant_spark.native.memory import MemoryOwner
from bigquant_spark.native.steps import Step
from bigquant_spark.native.thread_pool import Engine


class StepStatistics(NamedTuple):
    """What a step has done in all its runs so far."""

    elapsed_ns: int  # counts only timed runs
    paths: frozenset[str]  # the code paths that the kernel took


class Program:
    """Steps bound to their kernels.

    Args:
        steps: The steps, in execution order.
        owner: Owns the scratch memory. The program cannot run once `owner` is released.
    """

    def __init__(self, steps: Sequence[Step], owner: MemoryOwner) -> None:
        self._owner = owner
        # These keep every address valid for as long as the program can run, even after a release.
        self._referenced_arrays: list[np.ndarray] = []
        self._native = kernel_set().module.Program(
            [(step.kernel, *step.extent, step.bind_fields(self._referenced_arrays)) for step in steps]
        )
        self._scratch_addresses: list[int] = []  # one for each thread

    def run(self, row_count: int, token_offsets: np.ndarray | None = None, threads: int = 1) -> None:
        """Runs every step on one micro-batch.

        Args:
            row_count: The rows in the micro-batch.
            token_offsets: int32 [row_count + 1], the index of each row's first token. None if no value is ragged.
            threads: The number of threads that divide each step among them.

        Raises:
            ReleasedError: The owner has been released.
        """
        while len(self._scratch_addresses) < threads:
            scratch = self._owner.allocate(self._native.scratch_bytes).get_view()
            self._referenced_arrays.append(scratch)
            self._scratch_addresses.append(scratch.ctypes.data)
        if self._owner.is_released:
            raise ReleasedError("This program's memory has been released.")
        self._native.begin_run(row_count, 0 if token_offsets is None else token_offsets.ctypes.data, threads)
        if threads == 1:
            self._native.run_tasks(self._scratch_addresses[0])
        else:
            addresses = self._scratch_addresses[:threads]
            tasks = [partial(self._run_tasks, address, token_offsets) for address in addresses]
            Engine.model.invoke_and_wait(tasks, threads)

    def _run_tasks(self, scratch_address: int, _token_offsets: np.ndarray | None) -> None:
        """Keeps `_token_offsets` alive, since the kernels go on reading it if the caller is interrupted."""
        self._native.run_tasks(scratch_address)

    def set_timing(self, is_timed: bool) -> None:
        """Switches the timing of steps on or off."""
        self._native.is_timed = is_timed

    def get_statistics(self) -> list[StepStatistics]:
        """Returns the statistics of each step."""
        return [StepStatistics(*statistics) for statistics in self._native.get_step_statistics()]
