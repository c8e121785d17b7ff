"""Activities: BigDL's term for the input or output of a layer, which is a tensor or a table.

A table is a list of activities. The tensors are NumPy arrays in `forward` and `backward`, and symbolic
`Tensor`s while a graph is built.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.values import Tensor, normalize_axis

type Activity = Any
# The shape of one row, with a name such as "height" in place of each unknown size.
type PartialShape = tuple[int | str, ...]

MAX_TABLE_DEPTH = 32


def convert_to_activity(x: Any) -> Activity:
    """Converts a list or tuple of arrays to a table, and anything else, such as a list of numbers, to an array."""
    if isinstance(x, list | tuple) and x and isinstance(x[0], np.ndarray | list | tuple):
        entries = [convert_to_activity(entry) for entry in x]
        if isinstance(x[0], np.ndarray) or isinstance(entries[0], list):
            return entries
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise InputError(f"The rows of an input differ in length: {error}") from error
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"A layer takes arrays of numbers, or lists of those, not {type(x).__name__}.")
    return array


def iterate_tensors(x: Activity, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors of an activity, depth first."""
    if not isinstance(x, list):
        yield x
    elif not x or depth > MAX_TABLE_DEPTH:
        raise ValueError(f"a table is empty, or nested more than {MAX_TABLE_DEPTH} deep")
    else:
        for entry in x:
            yield from iterate_tensors(entry, depth + 1)


def map_tensors(function: Callable[[Any], Any], x: Activity) -> Activity:
    """Applies `function` to each tensor, and keeps the nesting of the tables."""
    return [map_tensors(function, entry) for entry in x] if isinstance(x, list) else function(x)


def require_tensor(x: Activity, rank: int | None = None) -> Tensor:
    """Returns `x`, which must be a tensor. `rank` includes the batch axis."""
    if isinstance(x, list):
        raise ValueError(f"expected a tensor, got a table of {len(x)} entries")
    if rank is not None and len(x.shape) != rank:
        raise ValueError(f"expected {rank} axes including the batch axis, got {len(x.shape)}")
    return x


def require_table(x: Activity) -> list[Any]:
    if not isinstance(x, list):
        raise ValueError(f"expected a table of tensors, got one tensor of shape {tuple(x.shape)}")
    return x


def normalize_row_axis(x: Activity, axis: int) -> int:
    """Returns `axis` of the tensor `x` as a positive index, and rejects the batch axis."""
    index = normalize_axis(require_tensor(x), axis)
    if index == 0:
        raise ValueError(f"axis {axis} is the batch axis, and rows are scored independently")
    return index
