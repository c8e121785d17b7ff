"""The arguments with which to trace a PyTorch module: from `example_inputs`, the options, or calibration rows."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from bigquant_spark.errors import InputError, MissingShapeError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.onnx.text import ATTENTION_MASK, TOKEN_TYPE_IDS
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing
from bigquant_spark.preprocessing.lazy_arrow import is_instance

MAX_EXAMPLE_ROWS = 4
_EXAMPLE_TOKEN_COUNT = 7
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Examples(NamedTuple):
    """A few rows for a module.

    Attributes:
        arrays: Each argument by the name of its parameter, with the rows on its first axis.
        are_keywords: Whether to pass them by name, and not by position.
    """

    arrays: dict[str, np.ndarray]
    are_keywords: bool = False


def create_examples(module: torch.nn.Module, options: ImportOptions, rows: Any) -> Examples:
    """Raises InputError if nothing specifies the shapes and dtypes of the module's arguments."""
    parameters = inspect.signature(module.forward).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL_KINDS] or [
        "input"
    ]
    if options.example_inputs is not None:
        return _read_arguments(options.example_inputs, names, "example_inputs")
    if options.tokenizer is not None or options.max_length is not None:
        return _create_token_examples(names, options)
    if options.takes_images:
        return _create_image_examples(module, names[0], options)
    if rows is None:
        raise MissingShapeError(
            f"A PyTorch module does not record its input shape. Pass calibration rows, or the arguments of "
            f"{type(module).__name__}.forward as example_inputs, such as torch.zeros(1, 20)."
        )
    return _read_arguments(_convert_rows(rows, names), names, "calibration")


def convert_to_array(value: Any, description: str) -> np.ndarray:
    """The first rows of a tensor, an array or a list, as float32, int64 or bool."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        first_rows = value[:MAX_EXAMPLE_ROWS]
        array = np.array(
            first_rows.to_pylist() if hasattr(first_rows, "to_pylist") else list(np.asarray(first_rows))
        )
    except IndexError, KeyError, TypeError, ValueError:
        array = np.empty(0)
    if not array.size or array.dtype.kind not in "biuf":
        raise InputError(
            f"{description} must be numbers of one shape, with the rows on the first axis, but it is a "
            f"{type(value).__name__} that is not. For encoded images or texts, pass the preprocessing options, "
            "such as resize or tokenizer. Bind any other argument of forward in a wrapper module."
        )
    return array.astype({"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64))


def _read_arguments(arguments: Any, names: list[str], description: str) -> Examples:
    are_keywords = isinstance(arguments, Mapping)
    if not are_keywords:
        is_tensor_list = isinstance(arguments, list) and any(isinstance(x, torch.Tensor) for x in arguments)
        is_per_argument = description == "example_inputs" and (isinstance(arguments, tuple) or is_tensor_list)
        values = arguments if is_per_argument else [arguments]
        all_names = [*names, *(f"input_{index}" for index in range(len(names), len(values)))]
        arguments = dict(zip(all_names, values, strict=False))
    arrays = {
        name: convert_to_array(value, f"{description} for {name!r}") for name, value in arguments.items()
    }
    if len({len(array) for array in arrays.values()}) != 1:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise InputError(
            f"The first axis of each of {description} must count the same rows, but got {shapes}."
        )
    return Examples(arrays, are_keywords)


def _convert_rows(rows: Any, names: list[str]) -> Any:
    """Columns that are named after parameters stay apart, and any others are the features of the first."""
    if is_instance(rows, "pyarrow", "Table", "RecordBatch"):
        columns = rows[:MAX_EXAMPLE_ROWS].to_pydict()
    elif is_instance(rows, "pandas", "DataFrame") or isinstance(rows, Mapping):
        columns = dict(rows.items())
    else:
        return rows
    if columns.keys() <= set(names):
        return {name: columns[name] for name in names if name in columns}
    arrays = [
        convert_to_array(column, f"The calibration column {name!r}") for name, column in columns.items()
    ]
    return arrays[0] if len(arrays) == 1 else np.column_stack(arrays)


def _create_token_examples(names: list[str], options: ImportOptions) -> Examples:
    ids = np.arange(1, _EXAMPLE_TOKEN_COUNT + 1)[None, : options.max_length]
    arrays = {names[0]: ids}
    if ATTENTION_MASK in names:
        arrays[ATTENTION_MASK] = np.ones_like(ids)
    if TOKEN_TYPE_IDS in names and options.tokenizer is not None:
        arrays[TOKEN_TYPE_IDS] = np.zeros_like(ids)
    return Examples(arrays, are_keywords=len(arrays) > 1)


def _create_image_examples(module: torch.nn.Module, name: str, options: ImportOptions) -> Examples:
    resize: Any = options.resize or options.crop
    if resize is None:
        raise InputError(
            "A PyTorch module does not record its image size. Pass resize=(height, width), or crop."
        )
    crop: Any = options.crop
    size = ImagePreprocessing(resize, crop).size
    convolutions = (layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d))
    channel_count = 1 if getattr(next(convolutions, None), "in_channels", 3) == 1 else 3
    return Examples({name: np.random.default_rng(0).standard_normal((1, channel_count, *size), np.float32)})
