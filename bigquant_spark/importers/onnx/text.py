"""Connects a tokenizer to a model that takes token ids, and pools its token vectors."""

import dataclasses
from collections.abc import Mapping, Sequence

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.builder import LayoutBuilder
from bigquant_spark.importers.common.options import OPTION_SPECS, ImportOptions
from bigquant_spark.importers.common.pretrained.tokenizer import load_tokenizer
from bigquant_spark.passes.verifier import MAX_TOKENS
from bigquant_spark.postprocessing.answer import Answer
from bigquant_spark.postprocessing.entities import Entities
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
POSITION_IDS = "position_ids"
_INPUT_ALIASES = {
    "input_mask": ATTENTION_MASK,
    "mask": ATTENTION_MASK,
    "segment_ids": TOKEN_TYPE_IDS,
    "input_type_ids": TOKEN_TYPE_IDS,
}
_MIN_MAX_LENGTH = 3


def apply_task_defaults(options: ImportOptions) -> ImportOptions:
    """Sets the `pair` and `pooling` that the task implies, unless the user has set them."""
    if options.tokenizer is None:
        return options
    takes_pairs = isinstance(options.postprocessor, Answer) or options.candidate_labels is not None
    if options.pair is None and takes_pairs:
        options = dataclasses.replace(options, pair=True)
    if options.pooling is None and isinstance(options.postprocessor, Answer | Entities):
        options = dataclasses.replace(options, pooling="none")
    return options


def create_text_preprocessor(options: ImportOptions) -> Tokenization | None:
    """Validates the text options, and returns the preprocessor if they include a tokenizer."""
    max_length = options.max_length
    if max_length is not None and max_length not in range(_MIN_MAX_LENGTH, MAX_TOKENS + 1):
        raise InputError(
            f"max_length must be an integer from {_MIN_MAX_LENGTH} to {MAX_TOKENS}, not {max_length!r}."
        )
    if options.tokenizer is None:
        if options.prefix or options.pair:
            raise InputError(
                f"prefix and pair need a tokenizer: got prefix={options.prefix!r}, pair={options.pair}."
            )
        return None
    tokenizer = load_tokenizer(options.tokenizer)
    if max_length is None:
        if tokenizer.max_length is None or tokenizer.max_length > MAX_TOKENS:
            raise InputError(f"The tokenizer {options.tokenizer} has no length limit. Pass max_length.")
        max_length = int(tokenizer.max_length)
    preprocessor = Tokenization(tokenizer.json, max_length, options.prefix or "", bool(options.pair))
    preprocessor.check_tokenizer()
    return preprocessor


def assign_input_roles(names: Sequence[str], has_tokenizer: bool) -> dict[str, str]:
    """Maps each input to its standard name. With a tokenizer, the one without a known name is `input_ids`."""
    roles = {}
    for name in names:
        base_name = name.removesuffix(":0")  # TensorFlow's suffix
        roles[name] = _INPUT_ALIASES.get(base_name, base_name)
    if not has_tokenizer:
        return roles
    others = [
        name for name, role in roles.items() if role not in (ATTENTION_MASK, TOKEN_TYPE_IDS, POSITION_IDS)
    ]
    if len(others) != 1:
        raise InputError(
            f"A tokenizer supplies {INPUT_IDS}, {ATTENTION_MASK}, {TOKEN_TYPE_IDS} and {POSITION_IDS}, but the "
            f"model takes {list(names)}. Bind any others with constants={{...}}."
        )
    return roles | {others[0]: INPUT_IDS}


def add_embedding_head(
    builder: LayoutBuilder, outputs: Mapping[str, str], options: ImportOptions
) -> dict[str, str]:
    """Applies the `pooling` and `normalize` options to `outputs`, which maps names to graph values."""
    token_outputs = [value for value in outputs.values() if builder.types[value].is_ragged]
    if options.pooling is None and options.tokenizer is not None and len(token_outputs) == len(outputs):
        raise InputError(
            "The model returns a vector for each token. Pass pooling, which is one of "
            f"{OPTION_SPECS['pooling'].choices}."
        )
    if options.pooling not in (None, "none"):
        if not token_outputs:
            raise InputError(
                f"pooling={options.pooling!r} needs an output with a token axis, but none of {list(outputs)} has one."
            )
        kind = "first" if options.pooling == "cls" else options.pooling
        outputs = {
            "embedding": builder.add_node("global_pool", token_outputs[0], name=f"pool.{kind}", kind=kind)
        }
    if options.normalize:
        return {
            name: builder.add_node("unit_length", value, name="normalize") for name, value in outputs.items()
        }
    return dict(outputs)
