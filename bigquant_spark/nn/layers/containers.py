"""Layers that contain other layers."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_binary, apply_elementwise
from bigquant_spark.importers.common.tensor_ops.reductions import reduce_axes
from bigquant_spark.importers.common.tensor_ops.shapes import reshape_tensor
from bigquant_spark.importers.common.values import Tensor
from bigquant_spark.nn.activity import (
    Activity,
    PartialShape,
    require_table,
    require_tensor,
)
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.nn.layers.elementwise import Identity
from bigquant_spark.nn.layers.tables import JoinTable
from bigquant_spark.nn.module import Module, Node


def _select_best_known(candidates: Iterable[list[PartialShape]]) -> list[PartialShape]:
    """Selects, from the shapes that several consumers infer for one input, those with minimal unknown sizes."""

    def count_unknown_sizes(shapes: list[PartialShape]) -> int:
        return sum(isinstance(size, str) for shape in shapes for size in shape)

    return min(filter(None, candidates), key=count_unknown_sizes, default=[])


def _merge_branch_shapes(branch_shapes: Iterable[list[PartialShape]]) -> list[PartialShape]:
    """Returns one shape for each branch, with a placeholder where it is unknown or the branch takes a table."""
    return [shapes[0] if len(shapes) == 1 else ("...",) for shapes in branch_shapes]


class _Container(Module):
    def __init__(self, *layers: Module, name: str = "") -> None:
        super().__init__(name=name)
        self.layers: list[Module] = []
        for layer in layers:
            self.add(layer)

    def add(self, layer: Module) -> Self:
        """Appends `layer`, and returns the container."""
        if not isinstance(layer, Module):
            raise ModelError(f"{type(self).__name__} takes layers, not {type(layer).__name__}.")
        self.layers.append(layer)
        return self

    @property
    def children(self) -> Sequence[Module]:
        return self.layers

    def __getitem__(self, index: int) -> Module:
        return self.layers[index]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


class Sequential(_Container):
    """Applies layers in order.

    Args:
        *layers: The layers. `add` appends more.
    """

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        for layer in self.layers:
            x = builder.add_layer(layer, x)
        return x

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        shapes = output_shapes
        for layer in reversed(self.layers):
            shapes = layer.infer_input_shapes(shapes)
        return shapes


class ConcatTable(_Container):
    """Applies each layer to the same input, and returns a table of the outputs.

    Args:
        *layers: The branches. `add` appends more.
    """

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return [builder.add_layer(layer, x) for layer in self.layers]

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        has_shape_per_branch = len(output_shapes) == len(self.layers)
        return _select_best_known(
            layer.infer_input_shapes([output_shapes[index]] if has_shape_per_branch else [])
            for index, layer in enumerate(self.layers)
        )


class Concat(ConcatTable):
    """Applies each layer to the same input, and concatenates the outputs.

    Args:
        axis: The axis to concatenate along.
        *layers: The branches. `add` appends more.
    """

    def __init__(self, axis: int, *layers: Module, name: str = "") -> None:
        super().__init__(*layers, name=name)
        self.axis = axis

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return JoinTable(self.axis).build(builder, super().build(builder, x))

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return super().infer_input_shapes([])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([str(self.axis), *map(repr, self.layers)])})"


class ParallelTable(_Container):
    """Applies each layer to the corresponding entry of a table.

    Args:
        *layers: The branches. `add` appends more.
    """

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        if len(require_table(x)) != len(self.layers):
            raise ValueError(f"expected {len(self.layers)} entries, one for each branch")
        return [builder.add_layer(layer, entry) for layer, entry in zip(self.layers, x, strict=True)]

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        return _merge_branch_shapes(layer.infer_input_shapes([]) for layer in self.layers)


@dataclass(eq=False, repr=False)
class _Wrapper(Module):
    layer: Module

    @property
    def children(self) -> Sequence[Module]:
        return (self.layer,)


class MapTable(_Wrapper):
    """Applies one layer to every entry of a table.

    Args:
        layer: The layer, whose parameters the entries share.
    """

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        return [builder.add_layer(self.layer, entry) for entry in require_table(x)]


def build_step_mask(builder: LayerBuilder, x: Activity) -> Tensor:
    """Returns a [batch, time, 1] tensor that is 0 where all of a step's features are zero, and otherwise 1."""
    magnitudes = apply_elementwise(builder, "abs", require_tensor(x, rank=3))
    return apply_elementwise(builder, "sign", reduce_axes(builder, "max", magnitudes, [2]))


@dataclass(eq=False, repr=False)
class TimeDistributed(_Wrapper):
    """Applies one layer to every time step of a [batch, time, ...] tensor.

    Args:
        layer: The layer, whose parameters the steps share.
        mask_zero: Whether an all-zero input step gives an all-zero output step.
    """

    mask_zero: bool = False

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        batch_size, step_count, *step_shape = require_tensor(x).shape
        steps = reshape_tensor(x, (batch_size * step_count, *step_shape))
        y = require_tensor(builder.add_layer(self.layer, steps))
        output_step_shape = y.shape[1:]
        y = reshape_tensor(y, (batch_size, step_count, *output_step_shape))
        if not self.mask_zero:
            return y
        mask_shape = (batch_size, step_count) + (1,) * len(output_step_shape)
        return apply_binary(builder, "mul", y, reshape_tensor(build_step_mask(builder, x), mask_shape))

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        step_shapes = self.layer.infer_input_shapes([shape[1:] for shape in output_shapes])
        return [("time", *shape) for shape in step_shapes]


def Input(name: str = "") -> Node:
    """Creates an input node for a Graph.

    Args:
        name: The name of the model's input, if the graph has several.
    """
    return Node(Identity(name=name))


class Graph(Module):
    """A directed acyclic graph of layers. Calling a layer on nodes creates a node.

    Args:
        inputs: The node that receives the input. Several nodes receive the entries of a table.
        outputs: The node whose output is returned. Several nodes return a table.

    Raises:
        ModelError: If an output depends on a source node that is not in `inputs`.
    """

    def __init__(self, inputs: Node | Sequence[Node], outputs: Node | Sequence[Node], name: str = "") -> None:
        super().__init__(name=name)
        self.inputs = [inputs] if isinstance(inputs, Node) else list(inputs)
        self.outputs = [outputs] if isinstance(outputs, Node) else list(outputs)
        predecessors: dict[Node, tuple[Node, ...]] = dict.fromkeys(self.inputs, ())
        pending = list(self.outputs)
        while pending:
            node = pending.pop()
            if node in predecessors:
                continue
            if not node.inputs:
                raise ModelError(f"{node.layer} has no input, and is not among the graph's inputs.")
            predecessors[node] = node.inputs
            pending += node.inputs
        self.nodes = list(graphlib.TopologicalSorter(predecessors).static_order())

    @property
    def children(self) -> Sequence[Module]:
        return [node.layer for node in self.nodes]

    def get_input_names(self) -> list[str]:
        return [node.layer.name for node in self.inputs]

    def get_output_names(self) -> list[str]:
        return [node.layer.name for node in self.outputs]

    def build(self, builder: LayerBuilder, x: Activity) -> Activity:
        entries = require_table(x) if len(self.inputs) > 1 else [x]
        if len(entries) != len(self.inputs):
            raise ValueError(f"expected {len(self.inputs)} entries, one for each input node")
        graph_inputs = dict(zip(self.inputs, entries, strict=True))
        node_outputs: dict[Node, Activity] = {}

        def gather_outputs(nodes: Sequence[Node]) -> Activity:
            return node_outputs[nodes[0]] if len(nodes) == 1 else [node_outputs[node] for node in nodes]

        for node in self.nodes:
            node_input = graph_inputs[node] if node in graph_inputs else gather_outputs(node.inputs)
            node_outputs[node] = builder.add_layer(node.layer, node_input)
        return gather_outputs(self.outputs)

    def infer_input_shapes(self, output_shapes: list[PartialShape]) -> list[PartialShape]:
        node_output_shapes: dict[Node, list[PartialShape]] = {}
        node_input_shapes: dict[Node, list[PartialShape]] = {}
        for node in reversed(self.nodes):
            shapes = node_input_shapes[node] = node.layer.infer_input_shapes(node_output_shapes.get(node, []))
            if len(node.inputs) == 1:
                (producer,) = node.inputs
                node_output_shapes[producer] = _select_best_known(
                    [node_output_shapes.get(producer, []), shapes]
                )
        if len(self.inputs) == 1:
            return node_input_shapes[self.inputs[0]]
        return _merge_branch_shapes(node_input_shapes[node] for node in self.inputs)

    def __repr__(self) -> str:
        return f"Graph({', '.join(map(repr, self.children))})"
