"""Element-wise mathematical, logical and comparison functions."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import kernel_set
from bigquant_spark.native.steps import KernelParams, Pointer, Step
from bigquant_spark.ops.activations import apply_activation
from bigquant_spark.ops.base import REQUIRED, Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.ops.strided_copy import broadcast_constant, broadcast_value, can_copy
from bigquant_spark.ops.validation import require_broadcastable, require_choice, require_condition

# The name of a value, or a constant.
type _Operand = str | np.ndarray


def _compute_erf(x: np.ndarray) -> np.ndarray:
    """NumPy has no erf, so this uses gelu(z) = z * (1 + erf(z / sqrt(2))) / 2."""
    z = np.clip(x, -10, 10).astype(np.float64) * math.sqrt(2)
    return np.where(x == 0, 0, 2 * apply_activation(z, ("gelu",)) / z - 1).astype(x.dtype)


def _compute_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Integer division truncates towards zero."""
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _compute_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """The result has the dtype of `base`. An integer base gets a float exponent, which may be negative."""
    exponent = exponent.astype(base.dtype) if base.dtype.kind == "f" else np.true_divide(exponent, 1)
    return np.power(base, exponent).astype(base.dtype)


_UFUNC_NAMES = """
    abs add arccos arccosh arcsin arcsinh arctan arctanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    cos cosh equal exp expm1 floor fmod greater greater_equal isnan less less_equal log log1p logical_and
    logical_not logical_or logical_xor maximum minimum mod multiply negative reciprocal rint sign sin sinh
    sqrt subtract tan
"""
MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNC_NAMES.split()},
    "divide": _compute_quotient,
    "erf": _compute_erf,
    "power": _compute_power,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "where": lambda condition, if_true, if_false: np.where(condition, if_true, if_false),
}
_OPERAND_COUNTS = {
    name: function.nin if isinstance(function, np.ufunc) else len(inspect.signature(function).parameters)
    for name, function in MATH_FUNCTIONS.items()
}


class FunctionOperand(KernelParams):
    source: Pointer
    stride: int


class ElementwiseFunctionStep(Step):
    kernel = "elementwise_function"
    function: int
    left: FunctionOperand
    right: FunctionOperand
    target: Pointer


@register_operator("formula")
class MathFunction(Operator):
    """Applies `function`, a key of `MATH_FUNCTIONS`, to inputs of equal rank whose axes of length 1 broadcast.

    A weight named "0", "1" or "2" is the constant operand at that position, and the inputs fill the other
    positions. The kernel covers float32 arithmetic and transcendental functions; the rest runs in NumPy.
    """

    attrs: ClassVar[dict[str, Any]] = {"function": REQUIRED}
    max_inputs = 3
    is_elementwise_math = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        require_choice(node, "function", MATH_FUNCTIONS)
        function = node.attrs["function"]
        operand_count = len(inputs) + len(node.weights)
        require_condition(
            operand_count == _OPERAND_COUNTS[function],
            node,
            f"the number of operands of {function} must be {_OPERAND_COUNTS[function]}, not {operand_count}",
        )
        shapes = [x.item_shape for x in inputs] + [weight.shape for weight in node.weights.values()]
        output = inputs[0].replace_item_shape(require_broadcastable(node, *shapes))
        for x in inputs:
            require_condition(
                len(x.shape) == len(output.shape) and x.is_ragged == output.is_ragged,
                node,
                f"the input {x} must have the rank and any token axis of the broadcast result {output}",
            )
        empty_inputs = [np.empty((0, *x.item_shape), x.dtype) for x in inputs]
        dtype = self.evaluate(node, *empty_inputs, token_offsets=np.empty(0)).dtype
        return TensorType(dtype.name, output.shape)

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return MATH_FUNCTIONS[node.attrs["function"]](*_insert_constants(node, inputs))

    def may_fail(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        function_codes = kernel_set().module.ELEMENTWISE_FUNCTIONS
        function, operands = _simplify_power(node.attrs["function"], _insert_constants(node, node.inputs))
        dtypes = {plan.get_type(value).dtype for value in (*node.inputs, node.output)}
        if function not in function_codes or dtypes != {"float32"} or not can_copy(output):
            plan.emit_numpy_step(node)
            return
        lowered_operands = [_lower_operand(plan, operand, node.output) for operand in operands]
        plan.emit_step(
            ElementwiseFunctionStep(
                extent=get_item_extent(output, output.item_size),
                function=function_codes[function],
                left=lowered_operands[0],
                right=lowered_operands[-1],
                target=plan.allocate_buffer(node.output),
            )
        )


def _insert_constants[T](node: Node, inputs: Sequence[T]) -> list[T | np.ndarray]:
    """The operands in order: the node's weights at their positions, and `inputs` at the others."""
    remaining = list(inputs)
    positions = map(str, range(len(inputs) + len(node.weights)))
    return [node.get_array(key) if key in node.weights else remaining.pop(0) for key in positions]


def _simplify_power(function: str, operands: list[_Operand]) -> tuple[str, list[_Operand]]:
    """Replaces a power by one correctly rounded operation, if its exponent is the scalar -1, 0.5 or 2."""
    base = operands[0]
    exponent = operands[-1]
    if function != "power" or isinstance(exponent, str) or exponent.size != 1:
        return function, operands
    replacements = {-1: ("reciprocal", [base]), 0.5: ("half_power", [base]), 2: ("multiply", [base, base])}
    return replacements.get(exponent.item(), (function, operands))


def _lower_operand(plan: Lowering, operand: _Operand, output: str) -> FunctionOperand:
    if isinstance(operand, str):
        return FunctionOperand(source=broadcast_value(plan, operand, output), stride=1)
    if operand.size == 1:
        vector = np.full(kernel_set().module.VECTOR_LANES, operand.item(), np.float32)
        return FunctionOperand(source=plan.add_constant(vector), stride=0)
    return FunctionOperand(source=broadcast_constant(plan, operand, output), stride=1)
