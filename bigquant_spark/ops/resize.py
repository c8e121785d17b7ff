"""Resizes a feature map with a separable filter."""

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native.steps import Extent, KernelParams, Pointer, Step
from bigquant_spark.ops.base import Operator, register_operator
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import (
    describe_weight,
    require_array,
    require_condition,
    require_image,
    require_weight,
)


class ResizeTaps(KernelParams):
    indices: Pointer
    weights: Pointer
    tap_count: int
    output_size: int
    input_size: int


class ResizeStep(Step):
    kernel = "resize"
    source: Pointer
    target: Pointer
    channels: int
    rows: ResizeTaps
    columns: ResizeTaps


@register_operator("resize")
class Resize(Operator):
    """Interpolates a [height, width, channels] image vertically, then horizontally.

    The weights are tables [output size, taps]. Output row i is the sum of the input rows `rows_index[i]` times
    `rows_weight[i]`. `columns_index` and `columns_weight` do the same for the columns.
    """

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_image(node, x)
        height, width, channels = x.shape
        output_size = (_require_taps(node, "rows", height), _require_taps(node, "columns", width))
        return TensorType("float32", (*output_size, channels))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        x = np.einsum("nitwc,it->niwc", x[:, node.get_array("rows_index")], node.get_array("rows_weight"))
        column_taps = x[:, :, node.get_array("columns_index")]
        return np.einsum("nhjtc,jt->nhjc", column_taps, node.get_array("columns_weight"))

    def lower(self, node: Node, plan: Lowering) -> None:
        height, width, channels = plan.get_type(node.inputs[0]).shape
        rows = _lower_taps(node, plan, "rows", height)
        plan.emit_step(
            ResizeStep(
                extent=Extent(rows.output_size),
                source=plan.read_floats(node.inputs[0]),
                target=plan.allocate_buffer(node.output),
                channels=channels,
                rows=rows,
                columns=_lower_taps(node, plan, "columns", width),
            )
        )


def _require_taps(node: Node, axis_name: str, input_size: int) -> int:
    """Validates the tables of one axis, and returns its output size."""
    key = f"{axis_name}_index"
    indices = require_array(node, key)
    require_condition(
        indices.dtype == np.int32 and indices.ndim == 2 and indices.size,
        node,
        f"weight {key!r} must be a non-empty int32 matrix, not {describe_weight(indices)}",
    )
    require_condition(
        indices.min() >= 0 and indices.max() < input_size,
        node,
        f"weight {key!r} has indices from {indices.min()} to {indices.max()}, for {input_size} {axis_name}",
    )
    require_weight(node, f"{axis_name}_weight", indices.shape)
    return len(indices)


def _lower_taps(node: Node, plan: Lowering, axis_name: str, input_size: int) -> ResizeTaps:
    indices = node.get_array(f"{axis_name}_index")
    output_size, tap_count = indices.shape
    return ResizeTaps(
        indices=plan.add_constant(indices),
        weights=plan.add_constant(node.get_array(f"{axis_name}_weight")),
        tap_count=tap_count,
        output_size=output_size,
        input_size=input_size,
    )
