"""Decides where a plan must check its rows, and emits those checks."""

from collections.abc import Callable, Mapping
from functools import cached_property

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.native import StaticQuantParams, TensorBuffer
from bigquant_spark.native.steps import Extent, Pointer, RowStatusParams, Step
from bigquant_spark.ops import DataMovement, get_operator
from bigquant_spark.ops.analysis import trace_input_copies
from bigquant_spark.ops.validity import SENTINELS
from bigquant_spark.runtime.python_steps import BufferView, MaskCheckStep, PythonStep
from bigquant_spark.runtime.row_status import RowFlag, RowStatus
from bigquant_spark.runtime.saturation_retry import (
    build_saturation_check,
    is_nan_detected_as_saturation,
    needs_saturation_check,
)


class FiniteCheckStep(Step):
    kernel = "finite_check"
    source: Pointer
    item_size: int
    status: RowStatusParams


class ValidityTracker:
    """Tracks the values that may contain NaN or infinity, and checks them before static quantization hides that.

    Float arithmetic and dynamic quantization propagate NaN to the outputs, which the plan always checks.

    Args:
        graph: The graph that is being lowered.
        types: The types of its values.
        buffers: The buffers of the values that have been produced so far.
        status: The array in which the checks set their flags.
        emit_step: Appends a step to the plan.
    """

    def __init__(
        self,
        graph: Graph,
        types: Mapping[str, TensorType],
        buffers: Mapping[str, TensorBuffer],
        status: RowStatus,
        emit_step: Callable[[Step | PythonStep], None],
    ) -> None:
        self._graph = graph
        self._types = types
        self._buffers = buffers
        self._status = status
        self._emit_step = emit_step
        self._unchecked_values: set[str] = set()
        # If no output could show a NaN, the float model has no such invalid rows, so the quantized one has none.
        self._checks_activations = any(types[value].dtype in SENTINELS for value in graph.outputs.values())

    def may_be_nan(self, value: str) -> bool:
        """Returns whether `value` may contain NaN or infinity that no check has covered."""
        return value in self._unchecked_values

    def mark_unchecked(self, *values: str) -> None:
        """Records that `values` may contain NaN or infinity."""
        self._unchecked_values.update(values)

    def check_node(self, node: Node) -> None:
        """Emits the checks that follow the steps of `node`, and propagates `may_be_nan` to its outputs."""
        for value in node.outputs:
            buffer = self._buffers[value]
            self.check_saturation(value, buffer)
            if buffer.qparams:
                self._check_finite(*node.inputs)
            elif get_operator(node).may_fail(node) or any(map(self.may_be_nan, node.inputs)):
                self.mark_unchecked(value)

    def propagate_through_group(self, node: Node) -> None:
        """As `check_node`, for a node of a `NodeGroup`. That quantizes nothing, so it needs no check."""
        operator = get_operator(node)
        may_overflow = operator.data_movement is DataMovement.CAST
        if may_overflow or operator.may_fail(node) or any(map(self.may_be_nan, node.inputs)):
            self.mark_unchecked(node.output)

    def check_before_quantization(self, value: str, qparams: StaticQuantParams) -> None:
        """Emits the check that `value` needs before it is quantized with `qparams`."""
        if is_nan_detected_as_saturation(qparams):
            self._unchecked_values.discard(value)
        else:
            self._check_finite(value)

    def _check_finite(self, *values: str) -> None:
        for value in filter(self.may_be_nan, values):
            self._unchecked_values.remove(value)
            tensor_type = self._types[value]
            buffer = self._buffers[value]
            if self._checks_activations and tensor_type.dtype == "float32" and not buffer.qparams:
                step = FiniteCheckStep(
                    extent=Extent(per_token=tensor_type.is_ragged),
                    source=buffer.memory,
                    item_size=tensor_type.item_size,
                    status=self._status.build_params(RowFlag.NON_FINITE_ACTIVATION),
                )
                self._emit_step(step)

    def check_saturation(self, value: str, buffer: TensorBuffer) -> None:
        """Emits the saturation check of `buffer`, which holds `value`, if its parameters have one."""
        if needs_saturation_check(buffer.qparams):
            step = build_saturation_check(
                buffer.memory,
                self._types[value].item_size,
                buffer.qparams.zero_point,
                self._graph.quant_params.threshold,
                self._status.build_params(RowFlag.SATURATED),
            )
            self._emit_step(step)

    def check_ids(self, node: Node, value: str, entry_count: int) -> None:
        """Emits the check that the ids in `value` are within the `entry_count` entries of the table of `node`."""
        tensor_type = self._types[value]
        extent = Extent(tensor_type.item_size, tensor_type.is_ragged)
        location = self._describe_location(node, value)
        ids = self._buffers[value].memory
        self._emit_step(self._status.build_id_check(ids, tensor_type.dtype, extent, entry_count, location))

    def check_mask(self, node: Node, value: str, mask: BufferView) -> None:
        """Emits the check of `mask`, a view of the validity mask `value` that `node` applies."""
        location = self._describe_location(self._producers.get(value, node), value)
        cause = "unknown category or id" if self._types[value].dtype == "bool" else "NaN"
        self._emit_step(MaskCheckStep(mask, self._status, f"{cause} in {location}"))

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return self._graph.find_producers()

    @cached_property
    def _source_inputs(self) -> dict[str, set[str]]:
        return trace_input_copies(self._graph, lambda node: True)

    def _describe_location(self, node: Node, value: str) -> str:
        """Names the layer, and the graph input if `value` depends on only one."""
        input_names = self._source_inputs.get(value, ())
        if len(input_names) == 1:
            return f"layer {node.name!r} (input {min(input_names)!r})"
        return f"layer {node.name!r}"
