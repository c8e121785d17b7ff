"""Runs consecutive narrow layers as one step, with one row in each SIMD lane. The result has the same bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.native import TensorBuffer, kernel_set
from bigquant_spark.native.plan_options import FastPath
from bigquant_spark.ops.column_program import ColumnProgram, ColumnTransfer
from bigquant_spark.ops.column_rules import ColumnNode, Translation, get_column_shape, translate_node
from bigquant_spark.ops.lowering import Lowering, get_item_extent
from bigquant_spark.runtime.micro_batches import Capacity
from bigquant_spark.runtime.node_groups import MAX_GROUP_NODES, GroupFinder, NodeGroup

# For one row, in the unit of `ColumnProgram.estimate_cost`.
_TRANSPOSE_COST = 1.2  # of one lane, used or not
_ELEMENT_TRANSFER_COST = 2
_MIN_GAIN = 2


class ColumnarFusion(GroupFinder):
    """Finds the groups for which the columnar kernel saves more than its transposes cost.

    Args:
        graph: The graph that is being lowered.
        types: The types of its values.
        buffers: The buffers of the values that have been produced so far.
        capacity: The size of the largest micro-batch.
        mode: When the kernel runs.
        min_max_values: The values whose range the producer's own kernel finds, by min/max fusion.
    """

    def __init__(
        self,
        graph: Graph,
        types: Mapping[str, TensorType],
        buffers: Mapping[str, TensorBuffer],
        capacity: Capacity,
        mode: FastPath,
        min_max_values: Collection[str],
    ) -> None:
        super().__init__(graph, types, buffers)
        self._capacity = capacity
        self._mode = mode
        self._epilogue_values = {*graph.static_qparams, *min_max_values}
        self._node_gains: dict[tuple[Node, int], float | None] = {}

    def find_group(self, index: int) -> NodeGroup | None:
        """Returns the best group that starts at node `index`. All earlier nodes must have been lowered."""
        if self._mode is FastPath.DISABLED:
            return None
        candidates = self._graph.nodes[index : index + MAX_GROUP_NODES]
        leading_shape = self._types[candidates[0].inputs[0]].item_shape[:-1]
        best_group = None
        best_gain = 0.0
        for vector_count in sorted({1, math.prod(leading_shape)}):
            node_gain = 0.0
            for count, node in enumerate(candidates, 1):
                gain = self._estimate_node_gain(node, vector_count)
                if gain is None or not self._can_join(node, candidates[0]):
                    break
                node_gain += gain
                boundary = self._find_boundary(candidates[:count])
                if self._mode is FastPath.FORCED:
                    item_gain = float(count)
                else:
                    values = boundary.inputs + boundary.outputs
                    transfer_cost = sum(self._estimate_transfer_cost(value, vector_count) for value in values)
                    item_gain = (node_gain - transfer_cost - _MIN_GAIN) * vector_count
                if boundary.outputs and item_gain > best_gain:
                    best_gain = item_gain
                    nodes = candidates[:count]
                    best_group = NodeGroup(nodes, partial(self._lower_group, nodes, vector_count))
        return best_group

    def _can_join(self, node: Node, first_node: Node) -> bool:
        """The kernel neither reads nor writes u8, and finds no ranges."""
        reads_u8 = any(value in self._buffers and self._buffers[value].qparams for value in node.inputs)
        has_same_items = self._types[node.output].is_ragged == self._types[first_node.output].is_ragged
        return has_same_items and not reads_u8 and node.output not in self._epilogue_values

    def _translate_node(
        self, program: ColumnProgram, node: Node, vector_count: int, columns: dict[str, np.ndarray]
    ) -> Translation | None:
        """`columns` maps values to theirs. It receives new columns for the inputs that it lacks."""
        output_type = self._types[node.output]
        output_shape = get_column_shape(output_type, vector_count)
        if output_shape is None:
            return None
        for value in node.inputs:
            shape = get_column_shape(self._types[value], vector_count)
            if shape is None:
                return None
            if value not in columns:
                columns[value] = program.create_columns((1, *shape))
        input_types = [self._types[value] for value in node.inputs]
        source = ColumnNode(node, input_types, output_type, [columns[value] for value in node.inputs])
        return translate_node(program, source, output_shape)

    def _estimate_node_gain(self, node: Node, vector_count: int) -> float | None:
        """The cost that the kernel saves for each vector, or None if it cannot compute `node`."""
        key = node, vector_count
        if key not in self._node_gains:
            self._node_gains[key] = None
            program = ColumnProgram()
            if translation := self._translate_node(program, node, vector_count, {}):
                cost = program.estimate_cost() / self._estimate_lane_utilization(node, vector_count)
                self._node_gains[key] = translation.unfused_cost - cost
        return self._node_gains[key]

    def _estimate_lane_utilization(self, node: Node, vector_count: int) -> float:
        kernels = kernel_set().module
        item_count = (
            self._capacity.max_tokens if self._types[node.output].is_ragged else self._capacity.max_rows
        )
        tile_count = item_count * vector_count / (kernels.COLUMN_VECTORS * kernels.VECTOR_LANES)
        return tile_count / math.ceil(tile_count)

    def _estimate_transfer_cost(self, value: str, vector_count: int) -> float:
        tensor_type = self._types[value]
        width = tensor_type.item_size // vector_count
        element_cost = width * _ELEMENT_TRANSFER_COST
        if tensor_type.dtype != "float32":
            return element_cost
        lanes = kernel_set().module.VECTOR_LANES
        return min(element_cost, math.ceil(width / lanes) * lanes * _TRANSPOSE_COST)

    def _lower_group(self, nodes: Sequence[Node], vector_count: int, plan: Lowering) -> None:
        program = ColumnProgram()
        columns: dict[str, np.ndarray] = {}
        for node in nodes:
            translation = self._translate_node(program, node, vector_count, columns)
            assert translation  # `find_group` has translated the node before
            columns[node.output] = translation.columns
        boundary = self._find_boundary(nodes)
        loads = [
            ColumnTransfer(plan.read_floats(value), self._types[value].dtype, columns[value].ravel().tolist())
            for value in boundary.inputs
        ]
        stores = [
            ColumnTransfer(
                plan.allocate_buffer(value), self._types[value].dtype, columns[value].ravel().tolist()
            )
            for value in boundary.outputs
        ]
        extent = get_item_extent(self._types[nodes[0].output], vector_count)
        plan.emit_step(program.build_step(extent, loads, stores))
        boundary.assign_aliases(plan)
