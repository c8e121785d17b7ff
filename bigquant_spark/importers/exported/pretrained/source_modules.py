"""Loads a checkpoint with the classes that transformers and timm define. No code of the repository runs."""

from collections.abc import Sequence
from typing import Any

import safetensors.torch
import timm
import torch
import transformers

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.exported.library_errors import summarize_error
from bigquant_spark.importers.exported.pretrained.network import NetworkSignature, SourceModule
from bigquant_spark.importers.huggingface.weights import Weights

_MAX_LISTED_WEIGHTS = 3


class _NamedTensors(torch.nn.Module):
    """Takes a transformers model's inputs by position, and returns the selected outputs."""

    def __init__(self, model: Any, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.output_names = output_names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.model(**dict(zip(self.input_names, inputs, strict=True)), return_dict=True)
        return tuple(outputs[name] for name in self.output_names)


class _BartClassifier(torch.nn.Module):
    """BartForSequenceClassification without its data-dependent shapes.

    That class pools the last end-of-sequence token, which is the last token of a row without padding.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        start_id = self.model.config.decoder_start_token_id
        decoder_input_ids = torch.nn.functional.pad(input_ids - start_id, (1, -1)) + start_id
        outputs = self.model.model(input_ids, decoder_input_ids=decoder_input_ids, return_dict=True)
        return self.model.classification_head(outputs.last_hidden_state[:, -1])


def load_transformers_module(
    directory: Repository, config: Config, auto_class_name: str, signature: NetworkSignature
) -> SourceModule:
    """Loads a checkpoint with the transformers class `auto_class_name`, such as "AutoModel"."""
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{config.origin}: model_type = {config['model_type']!r} is unknown to transformers "
            f"{transformers.__version__}, and code from a model repository is never run. Upgrade transformers, "
            "or export the model to ONNX and import that file."
        )
    Weights(directory)  # downloads each shard, and rejects one that is not a safetensors file
    try:
        model, loading_info = getattr(transformers, auto_class_name).from_pretrained(
            directory.get_file("config.json").parent,
            attn_implementation="eager",  # config.json could otherwise name a kernel to download from the Hub
            dtype=torch.float32,
            local_files_only=True,
            output_loading_info=True,
            trust_remote_code=False,
            use_safetensors=True,
        )
    except Exception as error:  # each architecture validates its config in its own way
        raise ModelError(f"transformers cannot load {directory.name} ({summarize_error(error)}).") from error
    ignores_pooler = signature.output_names == ("last_hidden_state",)
    missing = sorted(key for key in loading_info["missing_keys"] if not (ignores_pooler and "pooler" in key))
    if missing:
        raise ModelError(
            f"{directory.name} lacks {len(missing)} weights of {type(model).__name__}, which would be random: "
            f"{missing[:_MAX_LISTED_WEIGHTS]}."
        )
    model.config.use_cache = False
    reference = _NamedTensors(model, list(signature.samples[0]), signature.output_names).eval()
    if type(model).__name__ == "BartForSequenceClassification":
        return SourceModule(reference, _BartClassifier(model).eval())
    return SourceModule(reference, reference)


def load_timm_module(directory: Repository, config: Config) -> SourceModule:
    """Creates the timm architecture that `config` names, with the checkpoint's weights."""
    if not timm.is_model(config["architecture"]):
        raise ModelError(
            f"{config.origin}: architecture = {config['architecture']!r} is unknown to timm {timm.__version__}."
        )
    weights_path = directory.get_file("model.safetensors")
    try:
        local_directory = directory.get_file("config.json").parent
        model = timm.create_model(f"local-dir:{local_directory}", pretrained=False)
        model.load_state_dict(safetensors.torch.load_file(weights_path))
    except Exception as error:  # each architecture validates its arguments in its own way
        raise ModelError(f"timm cannot load {directory.name} ({summarize_error(error)}).") from error
    return SourceModule(model.eval(), model)
