"""Converts the layers of a pretrained model, from its input tensors to its output tensors, to a graph."""

import logging
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.exported.extras import (
    format_install_command,
    list_missing_modules,
    require_extra,
)
from bigquant_spark.importers.exported.pretrained.files import (
    ONNX_FILENAMES,
    find_onnx_filename,
    has_safetensors,
)
from bigquant_spark.importers.exported.verification import predict_outputs, verify_outputs
from bigquant_spark.importers.huggingface.weights import PICKLED_WEIGHTS_ADVICE
from bigquant_spark.importers.onnx import import_onnx
from bigquant_spark.importers.onnx.external_data import iterate_external_tensors
from bigquant_spark.importers.onnx.file import parse_model, read_model
from bigquant_spark.importers.onnx.text import INPUT_IDS, TOKEN_TYPE_IDS
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder

_log = logging.getLogger(__name__)

_EXPORT_MODULES = ("torch", "onnxscript", "transformers", "timm")
_OUTPUT_ALIASES = {"last_hidden_state": "token_embeddings"}  # sentence-transformers' name


class NetworkSignature(NamedTuple):
    """The inputs and outputs of a network, under transformers' names.

    Attributes:
        samples: Inputs to check the network on, each a batch of one row. The first is also traced.
        output_names: The outputs to keep.
        max_tokens: The token limit if the inputs are token ids, and otherwise 0.
    """

    samples: Sequence[Mapping[str, np.ndarray]]
    output_names: tuple[str, ...]
    max_tokens: int = 0


class SourceModule(NamedTuple):
    """Two PyTorch modules that map a signature's inputs to its outputs.

    Attributes:
        reference: Runs the source library's forward method.
        exportable: Computes the same in a form that can be exported. It is usually `reference`.
    """

    reference: Any
    exportable: Any


type NetworkConverter = Callable[[NetworkSignature], Graph]


def convert_network(
    directory: Repository, load_module: Callable[[], SourceModule], signature: NetworkSignature
) -> Graph:
    """Imports the ONNX file of `directory`, or else exports its checkpoint, and checks the result.

    Raises:
        ModelError: Neither gives a graph that matches the source model.
        SetupError: There is no ONNX file, and the `torch` extra is not installed.
    """
    filename = find_onnx_filename(directory)
    if not has_safetensors(directory):
        if filename is None:
            raise ModelError(
                f"{directory.name} has neither model.safetensors nor {' nor '.join(ONNX_FILENAMES)}. "
                f"{PICKLED_WEIGHTS_ADVICE}"
            )
        return _import_unverified(directory, filename, signature, "it has no model.safetensors")
    if filename and (missing := list_missing_modules(*_EXPORT_MODULES)):
        reason = f"{missing[0]} is not installed (`{format_install_command('torch')}`)"
        return _import_unverified(directory, filename, signature, reason)

    purpose = f"{directory.name} is not of a native family and has no ONNX file, so importing it"
    require_extra("torch", purpose, *_EXPORT_MODULES)
    module = load_module()
    if filename:
        try:
            model = _import_onnx_file(directory, filename, signature)
            return _verify_network(model, module, signature, f"{filename} of {directory.name}")
        except (InputError, ModelError) as error:
            _log.warning("Exporting %s, because its %s is not usable: %s", directory.name, filename, error)
    return export_network(module, signature, directory.name)


def export_network(module: SourceModule, signature: NetworkSignature, source_name: str) -> Graph:
    """Exports `module`, and checks the result against it."""
    from bigquant_spark.importers.exported.torch_export import export_module

    inputs = signature.samples[0]
    token_inputs = list(inputs) if signature.max_tokens else []
    exported = export_module(module.exportable, inputs, signature.output_names, source_name, token_inputs)
    try:
        model = import_onnx(exported, batch_axis=0, max_length=signature.max_tokens or None)
    except (InputError, ModelError) as error:
        raise ModelError(f"{source_name} was exported to ONNX, but cannot be imported. {error}") from error
    del exported  # a copy of the weights
    return _verify_network(model, module, signature, source_name)


def add_network(builder: GraphBuilder, network: Graph, inputs: Mapping[str, str]) -> list[str]:
    """Copies the nodes of `network` to `builder`, and returns its outputs. `inputs` has a value for each input."""
    values = dict(inputs)
    for node in network.nodes:
        node_inputs = tuple(values[name] for name in node.inputs)
        outputs = builder.add_multi_output_node(
            node.op, node_inputs, len(node.outputs), node.name, node.weights, node.attrs
        )
        values.update(zip(node.outputs, outputs, strict=True))
    return [values[name] for name in network.outputs.values()]


def _verify_network(
    model: FloatModel, module: SourceModule, signature: NetworkSignature, source_name: str
) -> Graph:
    from bigquant_spark.importers.exported.torch_export import run_module

    with model:
        for sample in signature.samples:
            verify_outputs(model, sample, run_module(module.reference, sample), source_name)
    return model.graph


def _import_unverified(
    directory: Repository, filename: str, signature: NetworkSignature, reason: str
) -> Graph:
    source_name = f"{filename} of {directory.name}"
    try:
        with _import_onnx_file(directory, filename, signature) as model:
            for sample in signature.samples:
                predict_outputs(model, sample, source_name)
    except (InputError, ModelError) as error:
        raise ModelError(
            f"{source_name} is not usable, and the model cannot be exported instead, because {reason}. {error}"
        ) from error
    _log.warning(
        "%s was not compared with the PyTorch model, because %s. It was checked to have the expected inputs "
        "and outputs, and to give finite outputs for random rows.",
        source_name,
        reason,
    )
    return model.graph


def _import_onnx_file(directory: Repository, filename: str, signature: NetworkSignature) -> FloatModel:
    source = read_model(_download_onnx_file(directory, filename))
    sample = signature.samples[0]
    if signature.max_tokens:
        shape_options: dict[str, Any] = {"max_length": signature.max_tokens}
        if TOKEN_TYPE_IDS not in sample:
            _bind_token_types(source.graph)
    else:
        shape_options = {"input_shapes": {name: array.shape[1:] for name, array in sample.items()}}
    declared_names = [value.name for value in source.graph.output]
    output_names = [
        name if name in declared_names else _OUTPUT_ALIASES.get(name, name) for name in signature.output_names
    ]
    model = import_onnx(source, batch_axis=0, outputs=output_names, **shape_options)
    if model.graph.inputs.keys() != sample.keys():
        raise ModelError(f"It takes {list(model.graph.inputs)} instead of {list(sample)}.")
    return model


def _bind_token_types(graph: onnx.GraphProto) -> None:
    """Replaces the input `token_type_ids`, if there is one, with a zero for each token."""
    for value in graph.input:
        if value.name == TOKEN_TYPE_IDS:
            zero = onnx.helper.make_tensor("zero", value.type.tensor_type.elem_type, [1], [0])
            shape_name = f"{TOKEN_TYPE_IDS}/shape"
            graph.input.remove(value)
            graph.node.insert(0, onnx.helper.make_node("Shape", [INPUT_IDS], [shape_name]))
            graph.node.insert(
                1, onnx.helper.make_node("ConstantOfShape", [shape_name], [TOKEN_TYPE_IDS], value=zero)
            )
            return


def _download_onnx_file(directory: Repository, filename: str) -> Path:
    """Returns the file's path once its external data is beside it."""
    path = directory.get_file(filename)
    tensors = iterate_external_tensors(parse_model(path))
    for location in {onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors}:
        directory.get_file(posixpath.join(posixpath.dirname(filename), location))
    return path
