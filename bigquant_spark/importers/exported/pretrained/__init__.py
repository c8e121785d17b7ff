"""Imports any Hugging Face model: natively if its family is implemented, and otherwise through ONNX."""

import os
from typing import Any

from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.exported.pretrained.files import has_only_onnx_weights
from bigquant_spark.importers.huggingface import assemble_model
from bigquant_spark.importers.huggingface.imagenet_labels import add_imagenet_labels
from bigquant_spark.importers.huggingface.model_config import read_model_config
from bigquant_spark.importers.huggingface.native_model import build_native_model, is_native
from bigquant_spark.model import FloatModel

__all__ = ["import_pretrained"]


def import_pretrained(source: str | os.PathLike[str], **options: Any) -> FloatModel:
    """Imports a transformers, sentence-transformers or timm model.

    Args:
        source: A Hub id or a directory.
        **options: The import options that docs/models.md lists.

    Raises:
        InputError: An option is invalid for this model.
        ModelError: A file is missing or malformed, or has a setting that is not supported.
        SetupError: The model must be exported, and the `torch` extra is not installed.
    """
    import_options = ImportOptions.from_dict(options, "huggingface")
    repository = Repository(source, import_options.revision)
    with repository.translate_errors():
        if is_native(repository) and not has_only_onnx_weights(repository):
            parts = build_native_model(repository, import_options)
        else:
            from bigquant_spark.importers.exported.pretrained import tasks  # onnx is slow to import

            parts = tasks.build_exported_model(repository, import_options)
        config = read_model_config(repository, optional=True)
    if config.get("model_type") == "timm_wrapper" and import_options.labels is None:
        parts = add_imagenet_labels(parts, may_download=not os.path.isdir(source))
    model = assemble_model(parts, repository.name, import_options)
    model.source = repository.describe_source()
    return model
