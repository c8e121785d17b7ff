"""An image model whose network comes from ONNX."""

import functools

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.exported.pretrained.checkpoint import NO_WEIGHTS, ExportedCheckpoint
from bigquant_spark.importers.exported.pretrained.network import (
    NetworkConverter,
    NetworkSignature,
    add_network,
)
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.families.timm import get_pretrained_config
from bigquant_spark.importers.huggingface.image_processor import add_processor_input, add_timm_input
from bigquant_spark.importers.huggingface.model_config import get_class_name

_PIXELS = "pixel_values"
# The Auto class and the output of each head, by the suffix of its class names.
_HEADS = {
    "ForImageClassification": ("AutoModelForImageClassification", "logits"),
    "ForImageClassificationWithTeacher": ("AutoModelForImageClassification", "logits"),
    "Model": ("AutoModel", "pooler_output"),
}


def build_transformers_model(checkpoint: ExportedCheckpoint) -> ModelParts:
    """Builds a classifier or an embedding model, as the checkpoint's class specifies."""
    config = checkpoint.config
    class_name = get_class_name(config) or "Model"
    if class_name.endswith("ForObjectDetection"):
        raise ModelError(
            f"{checkpoint.repository.name} is a {class_name}, and the only detector that imports by id is DETR. "
            "Export it to ONNX, and import that file with postprocessor=Detections(...)."
        )
    head = next(filter(class_name.endswith, _HEADS), None)
    if head is None:
        config.raise_unsupported("architectures", [f"*{suffix}" for suffix in _HEADS])
    config.require_values(num_channels=3)
    auto_class_name, output_name = _HEADS[head]
    builder = CheckpointBuilder(NO_WEIGHTS)
    pixels, preprocessor = add_processor_input(builder, checkpoint, default_processor="")
    convert = functools.partial(checkpoint.convert_transformers_network, auto_class_name)
    output = _add_image_network(builder, pixels, convert, output_name)
    if head == "Model":
        return builder.build_embedder(_flatten_value(builder, output), preprocessor)
    return builder.build_classifier(output, preprocessor, config)


def build_timm_model(config: Config, convert: NetworkConverter) -> ModelParts:
    """Builds a classifier, or an embedding model if the timm model has no classes."""
    pretrained_config = get_pretrained_config(config)
    if pretrained_config["input_size"][0] != 3:
        pretrained_config.raise_unsupported("input_size")
    config.require_values(do_pooling=True)
    config.setdefault("label_names", pretrained_config.get("label_names") or pretrained_config.get("labels"))
    builder = CheckpointBuilder(NO_WEIGHTS)
    pixels, preprocessor = add_timm_input(builder, pretrained_config)
    output = _add_image_network(builder, pixels, convert, "logits")
    if {**pretrained_config, **config, **config.get_section("model_args")}.get("num_classes") == 0:
        return builder.build_embedder(output, preprocessor)
    return builder.build_classifier(output, preprocessor, config)


def _add_image_network(
    builder: CheckpointBuilder, pixels: str, convert: NetworkConverter, output_name: str
) -> str:
    # The optimizer cancels this transpose against the one before the network's first convolution.
    channels_first = builder.add_node("transpose", pixels, axes=(2, 0, 1))
    sample = np.random.default_rng(0).standard_normal((1, *builder.types[channels_first].shape), np.float32)
    network = convert(NetworkSignature([{_PIXELS: sample}], (output_name,)))
    (output,) = add_network(builder, network, {_PIXELS: channels_first})
    return output


def _flatten_value(builder: CheckpointBuilder, x: str) -> str:
    """A convolutional network's pooled output is [channels, 1, 1]."""
    return builder.add_node("reshape", x, shape=(builder.types[x].item_size,))
