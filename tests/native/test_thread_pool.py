import os
import subprocess
import sys
import threading

import pytest

from bigquant_spark.errors import InputError
from bigquant_spark.native import Engine, split_evenly


def run_script(script, **environment):
    command = [sys.executable, "-P", "-c", f"from bigquant_spark.native import Engine\n{script}"]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


def test_split_evenly_gives_contiguous_ranges_with_the_longer_ones_first():
    assert split_evenly(11, 4) == [range(3), range(3, 6), range(6, 9), range(9, 11)]
    assert split_evenly(2, 5) == [range(1), range(1, 2)]
    assert split_evenly(0, 3) == []


def test_pool_of_one_thread_runs_tasks_in_the_caller(monkeypatch):
    monkeypatch.setattr(Engine.model, "pool_size", 1)
    assert Engine.model.sync(Engine.model.invoke([threading.get_ident] * 3)) == [threading.get_ident()] * 3


def test_invoke_runs_pool_size_tasks_concurrently(monkeypatch):
    monkeypatch.setattr(Engine.model, "pool_size", 3)
    barrier = threading.Barrier(3, timeout=60)

    def wait_at_barrier():
        barrier.wait()
        return threading.get_ident()

    assert len(set(Engine.model.sync(Engine.model.invoke([wait_at_barrier] * 9)))) == 3


def test_sync_raises_after_every_task_has_finished():
    finished = []
    tasks = [lambda: 1 / 0] + [lambda: finished.append(1)] * 5
    with pytest.raises(ZeroDivisionError):
        Engine.model.sync(Engine.model.invoke(tasks, threads=2))
    assert len(finished) == 5


@pytest.mark.parametrize("threads", [0, 1.5, "2"])
def test_threads_must_be_a_positive_integer(threads):
    with pytest.raises(InputError, match=f"at least 1, not {threads!r}"):
        Engine.model.invoke([], threads=threads)


def test_pool_serves_a_thread_that_outlives_the_main_thread():
    script = """
import threading
def run_after_main_thread():
    threading.main_thread().join()
    print(Engine.model.invoke_and_wait([int] * 3, threads=2))
threading.Thread(target=run_after_main_thread).start()
"""
    assert run_script(script) == "[0, 0, 0]\n"


def test_pool_size_follows_the_spark_task_cpus():
    assert run_script("print(Engine.model.pool_size)", OMP_NUM_THREADS="3") == "3\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_pool_survives_a_fork_and_pins_no_thread():
    script = """
import os
def get_affinities():
    return Engine.model.invoke_and_wait([lambda: os.sched_getaffinity(0)] * 4, threads=4)
assert get_affinities() == [os.sched_getaffinity(0)] * 4
if os.fork() == 0:
    print(len(get_affinities()), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script) == "4\n"
