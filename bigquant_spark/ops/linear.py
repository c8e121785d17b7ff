"""The linear (fully connected) layer."""

from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import Desc, LinearDataParams, LinearWeightParams, QuantParams
from bigquant_spark.native.gemm_lowering import build_gemm_step
from bigquant_spark.native.steps import Extent, RowSplitParams
from bigquant_spark.ops.base import register_operator
from bigquant_spark.ops.dense import DenseOperator
from bigquant_spark.ops.lowering import Lowering, get_vector_extent
from bigquant_spark.ops.validation import require_condition, require_integer, require_number

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@register_operator("linear")
class Linear(DenseOperator):
    """Maps [..., in] to [..., out]. The weight is [out, in].

    `row_bits` is the bit width of a dynamically quantized input. An int16 layer with a `max_input_scale`
    multiplies in float32 each input vector whose dynamic scale exceeds it.
    """

    attrs: ClassVar[dict[str, Any]] = {"activation": None, "row_bits": 8, "max_input_scale": None}
    weight_rank = 2

    def get_weight_params(self, node: Node, quant: QuantParams) -> LinearWeightParams:
        output_size, input_size = node.weights["weight"].shape
        return LinearWeightParams(output_size, input_size, quant)

    def infer_output_shape(self, node: Node, x: TensorType) -> tuple[int, ...]:
        output_size, input_size = node.weights["weight"].shape
        require_integer(node, "row_bits", 1, 8)
        if node.attrs["max_input_scale"] is not None:
            require_number(node, "max_input_scale", 0, _FLOAT32_MAX)
            require_condition(
                node.precision == "int16" and "weight_residual" in node.weights,
                node,
                "max_input_scale needs an int16 weight and a weight_residual, "
                f"but the precision is {node.precision} and the weights are {list(node.weights)}",
            )
        require_condition(
            x.item_shape[-1:] == (input_size,), node, f"the input must have {input_size} features, not {x}"
        )
        return (*x.shape[:-1], output_size)

    def compute_product(self, node: Node, x: np.ndarray) -> np.ndarray:
        return (x.reshape(-1, x.shape[-1]) @ node.get_array("weight").T).reshape(*x.shape[:-1], -1)

    def is_tokenwise(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        extent = get_vector_extent(x)
        vector_count = plan.get_capacity(node.inputs[0]) * extent.items_per_row
        params = LinearDataParams(vector_count, x.shape[-1], plan.quant_params, node.attrs["row_bits"])
        if node.attrs["max_input_scale"] is not None:
            self._lower_with_float_fallback(node, plan, params, extent)
            return
        data, qparams = plan.load_gemm_input(node.inputs[0], params, node.precision)
        weight = self.get_packed_weight(node, plan)
        stage = self.build_output_stage(node, plan, in_place=True)
        plan.emit_step(build_gemm_step(data, qparams, weight, stage, extent, plan.add_constant))

    def _lower_with_float_fallback(
        self, node: Node, plan: Lowering, params: LinearDataParams, extent: Extent
    ) -> None:
        """Emits an int16 GEMM and a float32 GEMM, each of which skips the other's vectors."""
        int16_data, _ = plan.load_gemm_input(node.inputs[0], params, "int16")
        float_data, _ = plan.load_gemm_input(node.inputs[0], params, "float32")
        int16_weight = self.get_packed_weight(node, plan)
        weight_params = self.get_weight_params(node, plan.quant_params)
        float_weight = plan.get_shared_constant(
            node, lambda: Desc.get(weight_params, self.restore_weight(node)), "float_weight"
        )
        stage = self.build_output_stage(node, plan, in_place=False)  # both GEMMs read the residual
        row_split = RowSplitParams(
            dynamic_params=int16_data.buffers.dynamic_qparams, max_scale=node.attrs["max_input_scale"]
        )
        for data, weight in (int16_data, int16_weight), (float_data, float_weight):
            plan.emit_step(build_gemm_step(data, None, weight, stage, extent, plan.add_constant, row_split))
