"""The matrix product of two computed values. A product with a weight is `linear.Linear`."""

import math

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native.steps import Pointer, Step
from bigquant_spark.ops.base import Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.ops.validation import require_broadcastable, require_condition, require_floats


class MatMulStep(Step):
    kernel = "matmul"
    left: Pointer
    right: Pointer
    target: Pointer
    row_count: int
    depth: int
    column_count: int
    matrix_count: int
    left_item_size: int
    right_item_size: int
    offsets: Pointer


@register_operator("matmul")
class MatMul(Operator):
    """The batched matrix product of two float32 inputs of equal rank, whose leading axes broadcast."""

    min_inputs = max_inputs = 2

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        left, right = inputs
        require_floats(node, left, right)
        require_condition(
            len(left.item_shape) == len(right.item_shape) >= 2 and left.is_ragged == right.is_ragged,
            node,
            f"the inputs {left} and {right} must have the same rank, at least 2 fixed axes, "
            "and both or neither a token axis",
        )
        require_condition(
            left.shape[-1] == right.shape[-2],
            node,
            f"the inner dimensions of {left} and {right} differ: {left.shape[-1]} and {right.shape[-2]}",
        )
        leading_shape = require_broadcastable(node, left.item_shape[:-2], right.item_shape[:-2])
        return left.replace_item_shape((*leading_shape, left.shape[-2], right.shape[-1]))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return inputs[0] @ inputs[1]

    def may_fail(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        left, right = map(plan.get_type, node.inputs)
        offsets = np.broadcast_arrays(_get_matrix_offsets(left), _get_matrix_offsets(right))
        matrix_count = offsets[0].size
        plan.emit_step(
            MatMulStep(
                extent=get_item_extent(left, matrix_count),
                left=plan.read_floats(node.inputs[0]),
                right=plan.read_floats(node.inputs[1]),
                target=plan.allocate_buffer(node.output),
                row_count=left.shape[-2],
                depth=left.shape[-1],
                column_count=right.shape[-1],
                matrix_count=matrix_count,
                left_item_size=left.item_size,
                right_item_size=right.item_size,
                offsets=plan.add_constant(np.stack(offsets, axis=-1)),
            )
        )


def _get_matrix_offsets(operand: TensorType) -> np.ndarray:
    """The offset of each matrix in an item, in elements, with the shape of the leading axes."""
    offsets = np.arange(0, operand.item_size, math.prod(operand.shape[-2:]), dtype=np.int64)
    return offsets.reshape(operand.item_shape[:-2])
