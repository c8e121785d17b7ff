"""The values that an importer tracks while it converts a model, and their shapes.

A model is converted for a batch of one row, so no row can affect another. Every axis has a static size except
the token axis, whose size is `TOKENS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS

type Shape = tuple[int, ...]


class UnsupportedError(Exception):
    """This use of an operator cannot be converted. The importer adds the node's name to the message."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is computed at run time.

    Attributes:
        value: The name of the graph value that stores the elements, with its axes in `get_layout` order. It is
            empty for attention scores, because no graph value can have two token axes.
        shape: The shape in the source model, for a batch of one.
        dtype: The element type.
    """

    value: str
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True)
class LengthDependentConstant:
    """A constant that depends on the token count, such as a mask or a shape.

    It is evaluated at a few sequence lengths instead of symbolically: `samples[i]` is its value for
    `lengths[i]` tokens.
    """

    samples: tuple[np.ndarray, ...]
    lengths: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return merge_shapes([sample.shape for sample in self.samples], self.lengths)

    @property
    def dtype(self) -> np.dtype:
        return self.samples[0].dtype


type Value = Tensor | LengthDependentConstant | np.ndarray


def merge_samples(
    samples: Sequence[np.ndarray], lengths: tuple[int, ...]
) -> LengthDependentConstant | np.ndarray:
    """Combines one sample for each of `lengths` into a constant, which is an array if all are equal."""
    if all(np.array_equal(sample, samples[0]) for sample in samples[1:]):
        return samples[0]
    return LengthDependentConstant(tuple(samples), lengths)


def get_sample(value: Any, index: int) -> Any:
    """Returns a constant's value at the sampled length number `index`."""
    if isinstance(value, Tensor):
        raise UnsupportedError(f"input {value.value!r} must be constant, but it is computed at run time")
    return value.samples[index] if isinstance(value, LengthDependentConstant) else value


def require_constant(value: Any) -> np.ndarray:
    """Returns `value` as an array. Raises UnsupportedError if it depends on the row or on its token count."""
    if isinstance(value, LengthDependentConstant):
        raise UnsupportedError(
            f"an input must be constant, but it depends on the token count: for {value.lengths[0]} tokens it "
            f"starts with {value.samples[0].ravel()[:8].tolist()}"
        )
    return np.asarray(get_sample(value, 0))


def require_ints(value: Any) -> list[int]:
    return [int(element) for element in require_constant(value).ravel()]


def require_scalar(value: Any) -> float:
    return float(require_constant(value).item())


def format_shape(shape: Sequence[int]) -> str:
    """Formats a shape for an error message, such as "(1, tokens, 384)"."""
    return f"({', '.join('tokens' if size == TOKENS else str(size) for size in shape)})"


def bind_token_count(shape: Sequence[int], token_count: int) -> Shape:
    return tuple(token_count if size == TOKENS else size for size in shape)


def merge_shapes(shapes: Sequence[Sequence[int]], lengths: tuple[int, ...]) -> Shape:
    """Infers a shape from its samples at `lengths`. Each axis must be static or equal the token count."""
    merged = []
    for sizes in zip(*shapes, strict=True):
        if len(set(sizes)) == 1:
            merged.append(int(sizes[0]))
        elif sizes == lengths:
            merged.append(TOKENS)
        else:
            raise UnsupportedError(
                f"for {lengths[-1]} tokens a value has shape {tuple(shapes[-1])}; is max_length too large?"
            )
    return tuple(merged)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Like `np.broadcast_shapes`, but accepts `TOKENS` as a size."""
    rank = max(map(len, shapes))
    padded_shapes = [pad_shape(shape, rank) for shape in shapes]
    sizes_by_axis = [set(sizes) - {1} for sizes in zip(*padded_shapes, strict=True)]
    if any(len(sizes) > 1 for sizes in sizes_by_axis):
        raise ValueError(f"shapes {', '.join(map(format_shape, shapes))} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in sizes_by_axis)


def pad_shape(shape: Shape, rank: int) -> Shape:
    """Prepends axes of size 1 up to `rank`."""
    return (1,) * (rank - len(shape)) + shape


def get_layout(shape: Shape, *kept_axes: int) -> list[int]:
    """Returns the axes of `shape` in the order in which a graph value stores them.

    The token axis comes first, and axes of size 1 are dropped unless they are in `kept_axes`.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1 or axis in kept_axes]
    return sorted(axes, key=lambda axis: shape[axis] != TOKENS)


def get_layout_ending_in(shape: Shape, *last_axes: int) -> list[int]:
    """Like `get_layout`, but with `last_axes` at the end."""
    return [*(axis for axis in get_layout(shape) if axis not in last_axes), *last_axes]


def normalize_axis(x: Value, axis: int) -> int:
    """Converts a possibly negative axis of `x` to a non-negative one."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"shape {format_shape(x.shape)} has no axis {axis}")
    return axis % rank


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Floats of every width are computed in float32."""
    return np.dtype(np.float32) if "float" in dtype.name else dtype
