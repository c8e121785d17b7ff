"""Imports a PyTorch model in memory, with the preprocessing that its library records for it, if any."""

import copy
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.exported import torch_module
from bigquant_spark.importers.exported.extras import require_extra
from bigquant_spark.importers.exported.pretrained import import_pretrained
from bigquant_spark.importers.exported.pretrained.files import IMAGE_PROCESSOR_FILENAMES, TOKENIZER_FILENAMES
from bigquant_spark.importers.exported.pretrained.image import build_timm_model
from bigquant_spark.importers.exported.pretrained.network import SourceModule, export_network
from bigquant_spark.importers.huggingface import assemble_model
from bigquant_spark.importers.huggingface.imagenet_labels import add_imagenet_labels
from bigquant_spark.importers.huggingface.option_checks import validate_image_model_options
from bigquant_spark.model import FloatModel
from bigquant_spark.model.source import describe_source
from bigquant_spark.preprocessing.lazy_arrow import is_instance

_TIMM_CONFIG_KEYS = ("crop_mode", "crop_pct", "input_size", "interpolation", "label_names", "mean", "std")


def import_torch_object(source: Any, rows: Any = None, **options: Any) -> FloatModel:
    """Imports a model of sentence-transformers, transformers or timm as its checkpoint would be imported.

    Any other module is traced, as is one of these if `example_inputs`, image options or rows of tensors show that
    it is to be used without its own preprocessing.
    """
    if is_instance(source, "sentence_transformers", "SentenceTransformer", "CrossEncoder"):
        return _import_saved(
            functools.partial(source.save_pretrained, create_model_card=False), source, options
        )
    if is_instance(source, "transformers", "Pipeline"):
        processors: tuple[Any, ...] = source.tokenizer, source.image_processor
        return _import_saved(functools.partial(_save_model, source.model, processors), source, options)
    if not _is_traced(rows, options):
        if is_instance(source, "transformers", "PreTrainedModel"):
            processors = (options.pop("tokenizer", None) or source.name_or_path,)
            return _import_saved(functools.partial(_save_model, source, processors), source, options)
        if "input_size" in getattr(source, "pretrained_cfg", {}):
            return _import_timm_model(source, options)
    return torch_module.import_module(source, rows, **options)


def _is_traced(rows: Any, options: dict[str, Any]) -> bool:
    arrays = rows.values() if isinstance(rows, dict) else [rows]
    has_tensors = any(
        is_instance(array, "torch", "Tensor") or (isinstance(array, np.ndarray) and array.dtype.kind == "f")
        for array in arrays
    )
    has_image_options = any(
        options.get(name) is not None for name in ("resize", "crop", "mean", "std", "rescale")
    )
    return has_tensors or has_image_options or options.get("example_inputs") is not None


def _reject_revision(source: Any, options: dict[str, Any]) -> None:
    if options.get("revision") is not None:
        raise InputError(
            f"revision applies to a Hugging Face id, not to a {type(source).__name__} in memory."
        )


def _import_saved(save: Callable[[str], Any], source: Any, options: dict[str, Any]) -> FloatModel:
    """A checkpoint holds the whole model, and a native family then needs no export."""
    _reject_revision(source, options)
    with tempfile.TemporaryDirectory(prefix=f"{type(source).__name__}-") as directory:
        save(directory)
        model = import_pretrained(directory, **options)
    model.source = describe_source(source)
    return model


def _save_model(model: Any, processors: Sequence[Any], directory: str) -> None:
    """Saves a transformers model. Each processor is an object, a Hub id or directory that has one, or None."""
    if not type(model).__module__.startswith("transformers."):
        raise InputError(
            f"{type(model).__name__} is not a class of transformers, so its checkpoint would not reproduce it. "
            "Pass example_inputs to trace it, and tokenizer or the image options for its preprocessing."
        )
    for processor in processors:
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(directory)
        elif processor:
            _copy_processor_files(Repository(processor), directory)
    if not os.listdir(directory):
        raise InputError(
            f"The tokenizer or image processor of this {type(model).__name__} is unknown. Pass tokenizer, or a "
            "transformers pipeline that has the model, or example_inputs for a model that takes tensors."
        )
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)  # which saving modifies
    view.save_pretrained(directory)


def _copy_processor_files(repository: Repository, directory: str) -> None:
    for filename in (*TOKENIZER_FILENAMES, *IMAGE_PROCESSOR_FILENAMES):
        if path := repository.find_file(filename):
            shutil.copyfile(path, os.path.join(directory, filename))


def _import_timm_model(source: Any, options: dict[str, Any]) -> FloatModel:
    """Exports the module itself, since its layers may have been replaced."""
    require_extra("torch", "Importing a timm model", "onnxscript")
    import_options = ImportOptions.from_dict(options, "huggingface")
    source_name = type(source).__name__
    _reject_revision(source, options)
    validate_image_model_options(source_name, import_options)
    if getattr(source, "num_classes", None) is None:
        raise InputError(
            f"{source_name} returns feature maps. Pass the image options, such as resize and mean."
        )
    pretrained_config = {key: source.pretrained_cfg.get(key) for key in _TIMM_CONFIG_KEYS}
    if len(pretrained_config["label_names"] or ()) != source.num_classes:  # its head was replaced
        del pretrained_config["label_names"]
    values = {
        "pretrained_cfg": {key: value for key, value in pretrained_config.items() if value is not None},
        "num_classes": source.num_classes,
    }
    module = torch_module.copy_for_inference(source)
    convert = functools.partial(export_network, SourceModule(module, module), source_name=source_name)
    parts = build_timm_model(Config(source_name, values), convert)
    return assemble_model(add_imagenet_labels(parts, may_download=False), source_name, import_options)
