"""Runs PyTorch modules, and exports them to ONNX."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.exported.library_errors import summarize_error

_EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


def run_module(module: torch.nn.Module, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Passes `inputs` by position, and returns the tensors of the result in order."""
    with torch.no_grad():
        result = module(*map(torch.tensor, inputs.values()))
    return [leaf.numpy() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def export_module(
    module: torch.nn.Module,
    inputs: Mapping[str, np.ndarray],
    output_names: Sequence[str],
    source_name: str,
    token_inputs: Collection[str] = (),
) -> onnx.ModelProto:
    """Exports a module for a batch of one row, which is all that a graph describes.

    Args:
        module: A module in evaluation mode.
        inputs: Its positional arguments by name, each with a first axis of length 1.
        output_names: A name for each tensor of its result.
        source_name: What an error calls the module.
        token_inputs: The inputs whose second axis is dynamic.

    Raises:
        ModelError: PyTorch cannot export the module.
    """
    arguments = tuple(map(torch.tensor, inputs.values()))
    dynamic_shapes = torch.export.ShapesCollection()
    for name, argument in zip(inputs, arguments, strict=True):
        if name in token_inputs:
            dynamic_shapes[argument] = {1: torch.export.Dim.DYNAMIC}
    with _translate_export_errors(source_name), torch.no_grad():
        program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=False)
    return convert_program(program, source_name, list(inputs), output_names)


def convert_program(
    program: torch.export.ExportedProgram,
    source_name: str,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> onnx.ModelProto:
    """Converts an exported program to ONNX. Raises ModelError if PyTorch cannot."""
    with _translate_export_errors(source_name):
        onnx_program = torch.onnx.export(
            program, input_names=input_names, output_names=output_names, verbose=False
        )
    return onnx_program.model_proto


@contextlib.contextmanager
def _translate_export_errors(source_name: str) -> Iterator[None]:
    """Also silences the exporter, whose warnings concern its own internals."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, _EXPORTER_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        try:
            yield
        except Exception as error:  # the module's own code may raise anything
            raise ModelError(
                f"PyTorch cannot export {source_name} ({summarize_error(error)}). Its forward method must "
                "work with torch.export, so it cannot branch on the values of a tensor. Or export it to ONNX "
                "in another way, and import that file."
            ) from error


def name_outputs(result: Any) -> list[str]:
    """Names the tensors of a module's result after their keys, attributes or indices."""
    leaves, _ = pytree.tree_flatten_with_path(result)
    paths = [path for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
    names = []
    for path in paths:
        keys = [str(key) for entry in path for key in dataclasses.astuple(entry)]
        if not path or isinstance(path[0], pytree.SequenceKey):
            keys.insert(0, "output")
        names.append("_".join(keys))
    return names
