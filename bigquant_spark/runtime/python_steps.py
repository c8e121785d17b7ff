"""The steps of a plan that run in Python, between its native programs."""

import math
from typing import ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import NativeMemory
from bigquant_spark.native.bounds import is_all_finite
from bigquant_spark.ops import evaluate_node
from bigquant_spark.ops.validation import node_error_context
from bigquant_spark.ops.validity import SENTINELS, find_failed_checks
from bigquant_spark.runtime.row_status import RowFlag, RowStatus

# By dtype, because looking up a dtype's name takes longer than a small model does for a row.
_INTEGER_SENTINELS = {np.dtype(name): value for name, value in SENTINELS.items() if name != "float32"}


class BufferView:
    """A buffer as a NumPy array. It is created once, since that costs more than scoring a row of a small model.

    Args:
        memory: The buffer.
        tensor_type: The type of the value in it.
        capacity: The maximum number of items.
    """

    def __init__(self, memory: NativeMemory, tensor_type: TensorType, capacity: int) -> None:
        shape = (capacity, *tensor_type.item_shape)
        self.array = memory.get_view(tensor_type.dtype)[: math.prod(shape)].reshape(shape)
        self.type = tensor_type
        self.is_ragged = tensor_type.is_ragged

    def get_items(self, row_count: int, token_offsets: np.ndarray | None) -> np.ndarray:
        """Returns the items of a micro-batch with `row_count` rows and these `token_offsets`."""
        if self.is_ragged and token_offsets is not None:
            return self.array[: token_offsets[-1]]
        return self.array[:row_count]


class PythonStep:
    """The base of the steps that run in Python. `kernel` is the step's name in a plan's description."""

    kernel: ClassVar[str]

    def run(self, row_count: int, token_offsets: np.ndarray | None) -> None:
        """Runs the step on a micro-batch with `row_count` rows and these `token_offsets`."""
        raise NotImplementedError


class NumpyStep(PythonStep):
    """Computes a node that has no kernel, by its NumPy definition."""

    kernel = "numpy"

    def __init__(self, node: Node, inputs: list[BufferView], outputs: list[BufferView]) -> None:
        self._node = node
        self._inputs = inputs
        self._outputs = outputs

    def run(self, row_count: int, token_offsets: np.ndarray | None) -> None:
        with node_error_context(self._node):
            inputs = [view.get_items(row_count, token_offsets) for view in self._inputs]
            outputs = evaluate_node(self._node, inputs, token_offsets)
            for view, output in zip(self._outputs, outputs, strict=True):
                view.get_items(row_count, token_offsets)[...] = output


class MaskCheckStep(PythonStep):
    """Flags the rows in which an element of a validity mask is false, or for a float mask NaN."""

    kernel = "mask_check"

    def __init__(self, mask: BufferView, status: RowStatus, reason: str) -> None:
        self._mask = mask
        self._status = status
        self._reason = reason

    def run(self, row_count: int, token_offsets: np.ndarray | None) -> None:
        is_invalid = find_failed_checks(self._mask.get_items(row_count, token_offsets))
        if np.count_nonzero(is_invalid):
            offsets = token_offsets if self._mask.is_ragged else None
            self._status.flag_elements(is_invalid, offsets, RowFlag.MASKED, self._reason)


def find_invalid_elements(output: np.ndarray) -> np.ndarray | None:
    """Returns a mask of the elements of `output` that are not results, or None if there are none.

    Those are NaN and infinity, and the lowest int32 or int64, which is the sentinel of an invalid row.
    """
    if output.dtype in _INTEGER_SENTINELS:
        is_sentinel = output == _INTEGER_SENTINELS[output.dtype]
        return is_sentinel if np.count_nonzero(is_sentinel) else None
    return None if is_all_finite(output) else ~np.isfinite(output)
