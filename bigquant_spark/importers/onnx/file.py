"""Reads and validates an ONNX file."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.onnx.external_data import iterate_external_tensors, load_external_data
from bigquant_spark.passes.verifier import MAX_NODES

DEFAULT_DOMAINS = ("", "ai.onnx")


def parse_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Loads a model without its external data."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise ModelError(
            f"{path} is corrupt, or is not an ONNX file. If it is a Git LFS pointer, pull the file."
        ) from error
    if not model.graph.output:
        raise ModelError(f"{path} contains no ONNX graph with an output.")
    return model


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Loads a model and its external data."""
    model = parse_model(path)
    try:
        load_external_data(model, Path(path).absolute().parent)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"Cannot read the external data of {path}: {error} It must be a regular file in the model's "
            "directory, or a link that the Hugging Face cache created."
        ) from error
    return model


def validate_model(model: onnx.ModelProto) -> None:
    """Raises ModelError unless a model in memory has an output and all its data."""
    if not model.graph.output:
        raise ModelError("The onnx.ModelProto contains no graph with an output.")
    if tensor := next(iterate_external_tensors(model), None):
        raise ModelError(
            f"The tensor {tensor.name!r} of the onnx.ModelProto is in external data that was not loaded. "
            "Pass the path of the model's file, or load it with onnx.load(path, load_external_data=True)."
        )


def read_tensor(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"The ONNX tensor {tensor.name!r} is corrupt: {error}.") from error


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines the model's local functions, after checking that the result has at most `MAX_NODES` nodes."""
    functions = {(function.domain, function.name): function for function in model.functions}
    node_counts: dict[tuple[str, str], float] = {}

    def count_inlined_nodes(node: onnx.NodeProto) -> float:
        key = (node.domain, node.op_type)
        if key in functions and key not in node_counts:
            node_counts[key] = math.inf  # a recursive call sees this
            node_counts[key] = sum(map(count_inlined_nodes, functions[key].node))
        subgraph_nodes = (inner for attribute in node.attribute for inner in attribute.g.node)
        return node_counts.get(key, 1) + sum(map(count_inlined_nodes, subgraph_nodes))

    try:
        node_count = sum(map(count_inlined_nodes, model.graph.node))
        if node_count > MAX_NODES:
            raise ModelError(
                f"The ONNX model has {node_count:,} nodes once inlined; the limit is {MAX_NODES:,}."
            )
        return _inline_without_weights(model) if functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The ONNX model's functions cannot be inlined: {error}") from error


def _inline_without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The inliner serializes its argument, which fails above 2 GB, so it gets only the initializers' names."""
    graph = model.graph
    placeholders = [onnx.TensorProto(name=tensor.name) for tensor in graph.initializer]
    structure = onnx.ModelProto(
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        opset_import=model.opset_import,
        functions=model.functions,
        metadata_props=model.metadata_props,
        graph=onnx.helper.make_graph(
            graph.node, graph.name, graph.input, graph.output, placeholders, value_info=graph.value_info
        ),
    )
    inlined = onnx.inliner.inline_local_functions(structure)
    for placeholder, tensor in zip(inlined.graph.initializer, graph.initializer, strict=True):
        placeholder.CopyFrom(tensor)
    return inlined


def get_default_opset(model: onnx.ModelProto) -> int:
    """Returns the opset version of the default domain, or 0 if the model uses it without declaring one."""
    latest = onnx.defs.onnx_opset_version()
    if not any(node.domain in DEFAULT_DOMAINS for node in model.graph.node):
        return latest
    versions = [entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS]
    opset = versions[-1] if versions else 0
    if opset > latest:
        raise ModelError(
            f"The model has opset {opset}, but the onnx package supports up to {latest}. Upgrade onnx."
        )
    return opset
