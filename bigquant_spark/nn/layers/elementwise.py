"""Activation functions and other element-wise layers."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_activation,
    apply_affine,
    apply_binary,
    apply_clip,
    apply_elementwise,
)
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    normalize_row_axis,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.module import Module


class ShapePreservingModule(Module):
    """A layer whose output has the shape of its input."""

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return output_shapes


class Identity(ShapePreservingModule):
    """Returns its input, which may be a table."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return x


@dataclass(eq=False, repr=False)
class Dropout(ShapePreservingModule):
    """Dropout at inference time, when no element is dropped.

    Args:
        p: The drop probability in training.
        scale: Whether training scaled the output by `1 / (1 - p)`. If not, the input is multiplied by `1 - p`.
    """

    p: float = 0.5
    scale: bool = True

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return x if self.scale else apply_affine(builder, require_tensor(x), 1 - self.p)


class _Activation(ShapePreservingModule):
    _activation: ClassVar[tuple[Any, ...]]  # the attribute of the `activation` operator

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_activation(builder, require_tensor(x), *self._activation)


class ReLU(_Activation):
    """Computes `max(x, 0)`."""

    _activation = ("relu",)


class ReLU6(_Activation):
    """Computes `clip(x, 0, 6)`."""

    _activation = ("clip", 0.0, 6.0)


class Tanh(_Activation):
    """Computes the hyperbolic tangent."""

    _activation = ("tanh",)


class Sigmoid(_Activation):
    """Computes `1 / (1 + exp(-x))`."""

    _activation = ("sigmoid",)


class HardSigmoid(_Activation):
    """Computes `clip(0.2 * x + 0.5, 0, 1)`."""

    _activation = ("hard_sigmoid", 0.2, 0.5)


@dataclass(eq=False, repr=False)
class LeakyReLU(ShapePreservingModule):
    """Computes `x` where `x > 0`, and otherwise `slope * x`.

    Args:
        slope: The slope for negative inputs.
    """

    slope: float = 0.01

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_activation(builder, require_tensor(x), "leaky_relu", self.slope)


@dataclass(eq=False, repr=False)
class ELU(ShapePreservingModule):
    """Computes `x` where `x > 0`, and otherwise `alpha * (exp(x) - 1)`.

    Args:
        alpha: The scale for negative inputs.
    """

    alpha: float = 1.0

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_activation(builder, require_tensor(x), "elu", self.alpha)


@dataclass(eq=False, repr=False)
class HardTanh(ShapePreservingModule):
    """Clips the input to a range.

    Args:
        low: The lower bound.
        high: The upper bound.
    """

    low: float = -1.0
    high: float = 1.0

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_clip(builder, require_tensor(x), self.low, self.high)


class _MathFunction(ShapePreservingModule):
    _function: ClassVar[str]

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_elementwise(builder, self._function, require_tensor(x))


class Abs(_MathFunction):
    """Computes the absolute value."""

    _function = "abs"


class Exp(_MathFunction):
    """Computes the exponential function."""

    _function = "exp"


class Log(_MathFunction):
    """Computes the natural logarithm."""

    _function = "log"


class Sqrt(_MathFunction):
    """Computes the square root."""

    _function = "sqrt"


class Square(ShapePreservingModule):
    """Computes `x * x`."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_binary(builder, "mul", require_tensor(x), x)


@dataclass(eq=False, repr=False)
class Power(ShapePreservingModule):
    """Computes `(x * scale + shift) ** power`.

    Args:
        power: The exponent.
        scale: The multiplier of the input.
        shift: The addend of the scaled input.
    """

    power: float
    scale: float = 1.0
    shift: float = 0.0

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        base = apply_affine(builder, require_tensor(x), self.scale, self.shift)
        return (
            base
            if self.power == 1
            else apply_elementwise(builder, "power", base, np.array(float(self.power)))
        )


@dataclass(eq=False, repr=False)
class SoftPlus(ShapePreservingModule):
    """Computes `log(1 + exp(beta * x)) / beta`.

    Args:
        beta: The sharpness. The function approaches ReLU as it grows.
    """

    beta: float = 1.0

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        scaled = apply_affine(builder, require_tensor(x), self.beta)
        return apply_affine(builder, apply_elementwise(builder, "softplus", scaled), 1 / self.beta)


class LogSigmoid(ShapePreservingModule):
    """Computes `log(sigmoid(x))`."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return SoftPlus(beta=-1.0).build(builder, x)


class SoftSign(ShapePreservingModule):
    """Computes `x / (1 + abs(x))`."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        magnitude = apply_elementwise(builder, "abs", require_tensor(x))
        return apply_binary(builder, "div", x, apply_affine(builder, magnitude, shift=1))


@dataclass(eq=False, repr=False)
class MulConstant(ShapePreservingModule):
    """Multiplies the input by a scalar.

    Args:
        constant: The multiplier.
    """

    constant: float

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_affine(builder, require_tensor(x), self.constant)


@dataclass(eq=False, repr=False)
class AddConstant(ShapePreservingModule):
    """Adds a scalar to the input.

    Args:
        constant: The addend.
    """

    constant: float

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_affine(builder, require_tensor(x), shift=self.constant)


def _require_broadcastable(name: str, parameter: Any, x: Activity) -> np.ndarray:
    shape = (1, *require_tensor(x).shape[1:])
    if np.broadcast_shapes(np.shape(parameter), shape) != shape:
        raise ValueError(f"{name} of shape {np.shape(parameter)} does not broadcast to a row")
    return parameter


@dataclass(eq=False, repr=False)
class CMul(ShapePreservingModule):
    """Multiplies the input by a parameter.

    Args:
        weight: An array that broadcasts to one row.
    """

    _: KW_ONLY
    weight: Any

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_affine(builder, x, _require_broadcastable("weight", self.weight, x))

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"weight": weight_gradients["scale"]}


@dataclass(eq=False, repr=False)
class CAdd(ShapePreservingModule):
    """Adds a parameter to the input.

    Args:
        bias: An array that broadcasts to one row.
    """

    _: KW_ONLY
    bias: Any

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return apply_affine(builder, x, shift=_require_broadcastable("bias", self.bias, x))

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"bias": weight_gradients["shift"]}


@dataclass(eq=False, repr=False)
class PReLU(ShapePreservingModule):
    """LeakyReLU whose slope is a parameter.

    Args:
        weight: One slope, or one for each index of axis 1.
    """

    _: KW_ONLY
    weight: Any

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        trailing_axis_count = normalize_row_axis(x, -1) - 1
        slopes = np.reshape(self.weight, (-1,) + (1,) * trailing_axis_count)
        negative_part = apply_clip(builder, x, high=0)
        negative_part = apply_affine(builder, negative_part, _require_broadcastable("weight", slopes, x))
        return apply_binary(builder, "add", apply_clip(builder, x, low=0), negative_part)

    def map_gradients(self, op: str, weight_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"weight": weight_gradients["scale"]}
