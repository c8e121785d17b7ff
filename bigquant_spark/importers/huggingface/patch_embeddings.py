"""The input tokens of a vision transformer."""

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder


def require_image_size(builder: CheckpointBuilder, pixels: str, config: Config) -> None:
    """Raises ModelError unless the value `pixels` has the `image_size` in `config`."""
    image_size = _get_height_and_width(config, "image_size")
    processed_size = builder.types[pixels].shape[:2]
    if processed_size != image_size:
        raise ModelError(
            f"{config.origin} has image_size {image_size}, but the image processor outputs {processed_size}."
        )


def add_patch_projection(builder: CheckpointBuilder, pixels: str, name: str, config: Config) -> str:
    """Adds the convolution `name`, which outputs a vector for each patch of `patch_size`."""
    return builder.add_conv(pixels, name, _get_height_and_width(config, "patch_size"), is_padded=False)


def add_image_tokens(builder: CheckpointBuilder, patches: str, constant_terms: np.ndarray) -> str:
    """Flattens `patches` to [tokens, channels], and adds `constant_terms`.

    Args:
        builder: The graph under construction.
        patches: The result of `add_patch_projection`.
        constant_terms: Any constant tokens, such as the class token, and then the position embedding of each patch.
    """
    height, width, hidden_size = builder.types[patches].shape
    x = builder.add_node("reshape", patches, name="embeddings.patches", shape=(height * width, hidden_size))
    if constant_count := len(constant_terms) - height * width:
        x = builder.add_node("pad", x, name="embeddings.cls_token", widths=((constant_count, 0), (0, 0)))
    weights = {"scale": np.ones_like(constant_terms), "shift": constant_terms}
    return builder.add_node("affine", x, name="embeddings", weights=weights)


def fold_class_token(position_table: np.ndarray, class_token: np.ndarray) -> np.ndarray:
    """Returns a copy of `position_table` with `class_token` added to its first row."""
    constant_terms = position_table.copy()
    constant_terms[0] += class_token.reshape(-1)
    return constant_terms


def _get_height_and_width(config: Config, key: str) -> tuple[int, int]:
    height, width = np.broadcast_to(config[key], 2).tolist()
    return height, width
