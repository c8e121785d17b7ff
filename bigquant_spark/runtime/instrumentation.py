"""Runs a graph on the native kernels and shows each node's values to an observer, for calibration and comparison."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.native import MemoryOwner, StaticQuantParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.ops import infer_types
from bigquant_spark.runtime.batch import Batch
from bigquant_spark.runtime.micro_batches import choose_capacity, split_batch
from bigquant_spark.runtime.planner import Planner
from bigquant_spark.runtime.python_steps import BufferView, PythonStep
from bigquant_spark.runtime.weight_store import WeightStore

# Returns a node's first input, or one of its outputs, dequantized and as [items, ...]. The array is valid until
# the observer returns. A binary node may have overwritten its input.
ValueReader = Callable[[str], np.ndarray]
Observer = Callable[[Node, ValueReader], None]

# Fused nodes never store their intermediate values.
_OPTIONS = PlanOptions(
    block_fusion=FastPath.DISABLED, columnar=FastPath.DISABLED, copy_fusion=FastPath.DISABLED
)
# Observers sum over each micro-batch. So that calibration gives the same model on every CPU, the micro-batches do
# not follow the kernel set's own tile.
_TILE_ROWS = 6


class InstrumentedSession:
    """A single-threaded plan for `graph` that calls an observer after each node of each micro-batch."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.types = infer_types(graph)
        self._capacity = choose_capacity(graph, self.types)
        self._owner = MemoryOwner()
        # Shared with the steps. A reference to `self` would be a cycle, which delays freeing the buffers.
        self._observers: list[Observer] = []
        weights = self._owner.own(WeightStore(graph))
        planner = Planner(graph, self.types, self._capacity, _OPTIONS, weights, self._owner)
        self._plan = planner.build_plan(partial(_emit_observer_step, planner, self._observers))

    def run(self, batch: Batch, observer: Observer) -> list[int]:
        """Scores `batch`, and calls `observer` with each node and a reader of its values.

        Returns:
            The saturated rows, which a `Session` would score again.
        """
        batch.validate(self.graph)
        self._observers[:] = [observer]
        return self._plan.run_for_effects(batch, split_batch(batch, self._capacity, 1, _TILE_ROWS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owner.release()


class _ObserverStep(PythonStep):
    kernel = "observer"

    def __init__(
        self,
        node: Node,
        values: dict[str, tuple[BufferView, StaticQuantParams | None]],
        observers: list[Observer],
    ) -> None:
        self._node = node
        self._values = values
        self._observers = observers

    def run(self, row_count: int, token_offsets: np.ndarray | None) -> None:
        def read_value(value: str) -> np.ndarray:
            view, qparams = self._values[value]
            items = view.get_items(row_count, token_offsets)
            if qparams is None:
                return items
            return np.subtract(items, qparams.zero_point, dtype=np.float32) * qparams.scale

        for observer in self._observers:
            observer(self._node, read_value)


def _emit_observer_step(planner: Planner, observers: list[Observer], node: Node) -> None:
    values = {}
    for value in (*node.inputs[:1], *node.outputs):
        memory, qparams = planner.read_value(value)
        tensor_type = planner.get_type(value)
        stored_type = TensorType("uint8", tensor_type.shape) if qparams else tensor_type
        values[value] = BufferView(memory, stored_type, planner.get_capacity(value)), qparams
    planner.emit_step(_ObserverStep(node, values, observers))
