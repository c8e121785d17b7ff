"""Rejects the import options that a checkpoint's kind of model would otherwise ignore."""

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.options import ImportOptions

_TEXT_OPTIONS = ("prefix", "prompt_name", "max_length", "pair")


def reject_tower(model_name: str, options: ImportOptions) -> None:
    """Raises InputError if `tower` is set for a model with one encoder."""
    if options.tower is not None:
        raise InputError(f"tower applies to CLIP and SigLIP, but {model_name} has only one encoder.")


def reject_text_options(model_name: str, options: ImportOptions, hint: str = "") -> None:
    """Raises InputError if a text option is set for a model that takes images. `hint` ends the message."""
    if names := [name for name in _TEXT_OPTIONS if getattr(options, name) is not None]:
        raise InputError(f"{model_name} takes images, so {', '.join(names)} does not apply to it.{hint}")


def validate_image_model_options(model_name: str, options: ImportOptions) -> None:
    """Raises InputError for an option that needs a text encoder, in a model that has only an image encoder."""
    reject_tower(model_name, options)
    reject_text_options(model_name, options)
    if options.candidate_labels is not None:
        raise InputError(f"candidate_labels needs a text encoder, which {model_name} does not have.")
