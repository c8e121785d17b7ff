"""Layers that create, index or merge tables, which are lists of tensors."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.nn.activity import (
    Activity,
    iterate_tensors,
    normalize_row_axis,
    require_table,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.shapes import Narrow, Select, Sum, resolve_range
from bigquant_spark.nn.module import Module
from bigquant_spark.passes.verifier import MAX_NODES


def _require_operands(x: Activity) -> list[Tensor]:
    """Returns the tensors of a flat table. A single tensor counts as a table of one."""
    operands = list(map(require_tensor, x)) if isinstance(x, list) else [x]
    if len({(len(operand.shape), operand.shape[0]) for operand in operands}) > 1:
        raise ValueError(f"the shapes {[operand.shape for operand in operands]} differ in rank or batch size")
    return operands


class _ElementwiseMerge(Module):
    _kind: ClassVar[str]  # of the `binary` operator

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return functools.reduce(functools.partial(apply_binary, builder, self._kind), _require_operands(x))


class CAddTable(_ElementwiseMerge):
    """Adds the tensors of a table. Axes of size 1 broadcast."""

    _kind = "add"


class CSubTable(_ElementwiseMerge):
    """Subtracts the other tensors of a table from the first. Axes of size 1 broadcast."""

    _kind = "sub"


class CMulTable(_ElementwiseMerge):
    """Multiplies the tensors of a table element-wise. Axes of size 1 broadcast."""

    _kind = "mul"


class CDivTable(_ElementwiseMerge):
    """Divides the first tensor of a table by the others. Axes of size 1 broadcast."""

    _kind = "div"


class CMaxTable(_ElementwiseMerge):
    """Computes the element-wise maximum of the tensors of a table. Axes of size 1 broadcast."""

    _kind = "max"


class CMinTable(_ElementwiseMerge):
    """Computes the element-wise minimum of the tensors of a table. Axes of size 1 broadcast."""

    _kind = "min"


class CAveTable(Module):
    """Computes the element-wise mean of the tensors of a table. Axes of size 1 broadcast."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_affine(builder, CAddTable().build(builder, x), 1 / len(_require_operands(x)))


class DotProduct(Module):
    """Computes the dot product for each row of a table of two [batch, features] tensors."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        left, right = require_table(x)
        return Sum(1).build(builder, CMulTable().build(builder, [require_tensor(left, rank=2), right]))


@dataclass(eq=False, repr=False)
class JoinTable(Module):
    """Concatenates the tensors of a table.

    Args:
        axis: The axis to concatenate along.
    """

    axis: int

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        operands = _require_operands(x)
        axis = normalize_row_axis(operands[0], self.axis)
        shapes = [operand.shape for operand in operands]
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            raise ValueError(f"the shapes {shapes} differ outside axis {axis}")
        return concat_tensors(builder, *operands, axis=axis)


@dataclass(eq=False, repr=False)
class SplitTable(Module):
    """Splits a tensor into a table with one entry for each index of an axis.

    Args:
        axis: The axis to split.
        keep_axis: Whether the axis remains in each entry, with size 1.
    """

    axis: int
    keep_axis: bool = False

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        axis = normalize_row_axis(x, self.axis)
        if x.shape[axis] > MAX_NODES:
            raise ValueError(f"axis {axis} would split into more than {MAX_NODES:,} tensors")
        slice_class = Narrow if self.keep_axis else Select
        return [slice_class(axis, index).build(builder, x) for index in range(x.shape[axis])]


@dataclass(eq=False, repr=False)
class BifurcateSplitTable(Module):
    """Splits a tensor into a table of two halves. For an odd size, the second is the larger.

    Args:
        axis: The axis to split.
    """

    axis: int

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        axis = normalize_row_axis(x, self.axis)
        half = x.shape[axis] // 2
        return [Narrow(axis, 0, half).build(builder, x), Narrow(axis, half, -1).build(builder, x)]


@dataclass(eq=False, repr=False)
class SelectTable(Module):
    """Selects one entry of a table.

    Args:
        index: The index. A negative one counts from the end.
    """

    index: int

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return require_table(x)[self.index]


@dataclass(eq=False, repr=False)
class NarrowTable(Module):
    """Slices a table.

    Args:
        offset: The index of the first entry. A negative one counts from the end.
        length: The number of entries. -1 extends the slice to the last entry, -2 to the one before, and so on.
    """

    offset: int
    length: int = 1

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return [x[index] for index in resolve_range(len(require_table(x)), self.offset, self.length)]


class FlattenTable(Module):
    """Flattens nested tables into one table of tensors."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return list(iterate_tensors(require_table(x)))
