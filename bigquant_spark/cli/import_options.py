"""The flags that describe a model's source, which several commands share."""

import argparse
import inspect
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bigquant_spark.cli import argument_types
from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.options import OPTION_SPECS, ValueKind

if TYPE_CHECKING:
    from bigquant_spark.model import FloatModel

_ARGPARSE_SETTINGS: dict[ValueKind, dict[str, Any]] = {
    "string": {},
    "switch": {"action": argparse.BooleanOptionalAction},
    "path": {"type": Path},
    "count": {"type": argument_types.parse_positive_integer},
    "number": {"type": float},
    "size": {"type": argument_types.parse_positive_integer, "nargs": "+"},
    "per_channel": {"type": float, "nargs": "+"},
    "by_input": {"type": argument_types.parse_named_value, "nargs": "+", "action": "extend"},
    "names": {"nargs": "+", "action": argument_types.AppendNames},
    "axis": {"type": argument_types.parse_axis},
    "shapes": {"type": argument_types.parse_sizes, "nargs": "+", "action": "append"},
    "strings": {"nargs": "+", "action": "extend"},
    "chunking": {"nargs": "*"},
    "postprocessor": {"nargs": "+"},
}


def add_import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="an .onnx or BigDL file, or a Hugging Face id or directory")
    flag_specs = [(name, spec) for name, spec in OPTION_SPECS.items() if spec.kind in _ARGPARSE_SETTINGS]
    for title, specs in itertools.groupby(flag_specs, lambda item: item[1].group.title):
        group = parser.add_argument_group(f"for {title}")
        for name, spec in specs:
            settings: dict[str, Any] = {"help": spec.help, "metavar": spec.metavar, "choices": spec.choices}
            group.add_argument(
                "--" + name.replace("_", "-"),
                default=argparse.SUPPRESS,
                **{key: value for key, value in settings.items() if value},
                **_ARGPARSE_SETTINGS[spec.kind],
            )


def get_import_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `import_model`, for the flags that the user set."""
    return {
        name: _convert_value(spec.kind, getattr(options, name))
        for name, spec in OPTION_SPECS.items()
        if name in options
    }


def _convert_value(kind: ValueKind, value: Any) -> Any:
    match kind:
        case "by_input":
            return dict(value)
        case "size" | "per_channel":
            return value[0] if len(value) == 1 else tuple(value)
        case "shapes":
            return [list(itertools.chain(*shape)) for shape in value]
        case "chunking":
            return _create_chunking(_parse_settings("--chunking", value))
        case "postprocessor":
            return _create_postprocessor(value)
    return value


def _parse_settings(flag: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Parses NAME=VALUE arguments. A value is JSON, or else a string."""
    settings = {}
    for argument in arguments:
        name, separator, text = argument.partition("=")
        if not separator:
            raise InputError(f"{flag} takes settings of the form NAME=VALUE, not {argument!r}.")
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = text
    return settings


def _create_chunking(settings: dict[str, Any]) -> Any:
    from bigquant_spark.preprocessing.text.chunking import Chunking

    try:
        return Chunking(**settings)
    except TypeError as error:
        raise InputError(f"--chunking takes overlap and max_tokens, not {', '.join(settings)}.") from error


def _create_postprocessor(arguments: Sequence[str]) -> Any:
    """The name is the first argument, or the setting `kind`, as a table in a config file gives it."""
    from bigquant_spark.graph import freeze_attr
    from bigquant_spark.postprocessing import Postprocessor, RawOutputs
    from bigquant_spark.preprocessing.registry import find_processor_class, list_builtin_names

    first, *others = arguments
    settings = _parse_settings("--postprocessor", arguments if "=" in first else [f"kind={first}", *others])
    kind = settings.pop("kind", None)
    if not isinstance(kind, str):
        raise InputError(
            "--postprocessor needs a name, such as Embedding. In a config file, its key is kind."
        )
    cls = RawOutputs if kind == "RawOutputs" else find_processor_class(Postprocessor, kind)
    if cls is None:
        names = ", ".join([*list_builtin_names("postprocessing"), "RawOutputs"])
        raise InputError(f"--postprocessor {kind} is not registered. The built-in ones are {names}.")
    signature = inspect.signature(cls)
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise InputError(
            f"--postprocessor {kind} takes the settings {', '.join(signature.parameters)}: {error}."
        ) from error
    return cls(**{name: freeze_attr(value) for name, value in settings.items()})


def import_source(options: argparse.Namespace, rows: Any = None) -> FloatModel:
    """Imports `options.source`. An array of `rows` supplies an input shape that the source lacks."""
    from bigquant_spark.importers import import_model_for_rows

    return import_model_for_rows(options.source, rows, **get_import_options(options))
