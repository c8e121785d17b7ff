"""Reshapes and transposes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.values import (
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    get_layout,
    normalize_axis,
    require_ints,
)


def _count_elements_around_tokens(shape: Sequence[int]) -> list[int]:
    """Returns the products of the sizes before, between and after the token axes."""
    counts = [1]
    for size in shape:
        if size == TOKENS:
            counts.append(1)
        else:
            counts[-1] *= size
    return counts


def reshape_tensor(x: Any, shape: Sequence[int]) -> Any:
    """Reshapes a tensor or an array without adding a node. `shape` has no wildcard."""
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    if _count_elements_around_tokens(x.shape) != _count_elements_around_tokens(shape):
        error_type = UnsupportedError if TOKENS in x.shape else ValueError
        raise error_type(f"one row of shape {format_shape(x.shape)} cannot become {format_shape(shape)}")
    return Tensor(x.value, tuple(shape), x.dtype)


def transpose_tensor(builder: LayoutBuilder, x: Value, permutation: Sequence[int]) -> Any:
    """Permutes the axes of `x`, like `np.transpose`."""
    if sorted(permutation) != list(range(len(x.shape))):
        raise ValueError(f"{list(permutation)} is not a permutation of the axes of {format_shape(x.shape)}")
    if isinstance(x, np.ndarray):
        return x.transpose(permutation)
    shape = tuple(x.shape[axis] for axis in permutation)
    value = builder.to_graph_value(x, [permutation[axis] for axis in get_layout(shape)])
    return Tensor(value, shape, x.dtype)


def transpose_matrices(builder: LayoutBuilder, x: Value) -> Any:
    """Swaps the last two axes."""
    rank = len(x.shape)
    return transpose_tensor(builder, x, [*range(rank - 2), rank - 1, rank - 2])


def squeeze_axes(builder: LayoutBuilder, x: Value, axes: Any = None) -> Any:
    """Removes one axis or several, by default all those of size 1."""
    if axes is None:
        removed = [axis for axis, size in enumerate(x.shape) if size == 1]
    else:
        removed = [normalize_axis(x, axis) for axis in require_ints(axes)]
    return reshape_tensor(x, [size for axis, size in enumerate(x.shape) if axis not in removed])


def unsqueeze_axes(builder: LayoutBuilder, x: Value, axes: Any) -> Any:
    """Inserts one axis of size 1 or several. `axes` are positions in the result."""
    inserted = require_ints(axes)
    shape = list(x.shape)
    rank = len(shape) + len(inserted)
    for axis in sorted(axis % rank for axis in inserted):
        shape.insert(axis, 1)
    return reshape_tensor(x, shape)
