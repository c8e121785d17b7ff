"""Selects the native family of a checkpoint, and builds its model."""

from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families import FAMILIES, Family, timm
from bigquant_spark.importers.huggingface.model_config import (
    read_model_config,
    reject_adapter,
    validate_model_config,
)
from bigquant_spark.importers.huggingface.option_checks import (
    reject_text_options,
    reject_tower,
    validate_image_model_options,
)
from bigquant_spark.importers.huggingface.sentence_modules import SentenceModules


def is_native(repository: Repository) -> bool:
    """Whether a family implements the architecture of `repository`. No weights are downloaded."""
    config = read_model_config(_find_model_directory(repository), optional=True)
    if config.get("model_type") == "timm_wrapper":
        return timm.is_native_architecture(config)
    return config.get("model_type") in FAMILIES


def build_native_model(repository: Repository, options: ImportOptions) -> ModelParts:
    """Builds the model of `repository` from its safetensors files.

    Raises:
        InputError: If an option does not apply to this model.
        ModelError: If a file is missing or malformed, or has a setting that is not supported.
    """
    directory = _find_model_directory(repository)
    reject_adapter(directory)
    config = read_model_config(directory)
    family = config.get_choice("model_type", FAMILIES)
    _validate_options(repository.name, family, options)
    validate_model_config(config, family.config_keys)
    return family.build_model(Checkpoint(repository, directory, config, family.weights_prefix, options))


def _find_model_directory(repository: Repository) -> Repository:
    """Old sentence-transformers models have their config.json in a subdirectory."""
    model_type = read_model_config(repository, optional=True).get("model_type")
    if model_type is None or (model_type in FAMILIES and FAMILIES[model_type].modality == "text"):
        return SentenceModules(repository).encoder_directory
    return repository


def _validate_options(model_name: str, family: Family, options: ImportOptions) -> None:
    if family.modality == "text":
        reject_tower(model_name, options)
    elif family.modality == "image":
        validate_image_model_options(model_name, options)
    elif options.tower != "text":
        reject_text_options(model_name, options, ' For its text encoder, pass tower="text".')
