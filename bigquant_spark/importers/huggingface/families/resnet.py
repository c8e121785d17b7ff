"""ResNet: the backbone, and transformers' names for its layers."""

from collections.abc import Sequence
from typing import NamedTuple

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import ACTIVATIONS, CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.image_processor import add_processor_input
from bigquant_spark.importers.huggingface.model_config import has_classifier_head


class ConvNorm(NamedTuple):
    """A convolution and its batch norm, by name."""

    conv: str
    norm: str
    stride: int = 1


class ResidualBlock(NamedTuple):
    layers: Sequence[ConvNorm]
    shortcut: ConvNorm  # the identity, if the checkpoint has no such layer


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(num_channels=3)
    is_classifier = has_classifier_head(config, "ForImageClassification", "Model")
    builder = CheckpointBuilder(checkpoint.weights)
    pixels, preprocessor = add_processor_input(builder, checkpoint, default_processor="ConvNext")
    features = builder.add_global_pool(add_transformers_layers(builder, pixels, config), "mean")
    if is_classifier:
        return builder.build_classifier(builder.add_linear(features, "classifier.1"), preprocessor, config)
    return builder.build_embedder(features, preprocessor)


def add_transformers_layers(builder: CheckpointBuilder, pixels: str, config: Config) -> str:
    """Adds the layers of transformers' ResNet, and returns the last feature map."""
    layers_per_block = config.get_choice("layer_type", {"basic": 2, "bottleneck": 3}, "bottleneck")
    strided_index = 1 if layers_per_block == 3 and not config.get("downsample_in_bottleneck") else 0
    blocks = []
    for stage, block_count in enumerate(config["depths"]):
        is_downsampling = stage > 0 or config.get("downsample_in_first_stage")
        for block_index in range(block_count):
            name = f"encoder.stages.{stage}.layers.{block_index}"
            stride = 2 if is_downsampling and block_index == 0 else 1
            layers = [
                _create_conv_norm(f"{name}.layer.{index}", stride if index == strided_index else 1)
                for index in range(layers_per_block)
            ]
            blocks.append(ResidualBlock(layers, _create_conv_norm(f"{name}.shortcut", stride)))
    activation = config.get_choice("hidden_act", ACTIVATIONS, "relu")
    return add_backbone(builder, pixels, _create_conv_norm("embedder.embedder", 2), blocks, activation)


def _create_conv_norm(name: str, stride: int) -> ConvNorm:
    return ConvNorm(f"{name}.convolution", f"{name}.normalization", stride)


def add_backbone(
    builder: CheckpointBuilder, pixels: str, stem: ConvNorm, blocks: Sequence[ResidualBlock], activation: str
) -> str:
    """Adds the stem and the residual blocks, and returns the last feature map."""

    def add_conv_norm(x: str, layer: ConvNorm) -> str:
        return builder.add_batch_norm(
            builder.add_conv(x, layer.conv, (layer.stride, layer.stride)), layer.norm
        )

    x = builder.add_activation(add_conv_norm(pixels, stem), activation)
    x = builder.add_node(
        "pool", x, name="stem.pool", kind="max", kernel=(3, 3), stride=(2, 2), padding=(1, 1, 1, 1)
    )
    for layers, shortcut in blocks:
        residual = add_conv_norm(x, shortcut) if f"{shortcut.conv}.weight" in builder.weights else x
        for layer in layers[:-1]:
            # transformers ignores hidden_act here.
            x = builder.add_activation(add_conv_norm(x, layer), "relu")
        x = builder.add_residual(add_conv_norm(x, layers[-1]), residual)
        x = builder.add_activation(x, activation)
    return x
