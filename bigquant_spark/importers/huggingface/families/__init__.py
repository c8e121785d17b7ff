"""The supported model families. docs/extending.md shows how to add one."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from bigquant_spark.importers.huggingface.builder import ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families import (
    bert,
    clip,
    deberta,
    decoders,
    detr,
    dinov2,
    distilbert,
    electra,
    modernbert,
    mpnet,
    nomic_bert,
    resnet,
    roberta,
    siglip,
    timm,
    vit,
)


class Family(NamedTuple):
    """How to import the checkpoints of one `model_type`.

    Attributes:
        modality: The kind of input. Text models may have sentence-transformers files, and take text options.
            With "both", the option `tower` selects one.
        weights_prefix: The `base_model_prefix` of the family's transformers classes.
        build_model: Builds the graph and the preprocessor.
        config_keys: Space-separated keys of config.json that `build_model` implements or checks itself.
    """

    modality: Literal["text", "image", "both"]
    weights_prefix: str
    build_model: Callable[[Checkpoint], ModelParts]
    config_keys: str = ""


# By the `model_type` in config.json.
FAMILIES = {
    "bert": Family("text", "bert", bert.build_model),
    "deberta-v2": Family("text", "deberta", deberta.build_model, deberta.CONFIG_KEYS),
    "distilbert": Family("text", "distilbert", distilbert.build_model),
    "electra": Family("text", "electra", electra.build_model),
    "gemma3_text": Family("text", "model", decoders.build_gemma3, decoders.GEMMA3_CONFIG_KEYS),
    "modernbert": Family("text", "model", modernbert.build_model, modernbert.CONFIG_KEYS),
    "mpnet": Family("text", "mpnet", mpnet.build_model),
    "nomic_bert": Family("text", "nomic_bert", nomic_bert.build_model, nomic_bert.CONFIG_KEYS),
    "qwen3": Family("text", "model", decoders.build_qwen3, decoders.QWEN3_CONFIG_KEYS),
    "roberta": Family("text", "roberta", roberta.build_model),
    "xlm-roberta": Family("text", "roberta", roberta.build_model),
    "detr": Family("image", detr.WEIGHTS_PREFIX, detr.build_model, detr.CONFIG_KEYS),
    "dinov2": Family("image", "dinov2", dinov2.build_model, dinov2.CONFIG_KEYS),
    "dinov2_with_registers": Family("image", "dinov2_with_registers", dinov2.build_model, dinov2.CONFIG_KEYS),
    "resnet": Family("image", "resnet", resnet.build_model),
    "timm_wrapper": Family("image", "", timm.build_model),
    "vit": Family("image", "vit", vit.build_model),
    "clip": Family("both", "", clip.Clip.build_model),
    "siglip": Family("both", "", siglip.Siglip.build_model),
}
