"""Composes consecutive copies, such as a concatenation, a channel shuffle and a split, into one pass."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from bigquant_spark.graph import Node
from bigquant_spark.native import StaticQuantParams
from bigquant_spark.ops import DataMovement, evaluate_node, get_operator
from bigquant_spark.ops.analysis import is_data_movement
from bigquant_spark.ops.gather_copy import GatherSource, emit_item_gather
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.runtime.node_groups import MAX_GROUP_NODES, GroupFinder, NodeGroup

_MAX_ITEM_SIZE = 1 << 20  # planning traces each element of an item


class CopyFusion(GroupFinder):
    """Finds the runs of data movement in which some copy is read only by other copies."""

    def find_group(self, index: int) -> NodeGroup | None:
        """Returns the group that starts at node `index`, if any. All earlier nodes must have been lowered."""
        nodes = list(itertools.takewhile(self._can_fuse, self._graph.nodes[index : index + MAX_GROUP_NODES]))
        copy_count = sum(not get_operator(node).aliases_input for node in nodes)
        if len(self._find_boundary(nodes).outputs) >= copy_count:
            return None
        return NodeGroup(nodes, partial(self._lower_group, nodes))

    def _can_fuse(self, node: Node) -> bool:
        return (
            is_data_movement(node, DataMovement.COPY)
            and all(self._types[value].item_size <= _MAX_ITEM_SIZE for value in (*node.inputs, node.output))
            and not get_operator(node).scatters_elements(node, self._types[node.inputs[0]])
        )

    def _lower_group(self, nodes: Sequence[Node], plan: Lowering) -> None:
        """Runs the nodes' NumPy definitions on the indices of the inputs' elements."""
        boundary = self._find_boundary(nodes)
        indices: dict[str, np.ndarray] = {}
        qparams: dict[str, StaticQuantParams | None] = {}
        starts: dict[str, int] = {}
        element_count = 0
        for value in boundary.inputs:
            tensor_type = self._types[value]
            starts[value] = element_count
            indices[value] = (
                np.arange(tensor_type.item_size).reshape(1, *tensor_type.item_shape) + element_count
            )
            qparams[value] = self._buffers[value].qparams
            element_count += tensor_type.item_size
        for node in nodes:
            (indices[node.output],) = evaluate_node(node, [indices[value] for value in node.inputs])
            input_qparams = {qparams[value] for value in node.inputs}
            stays_u8 = len(input_qparams) == 1 and get_operator(node).preserves_quantization(node)
            qparams[node.output] = input_qparams.pop() if stays_u8 else None
        for value in boundary.outputs:
            output_type = self._types[value]
            is_used = np.zeros(element_count, bool)
            is_used[indices[value]] = True
            sources = []
            for source in boundary.inputs:
                size = self._types[source].item_size
                needs_floats = not qparams[value] and is_used[starts[source] : starts[source] + size].any()
                memory = plan.read_floats(source) if needs_floats else plan.read_value(source).memory
                sources.append(GatherSource(memory, size))
            target = plan.allocate_buffer(value, qparams[value])
            element_bytes = 1 if qparams[value] else np.dtype(output_type.dtype).itemsize
            emit_item_gather(plan, output_type, sources, indices[value], target, element_bytes)
        boundary.assign_aliases(plan)
