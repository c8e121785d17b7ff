"""The names of ImageNet's classes, which timm's checkpoints omit."""

import dataclasses
import logging
from importlib.util import find_spec
from pathlib import Path

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.huggingface.builder import ModelParts

_log = logging.getLogger(__name__)

# timm's list of WordNet ids for each class count, by which timm and transformers identify the data set too.
_SYNSET_FILENAMES = {
    1000: "imagenet_synsets.txt",
    11221: "imagenet21k_miil_synsets.txt",
    11821: "imagenet12k_synsets.txt",
    21841: "imagenet22k_synsets.txt",
    21842: "imagenet22k_ms_synsets.txt",
    21843: "imagenet21k_goog_synsets.txt",
}
_IMAGENET_1K_CLASS_COUNT = 1000
_IMAGENET_1K_MODEL = "microsoft/resnet-50"  # its config.json has the same names as timm


def add_imagenet_labels(parts: ModelParts, may_download: bool) -> ModelParts:
    """Names the classes of a timm model whose config does not, if their count is that of an ImageNet subset.

    Args:
        parts: A timm model.
        may_download: Whether to read ImageNet-1k's names from the Hub if timm is not installed.
    """
    class_count = len(parts.labels or ())
    if class_count not in _SYNSET_FILENAMES or parts.labels != tuple(map(str, range(class_count))):
        return parts
    return dataclasses.replace(parts, labels=_find_labels(class_count, may_download) or parts.labels)


def _find_labels(class_count: int, may_download: bool) -> tuple[str, ...] | None:
    if (timm := find_spec("timm")) and timm.origin:
        return _read_timm_labels(Path(timm.origin).parent / "data" / "_info", class_count)
    if may_download and class_count == _IMAGENET_1K_CLASS_COUNT:
        try:
            names = Repository(_IMAGENET_1K_MODEL).read_config("config.json")["id2label"]
            return tuple(names[str(index)] for index in range(class_count))
        except ModelError as error:
            _log.warning("The names of ImageNet's classes could not be downloaded: %s", error)
    _log.warning(
        "The classes are labeled with their indices. Install timm for ImageNet's names, or pass labels."
    )
    return None


def _read_timm_labels(directory: Path, class_count: int) -> tuple[str, ...]:
    """Reads the files of `timm.data.ImageNetInfo`, since importing timm would import PyTorch."""
    lines = (directory / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    names = dict(line.split("\t") for line in lines)
    synsets = (directory / _SYNSET_FILENAMES[class_count]).read_text("utf-8").splitlines()
    return tuple(names[synset] for synset in synsets)
