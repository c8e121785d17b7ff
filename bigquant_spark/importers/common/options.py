"""The import options of every source format.

The command line builds its flags from these definitions, so this module must not import NumPy.
"""

# ruff: noqa: RUF009 (`_define_option` returns a `dataclasses.field`)

import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from bigquant_spark.errors import InputError

type SourceFormat = Literal["onnx", "huggingface", "bigdl", "nn", "torch", "sklearn", "mllib"]
type ValueKind = Literal[
    "string",
    "switch",
    "path",
    "count",  # a positive integer
    "number",
    "size",  # one side, or height and width
    "per_channel",  # one number, or one for each channel
    "by_input",  # a dict keyed by input name
    "names",
    "axis",
    "shapes",  # one shape for each input
    "strings",
    "chunking",  # the arguments of `Chunking`
    "postprocessor",  # a registered name, and its arguments
    "object",  # has no flag
]

_SOURCE_DESCRIPTIONS: dict[SourceFormat, str] = {
    "onnx": "An ONNX file",
    "huggingface": "A Hugging Face model",
    "bigdl": "A BigDL model",
    "nn": "A layer of nn",
    "torch": "A PyTorch model",
    "sklearn": "A scikit-learn estimator",
    "mllib": "An MLlib model",
}
_POOLINGS = ("mean", "cls", "max", "last", "none")
_CHANNEL_ORDERS = ("RGB", "BGR")
_MAX_BATCH_AXIS = 7
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class OptionGroup(NamedTuple):
    """Options that `--help` lists under one title, and the formats that accept them."""

    title: str
    formats: tuple[SourceFormat, ...]


class OptionSpec(NamedTuple):
    """Where an option applies, and how the command line parses and describes it."""

    group: OptionGroup
    kind: ValueKind
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None


_ANY_MODEL = OptionGroup("any model", tuple(_SOURCE_DESCRIPTIONS))
_IMAGE_MODELS = OptionGroup("image models", ("onnx", "huggingface", "bigdl", "nn", "torch"))
_TEXT_MODELS = OptionGroup("text models", ("onnx", "huggingface", "torch"))
_ZERO_SHOT_MODELS = OptionGroup("CLIP, SigLIP and entailment models", ("onnx", "huggingface", "torch"))
_TORCH = OptionGroup("PyTorch modules", ("torch",))
_HUGGINGFACE = OptionGroup("Hugging Face models", ("huggingface",))
_ONNX = OptionGroup("ONNX files", ("onnx",))
_BIGDL_FILES = OptionGroup("BigDL files", ("bigdl",))
_BIGDL_AND_NN = OptionGroup("BigDL files", ("bigdl", "nn"))
_ONNX_AND_BIGDL = OptionGroup("ONNX and BigDL files", ("onnx", "bigdl", "nn", "torch"))
_IMAGE_INPUT = OptionGroup("ONNX and BigDL files that take images", ("onnx", "bigdl", "nn", "torch"))
_ONNX_TEXT = OptionGroup("ONNX files that take text", ("onnx", "torch"))


def _define_option(
    group: OptionGroup,
    kind: ValueKind,
    help: str,
    metavar: str | None = None,
    *,
    choices: tuple[str, ...] | None = None,
    default: Any = None,
) -> Any:
    return dataclasses.field(
        default=default, metadata={"spec": OptionSpec(group, kind, help, metavar, choices)}
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What the user specifies because the source does not. None means unset, except for `batch_axis`.

    docs/models.md, docs/onnx.md and docs/bigdl.md describe the options of each format.
    """

    labels: Sequence[str] | Mapping[Any, str] | str | os.PathLike[str] | None = _define_option(
        _ANY_MODEL, "path", "a text file with one class name per line", "FILE"
    )
    postprocessor: Any = _define_option(
        _ANY_MODEL,
        "postprocessor",
        "a postprocessor's name and arguments, such as Embedding dimensions=256 dtype=int8",
        "SETTING",
    )

    input_type: str | None = _define_option(
        _IMAGE_MODELS, "string", "path, if a column holds the paths or URIs of image files", "TYPE"
    )
    letterbox: bool | None = _define_option(
        _IMAGE_MODELS, "switch", "keep an image's aspect ratio when resizing it, and pad the remainder"
    )
    reduce_jpeg: bool | None = _define_option(
        _IMAGE_MODELS, "switch", "decode large JPEG files at a reduced size; changes pixels slightly"
    )

    prefix: str | None = _define_option(
        _TEXT_MODELS, "string", "prepended to every text, such as 'query: '", "TEXT"
    )
    max_length: int | None = _define_option(_TEXT_MODELS, "count", "truncate texts to this length", "TOKENS")
    pair: bool | None = _define_option(_TEXT_MODELS, "switch", "whether a row is a pair of texts")
    chunking: Any = _define_option(
        _TEXT_MODELS,
        "chunking",
        "score all of a long text, in chunks; the settings are overlap=TOKENS and max_tokens=TOKENS",
        "SETTING",
    )

    candidate_labels: Sequence[str] | None = _define_option(
        _ZERO_SHOT_MODELS, "strings", "the classes to choose from", "LABEL"
    )
    hypothesis_template: str | None = _define_option(
        _ZERO_SHOT_MODELS, "string", "a sentence in which {} stands for each candidate label", "TEXT"
    )
    multi_label: bool | None = _define_option(
        _ZERO_SHOT_MODELS, "switch", "score each candidate label independently of the others"
    )

    example_inputs: Any = _define_option(_TORCH, "object", "the arguments with which to trace the module")

    revision: str | None = _define_option(_HUGGINGFACE, "string", "a branch, tag or commit")
    prompt_name: str | None = _define_option(
        _HUGGINGFACE, "string", "use this prompt of the model as the prefix", "NAME"
    )
    tower: str | None = _define_option(
        _HUGGINGFACE, "string", "which encoder of CLIP or SigLIP to import", choices=("image", "text")
    )

    constants: Mapping[str, Any] = _define_option(
        _ONNX, "by_input", "bind an input to a constant instead of a column", "INPUT=VALUE", default=_EMPTY
    )
    input_shapes: Mapping[str, Sequence[int]] = _define_option(
        _ONNX,
        "by_input",
        "the shape of one row, for an input with dynamic axes",
        "INPUT=[N,...]",
        default=_EMPTY,
    )
    batch_axis: int | str | None = _define_option(
        _ONNX, "axis", "the index of the batch axis, auto or none", "AXIS", default="auto"
    )
    outputs: Sequence[str] | str | None = _define_option(_ONNX, "names", "the outputs to keep")

    weights: str | os.PathLike[str] | None = _define_option(
        _BIGDL_FILES, "path", "the separate weight file, if there is one", "FILE"
    )
    input_shape: Any = _define_option(
        _BIGDL_AND_NN, "shapes", "the shape of one row, such as 3 224 224; repeat it for each input", "N"
    )

    scores: str | None = _define_option(
        _ONNX_AND_BIGDL,
        "string",
        "how --top-k interprets the output",
        choices=("logits", "probabilities", "sigmoid", "values"),
    )

    resize: int | tuple[int, int] | None = _define_option(
        _IMAGE_INPUT, "size", "the shorter side, or height and width", "PIXELS"
    )
    crop: int | tuple[int, int] | None = _define_option(
        _IMAGE_INPUT, "size", "the side of the center crop, or its height and width", "PIXELS"
    )
    interpolation: str | None = _define_option(_IMAGE_INPUT, "string", "such as bilinear or bicubic")
    rescale: float | None = _define_option(
        _IMAGE_INPUT, "number", "multiplies the pixels, before --mean", "FACTOR"
    )
    mean: float | Sequence[float] | None = _define_option(
        _IMAGE_INPUT, "per_channel", "subtracted from each channel", "NUMBER"
    )
    std: float | Sequence[float] | None = _define_option(
        _IMAGE_INPUT, "per_channel", "divides each channel", "NUMBER"
    )
    channels: str | None = _define_option(
        _IMAGE_INPUT, "string", "the channel order that the model expects", choices=_CHANNEL_ORDERS
    )

    tokenizer: str | os.PathLike[str] | None = _define_option(
        _ONNX_TEXT, "string", "a tokenizer.json, or a Hugging Face id or directory"
    )
    pooling: str | None = _define_option(
        _ONNX_TEXT, "string", "how token vectors become one embedding", choices=_POOLINGS
    )
    normalize: bool | None = _define_option(_ONNX_TEXT, "switch", "L2-normalize the outputs")

    @classmethod
    def from_dict(cls, options: Mapping[str, Any], source_format: SourceFormat) -> ImportOptions:
        """Validates the keyword arguments of `import_model`.

        Args:
            options: Values by option name.
            source_format: The format of the source, which determines the accepted names.

        Raises:
            InputError: The format does not accept an option, or a value is invalid.
        """
        accepted = [name for name, spec in OPTION_SPECS.items() if source_format in spec.group.formats]
        if unknown := sorted(options.keys() - accepted):
            raise InputError(
                f"{_SOURCE_DESCRIPTIONS[source_format]} takes no option {', '.join(unknown)}. "
                f"It takes {', '.join(accepted)}."
            )
        return cls(
            **{name: value for name, value in options.items() if value is not None or name == "batch_axis"}
        )

    def __post_init__(self) -> None:
        for name, spec in OPTION_SPECS.items():
            value = getattr(self, name)
            if value is None:
                continue
            if spec.choices and value not in spec.choices:
                raise InputError(f"{name} must be one of {list(spec.choices)}, not {value!r}.")
            if spec.kind == "by_input" and not isinstance(value, Mapping):
                raise InputError(f"{name} must be a dict keyed by input name, not {value!r}.")
        if self.batch_axis not in ("auto", None, *range(_MAX_BATCH_AXIS + 1)):
            raise InputError(
                f'batch_axis must be "auto", None or an integer from 0 to {_MAX_BATCH_AXIS}, '
                f"not {self.batch_axis!r}."
            )
        if self.takes_images and self.tokenizer is not None:
            raise InputError(
                f"A model takes images or text, not both: got tokenizer={self.tokenizer!r} and image options."
            )

    @property
    def takes_images(self) -> bool:
        """Whether any image preprocessing option is set, so that the input is an encoded image."""
        return any(getattr(self, name) is not None for name in _IMAGE_OPTIONS)


OPTION_SPECS: dict[str, OptionSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(ImportOptions)
}
_IMAGE_OPTIONS = [name for name, spec in OPTION_SPECS.items() if spec.group is _IMAGE_INPUT]
