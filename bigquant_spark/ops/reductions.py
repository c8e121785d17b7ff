"""Operators that accumulate along one axis. Float32 outputs have kernels; other dtypes run in NumPy."""

from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import kernel_set
from bigquant_spark.native.steps import Extent, Pointer, Step
from bigquant_spark.ops.base import REQUIRED, Operator, register_operator
from bigquant_spark.ops.lowering import Lowering, get_vector_extent
from bigquant_spark.ops.validation import require_choice, require_condition, require_last_axis

_VALUE_REDUCTIONS = ("sum", "mean", "prod", "max", "min")
_INDEX_REDUCTIONS = ("argmax", "argmin")


class ReduceStep(Step):
    kernel = "reduce"
    kind: int
    source: Pointer
    target: Pointer
    width: int


@register_operator("reduce")
class Reduce(Operator):
    """Reduces the last axis by `kind`. "argmax" and "argmin" give the first such index, as int64."""

    attrs: ClassVar[dict[str, Any]] = {"kind": REQUIRED}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_last_axis(node, x)
        require_choice(node, "kind", _VALUE_REDUCTIONS + _INDEX_REDUCTIONS)
        return TensorType("int64" if node.attrs["kind"] in _INDEX_REDUCTIONS else x.dtype, x.shape[:-1])

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        kind = node.attrs["kind"]
        return getattr(x, kind)(axis=-1).astype(np.int64 if kind in _INDEX_REDUCTIONS else x.dtype)

    def may_fail(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        if plan.get_type(node.output).dtype != "float32":
            plan.emit_numpy_step(node)
            return
        x = plan.get_type(node.inputs[0])
        plan.emit_step(
            ReduceStep(
                extent=get_vector_extent(x),
                kind=kernel_set().module.REDUCE_KINDS[node.attrs["kind"]],
                source=plan.read_floats(node.inputs[0]),
                target=plan.allocate_buffer(node.output),
                width=x.shape[-1],
            )
        )


class CumulativeSumStep(Step):
    kernel = "cumulative_sum"
    source: Pointer
    target: Pointer
    sequence_length: int
    width: int


@register_operator("running_sum")
class CumulativeSum(Operator):
    """The cumulative sum along a row's first axis. `over_tokens` says whether that is a token axis."""

    attrs: ClassVar[dict[str, Any]] = {"over_tokens": False}

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_condition(x.shape, node, f"the input must have an axis, not {x}")
        require_condition(
            node.attrs["over_tokens"] == x.is_ragged,
            node,
            f"over_tokens must be {x.is_ragged} for the input {x}, not {node.attrs['over_tokens']!r}",
        )
        return x

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        if node.attrs["over_tokens"]:
            rows = np.split(x, token_offsets[1:-1])
            return np.concatenate([row.cumsum(axis=0, dtype=x.dtype) for row in rows])
        return x.cumsum(axis=1, dtype=x.dtype)

    def may_fail(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.output)
        if x.dtype != "float32":
            plan.emit_numpy_step(node)
            return
        plan.emit_step(
            CumulativeSumStep(
                extent=Extent(),
                source=plan.read_floats(node.inputs[0]),
                target=plan.allocate_buffer(node.output),
                sequence_length=0 if x.is_ragged else x.shape[0],
                width=x.item_size if x.is_ragged else x.item_size // x.shape[0],
            )
        )
