"""Checks for shape rules. Each raises a `ModelError` that names the node, the parameter and its value."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Node, TensorType, Weight
from bigquant_spark.native import QuantizedTensor


def create_node_error(node: Node, message: str) -> ModelError:
    """The error that rejects `node` with `message`."""
    return ModelError(f"Layer {node.name!r} ({node.op}): {message}.")


def require_condition(condition: object, node: Node, message: str) -> None:
    """Rejects `node` with `message` unless `condition` is true."""
    if not condition:
        raise create_node_error(node, message)


def require_floats(node: Node, *input_types: TensorType) -> None:
    """Requires each of `input_types` to be float32."""
    for input_type in input_types:
        require_condition(input_type.dtype == "float32", node, f"the input must be float32, not {input_type}")


def require_image(node: Node, input_type: TensorType) -> None:
    """Requires `input_type` to be float32 with three axes of fixed length."""
    is_image = input_type.dtype == "float32" and len(input_type.shape) == 3 and not input_type.is_ragged
    require_condition(
        is_image, node, f"the input must be a float32 image with 3 fixed axes, not {input_type}"
    )


def require_last_axis(node: Node, input_type: TensorType) -> None:
    """Requires `input_type` to have a last axis of fixed length."""
    require_condition(
        input_type.item_shape, node, f"the input must have a last axis of fixed length, not {input_type}"
    )


def require_negative_axis(node: Node, input_type: TensorType) -> None:
    """Requires the attribute `axis` to index a fixed axis of `input_type`, counting from the end."""
    axis = node.attrs["axis"]
    rank = len(input_type.item_shape)
    require_condition(
        -rank <= axis < 0, node, f"axis must be from {-rank} to -1 for input {input_type}, not {axis}"
    )


def require_broadcastable(node: Node, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Requires the operands' `shapes` to broadcast, and returns the common shape."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        message = f"the operand shapes {', '.join(map(str, shapes))} do not broadcast"
        raise create_node_error(node, message) from None


def require_number(node: Node, key: str, minimum: float, maximum: float) -> None:
    """Requires the attribute `key` to be a number from `minimum` to `maximum`."""
    value = node.attrs[key]
    is_valid = type(value) in (int, float) and minimum <= value <= maximum
    require_condition(is_valid, node, f"{key} must be a number from {minimum} to {maximum}, not {value!r}")


def require_integer(node: Node, key: str, minimum: int, maximum: int) -> None:
    """Requires the attribute `key` to be an integer from `minimum` to `maximum`."""
    value = node.attrs[key]
    is_valid = type(value) is int and minimum <= value <= maximum
    require_condition(is_valid, node, f"{key} must be an integer from {minimum} to {maximum}, not {value!r}")


def require_choice(node: Node, key: str, choices: Collection[str]) -> None:
    """Requires the attribute `key` to be one of `choices`."""
    value = node.attrs[key]
    if value not in choices:
        raise create_node_error(node, f"{key} must be one of {sorted(choices)}, not {value!r}")


def require_array(node: Node, key: str) -> np.ndarray:
    """Requires the weight `key` to exist, and returns it as an array."""
    require_condition(key in node.weights, node, f"weight {key!r} is missing")
    return node.get_array(key)


def require_weight(node: Node, key: str, shape: tuple[int, ...], optional: bool = False) -> None:
    """Requires the weight `key` to be a float32 array of `shape`. If it is `optional`, it may be absent."""
    weight = node.weights.get(key)
    if weight is None and optional:
        return
    if not (isinstance(weight, np.ndarray) and weight.dtype == np.float32 and weight.shape == shape):
        raise create_node_error(
            node, f"weight {key!r} must be float32{list(shape)}, but is {describe_weight(weight)}"
        )


def require_quantizable_weight(node: Node, rank: int) -> tuple[int, ...]:
    """Requires the weight "weight" to be non-empty, float32 or quantized, and of `rank`. Returns its shape."""
    require_condition("weight" in node.weights, node, "weight 'weight' is missing")
    weight = node.weights["weight"]
    has_data = not weight.is_empty if isinstance(weight, QuantizedTensor) else weight.dtype == np.float32
    if not (has_data and weight.ndim == rank and weight.size):
        expected = f"float32 or quantized, with {rank} non-empty axes"
        raise create_node_error(node, f"weight 'weight' must be {expected}, but is {describe_weight(weight)}")
    return weight.shape


def describe_weight(weight: Weight | None) -> str:
    """The dtype and shape of `weight`, for an error message."""
    if weight is None:
        return "missing"
    if isinstance(weight, QuantizedTensor):
        return "empty" if weight.is_empty else f"quantized {weight.precision}{list(weight.shape)}"
    return f"{weight.dtype}{list(weight.shape)}"


@contextmanager
def node_error_context(node: Node) -> Iterator[None]:
    """Converts the exceptions that malformed attributes or weights cause into a `ModelError` that names `node`."""
    try:
        yield
    except (TypeError, ValueError, KeyError, IndexError, ZeroDivisionError, OverflowError) as error:
        if isinstance(error, ModelError) and str(error).startswith("Layer "):
            raise
        raise ModelError(f"Layer {node.name!r} ({node.op}) is malformed: {error}") from error
