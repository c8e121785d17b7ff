"""Measures the L2 error of the output of each weighted layer that two models have in common."""

import contextlib
from collections import defaultdict
from typing import Self

import numpy as np

from bigquant_spark.graph import Graph, Node
from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.quantization.accuracy.error_statistics import compute_relative_l2_error
from bigquant_spark.quantization.transforms.channel_rescaling import is_rescaled_value
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.instrumentation import InstrumentedSession, ValueReader
from bigquant_spark.runtime.saturation_retry import convert_to_dynamic_quantization

# All the layers' outputs are in memory together, for as many rows as have this many elements.
_MAX_BUFFERED_ELEMENTS = 1 << 22


class LayerErrorAccumulator:
    """Accumulates per-channel inner products of the layers' outputs. Use it as a context manager.

    Args:
        reference: The model that gives the expected outputs.
        model: The model to measure. Layers are matched by name.
    """

    def __init__(self, reference: Model, model: Model) -> None:
        self.row_count = 0
        self._exit_stack = contextlib.ExitStack()
        self._reference_session = self._open_session(reference.graph)
        self._session = self._open_session(model.graph)
        self._dynamic_session = None
        if model.graph.has_saturation_checks:
            self._dynamic_session = self._open_session(convert_to_dynamic_quantization(model.graph))
        self._float_session = None
        if isinstance(model, QuantizedModel) and model.has_float_fallback:
            self._float_session = self._open_session(model.float_fallback.graph)
            self._input_limits = model.input_limits

        reference_outputs = _find_layer_outputs(reference.graph)
        outputs = _find_layer_outputs(model.graph)
        self._layer_types = {
            name: self._session.types[value]
            for name, value in outputs.items()
            if name in reference_outputs
            and self._reference_session.types[reference_outputs[name]] == self._session.types[value]
        }
        self._rescaled_layers = {
            name
            for name in self._layer_types
            if is_rescaled_value(outputs[name]) or is_rescaled_value(reference_outputs[name])
        }
        max_tokens = reference.graph.max_tokens
        row_size = sum(layer_type.get_max_row_size(max_tokens) for layer_type in self._layer_types.values())
        self._chunk_rows = max(1, _MAX_BUFFERED_ELEMENTS // max(row_size, 1))
        # By layer, [3, channels]: expected * expected, expected * actual and actual * actual.
        self._inner_products: dict[str, np.ndarray] = {}

    def add_batch(self, batch: Batch) -> None:
        """Measures each row of `batch` in the graph that gives its result: static, dynamic or float."""
        self.row_count += batch.row_count
        is_float = np.zeros(batch.row_count, bool)
        if self._float_session:
            outlier_rows = self._input_limits.find_outliers(batch)
            if outlier_rows is not None:
                is_float[outlier_rows] = True
        is_saturated = np.zeros(batch.row_count, bool)
        if self._dynamic_session:
            is_saturated[self._session.run(batch, lambda node, read_value: None)] = True

        self._add_rows(self._session, batch, ~is_saturated & ~is_float)
        if self._dynamic_session:
            self._add_rows(self._dynamic_session, batch, is_saturated & ~is_float)
        if self._float_session:
            self._add_rows(self._float_session, batch, is_float)

    def compute_error(self, layer_name: str) -> float | None:
        """Returns the relative L2 error of a layer's output, or None if the models do not share that layer."""
        if layer_name not in self._inner_products:
            return None
        expected_squares, cross_products, actual_squares = self._inner_products[layer_name]
        scale: np.ndarray | float = 1
        if layer_name in self._rescaled_layers:
            # The file does not store the factors of cross-layer equalization, so least squares estimates them.
            scale = np.divide(
                cross_products, actual_squares, out=np.zeros_like(cross_products), where=actual_squares > 0
            )
        squared_error = float(
            (expected_squares - 2 * scale * cross_products + scale**2 * actual_squares).sum()
        )
        return compute_relative_l2_error(max(squared_error, 0), float(expected_squares.sum()))

    def _open_session(self, graph: Graph) -> InstrumentedSession:
        return self._exit_stack.enter_context(InstrumentedSession(graph))

    def _add_rows(self, session: InstrumentedSession, batch: Batch, row_mask: np.ndarray) -> None:
        rows = np.flatnonzero(row_mask)
        for start in range(0, len(rows), self._chunk_rows):
            chunk = batch.take_rows(session.graph, rows[start : start + self._chunk_rows])
            expected_outputs = self._record_outputs(self._reference_session, chunk)
            actual_outputs = self._record_outputs(session, chunk)
            for name in self._layer_types:
                expected = np.concatenate(expected_outputs[name], dtype=np.float64)
                actual = np.concatenate(actual_outputs[name], dtype=np.float64)
                pairs = (expected, expected), (expected, actual), (actual, actual)
                products = np.array([np.einsum("vc,vc->c", *pair) for pair in pairs])
                self._inner_products[name] = self._inner_products.get(name, 0) + products

    def _record_outputs(self, session: InstrumentedSession, batch: Batch) -> dict[str, list[np.ndarray]]:
        """Returns each layer's output for each micro-batch, as [vectors, channels]."""
        outputs = defaultdict(list)

        def observe_node(node: Node, read_value: ValueReader) -> None:
            if node.name in self._layer_types:
                output = read_value(node.output)
                outputs[node.name].append(output.reshape(-1, output.shape[-1]).copy())

        session.run(batch, observe_node)
        return outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()


def _find_layer_outputs(graph: Graph) -> dict[str, str]:
    return {node.name: node.output for node in graph.nodes if "weight" in node.weights}
