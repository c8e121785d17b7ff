"""A row's output bits depend on that row alone, and a session frees what it allocates."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from support import int8_graphs, kernel_sets
from support.graphs import compute_relative_error, run_graph
from support.int8_graphs import ROW_COUNT, make_batch

from bigquant_spark.errors import ReleasedError
from bigquant_spark.native import StorageManager
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.runtime import Batch, Session, evaluate

# By default, such small graphs would stay on one thread.
MULTITHREADED = PlanOptions(min_macs_per_thread=1)

GRAPH_BUILDERS = {
    "dynamic": int8_graphs.build_dynamic_cnn,
    "static": int8_graphs.build_static_cnn,
    "ragged": int8_graphs.build_transformer,
    "recurrent": int8_graphs.build_gru,
    "saturation_checks": int8_graphs.build_mlp_with_saturation_checks,
}


@pytest.fixture(params=GRAPH_BUILDERS)
def scored_graph(request, rng):
    """A graph, its rows, and their outputs from one batch on one thread."""
    graph, rows = GRAPH_BUILDERS[request.param](rng)
    return graph, rows, run_graph(graph, make_batch(graph, rows))


def test_int8_outputs_are_close_to_the_float_reference(scored_graph):
    graph, rows, actual = scored_graph
    assert compute_relative_error(actual, evaluate(graph, make_batch(graph, rows))["y"]) < 0.02


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("batch_size", [1, 2, 7, ROW_COUNT])
def test_outputs_do_not_depend_on_batch_size_row_order_or_threads(scored_graph, rng, batch_size, threads):
    graph, rows, expected = scored_graph
    order = rng.permutation(ROW_COUNT)
    shuffled_rows = [rows[index] for index in order]
    batches = [
        make_batch(graph, shuffled_rows[start : start + batch_size])
        for start in range(0, ROW_COUNT, batch_size)
    ]
    with Session(graph, MULTITHREADED) as session:
        actual = np.concatenate([session.run(batch, threads)["y"] for batch in batches])
    assert actual.tobytes() == expected[order].tobytes()


@pytest.mark.parametrize("name", kernel_sets.KERNEL_SETS)
def test_outputs_do_not_depend_on_the_kernel_set(scored_graph, name):
    graph, rows, expected = scored_graph
    with kernel_sets.use_kernel_set(name):
        actual = run_graph(pickle.loads(pickle.dumps(graph)), make_batch(graph, rows))
    assert actual.tobytes() == expected.tobytes()


def test_weights_are_packed_at_the_first_run(rng):
    graph, rows = int8_graphs.build_gru(rng)
    descriptors = [node.weights["weight"].descriptor for node in graph.nodes]
    with Session(graph) as session:
        assert not any(descriptor.is_packed for descriptor in descriptors)
        session.run(make_batch(graph, rows))
    assert all(descriptor.is_packed for descriptor in descriptors)


def test_release_frees_every_plan(scored_graph):
    graph, rows, _ = scored_graph
    gc.collect()
    initial_count = StorageManager.live_count()
    with Session(graph, MULTITHREADED) as session:
        session.run(make_batch(graph, rows), threads=3)
        assert StorageManager.live_count() > initial_count
    assert StorageManager.live_count() == initial_count
    with pytest.raises(ReleasedError):
        session.run(make_batch(graph, rows))


@pytest.mark.parametrize("build_graph", GRAPH_BUILDERS.values(), ids=GRAPH_BUILDERS)
def test_dropped_session_is_freed_without_the_cycle_collector(rng, build_graph):
    graph, rows = build_graph(rng)
    gc.collect()
    gc.disable()
    try:
        initial_count = StorageManager.live_count()
        Session(graph).run(make_batch(graph, rows), threads=1)
        graph_reference = weakref.ref(graph)
        del graph
        assert graph_reference() is None
        assert StorageManager.live_count() == initial_count
    finally:
        gc.enable()


def test_interrupted_runs_leak_no_plans(rng):
    class InterruptingArray(np.ndarray):
        def __getitem__(self, index):
            raise KeyboardInterrupt

    graph, rows = int8_graphs.build_mlp_with_saturation_checks(rng)
    batch = make_batch(graph, rows)
    interrupting_batch = Batch({"x": batch.arrays["x"].view(InterruptingArray)})
    with Session(graph) as session:
        expected = session.run(batch, threads=1)
        gc.collect()
        initial_count = StorageManager.live_count()
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                session.run(interrupting_batch, threads=1)
        np.testing.assert_equal(session.run(batch, threads=1), expected)
        assert StorageManager.live_count() == initial_count
