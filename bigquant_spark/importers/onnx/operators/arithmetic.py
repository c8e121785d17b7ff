"""Element-wise arithmetic, comparisons and casts."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from bigquant_spark.importers.common.tensor_ops.arithmetic import (
    apply_affine,
    apply_binary,
    apply_elementwise,
    cast_tensor,
)
from bigquant_spark.importers.common.values import (
    UnsupportedError,
    Value,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.operators.tokens import resolve_token_count
from bigquant_spark.importers.onnx.registry import register_converter

_BINARY_KINDS = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Max": "max", "Min": "min"}
_SAME_NAME_OPS = """
    Abs Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN Less Log Log1p Reciprocal Sign Sin Sinh Softplus
    Sqrt Tan Where
"""
_MATH_FUNCTIONS = {
    **{op: op.lower() for op in _SAME_NAME_OPS.split()},
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{op: f"logical_{op.lower()}" for op in ("And", "Not", "Or", "Xor")},
    **{f"Bitwise{op}": f"bitwise_{op.lower()}" for op in ("And", "Not", "Or", "Xor")},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Round": "rint",
}
_COMPARISON_OPS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# These amplify a difference in the last bit to a whole step.
_DISCONTINUOUS_OPS = _COMPARISON_OPS | {"Cast", "Ceil", "Floor", "Mod", "Round"}


def _fold_left(builder: OnnxBuilder, kind: str, operands: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(apply_binary, builder, kind), operands)


@register_converter(*_BINARY_KINDS)
def convert_arithmetic(builder: OnnxBuilder, *inputs: Value) -> Value:
    return _fold_left(builder, _BINARY_KINDS[builder.node.op], inputs)


@register_converter("Div")
def convert_div(builder: OnnxBuilder, a: Value, b: Value) -> Value:
    allow_reciprocal = builder.node.consumer_ops.isdisjoint(_DISCONTINUOUS_OPS)
    return apply_binary(builder, "div", a, b, allow_reciprocal=allow_reciprocal)


@register_converter("Mean")
def convert_mean(builder: OnnxBuilder, *inputs: Value) -> Value:
    return apply_affine(builder, _fold_left(builder, "add", inputs), 1 / len(inputs))


@register_converter(*_MATH_FUNCTIONS)
def convert_math_function(builder: OnnxBuilder, *inputs: Value) -> Value:
    if builder.node.op in _COMPARISON_OPS:
        builder.add_unknown_id_checks(*inputs)
    return apply_elementwise(builder, _MATH_FUNCTIONS[builder.node.op], *inputs)


@register_converter("Neg")
def convert_neg(builder: OnnxBuilder, x: Value) -> Value:
    return (
        apply_affine(builder, x, -1) if x.dtype == np.float32 else apply_elementwise(builder, "negative", x)
    )


@register_converter("Mod")
def convert_mod(builder: OnnxBuilder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return apply_elementwise(builder, "fmod" if fmod else "mod", a, resolve_token_count(builder, b))


@register_converter("Pow")
def convert_pow(builder: OnnxBuilder, x: Value, exponent: Value) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= len(x.shape):
        power = exponent.item()
        if power in (1, 2, 3):
            return _fold_left(builder, "mul", [x] * int(power))
    if x.dtype == np.float32 and exponent.dtype.kind in "iu":  # the kernel takes two floats
        exponent = cast_tensor(builder, exponent, np.float32)
    return apply_elementwise(builder, "power", x, exponent)


def _cast_checked(builder: OnnxBuilder, x: Value, dtype: np.dtype) -> Value:
    if "float" in dtype.name and dtype.itemsize == 1:
        raise UnsupportedError(f"the target type {dtype} is not supported")
    if dtype.kind in "biu":
        builder.add_unknown_id_checks(x)
    return cast_tensor(builder, x, dtype)


@register_converter("Cast", folds_constants=True)
def convert_cast(
    builder: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Value:
    if to == TensorProto.STRING:  # `GraphConverter` has checked that `x` holds strings already
        return x
    return _cast_checked(builder, x, helper.tensor_dtype_to_np_dtype(to))


@register_converter("CastLike", folds_constants=True)
def convert_cast_like(
    builder: OnnxBuilder, x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _cast_checked(builder, x, target.dtype)
