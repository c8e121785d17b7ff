"""Splits a detector into its head, whose shapes are static, and the tail that selects boxes from it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from bigquant_spark.importers.common.image_input import add_image_input
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.file import get_default_opset
from bigquant_spark.importers.onnx.graph_converter import GraphConverter, find_dependencies
from bigquant_spark.importers.onnx.inputs import parse_constant, parse_value_info

SUPPRESSION = "NonMaxSuppression"
# The operators that choose boxes or classes by their values.
_SELECTING_OPS = (SUPPRESSION, "ArgMax", "Compress", "NonZero", "TopK")


class UnsupportedTailError(Exception):
    """Its message is the reason, as a clause."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Tail(NamedTuple):
    """The nodes that compute a model's outputs from its boxes and scores.

    Attributes:
        nodes: In execution order. One is the suppression.
        constants: The values of their other inputs.
        boxes: The input with four coordinates for each anchor.
        scores: The input with the class scores of each anchor.
        outputs: The names of the model's outputs that depend on a selection.
        opset: The version of the default domain.
    """

    nodes: list[onnx.NodeProto]
    constants: dict[str, np.ndarray]
    boxes: Tensor
    scores: Tensor
    outputs: list[str]
    opset: int


def has_suppression(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type == SUPPRESSION or any(has_suppression(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


def split_model(model: onnx.ModelProto, options: ImportOptions) -> tuple[onnx.ModelProto, Tail]:
    """Returns a model with the outputs "scores" and "boxes", and the rest of `model`."""
    head_model = onnx.ModelProto()
    head_model.CopyFrom(model)
    graph = head_model.graph
    outputs = [output.name for output in graph.output]
    _set_nodes(graph, _inline_suppression(list(model.graph.node), graph))
    nodes, _ = find_dependencies(graph, outputs)
    if (count := sum(node.op_type == SUPPRESSION for node in nodes)) != 1:
        raise UnsupportedTailError(
            f"it occurs {count} times, as in a model for several images or for each class"
        )

    inputs_by_node = [_list_inputs(node) for node in nodes]
    selected: set[str] = set()
    for node, inputs in zip(nodes, inputs_by_node, strict=True):
        if node.op_type in _SELECTING_OPS or not selected.isdisjoint(inputs):
            selected.update(node.output)
    head_values = [name for node in nodes for name in node.output if name not in selected]
    values = _convert_values(head_model, head_values, options)
    tail_inputs = {
        name
        for node, inputs in zip(nodes, inputs_by_node, strict=True)
        if node.output[0] in selected
        for name in inputs
        if name in values and name not in selected
    }
    cut = _find_cut([node for node in nodes if node.output[0] not in selected], values, tail_inputs)
    scores, boxes = _identify_tensors([Tensor(name, values[name].shape, values[name].dtype) for name in cut])

    constants = {name: _get_constant(value) for name, value in values.items() if _is_constant(value)}
    tail_outputs = [name for name in outputs if name in selected]
    remaining = [
        node for node in nodes if set(node.output).isdisjoint(cut) and set(node.output) - constants.keys()
    ]
    tail_nodes, used_names = find_dependencies(onnx.GraphProto(node=remaining), tail_outputs)
    constants = {name: constants[name] for name in used_names & constants.keys()}
    tail = Tail(tail_nodes, constants, boxes, scores, tail_outputs, get_default_opset(model))
    _replace_outputs(graph, {"scores": scores.name, "boxes": boxes.name})
    return head_model, tail


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    replacement = onnx.GraphProto(node=nodes)  # a copy, as `nodes` may belong to `graph`
    graph.ClearField("node")
    graph.node.extend(replacement.node)


def _inline_suppression(nodes: Iterable[onnx.NodeProto], graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Replaces an `If` by its branch that suppresses. torchvision skips the suppression if there is no box."""
    result = []
    for node in nodes:
        branches = [attribute.g for attribute in node.attribute if has_suppression(attribute.g)]
        if not branches:
            result.append(node)
            continue
        if node.op_type != "If" or len(branches) > 1:
            raise UnsupportedTailError(f"it is inside the {node.op_type} node {node.name!r}")
        (branch,) = branches
        graph.initializer.extend(branch.initializer)
        result += _inline_suppression(branch.node, graph)
        for source, target in zip(branch.output, node.output, strict=True):
            result.append(onnx.helper.make_node("Identity", [source.name], [target]))
    return result


def _list_inputs(node: onnx.NodeProto) -> set[str]:
    """The names that `node` reads, including those that its subgraphs read."""
    inner_nodes = [inner for attribute in node.attribute for inner in attribute.g.node]
    return set(filter(None, node.input)).union(*map(_list_inputs, inner_nodes))


def _convert_values(model: onnx.ModelProto, names: Sequence[str], options: ImportOptions) -> dict[str, Any]:
    """Converts the head, which gives each value's shape, and the content of those that are constant."""
    builder = OnnxBuilder(0, False, 1)
    converter = GraphConverter(builder, get_default_opset(model))
    initializer_names = [tensor.name for tensor in model.graph.initializer]
    for spec in map(parse_value_info, model.graph.input):
        if spec.name in options.constants:
            converter.bind_constant(spec.name, parse_constant(spec, options.constants[spec.name]))
        elif spec.name not in initializer_names:
            if spec.axes is not None and len(spec.axes) < 3:
                raise UnsupportedTailError(
                    f"its input {spec.name!r} is no image; bind it with constants={{...}}"
                )
            converter.values[spec.name], _ = add_image_input(builder, spec, options)
    converter.convert_graph(model.graph, [*names, *initializer_names])
    return {name: value for name, value in converter.values.items() if hasattr(value, "shape")}


def _is_constant(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or 0 in value.shape


def _get_constant(value: Any) -> np.ndarray:
    return np.zeros(value.shape, value.dtype) if 0 in value.shape else np.asarray(value)


def _find_cut(
    head_nodes: Sequence[onnx.NodeProto], values: dict[str, Any], tail_inputs: set[str]
) -> list[str]:
    """Moves nodes from the head to the tail, the last first, until the tail reads two independent float tensors."""
    parents: dict[str, set[str]] = {}
    ancestors: dict[str, set[str]] = {}
    for node in head_nodes:
        inputs = {name for name in _list_inputs(node) if name in values and not _is_constant(values[name])}
        inherited = inputs.union(*(ancestors.get(name, ()) for name in inputs))
        parents |= dict.fromkeys(node.output, inputs)
        ancestors |= dict.fromkeys(node.output, inherited)
    cut = {name for name in tail_inputs if not _is_constant(values[name])}
    while True:
        ordered = [name for name in parents if name in cut]
        derived = [
            name for name in ordered if values[name].dtype.kind != "f" or not cut.isdisjoint(ancestors[name])
        ]
        if len(ordered) < max(len(cut), 2):
            raise UnsupportedTailError("it depends on more than one tensor of boxes and one of scores")
        if not derived and len(cut) == 2:
            return ordered
        moved = (derived or ordered)[-1]
        cut = cut - {moved} | parents[moved]


def _identify_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the scores and the boxes. If both shapes suit the boxes, the suppression cannot be probed."""
    for scores, boxes in tensors, tensors[::-1]:
        box_lengths = [length for length in boxes.shape if length != 1]
        if len(box_lengths) == 2 and 4 in box_lengths and int(np.prod(box_lengths)) // 4 in scores.shape:
            return scores, boxes
    shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
    raise UnsupportedTailError(
        f"it selects from tensors of the shapes {shapes}, which are not boxes and scores"
    )


def _replace_outputs(graph: onnx.GraphProto, outputs: dict[str, str]) -> None:
    """Makes the values of `outputs` the graph's outputs, under the names that are their keys."""
    nodes, _ = find_dependencies(graph, list(outputs.values()))
    _set_nodes(graph, nodes)

    def rename_value(name: str) -> str:
        return f"{name}.head" if name in outputs else name

    for node in graph.node:
        node.input[:] = map(rename_value, list(node.input))
        node.output[:] = map(rename_value, list(node.output))
    graph.ClearField("output")
    for name, source in outputs.items():
        graph.node.append(onnx.helper.make_node("Identity", [rename_value(source)], [name]))
        graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
