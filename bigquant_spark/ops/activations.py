"""The activation functions. An activation is a tuple of a kind and its parameters: ("clip", 0.0, 6.0)."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.native.gemm_lowering import Activation
from bigquant_spark.ops.validation import require_condition

# A polynomial fit of log(erfc(z) / t) + z * z in t = 1 / (1 + z / 2). The relative error of erfc is below
# 1.2e-7 (Numerical Recipes, 6.2).
_ERFC_COEFFICIENTS = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def _compute_gelu(x: np.ndarray) -> np.ndarray:
    z = np.abs(x) * math.sqrt(0.5)
    t = 1 / (1 + z / 2)
    tail_probability = t * np.exp(np.polyval(np.asarray(_ERFC_COEFFICIENTS, x.dtype), t) - z * z) / 2
    return x * np.where(x < 0, tail_probability, 1 - tail_probability)


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATION_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    "threshold": lambda x, threshold, value: np.where(x <= threshold, value, x),
    "sigmoid": _compute_sigmoid,
    "tanh": lambda x: np.tanh(x),
    "silu": lambda x: x * _compute_sigmoid(x),
    "hard_sigmoid": lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": _compute_gelu,
    "gelu_tanh": lambda x: x * _compute_sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}
_PARAMETER_NAMES = {
    kind: list(inspect.signature(function).parameters)[1:] for kind, function in ACTIVATION_FUNCTIONS.items()
}


def apply_activation(x: np.ndarray, activation: Activation | None) -> np.ndarray:
    """Applies `activation` to `x`. None is the identity."""
    if activation is None:
        return x
    kind, *parameters = activation
    return ACTIVATION_FUNCTIONS[kind](x, *parameters)


def is_non_negative(activation: Activation | None) -> bool:
    """Whether no output of `activation` is below zero."""
    if activation is None:
        return False
    kind, *parameters = activation
    return kind in ("relu", "sigmoid", "hard_sigmoid") or (kind == "clip" and min(parameters) >= 0)


def is_positively_homogeneous(activation: Activation | None) -> bool:
    """Whether `activation` commutes with a positive scale: f(s * x) == s * f(x)."""
    return activation is None or activation[0] in ("relu", "leaky_relu")


def require_activation(node: Node) -> None:
    """Requires the attribute `activation` of `node` to be a valid activation or None."""
    activation = node.attrs["activation"]
    if activation is None:
        return
    kind, *parameters = activation
    require_condition(kind in ACTIVATION_FUNCTIONS, node, f"activation {kind!r} is unknown")
    names = _PARAMETER_NAMES[kind]
    require_condition(
        len(parameters) == len(names) and all(map(math.isfinite, parameters)),
        node,
        f"activation {kind!r} takes the finite parameters {names}, not {parameters}",
    )
