"""Selects how to import a checkpoint that is not of a native family, from its config."""

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.exported.pretrained import image, text
from bigquant_spark.importers.exported.pretrained.checkpoint import ExportedCheckpoint
from bigquant_spark.importers.exported.pretrained.files import IMAGE_PROCESSOR_FILENAMES
from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.model_config import read_model_config, reject_adapter
from bigquant_spark.importers.huggingface.option_checks import reject_tower, validate_image_model_options
from bigquant_spark.importers.huggingface.sentence_modules import SentenceModules


def build_exported_model(repository: Repository, options: ImportOptions) -> ModelParts:
    """Puts the network of `repository` between the preprocessing and the head that its files specify."""
    directory = SentenceModules(repository).encoder_directory
    reject_adapter(directory)
    config = read_model_config(directory)
    if config.get("auto_map"):
        raise ModelError(
            f"{config.origin}: auto_map names code in the repository, which is never run. If you trust it, load "
            "the model yourself, and pass that object with example_inputs."
        )
    config.reject_enabled("configuration_files", "quantization_config")
    config.require_values(transformers_weights="model.safetensors")
    reject_tower(repository.name, options)
    checkpoint = ExportedCheckpoint(repository, directory, config, "", options)

    is_timm = config["model_type"] == "timm_wrapper"
    if not (is_timm or any(map(directory.has_file, IMAGE_PROCESSOR_FILENAMES))):
        return text.build_model(checkpoint)
    validate_image_model_options(repository.name, options)
    if is_timm:
        return image.build_timm_model(config, checkpoint.convert_timm_network)
    return image.build_transformers_model(checkpoint)
