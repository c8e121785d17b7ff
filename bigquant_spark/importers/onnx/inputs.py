"""The inputs of an ONNX graph: their batch axis, their shape for one row, and constants bound to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.common.values import Shape, Tensor
from bigquant_spark.passes.verifier import check_type


def parse_value_info(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor_type = value.type.tensor_type
    dtype = None
    if tensor_type.elem_type in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    axes = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor_type.shape.dim)
    return TensorSpec(value.name, dtype, axes if tensor_type.HasField("shape") else None)


def find_named_batch_axis(spec: TensorSpec) -> int | None:
    """Returns the first dynamic axis with "batch" in its name."""
    return next((axis for axis, size in enumerate(spec.axes or ()) if "batch" in str(size).lower()), None)


def select_batch_axis(spec: TensorSpec, requested: int | str | None, static_batch_size: int) -> int | None:
    """Returns the batch axis of an input, or None if the whole tensor is one row.

    Args:
        spec: The input.
        requested: The `batch_axis` option.
        static_batch_size: A first axis of this size counts as the batch, as does one of size 1.
    """
    if spec.axes == () or requested is None:
        return None
    if isinstance(requested, int):
        return min(requested, len(spec.axes) - 1) if spec.axes else requested
    if (named_axis := find_named_batch_axis(spec)) is not None:
        return named_axis
    if spec.axes is None or isinstance(spec.axes[0], str) or spec.axes[0] in (1, static_batch_size):
        return 0
    return None


def resolve_input_shape(
    spec: TensorSpec, batch_axis: int | None, row_shape: Any, allow_tokens: bool
) -> Shape:
    """Returns an input's shape for a batch of one.

    Args:
        spec: The input.
        batch_axis: Its batch axis, if it has one.
        row_shape: Its entry in the `input_shapes` option, or None.
        allow_tokens: Whether one axis may remain dynamic, as the token axis.

    Raises:
        InputError: `row_shape` does not match the declared shape, or too many axes are dynamic.
    """
    sizes = None
    if spec.axes is not None:
        sizes = [size for axis, size in enumerate(spec.axes) if axis != batch_axis]
    if row_shape is not None:
        if not (_is_static_shape(row_shape) and _is_compatible_shape(sizes, row_shape)):
            raise InputError(
                f"input_shapes[{spec.name!r}] is {row_shape}, which does not match the declared shape of one "
                f"row, {sizes}."
            )
        sizes = list(row_shape)
    max_dynamic_axes = 1 if allow_tokens else 0
    if sizes is None or len([size for size in sizes if isinstance(size, str)]) > max_dynamic_axes:
        raise InputError(
            f"Input {spec.name!r} has the dynamic shape {spec.axes}. Pass the shape of one row as "
            f"input_shapes={{{spec.name!r}: (...)}}; or, for token ids, a tokenizer or max_length. "
            "If a dynamic axis is the batch, pass its index as batch_axis."
        )
    shape = [TOKENS if isinstance(size, str) else size for size in sizes]
    if batch_axis is not None:
        shape.insert(batch_axis, 1)
    return tuple(shape)


def _is_static_shape(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(isinstance(size, int) and size > 0 for size in shape)


def _is_compatible_shape(declared: Sequence[int | str] | None, shape: Sequence[int]) -> bool:
    if declared is None:
        return True
    return len(declared) == len(shape) and all(
        isinstance(expected, str) or expected == actual
        for expected, actual in zip(declared, shape, strict=True)
    )


def parse_constant(spec: TensorSpec, value: Any) -> np.ndarray:
    """Converts an entry of the `constants` option to the input's dtype and shape. A scalar is broadcast."""
    try:
        array = np.asarray(value, spec.dtype)
        if array.dtype.kind in "biu" and not np.array_equal(array, value):
            raise ValueError(f"{spec.dtype} cannot represent {value!r}")
        if _is_compatible_shape(spec.axes, array.shape):
            return array
        return np.broadcast_to(array, [size if isinstance(size, int) else 1 for size in spec.axes or ()])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"constants[{spec.name!r}] does not match the input, of dtype {spec.dtype} and shape {spec.axes}: "
            f"{error}."
        ) from error


def add_tensor_input(
    builder: LayoutBuilder, name: str, dtype: np.dtype | None, shape: Shape, batch_axis: int | None
) -> Tensor:
    """Adds a graph input for an ONNX input of `shape`. Its rows lack `batch_axis` and have the tokens first."""
    if dtype is None:
        raise ModelError(f"Input {name!r} is not a tensor. Export the model with tensors as its inputs.")
    axes = [axis for axis in range(len(shape)) if axis != batch_axis]
    axes.sort(key=lambda axis: shape[axis] != TOKENS)
    row_shape = tuple(shape[axis] for axis in axes)
    is_token_ids = dtype == np.int64 and row_shape == (TOKENS,)
    # The preprocessors produce token ids and vocabulary ids as int32.
    dtype = np.dtype(np.int32) if is_token_ids or dtype.kind == "O" else builder.get_dtype(dtype)
    value = builder.add_input(name, dtype.name, row_shape)
    check_type(name, builder.types[value], builder.max_tokens)
    return builder.from_graph_value(value, axes, len(shape))
