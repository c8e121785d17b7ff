"""The base classes of the operators that multiply by a weight: linear, convolution and recurrent layers."""

from abc import abstractmethod
from typing import ClassVar, cast

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import Desc, QuantizedTensor, QuantParams, WeightDescriptor
from bigquant_spark.native.gemm_lowering import OutputStage
from bigquant_spark.native.params import WeightParams
from bigquant_spark.ops.activations import apply_activation, require_activation
from bigquant_spark.ops.base import Operator
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import (
    create_node_error,
    require_condition,
    require_floats,
    require_quantizable_weight,
    require_weight,
)


class WeightedOperator(Operator):
    """An operator with a `weight`, whose first axis is the output channel, and an optional `bias`.

    A quantized node may keep its weight's rounding error as `weight_residual`, and its bias before bias
    correction as `float_bias`. With those it can also run in float.
    """

    is_quantizable = True
    uses_gemm = True
    weight_rank: ClassVar[int]

    @abstractmethod
    def get_weight_params(self, node: Node, quant: QuantParams) -> WeightParams: ...

    def require_weights(self, node: Node) -> tuple[int, ...]:
        """Validates the weights of `node`, and returns the shape of `weight`."""
        shape = require_quantizable_weight(node, self.weight_rank)
        require_weight(node, "bias", shape[:1], optional=True)
        require_weight(node, "float_bias", shape[:1], optional=True)
        residual = node.weights.get("weight_residual")
        if isinstance(residual, QuantizedTensor):
            message = f"weight 'weight_residual' must have shape {shape}, not {residual.shape}"
            require_condition(residual.shape == shape, node, message)
        else:
            require_weight(node, "weight_residual", shape, optional=True)
        weight = node.weights["weight"]
        if isinstance(weight, QuantizedTensor):
            expected = self.get_weight_params(node, weight.params.quant if weight.params else QuantParams())
            if weight.params != expected:
                message = f"weight 'weight' must be quantized for {expected}, not for {weight.params}"
                raise create_node_error(node, message)
        return shape

    def restore_weight(self, node: Node) -> np.ndarray:
        """The weight of `node` in float32, corrected by its `weight_residual` if it has one."""
        weight = node.get_array("weight")
        return weight + node.get_array("weight_residual") if "weight_residual" in node.weights else weight

    def get_bias(self, node: Node) -> np.ndarray | None:
        return node.get_array("bias") if "bias" in node.weights else None

    def get_packed_weight(self, node: Node, plan: Lowering) -> WeightDescriptor:
        """The weight of `node`, packed for the GEMM. `plan` shares it with the other threads' plans."""
        weight = node.weights["weight"]
        if isinstance(weight, QuantizedTensor):
            return plan.get_shared_constant(node, cast(WeightDescriptor, weight.descriptor).add_reference)
        params = self.get_weight_params(node, plan.quant_params)
        return plan.get_shared_constant(node, lambda: Desc.get(params, weight))


class DenseOperator(WeightedOperator):
    """activation(weight * x + residual + bias), as one GEMM. The residual is an optional second input."""

    max_inputs = 2
    is_dense = True

    @abstractmethod
    def infer_output_shape(self, node: Node, x: TensorType) -> tuple[int, ...]:
        """Validates the attributes of `node` against its input `x`, and returns the output's shape."""

    @abstractmethod
    def compute_product(self, node: Node, x: np.ndarray) -> np.ndarray:
        """The NumPy definition of the product of the weight of `node` and `x`."""

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        x, *residuals = inputs
        require_floats(node, x)
        self.require_weights(node)
        require_activation(node)
        output = TensorType("float32", self.infer_output_shape(node, x))
        for residual in residuals:
            require_condition(residual == output, node, f"the residual must be {output}, not {residual}")
        return output

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        x, *residuals = inputs
        y = self.compute_product(node, x)
        for residual in residuals:
            y += residual
        if "bias" in node.weights:
            y += node.get_array("bias")
        return apply_activation(y, node.attrs["activation"])

    def build_output_stage(
        self, node: Node, plan: Lowering, *, in_place: bool, tracks_min_max: bool = False
    ) -> OutputStage:
        """Allocates the output, and describes the epilogue.

        Args:
            node: The node being lowered.
            plan: The plan under construction.
            in_place: Whether the output may overwrite the residual. That is safe for a single GEMM, which
                writes each element once.
            tracks_min_max: Whether the kernel can record each image's minimum and maximum.
        """
        residual = plan.read_value(node.inputs[1]) if len(node.inputs) > 1 else None
        if residual and in_place:
            target = plan.allocate_output_in_place(node.output, node.inputs[1])
        else:
            target = plan.allocate_output(node.output)
        min_max = plan.allocate_min_max(node.output) if tracks_min_max else None
        return OutputStage(target, self.get_bias(node), residual, node.attrs["activation"], min_max)
