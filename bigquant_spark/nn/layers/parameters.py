"""Initializes and validates layer parameters, which are float arrays or the int8 weights of a BigDL file."""

import math
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.native import LinearWeightParams, QuantizedTensor
from bigquant_spark.native.descriptors import StoredWeights


def initialize_parameter(value: Any, shape: tuple[int, ...], fan_in: int) -> Any:
    """Returns `value`, or if that is None, samples from the uniform distribution on ±1 / sqrt(`fan_in`)."""
    if value is not None:
        return value if isinstance(value, StoredWeights) else np.asarray(value)
    if min(*shape, fan_in) < 1:
        raise ModelError(f"A layer's sizes must be positive, but its weights would have shape {shape}.")
    return (np.random.default_rng().uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(np.float32)


def initialize_bias(bias: Any, with_bias: bool, size: int, fan_in: int) -> Any:
    """As `initialize_parameter`, but returns None unless `with_bias`."""
    if with_bias:
        return initialize_parameter(bias, (size,), fan_in)
    if bias is not None:
        raise ModelError("bias conflicts with with_bias=False. Omit one of them.")
    return None


def validate_parameter(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Checks the shape of a parameter, and returns it as None, StoredWeights or a float array."""
    if value is None:
        return None
    array = value.data if isinstance(value, StoredWeights) else np.asarray(value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    if isinstance(value, StoredWeights):
        return value
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def convert_to_matrix_weight(weight: np.ndarray | StoredWeights) -> Any:
    """Returns the weight of a linear or recurrent node."""
    if isinstance(weight, StoredWeights):
        output_size, input_size = weight.data.shape
        return QuantizedTensor.from_bytes(*weight, params=LinearWeightParams(output_size, input_size))
    return weight
