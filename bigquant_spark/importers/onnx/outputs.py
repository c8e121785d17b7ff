"""The outputs of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.tensor_ops.arithmetic import apply_elementwise, cast_tensor
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.common.values import get_layout
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.inputs import find_named_batch_axis, parse_value_info
from bigquant_spark.importers.onnx.operators.indexing import apply_lookup_table
from bigquant_spark.importers.onnx.precision import round_to_float32


def select_outputs(graph: onnx.GraphProto, requested: Sequence[str] | str | None) -> list[TensorSpec]:
    """Returns the values that the `outputs` option names, by default the graph's outputs."""
    declared = {value.name: parse_value_info(value) for value in graph.output}
    names = [requested] if isinstance(requested, str) else requested or list(declared)
    computed = {name for node in graph.node for name in node.output}
    if unknown := set(names) - declared.keys() - computed:
        raise InputError(
            f"outputs names {sorted(unknown)}, which the model does not compute. Its outputs are {list(declared)}."
        )
    return [declared.get(name, TensorSpec(name, None, None)) for name in names]


def add_output(
    builder: OnnxBuilder,
    spec: TensorSpec,
    x: Any,
    *,
    batch_axis: int | None,
    is_string: bool,
    labels: Sequence[str] | None,
) -> str:
    """Returns the graph value of an output, without its batch axis.

    Args:
        builder: The graph under construction.
        spec: The output.
        x: Its converted value, if there is one.
        batch_axis: The batch axis of the inputs, if they have one.
        is_string: Whether `x` holds vocabulary ids. Each becomes its index in `labels`.
        labels: The model's class names, if it has any.

    Raises:
        ModelError: The output is not a tensor, or holds strings other than class names.
    """
    if x is None or isinstance(x, list):
        raise ModelError(
            f"Output {spec.name!r} is not a tensor that the graph computes. Select others with outputs=[...]."
        )
    if is_string:
        if labels is None or builder.find_source_inputs(x):
            raise ModelError(f"Output {spec.name!r} holds strings. Select others with outputs=[...].")
        x = apply_lookup_table(builder, x, builder.encode_strings(labels), np.arange(len(labels)), -1)
    elif spec.dtype is not None and spec.dtype.kind in "iu":
        if x.dtype.kind == "f":  # quantized values are converted as floats
            x = apply_elementwise(builder, "rint", x)
        x = cast_tensor(builder, x, spec.dtype)
    x = round_to_float32(builder, x)
    row_axes = list(range(len(x.shape)))
    if batch_axis is not None:
        for axis in (find_named_batch_axis(spec), batch_axis, 0):
            if axis in row_axes and x.shape[axis] == 1:
                row_axes.remove(axis)
                break
    return builder.to_graph_value(x, get_layout(x.shape, *row_axes))
