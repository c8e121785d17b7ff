"""Layers that reshape, slice, pad or reduce one tensor. Axis 0 is the batch, and negative axes count from the end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bigquant_spark.importers.common.tensor_ops.indexing import slice_axis
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import (
    reshape_tensor,
    squeeze_axes,
    transpose_tensor,
    unsqueeze_axes,
)
from bigquant_spark.importers.common.values import get_layout
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    normalize_row_axis,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.elementwise import ShapePreservingModule
from bigquant_spark.nn.layers.spatial import is_channels_last
from bigquant_spark.nn.module import Module
from bigquant_spark.passes.verifier import MAX_PADDING


def resolve_shape(shape: Sequence[int], element_count: int) -> list[int]:
    """Returns `shape` with its -1 replaced, so that it holds `element_count` elements."""
    sizes = [element_count // -math.prod(shape) if size == -1 else size for size in shape]
    if math.prod(sizes) != element_count or min(sizes, default=1) < 1 or list(shape).count(-1) > 1:
        raise ValueError(f"cannot reshape {element_count} elements to shape {tuple(shape)}")
    return sizes


def resolve_range(size: int, offset: int, length: int) -> range:
    """Returns the indices that Narrow's `offset` and `length` select out of `size`."""
    start = offset + size if offset < 0 else offset
    stop = start + length if length >= 0 else size + length + 1
    if not 0 <= start < stop <= size:
        raise ValueError(f"offset={offset} and length={length} are out of bounds for size {size}")
    return range(start, stop)


def _convert_to_tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return (int(value),) if isinstance(value, int | np.integer) else tuple(value)


@dataclass(eq=False, repr=False)
class Reshape(Module):
    """Reshapes each row.

    Args:
        shape: The new shape, without the batch axis. One size may be -1.
    """

    shape: int | Sequence[int]

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        batch_size, *row_shape = require_tensor(x).shape
        return reshape_tensor(
            x, (batch_size, *resolve_shape(_convert_to_tuple(self.shape), math.prod(row_shape)))
        )

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        shape = _convert_to_tuple(self.shape)
        return [] if -1 in shape else [shape]


class View(Reshape):
    """BigDL's other name for Reshape, with the same `shape` argument."""


@dataclass(eq=False, repr=False)
class Transpose(Module):
    """Swaps pairs of axes.

    Args:
        swaps: The pairs, which apply in order.
    """

    swaps: Sequence[Sequence[int]]

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        permutation = list(range(len(require_tensor(x).shape)))
        for swap in self.swaps:
            i, j = (normalize_row_axis(x, axis) for axis in swap)
            permutation[i], permutation[j] = permutation[j], permutation[i]
        return transpose_tensor(builder, x, permutation)


@dataclass(eq=False, repr=False)
class Reorder(Module):
    """Converts images between the layouts "NCHW" and "NHWC".

    Args:
        source: The layout of the input.
        target: The layout of the output.
    """

    source: str = "NCHW"
    target: str = "NHWC"

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        if is_channels_last(self.source) == is_channels_last(self.target):
            return x
        permutation = [self.source.index(axis) for axis in self.target]
        return transpose_tensor(builder, require_tensor(x, rank=4), permutation)


@dataclass(eq=False, repr=False)
class Select(Module):
    """Selects one index of an axis, and removes the axis.

    Args:
        axis: The axis.
        index: The index. A negative one counts from the end.
    """

    axis: int
    index: int

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return squeeze_axes(builder, Narrow(self.axis, self.index).build(builder, x), self.axis)


@dataclass(eq=False, repr=False)
class Narrow(Module):
    """Slices an axis.

    Args:
        axis: The axis.
        offset: The first index. A negative one counts from the end.
        length: The size of the slice. -1 extends it to the last index, -2 to the one before, and so on.
    """

    axis: int
    offset: int
    length: int = 1

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        axis = normalize_row_axis(x, self.axis)
        return slice_axis(builder, x, axis, resolve_range(x.shape[axis], self.offset, self.length))


@dataclass(eq=False, repr=False)
class Reverse(ShapePreservingModule):
    """Reverses the order along an axis.

    Args:
        axis: The axis.
    """

    axis: int = 1

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        axis = normalize_row_axis(x, self.axis)
        return slice_axis(builder, x, axis, range(x.shape[axis])[::-1])


@dataclass(eq=False, repr=False)
class Squeeze(Module):
    """Removes axes of size 1.

    Args:
        axes: The axes to remove if their size is 1. By default, all but the batch axis.
    """

    axes: int | Sequence[int] | None = None

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        candidates = (
            range(1, len(require_tensor(x).shape)) if self.axes is None else _convert_to_tuple(self.axes)
        )
        axes = [normalize_row_axis(x, axis) for axis in candidates]
        return squeeze_axes(builder, x, [axis for axis in axes if x.shape[axis] == 1])


@dataclass(eq=False, repr=False)
class Unsqueeze(Module):
    """Inserts an axis of size 1.

    Args:
        axis: The index of the new axis in the output.
    """

    axis: int

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        with_output_rank = unsqueeze_axes(builder, require_tensor(x), -1)
        return unsqueeze_axes(builder, x, normalize_row_axis(with_output_rank, self.axis))


@dataclass(eq=False, repr=False)
class Padding(Module):
    """Pads an axis with a constant.

    Args:
        axis: The axis.
        before: The number of elements to add at its start.
        after: The number of elements to add at its end.
        value: The constant.
    """

    axis: int
    before: int = 0
    after: int = 0
    value: float = 0.0

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        padded_axis = normalize_row_axis(x, self.axis)
        if max(self.before, self.after) > MAX_PADDING:
            raise ValueError(f"before={self.before} and after={self.after} must be at most {MAX_PADDING}")
        axes = get_layout(x.shape, padded_axis)
        widths = [(self.before, self.after) if axis == padded_axis else (0, 0) for axis in axes]
        return builder.apply_op("pad", x, axes, widths=widths, value=self.value)


@dataclass(eq=False, repr=False)
class _Reduction(Module):
    _kind: ClassVar[str]

    axis: int
    keep_axis: bool = False

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        y = reduce_axes(builder, self._kind, x, [normalize_row_axis(x, self.axis)])
        return y if self.keep_axis else squeeze_axes(builder, y, self.axis)


class Sum(_Reduction):
    """Computes the sum along `axis`. With `keep_axis`, the axis remains with size 1."""

    _kind = "sum"


class Mean(_Reduction):
    """Computes the mean along `axis`. With `keep_axis`, the axis remains with size 1."""

    _kind = "mean"


class Max(_Reduction):
    """Computes the maximum along `axis`. With `keep_axis`, the axis remains with size 1."""

    _kind = "max"


class Min(_Reduction):
    """Computes the minimum along `axis`. With `keep_axis`, the axis remains with size 1."""

    _kind = "min"
