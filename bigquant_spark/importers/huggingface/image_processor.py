"""Image preprocessing, as transformers' image processors and timm's `pretrained_cfg` specify it."""

import math
from typing import Any

import numpy as np

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config, KeyFilter
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing

# The `resize` and `crop` of an ImagePreprocessing.
type _Geometry = tuple[int | tuple[int, int], tuple[int, int] | None]

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_DEFAULT_CROP_FRACTION = 0.875
_CONVNEXT_MIN_UNCROPPED_SIZE = 384  # from this size on, ConvNeXt resizes to a square and does not crop
_PROCESSOR_CLASS_SUFFIXES = ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
_CLIP_DEFAULTS = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "resample": 3,
    "do_convert_rgb": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MOBILENET_DEFAULTS = {"size": 256, "default_to_square": False, "do_center_crop": True}
# The class attributes of each image processor, where they differ from those of ViTImageProcessor.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"resample": 3},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "ConvNext": {"resample": 3},
    "DeiT": {"size": 256, "do_center_crop": True, "resample": 3},
    "MobileNetV1": _MOBILENET_DEFAULTS,
    "MobileNetV2": _MOBILENET_DEFAULTS,
    "Siglip": {"size": [224, 224], "default_to_square": False, "resample": 3, "do_convert_rgb": True},
    "ViT": {},
}
_DETR_DEFAULTS = {
    "size": 800,
    "max_size": 1333,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}
_PROCESSOR_TYPES = {
    name + suffix: name for name in _PROCESSOR_DEFAULTS for suffix in _PROCESSOR_CLASS_SUFFIXES
}
_KEY_FILTER = KeyFilter(
    computation_words="antialias aspect bgr channel color crop divisor do flip interpolation mean normalize "
    "offset pad padding resample rescale resize size std",
    known_keys="crop_pct crop_size do_center_crop do_convert_rgb do_normalize do_rescale do_resize image_mean "
    "image_std pad_size resample rescale_factor size",
)


def add_processor_input(
    builder: CheckpointBuilder, checkpoint: Checkpoint, default_processor: str
) -> tuple[str, ImagePreprocessing]:
    """Adds the image input of a transformers model.

    Args:
        builder: The graph under construction.
        checkpoint: The model.
        default_processor: The image processor of a checkpoint that names none, such as "ViT" or "CLIP".

    Returns:
        The value that holds the normalized pixels, and the preprocessor that decodes, resizes and crops images.
    """
    config = _read_processor_config(checkpoint.directory)
    processor_type = _get_processor_type(config, checkpoint.config, default_processor)
    config = Config(config.origin, _PROCESSOR_DEFAULTS[processor_type] | config)
    if not config.get("do_resize", True):
        config.raise_unsupported("do_resize", [True])
    config.reject_enabled("auto_map", "do_pad")
    _KEY_FILTER.reject_unknown(config)
    resize, crop = (
        _get_convnext_geometry(config) if processor_type == "ConvNext" else _get_vit_geometry(config)
    )
    interpolation = config.get_choice("resample", _PILLOW_FILTERS, default=2)
    preprocessor = ImagePreprocessing(
        resize, crop, interpolation, crop_rounding="floor", composite_alpha=bool(config.get("do_convert_rgb"))
    )
    return _add_normalized_input(builder, preprocessor.size, *_get_normalization(config)), preprocessor


def add_detr_input(builder: CheckpointBuilder, checkpoint: Checkpoint) -> tuple[str, ImagePreprocessing]:
    """As `add_processor_input`, for DetrImageProcessor, which keeps each image's aspect ratio."""
    file_config = _read_processor_config(checkpoint.directory)
    config = Config(file_config.origin, _DETR_DEFAULTS | file_config)
    class_names = {f"Detr{suffix}": None for suffix in _PROCESSOR_CLASS_SUFFIXES}
    config.get_choice("image_processor_type", class_names, "DetrImageProcessor")
    if not config.get("do_resize", True):
        config.raise_unsupported("do_resize", [True])
    config.reject_enabled("auto_map", "pad_size", "do_center_crop")
    config.pop("do_pad", None)  # it pads to the largest image of a batch, and the pipeline's batches have one
    config.pop("do_convert_annotations", None)  # for training
    max_size = config.pop("max_size")
    _KEY_FILTER.reject_unknown(config)
    side_limits = None
    match config["size"]:
        case int(short_side):
            side_limits = short_side, max_size
        case {"shortest_edge": int(short_side), "longest_edge": int(long_side)}:
            side_limits = short_side, long_side
        case {"height": int(), "width": int()}:
            size = _get_height_and_width(config, "size")
        case _:
            config.raise_unsupported("size")
    if side_limits:
        # Calibration needs one size. For a short side of 800 this is 480 x 640, DETR's smallest training scale.
        size = side_limits[0] * 3 // 5, side_limits[0] * 4 // 5
    preprocessor = ImagePreprocessing(
        size, interpolation=config.get_choice("resample", _PILLOW_FILTERS, default=2), side_limits=side_limits
    )
    return _add_normalized_input(builder, size, *_get_normalization(config)), preprocessor


def _get_normalization(config: Config) -> tuple[float, Any, Any]:
    """The rescale factor, the mean and the standard deviation."""
    rescale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if not config.get("do_normalize", True):
        return rescale, 0, 1
    return rescale, config.get("image_mean", 0.5), config.get("image_std", 0.5)


def add_timm_input(builder: CheckpointBuilder, config: Config) -> tuple[str, ImagePreprocessing]:
    """As `add_processor_input`, for a timm model whose `pretrained_cfg` is `config`."""
    _, height, width = config["input_size"]
    is_squashed = config.get_choice("crop_mode", {"center": False, "squash": True}, "center")
    if height != width and not is_squashed:
        config.raise_unsupported("input_size")
    crop_fraction = config.get("crop_pct") or _DEFAULT_CROP_FRACTION
    resized_height = math.floor(height / crop_fraction)
    resized_width = math.floor(width / crop_fraction)
    resize = (resized_height, resized_width) if is_squashed else resized_height
    filter_names = {name: name for name in _PILLOW_FILTERS.values()}
    interpolation = config.get_choice("interpolation", filter_names, "bicubic")
    preprocessor = ImagePreprocessing(resize, (height, width), interpolation)
    return _add_normalized_input(
        builder, (height, width), 1 / 255, config["mean"], config["std"]
    ), preprocessor


def _read_processor_config(repository: Repository) -> Config:
    processor_config = repository.read_config("processor_config.json", optional=True)
    if processor_config.get("image_processor") is not None:
        return processor_config.get_section("image_processor")
    return repository.read_config("preprocessor_config.json")


def _get_processor_type(processor_config: Config, model_config: Config, default: str) -> str:
    for config, key in (
        (processor_config, "image_processor_type"),
        (processor_config, "feature_extractor_type"),
        (model_config, "image_processor_type"),
    ):
        if config.get(key):
            return config.get_choice(key, _PROCESSOR_TYPES)
    if not default:
        raise ModelError(f"{processor_config.origin} names no image_processor_type.")
    return default


def _get_convnext_geometry(config: Config) -> _Geometry:
    config.require_values(do_center_crop=False, default_to_square=False)
    size = config.get("size", _CONVNEXT_MIN_UNCROPPED_SIZE)
    edge = size if isinstance(size, int) else config.get_section("size")["shortest_edge"]
    if edge >= _CONVNEXT_MIN_UNCROPPED_SIZE:
        return (edge, edge), None
    return int(edge / (config.get("crop_pct") or _DEFAULT_CROP_FRACTION)), (edge, edge)


def _get_vit_geometry(config: Config) -> _Geometry:
    crop = _get_height_and_width(config, "crop_size") if config.get("do_center_crop") else None
    size = config.get("size")
    if isinstance(size, int) and not config.get("default_to_square", True):
        shortest_edge = size
        selecting_key = "default_to_square"
    elif isinstance(size, dict) and size.keys() == {"shortest_edge"}:
        shortest_edge = size["shortest_edge"]
        selecting_key = "size"
    else:
        return _get_height_and_width(config, "size"), crop
    if crop is None:  # the output shape would depend on the image
        config.raise_unsupported(selecting_key)
    return shortest_edge, crop


def _get_height_and_width(config: Config, key: str) -> tuple[int, int]:
    size = config.get(key, 224)
    if isinstance(size, int):
        return size, size
    if isinstance(size, list):
        return tuple(size)
    section = config.get_section(key)
    return section["height"], section["width"]


def _add_normalized_input(
    builder: CheckpointBuilder, size: tuple[int, int], rescale: float, mean: Any, std: Any
) -> str:
    """Adds a uint8 RGB input, and returns (pixel * rescale - mean) / std."""
    mean = np.broadcast_to(np.float64(mean), 3)
    std = np.broadcast_to(np.float64(std), 3)
    pixels = builder.add_input("image", "uint8", (*size, 3))
    x = builder.add_node("cast", pixels, name="levels", dtype="float32")
    return builder.add_node(
        "affine", x, name="normalize", weights={"scale": rescale / std, "shift": -mean / std}
    )
