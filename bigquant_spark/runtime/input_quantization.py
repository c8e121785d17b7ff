"""Converts values to the precision and the padded layout that a GEMM reads, once for all the layers that agree."""

import math
from collections.abc import Hashable
from functools import partial

import numpy as np

from bigquant_spark.native import (
    DataDescriptor,
    Desc,
    LinearDataParams,
    NativeMemory,
    Precision,
    StaticQuantParams,
    TensorBuffer,
)
from bigquant_spark.native.descriptors import DataBuffers, allocate_data_buffers
from bigquant_spark.native.gemm_lowering import build_input_step
from bigquant_spark.native.params import UINT8_MAX, DataParams
from bigquant_spark.ops.lowering import Lowering, get_item_extent, get_vector_extent
from bigquant_spark.runtime.buffer_assignment import BufferAssignment
from bigquant_spark.runtime.validity import ValidityTracker


class InputQuantizer:
    """Emits the steps that fill the data descriptors of a plan.

    Attributes:
        min_max_buffers: The ranges that the producers of these values find by min/max fusion.
    """

    def __init__(self, assignment: BufferAssignment, validity: ValidityTracker) -> None:
        self.min_max_buffers: dict[str, NativeMemory] = {}
        self._assignment = assignment
        self._validity = validity
        self._converted_inputs: dict[Hashable, DataBuffers] = {}

    def load_input(
        self,
        plan: Lowering,
        value: str,
        params: DataParams,
        precision: Precision,
        pad_value: np.ndarray | None,
    ) -> tuple[DataDescriptor, StaticQuantParams | None]:
        """Implements `plan.load_gemm_input`."""
        conv = params.as_convolution()
        has_gemm_layout = not any(conv.padding) and conv.layout == "NHWC"
        if precision == "int16" or (precision == "float32" and has_gemm_layout):
            source = TensorBuffer(plan.read_floats(value))
        else:
            source = plan.read_value(value)
        qparams = None
        if precision == "int8":
            qparams = source.qparams or plan.get_static_qparams(value)
        if qparams:
            self._validity.check_before_quantization(value, qparams)

        key = _build_conversion_key(value, params, precision, pad_value)
        if has_gemm_layout and (source.qparams or precision == "float32"):
            self._converted_inputs[key] = DataBuffers(source.memory, None)  # the GEMM reads it in place
        is_converted = key in self._converted_inputs
        if not is_converted:
            allocate = partial(self._assignment.allocate_memory, value)
            self._converted_inputs[key] = allocate_data_buffers(params, precision, allocate)
        buffers = self._converted_inputs[key]
        data = plan.own_resource(Desc.get(params, precision=precision, external_buffers=buffers))
        if not is_converted:
            self._emit_conversion(plan, value, source, data, qparams, pad_value)
        return data, qparams

    def _emit_conversion(
        self,
        plan: Lowering,
        value: str,
        source: TensorBuffer,
        data: DataDescriptor,
        qparams: StaticQuantParams | None,
        pad_value: np.ndarray | None,
    ) -> None:
        padding_row = None
        if pad_value is not None:
            padding_row = plan.add_constant(_build_padding_row(pad_value, data, qparams))
        min_max = None
        if isinstance(data.params, LinearDataParams):
            extent = get_vector_extent(plan.get_type(value))
        else:
            extent = get_item_extent(plan.get_type(value))
            if data.precision == "int8":
                min_max = self.min_max_buffers.pop(value, None)  # reading resets it, so it serves one step
        plan.emit_step(build_input_step(data, source, extent, qparams, padding_row, min_max))
        self._validity.check_saturation(value, TensorBuffer(data.buffers.data, qparams))


def _build_conversion_key(
    value: str, params: DataParams, precision: Precision, pad_value: np.ndarray | None
) -> Hashable:
    """Layers that differ only in their windows share a conversion, but an int16 scale depends on the window."""
    conv = params.as_convolution()
    row_bits = params.row_bits if isinstance(params, LinearDataParams) else None
    window = (math.prod(conv.kernel), conv.groups) if precision == "int16" else None
    pad_bytes = None if pad_value is None else pad_value.tobytes()
    return value, precision, conv.padding, conv.layout, row_bits, window, pad_bytes


def _build_padding_row(
    pad_value: np.ndarray, data: DataDescriptor, qparams: StaticQuantParams | None
) -> np.ndarray:
    if qparams:
        quantized = np.rint(pad_value / qparams.scale) + qparams.zero_point
        pad_value = np.clip(quantized, 0, UINT8_MAX).astype(np.uint8)
    elif data.precision != "float32":
        raise ValueError(
            f"the weight 'border' of an {data.precision} layer needs a statically quantized input"
        )
    return np.tile(pad_value, data.conv.padded_size[1])
