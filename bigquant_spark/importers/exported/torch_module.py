"""Imports a `torch.nn.Module`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.exported.extras import require_extra
from bigquant_spark.importers.exported.library_errors import summarize_error
from bigquant_spark.importers.exported.torch_examples import Examples, create_examples
from bigquant_spark.importers.exported.torch_export import (
    export_module,
    name_outputs,
    run_module,
)
from bigquant_spark.importers.exported.verification import describe_mismatch, verify_outputs
from bigquant_spark.importers.onnx import import_onnx
from bigquant_spark.importers.onnx.text import ATTENTION_MASK, create_text_preprocessor
from bigquant_spark.model import FloatModel

type Sample = tuple[Mapping[str, np.ndarray], Sequence[np.ndarray]]  # inputs, and the expected outputs


class KeywordCall(torch.nn.Module):
    """Passes its last positional arguments to `module` under the names `keywords`."""

    def __init__(self, module: Any, keywords: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.keywords = keywords

    def forward(self, *inputs: torch.Tensor) -> Any:
        count = len(inputs) - len(self.keywords)
        return self.module(*inputs[:count], **dict(zip(self.keywords, inputs[count:], strict=True)))


def import_module(source: torch.nn.Module, rows: Any = None, **options: Any) -> FloatModel:
    """Exports a copy of `source` in evaluation mode, and checks the result against that copy.

    Raises:
        InputError: The module's input shapes are unknown, or it fails on the examples.
        ModelError: It cannot be exported or imported, mixes the rows of a batch, or the result differs from it.
    """
    require_extra("torch", "Importing a PyTorch module", "onnxscript")
    import_options = ImportOptions.from_dict(options, "torch")
    module = copy_for_inference(source)
    source_name = type(module).__name__
    examples = create_examples(module, import_options, rows)
    if examples.are_keywords:
        module = KeywordCall(module, list(examples.arrays)).eval()
    max_tokens = get_token_limit(import_options)
    arrays = _resolve_dtypes(module, examples, source_name)
    token_inputs = list_token_inputs(arrays) if max_tokens else []
    if ATTENTION_MASK in token_inputs:  # rows are never padded
        arrays[ATTENTION_MASK] = np.ones_like(arrays[ATTENTION_MASK])
    arrays |= {name: arrays[name][:, :max_tokens] for name in token_inputs}

    row_count = len(next(iter(arrays.values())))
    single_rows = [{name: array[[row]] for name, array in arrays.items()} for row in range(row_count)]
    samples = [
        (row, run_module(module, row)) for row in (*single_rows, _vary_row(single_rows[0], token_inputs))
    ]
    if row_count > 1:
        _reject_mixed_rows(run_module(module, arrays), samples[:row_count], source_name)
    with torch.no_grad():
        output_names = name_outputs(module(*map(torch.tensor, single_rows[0].values())))
    exported = export_module(module, single_rows[0], output_names, source_name, token_inputs)
    finite_samples = [sample for sample in samples if all(np.isfinite(output).all() for output in sample[1])]
    return import_verified(exported, finite_samples, source_name, options, max_tokens)


def copy_for_inference(source: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU, in evaluation mode, without the wrappers of `compile` and data parallelism."""
    source = getattr(source, "_orig_mod", source)
    if isinstance(source, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        source = source.module
    # Pruning and weight normalization keep tensors with a gradient history, which deepcopy rejects.
    memo = {
        id(value): value.detach()
        for layer in source.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(source, memo).to("cpu", torch.float32).eval()
    except Exception as error:  # an attribute may be any object
        raise ModelError(
            f"{type(source).__name__} cannot be copied to the CPU ({summarize_error(error)}). Export it with "
            "torch.export.export, and pass the result."
        ) from error


def get_token_limit(options: ImportOptions) -> int | None:
    """The maximum token count of a row, or None if the options do not ask for a token axis."""
    tokenization = create_text_preprocessor(options)
    return tokenization.max_length if tokenization else options.max_length


def list_token_inputs(arrays: Mapping[str, np.ndarray]) -> list[str]:
    """The inputs whose second axis is as long as the first input's."""
    token_axis = next(iter(arrays.values())).shape[1:2]
    return [name for name, array in arrays.items() if token_axis and array.shape[1:2] == token_axis]


def import_verified(
    exported: onnx.ModelProto,
    samples: Sequence[Sample],
    source_name: str,
    options: Mapping[str, Any],
    max_tokens: int | None,
    **shape_options: Any,
) -> FloatModel:
    """Checks the network alone on `samples`, and returns it with the preprocessing that `options` specify."""
    try:
        model = import_onnx(exported, batch_axis=0, max_length=max_tokens, **shape_options)
    except ModelError as error:
        raise ModelError(f"{source_name} was exported to ONNX, but cannot be imported. {error}") from error
    for inputs, expected in samples:
        verify_outputs(model, {name: inputs[name] for name in model.graph.inputs}, expected, source_name)
    onnx_options = {name: value for name, value in options.items() if name != "example_inputs"}
    if not onnx_options:
        return model
    model.release()
    return import_onnx(exported, batch_axis=0, **onnx_options, **shape_options)


def _resolve_dtypes(module: torch.nn.Module, examples: Examples, source_name: str) -> dict[str, np.ndarray]:
    """Integers are ids if the module accepts them, and otherwise features that it takes as floats."""
    as_floats = {name: array.astype(np.float32) for name, array in examples.arrays.items()}
    errors = []
    for arrays in examples.arrays, as_floats:
        try:
            outputs = run_module(module, arrays)
        except Exception as error:  # the module's own code may raise anything
            errors.append(error)
            continue
        if not outputs:
            raise ModelError(f"{source_name}.forward returns no tensor.")
        return dict(arrays)
    described = ", ".join(
        f"{name}: {array.dtype}{list(array.shape)}" for name, array in examples.arrays.items()
    )
    raise InputError(
        f"{source_name}.forward fails on ({described}): {summarize_error(errors[0])}. Pass arguments that it "
        "accepts as example_inputs, with the rows on their first axis."
    ) from errors[0]


def _vary_row(row: Mapping[str, np.ndarray], token_inputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Another length and other values, since an example of zeros would hide most errors."""
    rng = np.random.default_rng(0)
    varied = {}
    for name, array in row.items():
        if name in token_inputs:
            varied[name] = array[:, : max(array.shape[1] - 2, 1)]
        elif array.dtype.kind == "f" and not array.any():
            varied[name] = rng.random(array.shape, np.float32)
        else:
            varied[name] = array
    return varied


def _reject_mixed_rows(
    batch_outputs: Sequence[np.ndarray], samples: Sequence[Sample], source_name: str
) -> None:
    """A graph scores each row alone, which must be what the module computes for the row in a batch."""
    for index, batch_output in enumerate(batch_outputs):
        stacked = np.stack([outputs[index] for _, outputs in samples])
        if np.isfinite(batch_output).all() and (mismatch := describe_mismatch(stacked, batch_output)):
            raise ModelError(
                f"{source_name} does not score the rows of a batch independently: for single rows, output {index} "
                f"{mismatch}. The first axis of each input and output must be the batch (batch_first=True), and "
                "the module must not be random in evaluation mode."
            )
