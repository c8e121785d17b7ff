"""The range of input values that a calibrated model scores in integers. docs/quantization.md says how it is set."""

from collections.abc import Mapping

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.native.bounds import Bounds
from bigquant_spark.preprocessing import ErrorCause, RowErrors
from bigquant_spark.runtime.batch import Batch, find_token_rows

# By input name: "low" and "high", as nested lists that broadcast over one item. The model file stores it as it is.
Limits = Mapping[str, Mapping[str, list]]


class InputLimits:
    """Finds the rows that have an input value outside `limits`."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._input_types = graph.inputs
        self._bounds = {}
        for name, input_limits in limits.items():
            shape = graph.inputs[name].item_shape
            low = np.broadcast_to(np.asarray(input_limits["low"], np.float32), shape)
            high = np.broadcast_to(np.asarray(input_limits["high"], np.float32), shape)
            if not (low <= high).all():
                raise ModelError(f"The limits of input {name!r} allow no value: low is not at most high.")
            self._bounds[name] = Bounds(low, high)

    def find_outliers(self, batch: Batch) -> np.ndarray | None:
        """The sorted indices of the rows outside the limits, or None if there are none."""
        outliers = None
        for name, bounds in self._bounds.items():
            if bounds.is_any_outside(batch.arrays[name]):
                items = np.flatnonzero(bounds.find_rows_outside(batch.arrays[name]))
                rows = np.unique(self._find_rows(batch, name, items))
                outliers = rows if outliers is None else np.union1d(outliers, rows)
        return outliers

    def find_errors(self, batch: Batch) -> RowErrors:
        """An error for each row outside the limits, which names its first such value."""
        errors = RowErrors()
        for name, bounds in self._bounds.items():
            values = batch.arrays[name]
            if not bounds.is_any_outside(values):
                continue
            is_outside = ((values < bounds.low) | (values > bounds.high)).reshape(len(values), -1)
            items = np.flatnonzero(is_outside.any(axis=1))
            for item, row in zip(items, self._find_rows(batch, name, items).tolist(), strict=True):
                index = tuple(map(int, np.unravel_index(is_outside[item].argmax(), bounds.low.shape)))
                detail = (
                    f"{name}{list(index) or ''} is {values[item][index]:g}, outside {bounds.low[index]:g} to "
                    f"{bounds.high[index]:g}; calibrate on such rows too, or quantize without calibration"
                )
                errors.setdefault(row, ErrorCause.UNCALIBRATED.format_error(detail))
        return errors

    def _find_rows(self, batch: Batch, input_name: str, items: np.ndarray) -> np.ndarray:
        """The row of each item: an item is a token if the input is ragged, and otherwise a row."""
        if self._input_types[input_name].is_ragged and batch.token_offsets is not None:
            return find_token_rows(batch.token_offsets, items)
        return items
