"""Imports a `torch.export.ExportedProgram`, from memory or from a `.pt2` file."""

import os
from typing import Any

import numpy as np
import torch

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.exported.library_errors import summarize_error
from bigquant_spark.importers.exported.pt2_archive import load_program
from bigquant_spark.importers.exported.torch_export import convert_program, run_module
from bigquant_spark.importers.exported.torch_module import KeywordCall, get_token_limit, import_verified
from bigquant_spark.importers.onnx.text import ATTENTION_MASK
from bigquant_spark.model import FloatModel


def import_pt2_file(path: str | os.PathLike[str], **options: Any) -> FloatModel:
    """Imports a file that `torch.export.save` wrote, unless it has content that could run code."""
    ImportOptions.from_dict(options, "torch")
    try:
        with open(path, "rb") as file:
            program = load_program(file, os.fspath(path))
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # PyTorch has no exception type for a corrupt file
        raise ModelError(
            f"{path} is not a valid .pt2 file ({summarize_error(error)}). Save the result of torch.export.export "
            "with torch.export.save, in PyTorch 2.8 or later."
        ) from error
    return import_program(program, **options)


def import_program(program: torch.export.ExportedProgram, **options: Any) -> FloatModel:
    """Converts `program`, and checks the result against it on the example inputs that it stores."""
    import_options = ImportOptions.from_dict(options, "torch")
    if import_options.example_inputs is not None:
        raise InputError("example_inputs does not apply to an exported program, which stores its own.")
    source_name = "The exported program"
    arguments, keyword_arguments = program.example_inputs or ((), {})
    tensors = [*arguments, *keyword_arguments.values()]
    if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ModelError(
            f"{source_name} must store example inputs that are all tensors, but has "
            f"{[type(value).__name__ for value in tensors]}. Export a module that takes only tensors."
        )
    exported = convert_program(program, source_name)
    inputs = {
        value.name: tensor.numpy(force=True)
        for value, tensor in zip(exported.graph.input, tensors, strict=True)
    }
    max_tokens = get_token_limit(import_options)
    if max_tokens and ATTENTION_MASK in inputs:  # rows are never padded
        inputs[ATTENTION_MASK] = np.ones_like(inputs[ATTENTION_MASK])
    expected = run_module(KeywordCall(program.module(), list(keyword_arguments)), inputs)
    input_shapes = {} if max_tokens else {name: array.shape[1:] for name, array in inputs.items()}
    return import_verified(
        exported, [(inputs, expected)], source_name, options, max_tokens, input_shapes=input_shapes
    )
