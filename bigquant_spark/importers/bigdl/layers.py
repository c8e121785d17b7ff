"""Layers that only occur in files, for BigDL behavior that the public layers do not have."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_affine, apply_binary
from bigquant_spark.importers.common.tensor_ops.indexing import concat_tensors
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor, unsqueeze_axes
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    iterate_tensors,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.containers import build_step_mask
from bigquant_spark.nn.layers.shapes import Select, resolve_shape
from bigquant_spark.nn.layers.tables import SelectTable
from bigquant_spark.nn.module import Module
from bigquant_spark.passes.verifier import MAX_NODES


@dataclass(eq=False, repr=False)
class RankDependent(Module):
    """A layer whose axis depends on the rank of its input.

    Args:
        create_layer: Returns the layer for a rank. It must be picklable, so it cannot be a closure.
    """

    create_layer: Callable[[int], Module]

    @property
    def default_node_name(self) -> str:
        return "_ByRank"  # another name would change the content_hash of imported models

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        rank = len(next(iterate_tensors(x)).shape)
        return self.create_layer(rank).build(builder, x)


@dataclass(eq=False, repr=False)
class BatchReshape(Module):
    """Reshapes the whole batch to [-1, *shape], which may move time steps into or out of the batch axis."""

    shape: tuple[int, ...]

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return reshape_tensor(x, resolve_shape((-1, *self.shape), math.prod(require_tensor(x).shape)))

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [self.shape]


class IndexedEdge(SelectTable):
    """A graph edge that selects one entry of a table. A tensor counts as a table of one."""

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return super().build(builder, x if isinstance(x, list) else [x])


@dataclass(eq=False, repr=False)
class Unrolled(Module):
    """A recurrent layer whose cell has no kernel, and is built once for each time step.

    Args:
        projection: The layer that applies to the whole input before the first step.
        cell: The layer that maps [step, state] to [output, state].
        input_size: The number of features in a step.
        hidden_size: The size of each state tensor.
        state_count: The number of state tensors. Several form a table.
        mask_zero: Whether an all-zero step keeps the state and outputs zeros.
    """

    projection: Module
    cell: Module
    input_size: int
    hidden_size: int
    state_count: int
    mask_zero: bool

    @property
    def children(self) -> Sequence[Module]:
        return self.projection, self.cell

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        batch_size, step_count, _ = require_tensor(x, rank=3).shape
        projected = builder.add_layer(self.projection, x)
        mask = build_step_mask(builder, x) if self.mask_zero else None
        if step_count > MAX_NODES or not 0 < self.hidden_size <= MAX_NODES:
            raise ValueError(f"cannot unroll {step_count} steps with hidden_size={self.hidden_size}")
        zeros = builder.materialize_tensor(np.zeros((batch_size, self.hidden_size), np.float32))
        states = [zeros] * self.state_count
        outputs = []
        for t in range(step_count):
            step = Select(1, t).build(builder, projected)
            cell_input = [step, states if self.state_count > 1 else states[0]]
            y, *next_states = iterate_tensors(builder.add_layer(self.cell, cell_input))
            if mask is not None:
                step_mask = Select(1, t).build(builder, mask)
                inverse_mask = apply_affine(builder, step_mask, -1, 1)
                y = apply_binary(builder, "mul", y, step_mask)
                updates = [apply_binary(builder, "mul", state, step_mask) for state in next_states]
                next_states = [
                    apply_binary(builder, "add", update, apply_binary(builder, "mul", state, inverse_mask))
                    for update, state in zip(updates, states, strict=True)
                ]
            states = next_states
            outputs.append(unsqueeze_axes(builder, y, 1))
        return concat_tensors(builder, *outputs, axis=1)

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return [("time", self.input_size)]
