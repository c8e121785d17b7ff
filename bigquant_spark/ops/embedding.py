"""Embedding tables, and the position ids that index them."""

from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import TOKENS, Node, TensorType
from bigquant_spark.native import QuantizedTensor
from bigquant_spark.native.steps import Extent, Pointer, Step
from bigquant_spark.ops.base import Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.ops.validation import require_condition, require_integer, require_quantizable_weight


class EmbeddingStep(Step):
    kernel = "embedding"
    ids: Pointer
    ids_are_int64: bool
    table: Pointer
    element_bytes: int
    scales: Pointer
    entry_count: int
    width: int
    addend: Pointer
    target: Pointer


@register_operator("embedding")
class Embedding(Operator):
    """Looks up int32 or int64 ids in the weight [entries, width], and adds an optional second input.

    An id outside the table gives NaN, and a plan records it in the row's status.
    """

    max_inputs = 2
    is_quantizable = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        ids, *addends = inputs
        require_condition(ids.dtype in ("int32", "int64"), node, f"the ids must be int32 or int64, not {ids}")
        _, width = require_quantizable_weight(node, rank=2)
        output = TensorType("float32", (*ids.shape, width))
        for addend in addends:
            require_condition(addend == output, node, f"the addend must be {output}, not {addend}")
        return output

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        ids, *addends = inputs
        table = node.weights["weight"]
        is_known = (ids >= 0) & (ids < table.shape[0])
        ids = np.where(is_known, ids, 0)
        vectors = table.dequantize(ids) if isinstance(table, QuantizedTensor) else table[ids]
        vectors = np.where(is_known[..., None], vectors, np.nan)
        return vectors + addends[0] if addends else vectors

    def may_fail(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        ids = plan.get_type(node.inputs[0])
        table = node.weights["weight"]
        entry_count, width = table.shape
        if isinstance(table, QuantizedTensor):
            entries = table.data
            scales = table.stored.compute_row_scales()
        else:
            entries = np.ascontiguousarray(table)
            scales = None
        plan.check_ids(node.inputs[0], entry_count)
        plan.emit_step(
            EmbeddingStep(
                extent=get_item_extent(ids, ids.item_size),
                ids=plan.read_value(node.inputs[0]).memory,
                ids_are_int64=ids.dtype == "int64",
                table=entries,
                element_bytes=entries.itemsize,
                scales=scales,
                entry_count=entry_count,
                width=width,
                addend=plan.read_floats(node.inputs[1]) if len(node.inputs) > 1 else None,
                target=plan.allocate_buffer(node.output),
            )
        )


class PositionIdsStep(Step):
    kernel = "position_ids"
    ids: Pointer
    padding_id: int
    target: Pointer


@register_operator("positions")
class PositionIds(Operator):
    """Each token's index in its row, from 0.

    With a `padding_id`, as in RoBERTa, positions start at `padding_id + 1`. A padding token has the position
    `padding_id`, and is not counted.
    """

    attrs: ClassVar[dict[str, Any]] = {"padding_id": -1}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (ids,) = inputs
        require_condition(
            ids == TensorType("int32", (TOKENS,)), node, f"the input must be int32[tokens], not {ids}"
        )
        require_integer(node, "padding_id", -1, 1 << 30)
        return ids

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        padding_id = node.attrs["padding_id"]
        row_masks = np.split(inputs[0] != padding_id, token_offsets[1:-1])
        counts = np.concatenate([np.where(mask, np.cumsum(mask), 0) for mask in row_masks])
        return (counts + padding_id).astype(np.int32)

    def lower(self, node: Node, plan: Lowering) -> None:
        plan.emit_step(
            PositionIdsStep(
                extent=Extent(),
                ids=plan.read_value(node.inputs[0]).memory,
                padding_id=node.attrs["padding_id"],
                target=plan.allocate_buffer(node.output),
            )
        )
