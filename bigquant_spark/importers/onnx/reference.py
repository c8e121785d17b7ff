"""Runs single nodes in `onnx.reference`: at import time if they are constant, and otherwise for each row."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.tensor_ops.arithmetic import cast_tensor
from bigquant_spark.importers.common.values import (
    LengthDependentConstant,
    Tensor,
    UnsupportedError,
    Value,
    format_shape,
    get_sample,
    merge_samples,
    require_constant,
)
from bigquant_spark.importers.onnx.builder import OnnxBuilder
from bigquant_spark.importers.onnx.file import read_attributes
from bigquant_spark.importers.onnx.precision import round_to_float32
from bigquant_spark.ops.onnx_fallback import ReferenceModel

MAX_FOLDED_ELEMENTS = 1 << 30  # in all the constants that one import computes
_MAX_INITIALIZER_ELEMENTS = 64  # constants up to this size may be shapes, so shape inference must see them
_DATA_DEPENDENT_SHAPE_OPS = ("Compress", "NonZero", "Unique")  # their input bounds their output's size


class ConstantEvaluator:
    """Evaluates nodes whose inputs are all constant, up to `MAX_FOLDED_ELEMENTS` in total."""

    def __init__(self, builder: OnnxBuilder) -> None:
        self._builder = builder
        self._folded_element_count = 0

    def fold_node(self, node: onnx.NodeProto) -> list[Value]:
        """Returns the outputs of `node`, which is the builder's current node."""
        builder = self._builder
        inputs = builder.node.inputs
        if any(
            x is not None and x.dtype == np.float32 for x in inputs
        ):  # it may have been rounded from float64
            inputs = [round_to_float32(builder, x) for x in inputs]
        is_length_dependent = any(isinstance(x, LengthDependentConstant) for x in inputs)
        sample_count = len(builder.sampled_lengths) if is_length_dependent else 1
        results = [
            self._evaluate_node(node, [get_sample(x, index) for x in inputs]) for index in range(sample_count)
        ]
        return [merge_samples(samples, builder.sampled_lengths) for samples in zip(*results, strict=True)]

    def _evaluate_node(self, node: onnx.NodeProto, inputs: list[Any]) -> list[np.ndarray]:
        is_fed = [x is not None and x.size > _MAX_INITIALIZER_ELEMENTS for x in inputs]
        model = ReferenceModel(_build_single_node_model(node, self._builder.node.opset, inputs, is_fed))
        if not all(model.outputs) and node.op_type not in _DATA_DEPENDENT_SHAPE_OPS:
            raise UnsupportedError("shape inference cannot determine the size of its constant output")
        self._folded_element_count += sum(abs(math.prod(output.shape)) for output in model.outputs if output)
        if self._folded_element_count > MAX_FOLDED_ELEMENTS:
            has_token_axis = len(self._builder.sampled_lengths) > 1
            hint = "; attention masks grow with max_length, so reduce it" if has_token_axis else ""
            raise UnsupportedError(
                f"constant folding needs {self._folded_element_count:,} elements; "
                f"the limit is {MAX_FOLDED_ELEMENTS:,}{hint}"
            )
        results = map(np.asarray, model.run(*itertools.compress(inputs, is_fed)))
        return [result.astype(self._builder.get_dtype(result.dtype), copy=False) for result in results]


def add_fallback_node(builder: OnnxBuilder, node: onnx.NodeProto) -> list[Tensor]:
    """Adds a node that runs `node`, which is the builder's current node, in `onnx.reference` for each row."""
    inputs = [round_to_float32(builder, x) for x in builder.node.inputs]
    for name, x in zip(node.input, inputs, strict=True):
        if isinstance(x, LengthDependentConstant) or (x is not None and TOKENS in x.shape):
            raise UnsupportedError(
                f"its input {name!r} of shape {format_shape(x.shape)} depends on the token count, which the "
                "onnx.reference fallback does not support"
            )
    if node.op_type == "OneHot":  # onnx.reference does not truncate float indices
        inputs[0] = cast_tensor(builder, inputs[0], np.int64)
    model = _build_single_node_model(
        node, builder.node.opset, inputs, [isinstance(x, Tensor) for x in inputs]
    )
    reference = ReferenceModel(model)
    output_count = len(reference.outputs)
    if not any(output and output.dtype == "float32" for output in reference.outputs):
        output_count += 1  # a float that is NaN in a row on which the operator fails
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    values = builder.add_multi_output_node(
        "onnx_fallback",
        tuple(builder.to_graph_value(x, range(len(x.shape))) for x in tensors),
        output_count,
        f"{builder.source_name} ({node.op_type})",
        {"model": np.frombuffer(model.SerializeToString(), np.uint8)},
    )
    # A form that onnx.reference does not implement fails here, instead of in every row.
    reference.run(*(np.zeros(x.shape, x.dtype) for x in tensors))
    outputs = [
        Tensor(value, builder.types[value].shape, np.dtype(builder.types[value].dtype)) for value in values
    ]
    builder.validity_checks.append(next(x for x in outputs if x.dtype == np.float32))
    return outputs


def _build_single_node_model(
    node: onnx.NodeProto, opset: int, inputs: Sequence[Any], is_fed: Sequence[bool]
) -> onnx.ModelProto:
    """Builds a model of `node` alone. The inputs that are not fed at run time become initializers."""
    input_names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    output_names = [f"y{index}" for index in range(len(node.output))]
    copy = helper.make_node(node.op_type, input_names, output_names)
    copy.attribute.extend(node.attribute)
    _reject_unreliable_form(copy, opset, inputs)
    opset = _add_default_attributes(copy, opset)
    graph = helper.make_graph(
        [copy], "node", [], list(map(helper.make_empty_tensor_value_info, output_names))
    )
    for name, x, is_graph_input in zip(input_names, inputs, is_fed, strict=True):
        if is_graph_input:
            element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element_type, x.shape))
        elif name:
            graph.initializer.append(numpy_helper.from_array(x, name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def _reject_unreliable_form(node: onnx.NodeProto, opset: int, inputs: Sequence[Any]) -> None:
    """Raises UnsupportedError for the forms in which `onnx.reference` differs from ONNX Runtime."""
    attrs = read_attributes(node)
    match node.op_type:
        case "Hardmax" | "LogSoftmax" | "Softmax" if opset < 13:
            axis = attrs.get("axis", 1)
            if math.prod(inputs[0].shape[axis:][1:]) > 1:
                raise UnsupportedError(
                    f"in opset {opset}, axis={axis} flattens several axes of shape {format_shape(inputs[0].shape)}"
                )
        case "GridSample" if b"cubic" in attrs.get("mode", b"") and attrs.get("padding_mode") == b"border":
            raise UnsupportedError(
                f"mode={attrs['mode'].decode()!r} with padding_mode='border' is not supported"
            )
        case "AffineGrid" if attrs.get("align_corners") and 1 in require_constant(inputs[1])[2:]:
            raise UnsupportedError(
                f"with align_corners=1, an axis of length 1 in size={inputs[1].tolist()} has no defined position"
            )
        case "OneHot" if inputs[0].dtype.kind == "f" and (require_constant(inputs[0]) % 1).any():
            raise UnsupportedError(f"its constant indices of dtype {inputs[0].dtype} are not all integers")
        case "AveragePool" | "LpPool" | "MaxPool":
            raise UnsupportedError(
                f"it takes feature maps of static size and the standard attributes, but it has shape "
                f"{format_shape(inputs[0].shape)} and attributes {sorted(attrs)}"
            )


def _add_default_attributes(node: onnx.NodeProto, opset: int) -> int:
    """Makes the defaults of `opset` explicit, and returns the opset to run the node in.

    `onnx.reference` takes its defaults from the latest opset, whatever the model declares.
    """
    defaults: dict[str, Any] = {}
    match node.op_type:
        case "Hardmax" | "LogSoftmax" | "Softmax" if opset < 13:
            defaults = {"axis": 1}
        case "RoiAlign" if opset < 16:
            defaults = {"coordinate_transformation_mode": "output_half_pixel"}
            opset = 16  # which introduced that attribute
        case "MeanVarianceNormalization":
            defaults = {"axes": [0, 2, 3]}
    explicit = {attribute.name for attribute in node.attribute}
    node.attribute.extend(
        helper.make_attribute(name, value) for name, value in defaults.items() if name not in explicit
    )
    return opset
