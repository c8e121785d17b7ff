"""Look-ups by constant indices or keys. Embedding tables are in `embedding`."""

import math
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native.steps import Pointer, Step
from bigquant_spark.ops.base import REQUIRED, DataMovement, Operator, register_operator
from bigquant_spark.ops.gather_copy import MAX_ITEM_BYTES, GatherSource, emit_gather
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.ops.validation import (
    describe_weight,
    require_array,
    require_condition,
    require_negative_axis,
)


@register_operator("take")
class Gather(Operator):
    """Gathers the weight `indices` along `axis`, which is negative."""

    attrs: ClassVar[dict[str, Any]] = {"axis": REQUIRED}
    data_movement = DataMovement.GATHER

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_negative_axis(node, x)
        axis = node.attrs["axis"]
        indices = require_array(node, "indices")
        require_condition(
            indices.dtype.kind == "i" and indices.ndim == 1 and indices.size,
            node,
            f"weight 'indices' must be a non-empty vector of signed integers, not {describe_weight(indices)}",
        )
        require_condition(
            indices.min() >= 0 and indices.max() < x.shape[axis],
            node,
            f"indices from {indices.min()} to {indices.max()} are out of range for axis {axis} of {x}",
        )
        shape = list(x.shape)
        shape[axis] = len(indices)
        return TensorType(x.dtype, tuple(shape))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        return inputs[0].take(node.get_array("indices"), node.attrs["axis"])

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        output = plan.get_type(node.output)
        axis = node.attrs["axis"]
        element_bytes = np.dtype(x.dtype).itemsize
        if max(x.item_size, output.item_size) * element_bytes > MAX_ITEM_BYTES:
            plan.emit_numpy_step(node)
            return
        period_size = math.prod(x.shape[axis:])
        element_bytes *= period_size // x.shape[axis]  # a slice of the later axes moves as one element
        source = GatherSource(plan.read_floats(node.inputs[0]), x.shape[axis])
        extent = get_item_extent(x, x.item_size // period_size)
        indices = node.get_array("indices").astype(np.int64)
        emit_gather(plan, extent, [source], indices, plan.allocate_buffer(node.output), element_bytes)


class LookupStep(Step):
    kernel = "lookup"
    source: Pointer
    is_int64: bool
    target: Pointer
    keys: Pointer
    first_key: int
    key_count: int
    values: Pointer
    value_bytes: int


@register_operator("translate")
class LookupTable(Operator):
    """Maps each element that equals `keys[i]` to `values[i]`, and any other to the default, `values[-1]`."""

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        keys, values = require_array(node, "keys"), require_array(node, "values")
        require_condition(
            keys.ndim == 1 and keys.size,
            node,
            f"weight 'keys' must be a non-empty vector, not {describe_weight(keys)}",
        )
        require_condition((keys[1:] > keys[:-1]).all(), node, "weight 'keys' must be strictly increasing")
        require_condition(
            values.shape[:1] == (keys.size + 1,),
            node,
            f"weight 'values' must have {keys.size + 1} entries, one for each key and a default, "
            f"but is {describe_weight(values)}",
        )
        return TensorType(values.dtype.name, (*x.shape, *values.shape[1:]))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        keys = node.get_array("keys")
        indices = np.searchsorted(keys, x)
        is_key = keys.take(indices, mode="clip") == x
        return node.get_array("values")[np.where(is_key, indices, len(keys))]

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        keys = node.get_array("keys")
        if x.dtype not in ("int32", "int64") or keys.dtype.kind != "i":
            plan.emit_numpy_step(node)
            return
        values = np.ascontiguousarray(node.get_array("values"))
        are_consecutive = int(keys[-1]) - int(keys[0]) == len(keys) - 1
        plan.emit_step(
            LookupStep(
                extent=get_item_extent(x, x.item_size),
                source=plan.read_floats(node.inputs[0]),
                is_int64=x.dtype == "int64",
                target=plan.allocate_buffer(node.output),
                keys=None if are_consecutive else keys.astype(np.int64),
                first_key=int(keys[0]),
                key_count=len(keys),
                values=values,
                value_bytes=values[:1].nbytes,
            )
        )
