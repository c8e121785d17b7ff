"""Quantized weights, which pickle as portable bytes and re-create their native descriptor on unpickling."""

import math
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np

from bigquant_spark.errors import ModelError, ReleasedError
from bigquant_spark.native.descriptors import DataDescriptor, Desc, StoredWeights, WeightDescriptor
from bigquant_spark.native.isa import kernel_set
from bigquant_spark.native.params import INT16_MAX, WEIGHT_QMAX, DataParams, Precision, WeightParams

# Rounding works in float64, this many elements at a time, so that a large table needs no large temporary.
_ROUNDING_CHUNK_SIZE = 1 << 20


class QuantizedTensor:
    """Symmetric int8 or int16 weights with a scale for each row (first axis). int8 is stored as BigDL stores it.

    The constructor makes an empty tensor; `from_floats` and `from_bytes` make a filled one.

    Args:
        shape: The tensor's shape.
        params: The layer's geometry. With it, the tensor has a native descriptor, which is never pickled and
            which packs the weights when a model first runs. Without it, the tensor is an embedding table.
    """

    _descriptor: WeightDescriptor | DataDescriptor | None = None

    def __init__(self, shape: tuple[int, ...] = (), params: WeightParams | DataParams | None = None) -> None:
        self._assign_contents(tuple(shape), params, None)

    @classmethod
    def from_floats(
        cls,
        weights: np.ndarray,
        params: WeightParams | None = None,
        scale_inflation: np.ndarray | float = 1,
        precision: Precision = "int8",
    ) -> Self:
        """Quantizes each row of `weights`, rounding to nearest with ties up.

        Args:
            weights: Float weights, with the output channel as the first axis.
            params: As for the constructor.
            scale_inflation: A factor of at least 1 on the scale, for all rows or for each.
            precision: "int8" or "int16". With `params`, an int16 row's scale is inflated until its dot products
                cannot overflow int32.

        Raises:
            ModelError: A weight is not finite, or the shape does not match `params`.
        """
        rows = np.asarray(weights, np.float32).reshape(len(weights), -1)
        qmax = INT16_MAX if precision == "int16" else WEIGHT_QMAX
        if precision == "int16" and params:
            scale_inflation = np.maximum(scale_inflation, _compute_int16_scale_inflation(rows))
        max_of_row = np.asarray(scale_inflation, np.float32) * rows.max(axis=1)
        min_of_row = np.asarray(scale_inflation, np.float32) * rows.min(axis=1)
        abs_max = np.maximum(max_of_row, -min_of_row).astype(np.float64)
        if not np.isfinite(abs_max).all():
            raise ModelError(f"Row {np.isfinite(abs_max).argmin()} of the weights contains NaN or infinity.")
        abs_max[abs_max == 0] = 1
        data = np.empty(rows.shape, precision)
        sum_of_row = np.empty_like(max_of_row)
        rows_per_chunk = max(1, _ROUNDING_CHUNK_SIZE // rows.shape[1])
        for start in range(0, len(rows), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            data[chunk] = np.floor(rows[chunk] / abs_max[chunk, None] * qmax + 0.5)
            sum_of_row[chunk] = rows[chunk].cumsum(axis=1)[:, -1]  # left to right: sum() has no fixed order
        return cls.from_bytes(data.reshape(np.shape(weights)), max_of_row, min_of_row, sum_of_row, params)

    @classmethod
    def from_bytes(
        cls,
        data: np.ndarray,
        max_of_row: np.ndarray,
        min_of_row: np.ndarray,
        sum_of_row: np.ndarray,
        params: WeightParams | None = None,
    ) -> Self:
        """Wraps weights that are already quantized. Contiguous arrays are not copied, and must not change.

        Args:
            data: int8 or int16 weights, with the output channel as the first axis.
            max_of_row: The maximum of each row of the float weights.
            min_of_row: The minimum of each row.
            sum_of_row: The sum of each row.
            params: As for the constructor.

        Raises:
            ModelError: A dtype or shape is wrong, or a statistic is not finite.
        """
        if data.dtype not in (np.int8, np.int16) or data.ndim < 2:
            raise ModelError(
                f"data must be int8 or int16 with at least 2 axes, not {data.dtype} of shape {data.shape}."
            )
        statistics = [
            np.ascontiguousarray(array, np.float32) for array in (max_of_row, min_of_row, sum_of_row)
        ]
        for name, array in zip(StoredWeights._fields[1:], statistics, strict=True):
            if array.shape != data.shape[:1]:
                raise ModelError(
                    f"{name} has shape {array.shape}, but needs one value for each row: {data.shape[:1]}."
                )
            if not np.isfinite(array).all():
                raise ModelError(f"The weights' {name} contains NaN or infinity.")
        tensor = cls()
        tensor._assign_contents(data.shape, params, StoredWeights(np.ascontiguousarray(data), *statistics))
        return tensor

    def _assign_contents(
        self, shape: tuple[int, ...], params: WeightParams | DataParams | None, stored: StoredWeights | None
    ) -> None:
        descriptor = None if params is None else Desc.get(params, stored)
        self.release()
        self.shape = shape
        self.params = params
        self._descriptor = descriptor
        self._stored = stored
        self._read_values: Callable[[], np.ndarray] | None = None
        if stored is not None and isinstance(descriptor, WeightDescriptor):
            # Only the descriptor references the values, so that packing leaves one copy of them.
            self._stored = stored._replace(data=np.empty(0, stored.data.dtype))
            self._read_values = descriptor.read_values

    @property
    def is_empty(self) -> bool:
        return self._stored is None

    def _require_stored(self) -> StoredWeights:
        if self._stored is None:
            raise ModelError("This QuantizedTensor is empty.")
        return self._stored

    @property
    def stored(self) -> StoredWeights:
        """The values and the row statistics. Once the weights are packed, each access unpacks the values."""
        stored = self._require_stored()
        return stored._replace(data=self._read_values()) if self._read_values else stored

    @property
    def _optional_stored(self) -> StoredWeights | None:
        return None if self.is_empty else self.stored

    @property
    def data(self) -> np.ndarray:
        return self.stored.data

    @property
    def max_of_row(self) -> np.ndarray:
        return self._require_stored().max_of_row

    @property
    def min_of_row(self) -> np.ndarray:
        return self._require_stored().min_of_row

    @property
    def sum_of_row(self) -> np.ndarray:
        return self._require_stored().sum_of_row

    @property
    def precision(self) -> Precision:
        return cast(Precision, self._require_stored().data.dtype.name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def descriptor(self) -> WeightDescriptor | DataDescriptor:
        descriptor = self._descriptor
        if descriptor is None:
            raise ReleasedError("This QuantizedTensor has no descriptor: it was released, or has no params.")
        return descriptor

    def dequantize(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns the float32 values of the rows that `rows` indexes, by default all."""
        stored = self.stored
        scale = stored.compute_row_scales()[rows]
        return stored.data[rows] * scale.reshape(scale.shape + (1,) * (self.ndim - 1))

    def set(self, other: QuantizedTensor | None = None) -> Self:
        """Shares the values and the descriptor of `other`, or empties this tensor if `other` is None."""
        if other is None:
            self._assign_contents((), None, None)
        elif other._descriptor is None:
            self._assign_contents(other.shape, other.params, other._optional_stored)
        else:
            other._descriptor.add_reference()
            attributes = vars(other).copy()  # before the release, as `other` may be this tensor
            self.release()
            vars(self).update(attributes)
        return self

    def copy(self, other: QuantizedTensor) -> Self:
        """Makes this tensor a deep copy of `other`."""
        stored = None if other.is_empty else StoredWeights(*(array.copy() for array in other.stored))
        self._assign_contents(other.shape, other.params, stored)
        return self

    def release(self) -> None:
        """Releases the descriptor. The values stay, so the tensor can still be saved, copied or pickled."""
        descriptor = vars(self).pop("_descriptor", None)  # atomic, so that two releases drop one reference
        if descriptor is not None:
            descriptor.release()

    def __del__(self) -> None:
        self.release()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.shape, self.params, self._optional_stored

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._assign_contents(*state)

    def _get_comparison_key(self) -> tuple[Any, ...]:
        return self.shape, self.params, *(array.tobytes() for array in self._optional_stored or ())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantizedTensor):
            return NotImplemented
        return self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def __repr__(self) -> str:
        suffix = ", empty" if self.is_empty else ""
        return f"QuantizedTensor(shape={self.shape}, params={self.params}{suffix})"


def _compute_int16_scale_inflation(rows: np.ndarray) -> np.ndarray:
    """Returns the factor on each row's scale that gives it the largest L2 norm that the int16 GEMM allows."""
    # cumsum adds in a fixed order, which sum does not.
    norms = np.array([np.sqrt(np.square(row, dtype=np.float64).cumsum()[-1]) for row in rows])
    # A row of zeros needs no inflation, and `from_floats` rejects non-finite rows.
    with np.errstate(invalid="ignore"):
        inflation = norms / np.abs(rows).max(axis=1) * (INT16_MAX / kernel_set().module.MAX_INT16_NORM)
    return np.nan_to_num(inflation)
