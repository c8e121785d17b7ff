"""Threads, forks and many calls: nothing crashes, no result changes, and memory does not grow."""

import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.small_models import KINDS

import bigquant_spark as bq
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.runtime.session import Session


@pytest.fixture(params=KINDS)
def scoring_case(request, monkeypatch):
    """A model that has run, its rows and their result. However small it is, it uses the pool."""
    options = PlanOptions(min_macs_per_thread=1)
    monkeypatch.setattr("bigquant_spark.model.executor.Session", functools.partial(Session, options=options))
    make, rows = KINDS[request.param]
    return make(), rows(9), make().predict(rows(9), threads=1)


def test_release_during_concurrent_calls_raises_released_error(scoring_case):
    (model, rows, expected) = scoring_case
    call_finished = threading.Semaphore(0)

    def call_until_released(thread):
        with pytest.raises(bq.ReleasedError):
            while True:
                try:
                    np.testing.assert_equal(model.predict(rows, threads=1 + thread % 3), expected)
                finally:
                    call_finished.release()

    with ThreadPoolExecutor(8) as pool:
        callers = pool.map(call_until_released, range(8))
        for _ in range(80):
            call_finished.acquire(timeout=1)
        model.release()
        list(callers)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_during_scoring_gives_the_same_results(scoring_case, capfd):
    (model, rows, expected) = scoring_case
    done = threading.Event()

    def check_predictions():
        np.testing.assert_equal(model.predict(rows, threads=2), expected)

    def score_until_done():
        while not done.is_set():
            check_predictions()

    check_predictions()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(score_until_done)
        children = [multiprocessing.get_context("fork").Process(target=check_predictions) for _ in range(3)]
        for child in children:
            child.start()
        done.set()
    other.result()
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0] * 3
    assert not capfd.readouterr().err


def measure_growth(step, warm_up, count):
    sizes = []
    for steps in range(warm_up), range(warm_up, warm_up + count):
        for n in steps:
            step(n)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] / sizes[0] - 1


def measure_growth_over_calls(_directory):
    models = {kind: make() for kind, (make, _) in KINDS.items()}
    kinds = ["table"] * 12 + ["tokens", "text"] * 3 + ["image"]
    rows = {
        kind: [make(n) for n in range(1, 98 if kind == "table" else 6)] for kind, (_, make) in KINDS.items()
    }

    def predict_batch(n):
        kind = kinds[n % len(kinds)]
        models[kind].predict(rows[kind][n % len(rows[kind])])

    return measure_growth(predict_batch, 4000, 100_000)


def measure_growth_over_loads(directory):
    for kind, (make, _) in KINDS.items():
        make().save(f"{directory}/{kind}.bq")

    def load_and_predict(n):
        kind = list(KINDS)[n % len(KINDS)]
        with bq.load(f"{directory}/{kind}.bq") as model:
            model.predict(KINDS[kind][1](3))

    return measure_growth(load_and_predict, 200, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("measure", [measure_growth_over_calls, measure_growth_over_loads])
def test_resident_memory_grows_by_under_one_percent(measure, tmp_path):
    """In a new process, whose small baseline makes 1% a tight limit."""
    script = f"import runpy; print(runpy.run_path({__file__!r})[{measure.__name__!r}]({str(tmp_path)!r}))"
    path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path})
    assert float(printed) < 0.01
