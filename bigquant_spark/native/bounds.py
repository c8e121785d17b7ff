"""Single-pass range checks of arrays, which take well under a microsecond for a small one."""

import numpy as np

from bigquant_spark.native.isa import kernel_set

_FLOAT32 = np.dtype(np.float32)


def is_all_finite(values: np.ndarray) -> bool:
    """Returns whether `values`, of any dtype, has no NaN or infinity."""
    if values.dtype == _FLOAT32 and values.flags.c_contiguous:
        return kernel_set().module.is_all_finite(values)
    return values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size


class Bounds:
    """Inclusive float32 bounds for each element of a row. `low` and `high` broadcast to the row's shape."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = (
            np.array(bound, _FLOAT32, order="C") for bound in np.broadcast_arrays(low, high)
        )
        self._kernel_arguments = self.low.ctypes.data, self.high.ctypes.data, self.low.size

    def is_any_outside(self, rows: np.ndarray) -> bool:
        """Returns whether any element of `rows`, as a float32, is NaN or outside its bounds."""
        return kernel_set().module.is_any_out_of_bounds(self._convert_rows(rows), *self._kernel_arguments)

    def find_rows_outside(self, rows: np.ndarray) -> np.ndarray:
        """Returns a mask of the `rows` that have such an element."""
        mask = np.zeros(len(rows), bool)
        kernel_set().module.mark_rows_out_of_bounds(
            self._convert_rows(rows), *self._kernel_arguments, mask.ctypes.data
        )
        return mask

    def _convert_rows(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != self.low.shape:
            raise ValueError(
                f"Each row has shape {rows.shape[1:]}, but the bounds have shape {self.low.shape}."
            )
        return np.ascontiguousarray(rows, _FLOAT32)
