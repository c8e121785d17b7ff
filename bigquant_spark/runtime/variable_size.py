"""Runs a graph on images of other sizes than the one that its input declares."""

import dataclasses
import threading

import numpy as np

from bigquant_spark.errors import InputError, ReleasedError
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.native import Engine
from bigquant_spark.runtime.batch import Batch, RunResult
from bigquant_spark.runtime.session import Session
from bigquant_spark.runtime.weight_store import WeightStore


class VariableSizeBatch(Batch):
    """A batch for a graph with one input, whose array holds an array of its own shape for each row."""

    def validate(self, graph: Graph) -> None:
        """Checks the input's name. `VariableSizeSessions` verifies the graph for each row's shape."""
        if len(graph.inputs) != 1 or self.arrays.keys() != graph.inputs.keys():
            raise InputError(f"The model's inputs are {list(graph.inputs)}, not {list(self.arrays)}.")


def resize_input(graph: Graph, shape: tuple[int, ...]) -> Graph:
    """Returns a graph with the same nodes, whose one input has `shape`."""
    inputs = {name: TensorType(input_type.dtype, shape) for name, input_type in graph.inputs.items()}
    return dataclasses.replace(graph, inputs=inputs)


class VariableSizeSessions:
    """Plans a graph for each input shape. The outputs' shapes must not depend on the input's.

    Args:
        session: The graph's session for the shape that it declares.
        weights: The packed weights of `session`, which all shapes share.
    """

    def __init__(self, session: Session, weights: WeightStore) -> None:
        self._graph = session.graph
        self._output_types = {name: session.types[value] for name, value in self._graph.outputs.items()}
        self._weights = weights
        self._idle_sessions: list[Session] = []  # the least recently used first
        self._lock = threading.Lock()
        self._is_released = False

    def run_with_status(self, batch: VariableSizeBatch, threads: int) -> RunResult:
        """As `Session.run_with_status`. The rows run one at a time."""
        ((input_name, rows),) = batch.arrays.items()
        result = RunResult({}, {})
        for name, output_type in self._output_types.items():
            result.outputs[name] = np.empty((len(rows), *output_type.shape), output_type.dtype)
        for index, row in enumerate(rows):
            session = self._acquire_session(row.shape)
            try:
                outputs, invalid_rows = session.run_with_status(Batch({input_name: row[None]}), threads)
            finally:
                self._return_session(session)
            for name, values in outputs.items():
                result.outputs[name][index] = values[0]
            if invalid_rows:
                result.invalid_rows[index] = invalid_rows[0]
        return result

    def _acquire_session(self, shape: tuple[int, ...]) -> Session:
        graph = resize_input(self._graph, shape)
        with self._lock:
            if self._is_released:
                raise ReleasedError("This model has been released.")
            for session in self._idle_sessions:
                if session.graph.inputs == graph.inputs:
                    self._idle_sessions.remove(session)
                    return session
        from bigquant_spark.passes import verify_graph  # which other models' workers do not import

        verify_graph(graph)
        return Session(graph, weights=self._weights)

    def _return_session(self, session: Session) -> None:
        # Each session has its own buffers. One more than the threads serves both orientations of one camera.
        with self._lock:
            self._idle_sessions.append(session)
            if self._is_released or len(self._idle_sessions) > Engine.model.pool_size + 1:
                self._idle_sessions.pop(0).release()

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            while self._idle_sessions:
                self._idle_sessions.pop().release()
