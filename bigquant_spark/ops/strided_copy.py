"""Lowers a copy between two NumPy views of a plan's buffers. Data movement and broadcasting both use it."""

import math
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import TensorType
from bigquant_spark.native import NativeMemory, TensorBuffer, kernel_set
from bigquant_spark.native.steps import Pointer, Step
from bigquant_spark.ops.lowering import Lowering, get_item_extent


class CopyStep(Step):
    kernel = "copy"
    source: Pointer
    target: Pointer
    source_item_stride: int
    target_item_stride: int
    run_bytes: int
    axis_count: int
    is_transpose: bool
    sizes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


class _CopyAxis(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


def can_copy(tensor_type: TensorType) -> bool:
    """Whether the copy kernel has enough axes for any view with the shape of `tensor_type`."""
    return len(tensor_type.item_shape) <= kernel_set().module.MAX_COPY_AXES


def view_items(plan: Lowering, value: str, buffer: TensorBuffer) -> np.ndarray:
    """Views `buffer` as the [capacity, ...] array of `value` in `plan`: u8 if the buffer is quantized."""
    value_type = plan.get_type(value)
    shape = (plan.get_capacity(value), *value_type.item_shape)
    elements = buffer.memory.get_view(np.uint8 if buffer.qparams else value_type.dtype)
    return elements[: math.prod(shape)].reshape(shape)


def build_copy_step(tensor_type: TensorType, source: np.ndarray, target: np.ndarray) -> CopyStep:
    """Builds the step that copies one [items, ...] view to another.

    Args:
        tensor_type: Determines whether the items are rows or tokens.
        source: A view with any strides.
        target: A view of the same shape and element size.
    """
    if (source.shape, source.itemsize) != (target.shape, target.itemsize):
        raise ValueError(f"cannot copy {source.dtype}{source.shape} to {target.dtype}{target.shape}")
    run_bytes = source.itemsize  # of the innermost run that is contiguous in both views
    axes: list[_CopyAxis] = []  # the others, innermost first
    for index in reversed(range(1, source.ndim)):
        axis = _CopyAxis(source.shape[index], source.strides[index], target.strides[index])
        if axis.size == 1:
            continue
        if not axes and axis.source_stride == axis.target_stride == run_bytes:
            run_bytes *= axis.size
        elif axes and _can_merge_axes(axes[-1], axis):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        else:
            axes.append(axis)
    transposed_axis = _find_transposed_axis(axes, run_bytes)
    if transposed_axis:
        axes.insert(1, axes.pop(transposed_axis))
    unused_axes = [_CopyAxis(1, 0, 0)] * (kernel_set().module.MAX_COPY_AXES - len(axes))
    sizes, source_strides, target_strides = zip(*axes, *unused_axes, strict=True)
    return CopyStep(
        extent=get_item_extent(tensor_type),
        source=source,
        target=target,
        source_item_stride=source.strides[0],
        target_item_stride=target.strides[0],
        run_bytes=run_bytes,
        axis_count=len(axes),
        is_transpose=transposed_axis is not None,
        sizes=sizes,
        source_strides=source_strides,
        target_strides=target_strides,
    )


def _find_transposed_axis(axes: list[_CopyAxis], run_bytes: int) -> int | None:
    """The index of the axis that the kernel can transpose with the innermost one in vector registers."""
    kernels = kernel_set().module
    if run_bytes != kernels.WORD_BYTES or not axes:
        return None
    if axes[0].target_stride != run_bytes or axes[0].size < kernels.VECTOR_LANES:
        return None
    for index, axis in enumerate(axes[1:], 1):
        if axis.source_stride == run_bytes and axis.size >= kernels.VECTOR_LANES:
            return index
    return None


def _can_merge_axes(inner: _CopyAxis, outer: _CopyAxis) -> bool:
    return (
        outer.source_stride == inner.size * inner.source_stride
        and outer.target_stride == inner.size * inner.target_stride
    )


def broadcast_value(plan: Lowering, value: str, output: str) -> NativeMemory:
    """A buffer of `plan` with the float32 `value`, broadcast to the shape of the value `output`."""
    floats = plan.read_floats(value)
    if plan.get_type(value).shape == plan.get_type(output).shape:
        return floats
    return _emit_broadcast(plan, view_items(plan, value, TensorBuffer(floats)), output)


def broadcast_constant(plan: Lowering, constant: np.ndarray, output: str) -> NativeMemory:
    """A buffer of `plan` with `constant` as float32, broadcast to every item of the value `output`."""
    shape = plan.get_type(output).item_shape
    item = plan.add_constant(np.broadcast_to(constant.astype(np.float32), shape))
    return _emit_broadcast(plan, item.get_view(np.float32).reshape(shape), output)


def _emit_broadcast(plan: Lowering, source: np.ndarray, output: str) -> NativeMemory:
    output_type = plan.get_type(output)
    memory = plan.allocate_temporary(plan.get_capacity(output) * output_type.item_size * source.itemsize)
    target = view_items(plan, output, TensorBuffer(memory))
    plan.emit_step(build_copy_step(output_type, np.broadcast_to(source, target.shape), target))
    return memory
