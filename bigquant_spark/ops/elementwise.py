"""Element-wise operators: affines, activations, binary arithmetic and conversions."""

import itertools
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import StaticQuantParams, TensorBuffer, kernel_set
from bigquant_spark.native.gemm_lowering import Activation, build_output_params
from bigquant_spark.native.steps import KernelParams, OutputParams, Pointer, Step
from bigquant_spark.ops.activations import apply_activation, require_activation
from bigquant_spark.ops.base import REQUIRED, DataMovement, NumpyOperator, Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_item_extent, get_vector_extent
from bigquant_spark.ops.strided_copy import broadcast_value, can_copy
from bigquant_spark.ops.validation import (
    require_array,
    require_broadcastable,
    require_choice,
    require_condition,
    require_floats,
    require_last_axis,
    require_weight,
)

DTYPES = frozenset({"bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "float32", "float64"})

# An affine's constants are tiled to at least this length, so that a few channels still fill whole vectors.
_MIN_PERIOD = 256
_IDENTITY_QPARAMS = StaticQuantParams(1.0, 0)
_FLOAT32_BYTES = 4


class AffineStep(Step):
    kernel = "affine"
    source: Pointer
    is_u8: bool
    zero_point: int
    scale: Pointer
    shift: Pointer
    period: int
    output: OutputParams


def build_affine_step(
    plan: Lowering,
    tensor_type: TensorType,
    source: TensorBuffer,
    target: TensorBuffer,
    scale: np.ndarray | float = 1.0,
    shift: np.ndarray | float = 0.0,
    activation: Activation | None = None,
) -> AffineStep:
    """Builds the step target = activation(source * scale + shift), which also converts to and from u8.

    Args:
        plan: Owns the step's constants.
        tensor_type: The type of the source and the target.
        source: A u8 or float32 buffer.
        target: A u8 or float32 buffer.
        scale: Broadcasts to the trailing axes.
        shift: A scalar, or an array with the shape of `scale`.
        activation: None for the identity.
    """
    source_qparams = source.qparams or _IDENTITY_QPARAMS
    scale = np.multiply(scale, source_qparams.scale, dtype=np.float32)
    trailing_shape = tensor_type.item_shape[len(tensor_type.item_shape) - scale.ndim :]
    trailing_size = math.prod(trailing_shape)
    period = trailing_size * math.ceil(_MIN_PERIOD / trailing_size)

    def tile_constant(constant: np.ndarray | float) -> Pointer:
        return plan.add_constant(np.resize(np.broadcast_to(np.float32(constant), trailing_shape), period))

    return AffineStep(
        extent=get_item_extent(tensor_type, tensor_type.item_size),
        source=source.memory,
        is_u8=bool(source.qparams),
        zero_point=source_qparams.zero_point,
        scale=tile_constant(scale),
        shift=tile_constant(shift),
        period=period,
        output=build_output_params(target, activation, plan.quant_params.threshold),
    )


@register_operator("affine")
class Affine(Operator):
    """activation((x - center) * scale + shift). The weights have one shape, which broadcasts to an item's.

    `center` is optional, and must never be folded into the other two: see `passes.centering`. A float64 input
    runs in NumPy, has a float64 output and takes no activation.
    """

    attrs: ClassVar[dict[str, Any]] = {"activation": None}
    is_elementwise_math = True
    ends_in_affine = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        shape = require_array(node, "scale").shape
        if x.dtype == "float64":
            for key in ("shift", *node.weights):
                actual = require_array(node, key).shape
                require_condition(
                    actual == shape, node, f"weight {key!r} must have shape {shape}, not {actual}"
                )
            activation = node.attrs["activation"]
            require_condition(
                activation is None, node, f"activation must be None for float64, not {activation}"
            )
        else:
            require_floats(node, x)
            require_activation(node)
            require_weight(node, "scale", shape)
            require_weight(node, "shift", shape)
            require_weight(node, "center", shape, optional=True)
        require_condition(
            require_broadcastable(node, x.item_shape, shape) == x.item_shape,
            node,
            f"weight 'scale' has shape {shape}, which does not broadcast to the input {x}",
        )
        return x

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        if "center" in node.weights:
            x = x - node.get_array("center")
        y = x * node.get_array("scale") + node.get_array("shift")
        return apply_activation(y, node.attrs["activation"])

    def is_tokenwise(self, node: Node) -> bool:
        return node.weights["scale"].ndim <= 1  # with more axes, the weights depend on the token's position

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        if output.dtype == "float64":
            plan.emit_numpy_step(node)
            return
        source = plan.read_value(node.inputs[0])
        scale, shift = node.get_array("scale"), node.get_array("shift")
        if "center" in node.weights:
            element_count = plan.get_capacity(node.output) * output.item_size
            centered = TensorBuffer(plan.allocate_temporary(element_count * _FLOAT32_BYTES))
            center = node.get_array("center")
            plan.emit_step(build_affine_step(plan, output, source, centered, np.ones_like(scale), -center))
            source = centered
        target = plan.allocate_output(node.output)
        plan.emit_step(
            build_affine_step(plan, output, source, target, scale, shift, node.attrs["activation"])
        )


@register_operator("activation")
class ActivationOperator(Operator):
    """An activation that is not fused into its producer: one of `activations.ACTIVATION_FUNCTIONS`."""

    attrs: ClassVar[dict[str, Any]] = {"activation": REQUIRED}
    is_elementwise_math = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_activation(node)
        return x

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return apply_activation(inputs[0], node.attrs["activation"])

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        source = plan.read_value(node.inputs[0])
        target = plan.allocate_output(node.output)
        plan.emit_step(build_affine_step(plan, output, source, target, activation=node.attrs["activation"]))


GATE_FUNCTIONS = frozenset({"gelu", "gelu_tanh", "silu"})


class GatedActivationStep(Step):
    kernel = "gated_activation"
    source: Pointer
    target: Pointer
    width: int
    function: int
    scale: Pointer
    shift: Pointer


@register_operator("gated_activation")
class GatedActivation(Operator):
    """function(gates) * values * scale + shift, where the input's last axis is the gates and then the values.

    This is GeGLU or SwiGLU. `scale` and `shift` let it absorb the next layer's SmoothQuant rescaling.
    """

    attrs: ClassVar[dict[str, Any]] = {"function": REQUIRED}
    ends_in_affine = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_last_axis(node, x)
        require_choice(node, "function", GATE_FUNCTIONS)
        require_condition(x.shape[-1] % 2 == 0, node, f"the last axis of the input {x} must have even length")
        width = x.shape[-1] // 2
        require_weight(node, "scale", (width,))
        require_weight(node, "shift", (width,))
        return TensorType("float32", (*x.shape[:-1], width))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        gates, values = np.split(inputs[0], 2, axis=-1)
        y = apply_activation(gates, (node.attrs["function"],)) * values
        return y * node.get_array("scale") + node.get_array("shift")

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        plan.emit_step(
            GatedActivationStep(
                extent=get_vector_extent(output),
                source=plan.read_floats(node.inputs[0]),
                target=plan.allocate_buffer(node.output),
                width=output.shape[-1],
                function=kernel_set().module.ACTIVATION_FUNCTIONS[node.attrs["function"]],
                scale=plan.add_constant(node.get_array("scale")),
                shift=plan.add_constant(node.get_array("shift")),
            )
        )


class BinaryOperand(KernelParams):
    source: Pointer
    is_u8: bool
    scale: float
    zero_point: int
    item_stride: int
    outer_stride: int
    is_vector: bool


class BinaryStep(Step):
    kernel = "binary"
    kind: int
    left: BinaryOperand
    right: BinaryOperand
    outer_size: int
    inner_size: int
    output: OutputParams


class _BroadcastAxis(NamedTuple):
    size: int
    is_full: tuple[bool, bool] = (True, True)  # for each operand; if false, it has length 1 on this axis


_BINARY_FUNCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
_BINARY_KERNEL_AXES = 2


@register_operator("binary")
class Binary(Operator):
    """activation(left `kind` right), for two float32 inputs of equal rank whose axes of length 1 broadcast."""

    attrs: ClassVar[dict[str, Any]] = {"kind": REQUIRED, "activation": None}
    min_inputs = max_inputs = 2
    is_elementwise_math = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        left, right = inputs
        require_floats(node, left, right)
        require_activation(node)
        require_choice(node, "kind", _BINARY_FUNCTIONS)
        require_condition(
            len(left.shape) == len(right.shape) and left.is_ragged == right.is_ragged,
            node,
            f"the inputs {left} and {right} must have the same rank, and both or neither a token axis",
        )
        return left.replace_item_shape(require_broadcastable(node, left.item_shape, right.item_shape))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return apply_activation(_BINARY_FUNCTIONS[node.attrs["kind"]](*inputs), node.attrs["activation"])

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def may_fail(self, node: Node) -> bool:
        return node.attrs["kind"] == "div"

    def lower(self, node: Node, plan: Lowering) -> None:
        output = plan.get_type(node.output)
        axes = _merge_broadcast_axes(*(plan.get_type(value).item_shape for value in node.inputs))
        if len(axes) <= _BINARY_KERNEL_AXES:
            sources = [plan.read_value(value) for value in node.inputs]
            # Overwriting an operand halves the memory traffic, as when a gate multiplies a large feature map.
            full_operand = next((value for value in node.inputs if plan.get_type(value) == output), None)
            if full_operand:
                target = plan.allocate_output_in_place(node.output, full_operand)
            else:
                target = plan.allocate_output(node.output)
        elif can_copy(output):
            sources = [TensorBuffer(broadcast_value(plan, value, node.output)) for value in node.inputs]
            target = TensorBuffer(plan.allocate_buffer(node.output))
            axes = [_BroadcastAxis(output.item_size)]
        else:
            plan.emit_numpy_step(node)
            return
        outer, inner = [_BroadcastAxis(1)] * (_BINARY_KERNEL_AXES - len(axes)) + axes

        def build_operand(index: int) -> BinaryOperand:
            qparams = sources[index].qparams or _IDENTITY_QPARAMS
            inner_size = inner.size if inner.is_full[index] else 1
            outer_size = outer.size if outer.is_full[index] else 1
            return BinaryOperand(
                source=sources[index].memory,
                is_u8=bool(sources[index].qparams),
                scale=qparams.scale,
                zero_point=qparams.zero_point,
                item_stride=outer_size * inner_size,
                outer_stride=inner_size if outer.is_full[index] else 0,
                is_vector=inner.is_full[index],
            )

        plan.emit_step(
            BinaryStep(
                extent=get_item_extent(output, outer.size),
                kind=kernel_set().module.BINARY_KINDS[node.attrs["kind"]],
                left=build_operand(0),
                right=build_operand(1),
                outer_size=outer.size,
                inner_size=inner.size,
                output=build_output_params(target, node.attrs["activation"], plan.quant_params.threshold),
            )
        )


def _merge_broadcast_axes(left_shape: tuple[int, ...], right_shape: tuple[int, ...]) -> list[_BroadcastAxis]:
    """The output's axes of length above 1, with adjacent ones merged if they broadcast in the same way."""
    axes = [
        _BroadcastAxis(max(left, right), (left > 1, right > 1))
        for left, right in zip(left_shape, right_shape, strict=True)
        if max(left, right) > 1
    ]
    return [
        _BroadcastAxis(math.prod(axis.size for axis in group), is_full)
        for is_full, group in itertools.groupby(axes, lambda axis: axis.is_full)
    ]


@register_operator("cast")
class Cast(Operator):
    """Converts to `dtype`. From uint8 to float32 it needs no step; any other cast runs in NumPy."""

    attrs: ClassVar[dict[str, Any]] = {"dtype": REQUIRED}
    data_movement = DataMovement.CAST

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_choice(node, "dtype", DTYPES)
        return TensorType(node.attrs["dtype"], x.shape)

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return inputs[0].astype(node.attrs["dtype"])

    def lower(self, node: Node, plan: Lowering) -> None:
        if plan.get_type(node.inputs[0]).dtype == "uint8" and node.attrs["dtype"] == "float32":
            plan.alias_value(node.output, node.inputs[0], _IDENTITY_QPARAMS)  # the bytes are quantized floats
        else:
            plan.emit_numpy_step(node)


@register_operator("round_to_steps")
class FakeQuantize(NumpyOperator):
    """Rounds to the nearest multiple of `step`, ties to even, as in a model that another tool quantized."""

    attrs: ClassVar[dict[str, Any]] = {"step": REQUIRED}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_condition(node.attrs["step"] > 0, node, f"step must be positive, not {node.attrs['step']}")
        return x

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return np.rint(inputs[0] / node.attrs["step"]) * node.attrs["step"]
