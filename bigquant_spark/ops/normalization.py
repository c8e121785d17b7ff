"""Operators that normalize each vector along the last axis."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import MAX_DEPTH
from bigquant_spark.native.steps import Pointer, Step
from bigquant_spark.ops.base import REQUIRED, Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_vector_extent
from bigquant_spark.ops.validation import (
    require_condition,
    require_floats,
    require_integer,
    require_last_axis,
    require_number,
    require_weight,
)


class NormalizationStep(Step):
    source: Pointer
    target: Pointer
    width: int


class Normalization(Operator):
    """A float32 operator whose output has the type of its input."""

    def validate_parameters(self, node: Node, width: int) -> None:
        """Validates the attributes and weights of `node`, for vectors of `width` elements."""

    @abstractmethod
    def build_step(self, node: Node, plan: Lowering, **common_fields: Any) -> NormalizationStep:
        """The step for `node` in `plan`, given the fields of `NormalizationStep`."""

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_last_axis(node, x)
        self.validate_parameters(node, x.shape[-1])
        return x

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        step = self.build_step(
            node,
            plan,
            extent=get_vector_extent(output),
            source=plan.read_floats(node.inputs[0]),
            target=plan.allocate_buffer(node.output),
            width=output.shape[-1],
        )
        plan.emit_step(step)


def compute_softmax(x: np.ndarray, log: bool = False) -> np.ndarray:
    """The softmax of `x` along its last axis, or with `log` its logarithm."""
    shifted = x - x.max(axis=-1, keepdims=True)
    exponentials = np.exp(shifted)
    total = exponentials.sum(axis=-1, keepdims=True)
    return shifted - np.log(total) if log else exponentials / total


class SoftmaxStep(NormalizationStep):
    kernel = "softmax"
    is_log: bool


@register_operator("softmax")
class Softmax(Normalization):
    """exp(x) / sum(exp(x)), or with `log` its logarithm."""

    attrs: ClassVar[dict[str, Any]] = {"log": False}

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return compute_softmax(inputs[0], node.attrs["log"])

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def build_step(self, node: Node, plan: Lowering, **common_fields: Any) -> SoftmaxStep:
        return SoftmaxStep(**common_fields, is_log=node.attrs["log"])


class LayerNormStep(NormalizationStep):
    kernel = "layer_norm"
    epsilon: float
    scale: Pointer
    shift: Pointer
    is_rms: bool


@register_operator("layer_norm")
class LayerNorm(Normalization):
    """(x - mean) / sqrt(variance + epsilon) * scale + shift. With `rms`, the mean is taken as 0: RMSNorm."""

    attrs: ClassVar[dict[str, Any]] = {"epsilon": REQUIRED}
    optional_attrs = frozenset({"rms"})
    ends_in_affine = True
    outputs_features = True

    def validate_parameters(self, node: Node, width: int) -> None:
        require_number(node, "epsilon", 0, math.inf)
        require_weight(node, "scale", (width,))
        require_weight(node, "shift", (width,))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        centered = x if node.attrs.get("rms") else x - x.mean(axis=-1, keepdims=True)
        std = np.sqrt(np.square(centered).mean(axis=-1, keepdims=True) + node.attrs["epsilon"])
        return centered / std * node.get_array("scale") + node.get_array("shift")

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def build_step(self, node: Node, plan: Lowering, **common_fields: Any) -> LayerNormStep:
        return LayerNormStep(
            **common_fields,
            epsilon=node.attrs["epsilon"],
            scale=plan.add_constant(node.get_array("scale")),
            shift=plan.add_constant(node.get_array("shift")),
            is_rms=bool(node.attrs.get("rms")),
        )


class L2NormalizeStep(NormalizationStep):
    kernel = "l2_normalize"
    epsilon: float


@register_operator("unit_length")
class L2Normalize(Normalization):
    """x / max(L2 norm, epsilon)."""

    attrs: ClassVar[dict[str, Any]] = {"epsilon": 1e-12}

    def validate_parameters(self, node: Node, width: int) -> None:
        require_number(node, "epsilon", 0, math.inf)

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), node.attrs["epsilon"])

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def build_step(self, node: Node, plan: Lowering, **common_fields: Any) -> L2NormalizeStep:
        return L2NormalizeStep(**common_fields, epsilon=node.attrs["epsilon"])


class LrnStep(NormalizationStep):
    kernel = "lrn"
    size: int
    alpha: float
    beta: float
    bias: float


@register_operator("lrn")
class LocalResponseNorm(Normalization):
    """x / (bias + alpha * the mean square over a window of `size` channels) ** beta.

    A window of even size extends one channel further after x than before it.
    """

    attrs: ClassVar[dict[str, Any]] = {"size": REQUIRED, "alpha": 1e-4, "beta": 0.75, "bias": 1.0}

    def validate_parameters(self, node: Node, width: int) -> None:
        require_integer(node, "size", 1, MAX_DEPTH)
        require_number(node, "alpha", 0, math.inf)
        require_number(node, "beta", -math.inf, math.inf)
        require_number(node, "bias", 0, math.inf)
        require_condition(node.attrs["bias"] > 0, node, f"bias must be positive, not {node.attrs['bias']}")

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        size = node.attrs["size"]
        squares = np.pad(x * x, [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)])
        mean_square = np.lib.stride_tricks.sliding_window_view(squares, size, axis=-1).mean(axis=-1)
        return x / (node.attrs["bias"] + node.attrs["alpha"] * mean_square) ** node.attrs["beta"]

    def build_step(self, node: Node, plan: Lowering, **common_fields: Any) -> LrnStep:
        return LrnStep(**common_fields, **node.attrs)
