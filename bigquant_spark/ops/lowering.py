"""The interface through which an operator adds its steps to a plan. `runtime.planner` implements it."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import (
    DataDescriptor,
    NativeMemory,
    Precision,
    QuantParams,
    StaticQuantParams,
    TensorBuffer,
    WeightDescriptor,
)
from bigquant_spark.native.memory import Releasable
from bigquant_spark.native.params import DataParams
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.native.steps import Extent, Step


class Lowering(Protocol):
    """A plan under construction. Buffers are reused, so request one only while lowering the node that uses it.

    Each `value` parameter is the name of a value in the graph.
    """

    quant_params: QuantParams
    max_tokens: int
    options: PlanOptions

    def get_type(self, value: str) -> TensorType: ...

    def get_capacity(self, value: str) -> int:
        """The maximum number of items of `value` in a micro-batch: rows, or tokens if it is ragged."""

    def get_static_qparams(self, value: str) -> StaticQuantParams | None:
        """The static quantization parameters that the graph assigns to `value`."""

    def read_value(self, value: str) -> TensorBuffer:
        """The buffer of `value` as it is stored, which is u8 if the buffer has quantization parameters."""

    def read_floats(self, value: str) -> NativeMemory:
        """The buffer of `value` in its own dtype, dequantized if it is stored as u8."""

    def load_gemm_input(
        self, value: str, params: DataParams, precision: Precision, pad_value: np.ndarray | None = None
    ) -> tuple[DataDescriptor, StaticQuantParams | None]:
        """Pads `value` and converts it to the precision of a GEMM.

        Args:
            value: The GEMM's input.
            params: The geometry of the GEMM's patches.
            precision: The GEMM's precision.
            pad_value: The padding of each channel, if it is not zero.

        Returns:
            The loaded input, and its quantization parameters if they are static.
        """

    def allocate_output(self, value: str) -> TensorBuffer:
        """A buffer for a kernel that can write both float32 and u8: u8 if `value` is statically quantized."""

    def allocate_output_in_place(self, value: str, operand: str) -> TensorBuffer:
        """As `allocate_output`, but reuses the buffer of `operand`, of the same type, if this is its last use."""

    def allocate_buffer(self, value: str, qparams: StaticQuantParams | None = None) -> NativeMemory:
        """A buffer for a kernel that writes `value` as u8 with `qparams`, or else in the value's own dtype."""

    def allocate_temporary(self, nbytes: int) -> NativeMemory:
        """A buffer of `nbytes` that only the current node uses."""

    def allocate_min_max(self, value: str) -> NativeMemory | None:
        """A buffer for each image's minimum and maximum, if a consumer quantizes `value` dynamically."""

    def alias_value(self, value: str, source: str, qparams: StaticQuantParams | None = None) -> None:
        """Makes `value` share the buffer of `source`, reinterpreted with `qparams` if they are given."""

    def add_constant(self, array: np.ndarray) -> NativeMemory:
        """Copies a small `array` to memory that the plan owns."""

    def get_shared_constant(
        self, node: Node, create: Callable[[], WeightDescriptor], key: str = "weight"
    ) -> WeightDescriptor:
        """The packed weights `key` of `node`, which `create` makes once for the plans of all threads."""

    def own_resource[R: Releasable](self, resource: R) -> R:
        """Releases `resource` together with the plan, and returns it."""

    def emit_step(self, step: Step) -> None:
        """Appends a kernel call."""

    def emit_numpy_step(self, node: Node) -> None:
        """Allocates the outputs of `node`, and appends a call of its NumPy definition."""

    def check_ids(self, value: str, entry_count: int) -> None:
        """Records an unknown id in the status of each row where `value` is outside [0, `entry_count`)."""

    def check_valid_mask(self, value: str) -> None:
        """Records a failed check in the status of each row where an element of `value` is false or NaN."""

    def record_fast_path(self, name: str) -> None:
        """Shows in the plan's description that the current node takes the fast path `name`."""


def get_item_extent(tensor_type: TensorType, work_items: int = 1) -> Extent:
    """The extent of a step with `work_items` for each item (row or token) of a value of `tensor_type`."""
    return Extent(work_items, tensor_type.is_ragged)


def get_vector_extent(tensor_type: TensorType) -> Extent:
    """The extent of a step with a work item for each vector along the last axis of `tensor_type`."""
    return get_item_extent(tensor_type, tensor_type.item_size // tensor_type.shape[-1])
