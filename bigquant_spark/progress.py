"""Progress display on stderr, for quantization, reports and the scoring command."""

import datetime
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

_LOG_STEP_COUNT = 10
_SPEED_WINDOW_SECONDS = 600  # a job advances only when a task ends, which can take a minute


@contextmanager
def show_progress(description: str, log_unit: str | None = None) -> Iterator[Callable[[int, int], None]]:
    """Shows a transient progress bar on a terminal or in a notebook.

    Args:
        description: The label of the bar.
        log_unit: The plural name of what is counted, such as "rows". If it is given and stderr is not
            interactive, a line with the time left is logged at every tenth of the total.
            Otherwise nothing is written there.

    Yields:
        A function that takes the completed count and the total count.
    """
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(
            *columns, console=console, transient=True, speed_estimate_period=_SPEED_WINDOW_SECONDS
        ) as bar:
            task = bar.add_task(description, total=None)
            yield lambda completed, total: bar.update(task, completed=completed, total=total)
        return
    logged_steps = set()
    first_update: tuple[float, int] | None = None

    def log_progress(completed: int, total: int) -> None:
        nonlocal first_update
        # The rate excludes what was complete at the first update, such as the rows of a resumed job.
        first_update = first_update or (time.monotonic(), completed)
        step = _LOG_STEP_COUNT * completed // max(total, 1)
        if not log_unit or step in logged_steps:
            return
        logged_steps.add(step)
        line = f"{description}: {completed:,} of {total:,} {log_unit} done"
        start_time, start_count = first_update
        if start_count < completed < total:
            seconds = (time.monotonic() - start_time) * (total - completed) / (completed - start_count)
            line += f", {datetime.timedelta(seconds=math.ceil(seconds))} left"
        print(line, file=sys.stderr, flush=True)

    yield log_progress
