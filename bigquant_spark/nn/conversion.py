"""Converts a layer to a FloatModel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bigquant_spark.errors import InputError, MissingShapeError
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.importers.common.image_input import add_image_input
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.outputs import mask_invalid_rows
from bigquant_spark.importers.common.scores import infer_score_kind
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_elementwise
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.common.user_files import parse_labels
from bigquant_spark.importers.common.values import get_layout
from bigquant_spark.model import FloatModel
from bigquant_spark.nn.activity import PartialShape, iterate_tensors
from bigquant_spark.nn.builder import LayerBuilder
from bigquant_spark.ops import DataMovement
from bigquant_spark.ops.analysis import is_data_movement
from bigquant_spark.passes import optimize_graph

if TYPE_CHECKING:
    from bigquant_spark.nn.module import Module


def import_layer(layer: Module, **options: Any) -> FloatModel:
    """As `convert_layer`, with the import options of docs/bigdl.md as keyword arguments."""
    return convert_layer(layer, ImportOptions.from_dict(options, "nn"))


def convert_layer(layer: Module, options: ImportOptions) -> FloatModel:
    """Builds a model with a copy of the layer's current weights.

    Raises:
        MissingShapeError: If `input_shape` is absent and the layers do not determine it.
        ModelError: If a layer cannot take its input.
    """
    shapes = _resolve_input_shapes(layer, options.input_shape)
    builder = LayerBuilder()
    preprocessor = None
    if options.takes_images and shapes:
        if len(shapes) > 1:
            raise InputError(f"The image options apply to a model with one input, not {list(shapes)}.")
        ((name, shape),) = shapes.items()
        spec = TensorSpec(name, np.dtype(np.float32), (1, *shape))
        image, preprocessor = add_image_input(builder, spec, options)
        inputs = [image]
    else:
        _require_static_shapes(list(shapes.values()))
        inputs = [builder.add_float_input(name, shape) for name, shape in shapes.items()]

    outputs = list(iterate_tensors(builder.add_layer(layer, inputs if len(inputs) > 1 else inputs[0])))
    rows_per_input_row = max(y.shape[0] for y in outputs)
    if rows_per_input_row > 1:
        raise InputError(
            f"A View turns each row of shape {next(iter(shapes.values()))} into {rows_per_input_row} output "
            "rows. Check input_shape."
        )
    values = [builder.to_graph_value(y, get_layout(y.shape, *range(1, len(y.shape)))) for y in outputs]
    output_names = _choose_names(layer.get_output_names(), "output", len(values))
    graph = optimize_graph(_build_graph_with_id_checks(builder, dict(zip(output_names, values, strict=True))))
    labels = None if options.labels is None else parse_labels(options.labels)
    score_kind: Any = options.scores or infer_score_kind(graph, labels)
    return FloatModel(graph, preprocessor, labels, score_kind)


def _resolve_input_shapes(layer: Module, input_shape: Any) -> dict[str, PartialShape]:
    """Returns the row shapes by input name, in the layer's order. Empty if nothing is known."""
    if input_shape is None:
        shapes = layer.known_shapes or layer.infer_input_shapes([])
    else:
        shapes = _parse_input_shape(input_shape)
    names = _choose_names(layer.get_input_names(), "input", len(shapes))
    if not isinstance(input_shape, Mapping):
        return dict(zip(names, shapes, strict=True))
    shapes_by_name = dict(zip(input_shape, shapes, strict=True))
    if shapes_by_name.keys() == set(names):
        return {name: shapes_by_name[name] for name in names}
    return shapes_by_name


def _is_static_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) and n > 0 for n in value)


def _parse_input_shape(input_shape: Any) -> list[PartialShape]:
    shapes = list(input_shape.values()) if isinstance(input_shape, Mapping) else input_shape
    if isinstance(shapes, int | np.integer):
        shapes = [[shapes]]
    elif _is_static_shape(shapes):
        shapes = [shapes]
    if not (isinstance(shapes, tuple | list) and shapes and all(map(_is_static_shape, shapes))):
        raise InputError(
            "input_shape must be the shape of one row, without the batch axis, such as (3, 224, 224), or a list "
            f"or dict of those for several inputs. Got {input_shape!r}."
        )
    return [tuple(map(int, shape)) for shape in shapes]


def _require_static_shapes(shapes: list[PartialShape]) -> None:
    if shapes and all(map(_is_static_shape, shapes)):
        return
    shapes = shapes or [("...",)]
    template = str(shapes[0] if len(shapes) == 1 else shapes).replace("'", "")
    raise MissingShapeError(
        "A BigDL model does not record its input shape, and these layers do not determine it. Pass the shape of "
        f"one row, without the batch axis: input_shape={template} (--input-shape on the command line)."
    )


def _choose_names(declared_names: Sequence[str], prefix: str, count: int) -> list[str]:
    """Several inputs or outputs keep their `declared_names` if those are unique, and else are numbered from 1."""
    if count == 1:
        return [prefix]
    if all(declared_names) and len(set(declared_names)) == len(declared_names) == count:
        return list(declared_names)
    return [f"{prefix}_{index + 1}" for index in range(count)]


def _build_graph_with_id_checks(builder: LayerBuilder, outputs: dict[str, str]) -> Graph:
    """BigDL's ids are floats, and an id such as 2.5 must make its row invalid.

    An input that holds only ids becomes int32, so the preprocessor checks it. The graph checks the other ids.
    """
    id_inputs = _find_id_inputs(builder.build_graph(outputs))
    for ids in builder.id_tensors:
        if not builder.find_source_inputs(ids) <= id_inputs:
            is_integer = apply_elementwise(builder, "equal", apply_elementwise(builder, "floor", ids), ids)
            builder.validity_checks.append(is_integer)
    graph = builder.build_graph(mask_invalid_rows(builder, outputs))
    integer_types = {name: TensorType("int32", graph.inputs[name].shape) for name in id_inputs}
    return dataclasses.replace(graph, inputs=graph.inputs | integer_types)


def _find_id_inputs(graph: Graph) -> set[str]:
    """Returns the float inputs whose elements are only rearranged and then cast, which only LookupTable does."""
    consumers = graph.find_consumers()
    output_values = set(graph.outputs.values())

    def has_only_ids(input_name: str) -> bool:
        pending = [input_name]
        while pending:
            value = pending.pop()
            if value in output_values:
                return False
            for node in consumers[value]:
                if is_data_movement(node, DataMovement.PERMUTE | DataMovement.SLICE):
                    pending.append(node.output)
                # A constant reads only the row count of its input.
                elif not is_data_movement(node, DataMovement.CAST) and node.op != "constant":
                    return False
        return bool(consumers[input_name])

    return {
        name
        for name, tensor_type in graph.inputs.items()
        if tensor_type.dtype == "float32" and has_only_ids(name)
    }
