"""Constants, shapes, and operators that rearrange a whole tensor."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    expand_tensor,
)
from bigquant_spark.importers.common.tensor_ops.shapes import (
    reshape_tensor,
    squeeze_axes,
    transpose_tensor,
    unsqueeze_axes,
)
from bigquant_spark.importers.common.values import (
    Shape,
    Tensor,
    UnsupportedError,
    Value,
    bind_token_count,
    broadcast_shapes,
    merge_samples,
    pad_shape,
    require_constant,
    require_ints,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.registry import register_converter


@register_converter("Constant", folds_constants=True)
def convert_constant(
    builder: OnnxBuilder,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Value:
    ((name, constant),) = builder.node.attrs.items()
    if name.startswith("value_float"):
        return np.asarray(constant, np.float32)
    return np.asarray(constant, np.int64 if name.startswith("value_int") else None)


@register_converter("Identity", folds_constants=True)
def convert_identity(builder: OnnxBuilder, x: Value) -> Value:
    return x


@register_converter("Dropout", folds_constants=True)
def convert_dropout(
    builder: OnnxBuilder, x: Value, ratio: Any = 0.5, training_mode: Any = None, *, seed: int = 0
) -> Any:
    is_training = training_mode is not None and require_constant(training_mode).item()
    if is_training and (ratio is None or require_constant(ratio).item()):
        raise UnsupportedError("training_mode is true; export the model in evaluation mode")
    if TOKENS in x.shape:
        return x
    return x, np.broadcast_to(True, x.shape)


@register_converter("Shape", folds_constants=True)
def convert_shape(builder: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    lengths = builder.sampled_lengths
    samples = [np.array(bind_token_count(x.shape, length)[start:end], np.int64) for length in lengths]
    return merge_samples(samples, lengths)


@register_converter("Size", folds_constants=True)
def convert_size(builder: OnnxBuilder, x: Value) -> Value:
    lengths = builder.sampled_lengths
    samples = [np.array(math.prod(bind_token_count(x.shape, length)), np.int64) for length in lengths]
    return merge_samples(samples, lengths)


def remove_static_batch(builder: OnnxBuilder, x: Value, operands: Sequence[Value]) -> Value:
    """If `x` is a constant that repeats for each row of the file's static batch, returns one repetition.

    Args:
        builder: The graph under construction.
        x: One of `operands`.
        operands: The inputs of a node. The batch axis has size 1 in those that are tensors.
    """
    shapes = [pad_shape(operand.shape, len(x.shape)) for operand in operands if isinstance(operand, Tensor)]
    if not (shapes and isinstance(x, np.ndarray)):
        return x
    for axis in range(-x.ndim, 0):
        if x.shape[axis] == builder.static_batch_size and all(shape[axis] == 1 for shape in shapes):
            first_row = x.take([0], axis)
            if (x == first_row).all():
                builder.has_guessed_batch_axis = True
                return first_row
    return x


def _divide_by_batch_size(target: list[int], element_count: int, batch_size: int) -> list[int]:
    """Converts a target shape that contains the file's static `batch_size` to one for a batch of one."""
    if (-1 in target and target[0] != batch_size) or math.prod(target) == element_count:
        return target
    multiples = [axis for axis, size in enumerate(target) if size > 0 and size % batch_size == 0]
    batch_axis = min(multiples, key=lambda axis: target[axis] != batch_size, default=None)
    return [size // batch_size if axis == batch_axis else size for axis, size in enumerate(target)]


@register_converter("Reshape")
def convert_reshape(builder: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    batch_size = builder.static_batch_size

    def resolve_shape(input_shape: Shape, target: np.ndarray) -> list[int]:
        element_count = math.prod(input_shape)
        sizes = [
            input_shape[axis] if size == 0 and not allowzero else size
            for axis, size in enumerate(require_ints(target))
        ]
        if batch_size > 1 and sizes:
            row_sizes = _divide_by_batch_size(sizes, element_count, batch_size)
            is_batch_first = sizes[0] == batch_size and input_shape[:1] == (1,)
            if row_sizes != sizes and not is_batch_first:
                builder.has_guessed_batch_axis = True
            sizes = row_sizes
        return [element_count // -math.prod(sizes) if size == -1 else size for size in sizes]

    return reshape_tensor(x, builder.infer_shape(resolve_shape, x, shape))


@register_converter("Flatten")
def convert_flatten(builder: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    return reshape_tensor(
        x, builder.infer_shape(lambda shape: (math.prod(shape[:axis]), math.prod(shape[axis:])), x)
    )


@register_converter("Squeeze")
def convert_squeeze(builder: OnnxBuilder, x: Value, axes: Any = None) -> Value:
    return squeeze_axes(builder, x, axes)


@register_converter("Unsqueeze")
def convert_unsqueeze(builder: OnnxBuilder, x: Value, axes: Any) -> Value:
    return unsqueeze_axes(builder, x, axes)


@register_converter("Transpose")
def convert_transpose(builder: OnnxBuilder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return transpose_tensor(builder, x, range(len(x.shape))[::-1] if perm is None else perm)


@register_converter("Expand")
def convert_expand(builder: OnnxBuilder, x: Value, shape: Value) -> Value:
    def resolve_shape(input_shape: Shape, target: np.ndarray) -> Shape:
        return broadcast_shapes(input_shape, tuple(require_ints(target)))

    return expand_tensor(builder, x, builder.infer_shape(resolve_shape, x, shape))


@register_converter("Tile")
def convert_tile(builder: OnnxBuilder, x: Value, repeats: Value) -> Value:
    """Inserts an axis of size 1 before each axis, broadcasts it to the repeat count, and merges the two."""
    counts_and_sizes = list(zip(require_ints(repeats), x.shape, strict=True))
    interleaved = reshape_tensor(x, [new_size for size in x.shape for new_size in (1, size)])
    expanded = expand_tensor(builder, interleaved, tuple(itertools.chain.from_iterable(counts_and_sizes)))
    return reshape_tensor(
        expanded, [size if size == TOKENS else count * size for count, size in counts_and_sizes]
    )


def _validate_block_mode(mode: str) -> None:
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"mode={mode!r} must be 'DCR' or 'CRD'")


@register_converter("DepthToSpace")
def convert_depth_to_space(builder: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _validate_block_mode(mode)
    batch_size, channels, height, width = x.shape
    output_channels = channels // blocksize**2
    if mode == "DCR":
        channel_shape = (blocksize, blocksize, output_channels)
        permutation = (0, 3, 4, 1, 5, 2)
    else:
        channel_shape = (output_channels, blocksize, blocksize)
        permutation = (0, 1, 4, 2, 5, 3)
    blocks = transpose_tensor(
        builder, reshape_tensor(x, (batch_size, *channel_shape, height, width)), permutation
    )
    return reshape_tensor(blocks, (batch_size, output_channels, height * blocksize, width * blocksize))


@register_converter("SpaceToDepth")
def convert_space_to_depth(builder: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _validate_block_mode(mode)
    batch_size, channels, height, width = x.shape
    output_height = height // blocksize
    output_width = width // blocksize
    blocks = reshape_tensor(x, (batch_size, channels, output_height, blocksize, output_width, blocksize))
    blocks = transpose_tensor(builder, blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape_tensor(blocks, (batch_size, channels * blocksize**2, output_height, output_width))
