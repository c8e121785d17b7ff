"""The baselines' preprocessing: from rows to batches of input tensors, as each model's publisher defines it."""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from tokenizers import Tokenizer

Tensors = dict[str, np.ndarray]
# The row indices of a batch, and its tensors by input name.
Batches = Iterator[tuple[slice | np.ndarray, Tensors]]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _iterate_slices(row_count: int, batch_size: int) -> Iterator[slice]:
    return (slice(start, start + batch_size) for start in range(0, row_count, batch_size))


@dataclass(frozen=True)
class TensorPreprocessor:
    """Rows that are tensors already."""

    def iterate_batches(self, rows: Any, batch_size: int) -> Batches:
        columns = rows if isinstance(rows, dict) else {"input": rows}
        for selection in _iterate_slices(len(next(iter(columns.values()))), batch_size):
            yield selection, {name: column[selection] for name, column in columns.items()}


@dataclass(frozen=True)
class ImagePreprocessor:
    """Decodes, resizes the shorter side (or both, for a pair), crops the center and normalizes."""

    resize: int | tuple[int, int] = 256
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop: int | None = 224

    def decode_images(self, rows: Any) -> np.ndarray:
        """uint8 [rows, height, width, 3]."""
        return np.stack([self._decode_image(encoded) for encoded in rows])

    def _decode_image(self, encoded: bytes) -> np.ndarray:
        from PIL import Image, ImageOps

        image = self._open_image(encoded)
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        if isinstance(self.resize, int):
            width, height = (self.resize * side // min(image.size) for side in image.size)
        else:
            height, width = self.resize
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop is None:
            return np.asarray(image)
        left = self._get_crop_offset(width - self.crop)
        top = self._get_crop_offset(height - self.crop)
        return np.asarray(image.crop((left, top, left + self.crop, top + self.crop)))

    def _open_image(self, encoded: bytes) -> Image:
        from PIL import Image

        return Image.open(io.BytesIO(encoded))

    def _get_crop_offset(self, margin: int) -> int:
        return margin // 2

    def normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """float32 [rows, 3, height, width]."""
        planes = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes -= np.array(self.mean, np.float32).reshape(3, 1, 1) * 255
        planes *= 1 / (np.array(self.std, np.float32).reshape(3, 1, 1) * 255)
        return planes

    def iterate_batches(self, rows: Any, batch_size: int) -> Batches:
        for selection in _iterate_slices(len(rows), batch_size):
            yield selection, {"input": self.normalize_pixels(self.decode_images(rows[selection]))}


class TimmPreprocessor(ImagePreprocessor):
    """timm crops with torchvision, which rounds an odd margin to even where transformers rounds it down."""

    def _get_crop_offset(self, margin: int) -> int:
        return round(margin / 2)


class DraftPreprocessor(TimmPreprocessor):
    """Decodes a JPEG at the smallest scale that still covers the resized image."""

    def _open_image(self, encoded: bytes) -> Image:
        assert isinstance(self.resize, int)
        image = super()._open_image(encoded)
        image.draft("RGB", (self.resize, self.resize))
        return image


@dataclass(frozen=True)
class TextPreprocessor:
    """Tokenizes, sorts by length, and pads each batch to its own longest text."""

    hub_id: str
    max_length: int

    def tokenize_texts(self, rows: Any) -> list[list[int]]:
        return [encoding.ids for encoding in load_tokenizer(self).encode_batch_fast(list(rows))]

    def iterate_batches(self, rows: Any, batch_size: int) -> Batches:
        return self.pad_batches(self.tokenize_texts(rows), batch_size)

    def pad_batches(self, tokens: list[list[int]], batch_size: int) -> Batches:
        lengths = np.array([len(ids) for ids in tokens])
        order = np.argsort(lengths, kind="stable")
        for selection in _iterate_slices(len(order), batch_size):
            indices = order[selection]
            mask = np.arange(lengths[indices[-1]]) < lengths[indices, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([tokens[row] for row in indices])
            yield indices, {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


@functools.cache
def load_tokenizer(preprocessor: TextPreprocessor) -> Tokenizer:
    from tokenizers import Tokenizer

    from benchmarks.cache import get_or_create_path

    path = get_or_create_path(
        f"tokenizers/{preprocessor.hub_id}.json",
        lambda path: Tokenizer.from_pretrained(preprocessor.hub_id).save(str(path)),
    )
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.enable_truncation(preprocessor.max_length)
    return tokenizer


BaselinePreprocessor = TensorPreprocessor | ImagePreprocessor | TextPreprocessor
