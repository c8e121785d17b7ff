"""Runs a model's graph on batches of input tensors, and owns the native memory for that."""

from functools import cached_property

import numpy as np

from bigquant_spark.errors import ReleasedError
from bigquant_spark.graph import Graph
from bigquant_spark.model.input_limits import InputLimits, Limits
from bigquant_spark.native import MemoryOwner, QuantizedTensor
from bigquant_spark.preprocessing import ErrorCause, RowErrors
from bigquant_spark.runtime import Batch, Session
from bigquant_spark.runtime.float_fallback import convert_to_float, has_float_weights
from bigquant_spark.runtime.variable_size import VariableSizeBatch, VariableSizeSessions
from bigquant_spark.runtime.weight_store import WeightStore

Outputs = dict[str, np.ndarray]


class Executor:
    """A `Session`, and the handling of rows outside the input limits.

    Such a row is scored again in float if the graph has float weights, and is otherwise invalid.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.owner = MemoryOwner()
        weights = self.owner.own(WeightStore(graph))
        self.session = self.owner.own(Session(graph, weights=weights))
        self._variable_size_sessions = self.owner.own(VariableSizeSessions(self.session, weights))
        self.output_types = {name: self.session.types[value] for name, value in graph.outputs.items()}
        self.set_input_limits({})
        for node in graph.nodes:
            for weight in node.weights.values():
                if isinstance(weight, QuantizedTensor):
                    self.owner.own(weight)

    def set_input_limits(self, limits: Limits) -> None:
        self.input_limits = InputLimits(self.graph, limits)
        self.has_float_fallback = bool(limits) and has_float_weights(self.graph)
        self._rejects_outliers = bool(limits) and not self.has_float_fallback

    @cached_property
    def float_fallback(self) -> Session:
        """Created when a row first needs it. Threads that race here each create one, and all are owned."""
        return self.owner.own(Session(convert_to_float(self.graph)))

    def run_batch(self, batch: Batch, threads: int) -> tuple[Outputs, RowErrors]:
        """Returns the outputs for a validated `batch`, and the errors of the rows whose outputs are invalid."""
        if isinstance(batch, VariableSizeBatch):
            result = self._variable_size_sessions.run_with_status(batch, threads)
        else:
            result = self.session.run_with_status(batch, threads)
        if self.has_float_fallback and (outliers := self.input_limits.find_outliers(batch)) is not None:
            self.float_fallback.rescore_rows(batch, outliers, result, threads)
        errors = RowErrors()
        for row, detail in result.invalid_rows.items():
            errors[row] = ErrorCause.NON_FINITE_OUTPUT.format_error(detail)
        if self._rejects_outliers:
            errors.update(self.input_limits.find_errors(batch))
        return result.outputs, errors

    def check_not_released(self) -> None:
        if self.owner.is_released:
            raise ReleasedError("This model has been released. Load it again to use it.")
