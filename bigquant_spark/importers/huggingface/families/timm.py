"""timm's ResNet, Wide ResNet and ResNeXt."""

import itertools
import re

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families.resnet import ConvNorm, ResidualBlock, add_backbone
from bigquant_spark.importers.huggingface.image_processor import add_timm_input
from bigquant_spark.importers.huggingface.weights import Weights

# The other variants have deep stems, pooled shortcuts, attention or other norms.
_ARCHITECTURE_PATTERN = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")
# The `model_args` that are checked explicitly, or that affect only training.
_KNOWN_MODEL_ARGUMENTS = {
    "drop_block_rate", "drop_path_rate", "drop_rate", "global_pool", "in_chans",
    "num_classes", "zero_init_last",
}  # fmt: skip
# The fields of timm's `PretrainedCfg` that are implemented or descriptive.
_KNOWN_PRETRAINED_KEYS = {
    "architecture", "classifier", "crop_mode", "crop_pct", "description", "file", "first_conv",
    "fixed_input_size", "hf_hub_id", "input_size", "interpolation", "label_descriptions", "label_names",
    "license", "mean", "min_input_size", "notes", "num_classes", "origin_url", "paper_ids", "paper_name",
    "pool_size", "source", "std", "tag", "test_crop_pct", "test_input_size", "test_pool_size", "url",
}  # fmt: skip


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    _validate_architecture(config)
    pretrained_config = get_pretrained_config(config)
    config.setdefault("label_names", pretrained_config.get("label_names") or pretrained_config.get("labels"))
    builder = CheckpointBuilder(checkpoint.weights)
    pixels, preprocessor = add_timm_input(builder, pretrained_config)
    features = builder.add_global_pool(add_resnet_layers(builder, pixels), "mean")
    merged_config = {**pretrained_config, **config, **config.get_section("model_args")}
    if merged_config.get("num_classes") == 0:
        return builder.build_embedder(features, preprocessor)
    return builder.build_classifier(builder.add_linear(features, "fc"), preprocessor, config)


def add_resnet_layers(builder: CheckpointBuilder, pixels: str) -> str:
    """Adds the layers of timm's ResNet, and returns the last feature map."""
    features = add_backbone(
        builder, pixels, ConvNorm("conv1", "bn1", 2), _list_blocks(builder.weights), "relu"
    )
    builder.weights.reject_unused(("conv1.", "bn1.", "maxpool.", "layer"))
    return features


def is_native_architecture(config: Config) -> bool:
    """Whether `build_model` implements the `architecture` and the `model_args` in `config`."""
    try:
        _validate_architecture(config)
    except ModelError:
        return False
    return True


def _validate_architecture(config: Config) -> None:
    if not _ARCHITECTURE_PATTERN.fullmatch(config["architecture"]):
        config.raise_unsupported(
            "architecture", ["resnet<depth>", "wide_resnet<depth>_2", "resnext<depth>_<groups>x<width>d"]
        )
    config.require_values(global_pool="avg", in_chans=3, do_pooling=True)
    model_arguments = config.get_section("model_args")
    model_arguments.require_values(global_pool="avg", in_chans=3)
    for key in sorted(model_arguments.keys() - _KNOWN_MODEL_ARGUMENTS):
        model_arguments.raise_unsupported(key)


def get_pretrained_config(config: Config) -> Config:
    """Returns timm's `pretrained_cfg`, which specifies the preprocessing."""
    if pretrained_config := config.get_section("pretrained_cfg"):
        pretrained_config.reject_other_keys(_KNOWN_PRETRAINED_KEYS)
        return pretrained_config
    # Old files have its fields at the top level.
    config.reject_enabled("custom_load", "hf_hub_filename", "label_offset")
    return config


def _list_blocks(weights: Weights) -> list[ResidualBlock]:
    """timm's config names only the architecture, so the blocks are inferred from the weight names."""
    layers_per_block = 3 if "layer1.0.conv3.weight" in weights else 2
    strided_number = layers_per_block - 1  # timm numbers stages and layers from 1
    blocks = []
    for stage in (1, 2, 3, 4):
        for block_index in itertools.count():
            name = f"layer{stage}.{block_index}"
            if block_index > 0 and f"{name}.conv1.weight" not in weights:
                break
            stride = 2 if stage > 1 and block_index == 0 else 1
            layers = [
                ConvNorm(
                    f"{name}.conv{number}", f"{name}.bn{number}", stride if number == strided_number else 1
                )
                for number in range(1, layers_per_block + 1)
            ]
            shortcut = ConvNorm(f"{name}.downsample.0", f"{name}.downsample.1", stride)
            blocks.append(ResidualBlock(layers, shortcut))
    return blocks
