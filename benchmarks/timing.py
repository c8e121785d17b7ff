"""Times jobs in interleaved rounds, so that noise from the machine affects all of them equally."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Job = Callable[[], object]

_MIN_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Timer:
    seconds: float  # the minimum total for each job, on average
    clock: Callable[[], float] = field(default=time.perf_counter)
    min_rounds: int = 3

    def time_interleaved[K](
        self, jobs: Mapping[K, Job], warm_ups: Mapping[K, Job] | None = None
    ) -> dict[K, list[float]]:
        """Each job's time in every round. A job's warm-up runs, untimed, before each timed call."""
        times: dict[K, list[float]] = {key: [] for key in jobs}
        order = list(jobs)
        rounds = 0
        while rounds < self.min_rounds or sum(map(sum, times.values())) < self.seconds * len(jobs):
            for key in order:
                if warm_ups:
                    warm_ups[key]()
                times[key].append(self._time_job(jobs[key]))
            order.reverse()
            rounds += 1
        return times

    def time_after_warm_up[K](self, jobs: Mapping[K, Job]) -> dict[K, list[float]]:
        """`time_interleaved` after an untimed run. A short job repeats within a round; times are per call."""
        calls = dict.fromkeys(jobs, 1)
        for key, job in jobs.items():
            job()
            if self._time_job(job) < _MIN_SAMPLE_SECONDS:
                calls[key] += int(_MIN_SAMPLE_SECONDS / max(self._time_job(job), 1e-6))
        times = self.time_interleaved(
            {key: functools.partial(_repeat_job, job, calls[key]) for key, job in jobs.items()}
        )
        return {key: [sample / calls[key] for sample in samples] for key, samples in times.items()}

    def _time_job(self, job: Job) -> float:
        start = self.clock()
        job()
        return self.clock() - start


def _repeat_job(job: Job, call_count: int) -> None:
    for _ in range(call_count):
        job()
