"""Distributes the keyword arguments of `Model.with_options` between the preprocessor and the postprocessor."""

from collections.abc import Mapping
from typing import Any

from bigquant_spark.errors import InputError
from bigquant_spark.postprocessing import Postprocessor, RawOutputs
from bigquant_spark.postprocessing.top_k import TopK
from bigquant_spark.preprocessing import Preprocessor
from bigquant_spark.preprocessing.options import HasOptions
from bigquant_spark.preprocessing.registry import decode_processor

# These options are short for `postprocessor=CandidateLabels(...)`.
LABEL_OPTIONS = ("candidate_labels", "hypothesis_template", "multi_label")


def apply_options(
    preprocessor: Preprocessor, postprocessor: Postprocessor, options: Mapping[str, Any]
) -> tuple[Preprocessor, Postprocessor]:
    """Returns copies of the processors, each with the `options` that it lists in `option_names`.

    Raises:
        InputError: Neither processor lists an option, or `candidate_labels` would discard `postprocessor`.
    """
    if "candidate_labels" in options and "candidate_labels" not in postprocessor.option_names:
        postprocessor = _add_candidate_labels(postprocessor, options)
    accepted = [*preprocessor.option_names, *postprocessor.option_names]
    if unknown := [name for name in options if name not in accepted]:
        raise InputError(
            f"{unknown[0]} does not apply to a model with the preprocessor {type(preprocessor).__name__} and the "
            f"postprocessor {type(postprocessor).__name__}. Its options are "
            f"{', '.join(['preprocessor', 'postprocessor', *accepted])}."
        )
    return _apply_own_options(preprocessor, options), _apply_own_options(postprocessor, options)


def _add_candidate_labels(postprocessor: Postprocessor, options: Mapping[str, Any]) -> Postprocessor:
    settings = {name: options[name] for name in LABEL_OPTIONS if name in options}
    if type(postprocessor) is TopK:
        settings["top_k"] = postprocessor.k
    elif type(postprocessor) is not RawOutputs:
        raise InputError(
            f"candidate_labels needs an entailment model with the postprocessor RawOutputs or TopK, but this one "
            f"has {type(postprocessor).__name__}."
        )
    return decode_processor(Postprocessor, kind="CandidateLabels", settings=settings)


def _apply_own_options[T: HasOptions](processor: T, options: Mapping[str, Any]) -> T:
    own_options = {name: value for name, value in options.items() if name in processor.option_names}
    return processor.with_options(**own_options) if own_options else processor
