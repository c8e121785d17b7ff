"""The process's thread pool."""

from __future__ import annotations  # otherwise `inspect` would evaluate Future, which is not imported

import collections
import itertools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from bigquant_spark.errors import InputError

# `concurrent.futures` is slow to import, and a process that scores on one thread never needs it.
if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

type _TaskQueue[T] = collections.deque[tuple[Callable[[], T], Future[T]]]

# Threads start on demand, so this limit matters only with many concurrent callers.
_MAX_THREADS = 1024


def split_evenly(item_count: int, part_count: int) -> list[range]:
    """Splits `range(item_count)` into at most `part_count` non-empty ranges. The first ones may be one longer."""
    size, remainder = divmod(item_count, part_count)
    boundaries = [part * size + min(part, remainder) for part in range(min(part_count, item_count) + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(boundaries)]


class ThreadPool:
    """A fork-join pool of Python threads. Kernels release the GIL, and no thread is pinned to a core.

    In each method, `threads` is the maximum number of tasks that run at once, and defaults to `pool_size`.
    """

    def __init__(self, pool_size: int) -> None:
        self.pool_size = pool_size
        self._reset_executor()
        os.register_at_fork(after_in_child=self._reset_executor)

    def _reset_executor(self) -> None:
        self._executor: ThreadPoolExecutor | None = None

    def resolve_thread_count(self, threads: int | None = None) -> int:
        """Returns `threads`, or `pool_size` for None.

        Raises:
            InputError: `threads` is not a positive integer.
        """
        threads = self.pool_size if threads is None else threads
        if not hasattr(threads, "__index__") or threads < 1:
            raise InputError(f"threads must be an integer of at least 1, not {threads!r}.")
        return int(threads)

    def invoke[T](self, tasks: Iterable[Callable[[], T]], threads: int | None = None) -> list[Future[T]]:
        """Starts `tasks` in order, and returns their futures. With one thread, they run in the caller."""
        queue, futures = _enqueue_tasks(tasks)
        thread_count = min(self.resolve_thread_count(threads), len(queue))
        if thread_count == 1 or not self._try_start_workers(queue, thread_count):
            _drain_queue(queue)
        return futures

    def _try_start_workers[T](self, queue: _TaskQueue[T], thread_count: int) -> bool:
        try:
            if self._executor is None:
                from concurrent.futures import ThreadPoolExecutor

                self._executor = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="bigquant")
            for _ in range(thread_count):
                self._executor.submit(_drain_queue, queue)
        except RuntimeError:  # the main thread has ended, or the system has no more threads
            return False
        return True

    def sync[T](self, futures: list[Future[T]]) -> list[T]:
        """Waits for all the `futures`, then returns their results or raises the first one's error."""
        from concurrent.futures import wait

        try:
            wait(futures)
        finally:
            for future in futures:  # after an interrupt, tasks that have not started never do
                future.cancel()
        return [future.result() for future in futures]

    def invoke_and_wait[T](self, tasks: Iterable[Callable[[], T]], threads: int | None = None) -> list[T]:
        """Runs `tasks`, and returns their results as `sync` does.

        The caller is one of the threads: it starts at once, and may finish before another has woken.
        """
        tasks = list(tasks)
        thread_count = min(self.resolve_thread_count(threads), len(tasks))
        if thread_count <= 1:
            return [task() for task in tasks]
        queue, futures = _enqueue_tasks(tasks)
        try:
            self._try_start_workers(queue, thread_count - 1)
            _drain_queue(queue)
        finally:
            queue.clear()  # after an interrupt, tasks that have not started never do
        return self.sync(futures)


def _enqueue_tasks[T](tasks: Iterable[Callable[[], T]]) -> tuple[_TaskQueue[T], list[Future[T]]]:
    from concurrent.futures import Future

    queue: _TaskQueue[T] = collections.deque((task, Future()) for task in tasks)
    return queue, [future for _, future in queue]


def _drain_queue[T](queue: _TaskQueue[T]) -> None:
    while True:
        try:
            task, future = queue.popleft()
        except IndexError:
            return
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
                if isinstance(error, KeyboardInterrupt):
                    raise


def _count_available_cpus() -> int:
    # Spark sets OMP_NUM_THREADS to the task's CPUs, while the affinity mask shows the whole host.
    task_cpus = os.environ.get("OMP_NUM_THREADS", "")
    if task_cpus.isdecimal() and int(task_cpus) > 0:
        return int(task_cpus)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine:
    """`Engine.model` is the pool on which all scoring in this process runs."""

    model = ThreadPool(_count_available_cpus())
