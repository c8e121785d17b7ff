"""Lowers a graph to a plan."""

from collections.abc import Callable, Hashable, Mapping
from typing import cast

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.native import (
    DataDescriptor,
    MemoryOwner,
    NativeMemory,
    Precision,
    StaticQuantParams,
    TensorBuffer,
    WeightDescriptor,
    kernel_set,
)
from bigquant_spark.native.memory import Releasable
from bigquant_spark.native.params import DataParams
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.native.steps import Step
from bigquant_spark.ops import get_operator
from bigquant_spark.ops.elementwise import build_affine_step
from bigquant_spark.ops.validation import node_error_context
from bigquant_spark.runtime.block_fusion import BlockFusion, FusedBlock
from bigquant_spark.runtime.buffer_assignment import BufferAssignment
from bigquant_spark.runtime.columnar_fusion import ColumnarFusion
from bigquant_spark.runtime.copy_fusion import CopyFusion
from bigquant_spark.runtime.input_quantization import InputQuantizer
from bigquant_spark.runtime.micro_batches import Capacity
from bigquant_spark.runtime.min_max_fusion import find_min_max_values
from bigquant_spark.runtime.node_groups import NodeGroup
from bigquant_spark.runtime.plan import Plan, PlannedStep
from bigquant_spark.runtime.python_steps import BufferView, NumpyStep, PythonStep
from bigquant_spark.runtime.row_status import RowStatus
from bigquant_spark.runtime.validity import ValidityTracker
from bigquant_spark.runtime.weight_store import WeightStore

_MIN_SHARED_CONSTANT_BYTES = 64 << 10


class _StepList:
    """The steps of a plan under construction. A new step serves `node`, and has the fast paths `paths`."""

    node: Node

    def __init__(self) -> None:
        self.steps: list[PlannedStep] = []
        self.paths: frozenset[str] = frozenset()
        self._node_names: tuple[str, ...] = ()

    def begin_node(self, node: Node, *fused_nodes: Node) -> None:
        self.node = node
        self._node_names = tuple(member.name for member in (node, *fused_nodes))
        self.paths = frozenset()

    def emit_step(self, step: Step | PythonStep) -> None:
        self.steps.append(PlannedStep(step, self._node_names, self.paths))


class Planner:
    """Builds one plan. It is the `Lowering` into which operators emit their steps, which documents its methods.

    Args:
        graph: The graph to lower.
        types: The types of its values.
        capacity: The size of the largest micro-batch.
        options: The fast paths.
        weights: The packed weights, which all the plans of a session share.
        owner: Owns the plan's memory.
    """

    def __init__(
        self,
        graph: Graph,
        types: Mapping[str, TensorType],
        capacity: Capacity,
        options: PlanOptions,
        weights: WeightStore,
        owner: MemoryOwner,
    ) -> None:
        self.options = options
        self.quant_params = graph.quant_params
        self.max_tokens = graph.max_tokens
        self._graph = graph
        self._types = types
        self._weights = weights
        self._owner = owner
        self._status = RowStatus(capacity.max_rows, owner)
        self._assignment = BufferAssignment(graph, types, capacity, owner)
        self._min_max_values = find_min_max_values(graph, types, options)
        self._dequantized_values: dict[str, NativeMemory] = {}
        # Layers may share a large weight, such as a table of rotary positions, which is then copied once.
        self._weight_addresses = {
            weight.ctypes.data
            for node in graph.nodes
            for weight in node.weights.values()
            if isinstance(weight, np.ndarray) and weight.nbytes >= _MIN_SHARED_CONSTANT_BYTES
        }
        self._weight_copies: dict[Hashable, NativeMemory] = {}
        # Nothing below references the planner: a cycle would keep the graph and the buffers until a collection.
        self._step_list = _StepList()
        buffers = self._assignment.buffers
        self._validity = ValidityTracker(graph, types, buffers, self._status, self._step_list.emit_step)
        self._block_fusion = BlockFusion(graph, types, options, buffers, self._validity.may_be_nan)
        self._columnar_fusion = ColumnarFusion(
            graph, types, buffers, capacity, options.columnar, self._min_max_values
        )
        self._copy_fusion = CopyFusion(graph, types, buffers)
        self._input_quantizer = InputQuantizer(self._assignment, self._validity)

    def build_plan(self, after_node: Callable[[Node], None] | None = None) -> Plan:
        """Lowers the graph.

        Args:
            after_node: Called after each node is lowered, before its inputs are freed. It may emit steps.
        """
        graph = self._graph
        inputs = {name: self._create_view(name, self.allocate_buffer(name)) for name in graph.inputs}
        index = 0
        while index < len(graph.nodes):
            block = self._block_fusion.find_block(index)
            if not block and (group := self._find_group(index)):
                self._lower_group(group)
                index += len(group.nodes)
                continue
            nodes = block.nodes if block else [graph.nodes[index]]
            with self._assignment.open_scope(nodes):
                if block:
                    self._lower_block(block)
                else:
                    self._lower_node(nodes[0])
                for node in nodes:
                    self._step_list.begin_node(node)
                    self._validity.check_node(node)
                    if after_node:
                        after_node(node)
            index += len(nodes)
        outputs = self._create_output_views()
        buffers = self._assignment.buffers
        quantized_values = frozenset(value for value, buffer in buffers.items() if buffer.qparams)
        return Plan(self._step_list.steps, inputs, outputs, quantized_values, self._status, self._owner)

    def _find_group(self, index: int) -> NodeGroup | None:
        group = self._columnar_fusion.find_group(index)
        if group or self.options.copy_fusion is FastPath.DISABLED:
            return group
        return self._copy_fusion.find_group(index)

    def _lower_group(self, group: NodeGroup) -> None:
        with self._assignment.open_scope(group.nodes):
            self._step_list.begin_node(*group.nodes)
            group.lower(self)
        for node in group.nodes:
            self._validity.propagate_through_group(node)

    def _lower_node(self, node: Node) -> None:
        self._step_list.begin_node(node)
        with node_error_context(node):
            get_operator(node).lower(node, self)

    def _lower_block(self, block: FusedBlock) -> None:
        """By its block role, each node's last step computes it. Only the first node has others, for its input."""
        member_steps = []
        for node in block.nodes:
            self._lower_node(node)
            member_steps.append(cast(Step, self._step_list.steps.pop().step))
        step = self._block_fusion.build_step(block, member_steps)
        self._step_list.steps.append(PlannedStep(step, tuple(node.name for node in block.nodes)))

    def _create_output_views(self) -> dict[str, BufferView]:
        producers = self._graph.find_producers()
        views = {}
        for name, value in self._graph.outputs.items():
            if value in producers:
                # The step that dequantizes an output serves its producer.
                self._step_list.begin_node(producers[value])
            views[name] = self._create_view(value, self.read_floats(value))
        return views

    def _create_view(self, value: str, memory: NativeMemory) -> BufferView:
        return BufferView(memory, self.get_type(value), self.get_capacity(value))

    def get_type(self, value: str) -> TensorType:
        return self._types[value]

    def get_capacity(self, value: str) -> int:
        return self._assignment.get_capacity(value)

    def get_static_qparams(self, value: str) -> StaticQuantParams | None:
        return self._graph.static_qparams.get(value)

    def read_value(self, value: str) -> TensorBuffer:
        return self._assignment.buffers[value]

    def read_floats(self, value: str) -> NativeMemory:
        buffer = self.read_value(value)
        if not buffer.qparams:
            return buffer.memory
        if value not in self._dequantized_values:
            memory = self._assignment.allocate_elements(value, "float32")
            self._dequantized_values[value] = memory
            self.emit_step(build_affine_step(self, self.get_type(value), buffer, TensorBuffer(memory)))
        return self._dequantized_values[value]

    def load_gemm_input(
        self, value: str, params: DataParams, precision: Precision, pad_value: np.ndarray | None = None
    ) -> tuple[DataDescriptor, StaticQuantParams | None]:
        return self._input_quantizer.load_input(self, value, params, precision, pad_value)

    def allocate_output(self, value: str) -> TensorBuffer:
        return self._assignment.allocate_value(value, self.get_static_qparams(value))

    def allocate_output_in_place(self, value: str, operand: str) -> TensorBuffer:
        return self._assignment.allocate_in_place(value, operand, self.get_static_qparams(value))

    def allocate_buffer(self, value: str, qparams: StaticQuantParams | None = None) -> NativeMemory:
        return self._assignment.allocate_value(value, qparams).memory

    def allocate_temporary(self, nbytes: int) -> NativeMemory:
        return self._assignment.allocate_memory(None, nbytes)

    def allocate_min_max(self, value: str) -> NativeMemory | None:
        if value not in self._min_max_values:
            return None
        # Not from the arena: the kernels rely on its being zero between micro-batches.
        memory = self._owner.allocate(self.get_capacity(value) * kernel_set().module.MIN_MAX_BYTES)
        self._input_quantizer.min_max_buffers[value] = memory
        return memory

    def alias_value(self, value: str, source: str, qparams: StaticQuantParams | None = None) -> None:
        self._assignment.alias_value(value, source, qparams)

    def add_constant(self, array: np.ndarray) -> NativeMemory:
        if array.nbytes < _MIN_SHARED_CONSTANT_BYTES or array.ctypes.data not in self._weight_addresses:
            return self._owner.copy_array(array)
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._weight_copies:
            self._weight_copies[key] = self._owner.copy_array(array)
        return self._weight_copies[key]

    def own_resource[R: Releasable](self, resource: R) -> R:
        return self._owner.own(resource)

    def get_shared_constant(
        self, node: Node, create: Callable[[], WeightDescriptor], key: str = "weight"
    ) -> WeightDescriptor:
        return self._weights.get_descriptor(node, key, create)

    def record_fast_path(self, name: str) -> None:
        self._step_list.paths |= {name}

    def check_ids(self, value: str, entry_count: int) -> None:
        self._validity.check_ids(self._step_list.node, value, entry_count)

    def check_valid_mask(self, value: str) -> None:
        self._validity.check_mask(
            self._step_list.node, value, self._create_view(value, self.read_floats(value))
        )

    def emit_step(self, step: Step | PythonStep) -> None:
        self._step_list.emit_step(step)

    def emit_numpy_step(self, node: Node) -> None:
        inputs = [self._create_view(value, self.read_floats(value)) for value in node.inputs]
        outputs = [self._create_view(value, self.allocate_buffer(value)) for value in node.outputs]
        self.emit_step(NumpyStep(node, inputs, outputs))
        self._validity.mark_unchecked(*node.outputs)
