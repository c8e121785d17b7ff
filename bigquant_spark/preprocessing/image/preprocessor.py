"""The preprocessor of a model that takes images."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import Graph, TensorType, freeze_attr
from bigquant_spark.native import Engine
from bigquant_spark.ops import infer_types
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor, describe_fields
from bigquant_spark.preprocessing.image.geometry import ImageGeometry, fit_letterbox, fit_side_limits
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.registry import register_processor
from bigquant_spark.preprocessing.row_errors import InvalidRowError, RowErrors
from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.variable_size import VariableSizeBatch, resize_input

INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_MAX_RESIZED_SIDE = 16_384
_ESTIMATED_FILE_BYTES = 4 << 20  # a 12-megapixel JPEG file
_ESTIMATED_PATH_BYTES = 4 << 10
_PATH_BATCH_ROWS = 32  # the files of one batch are read concurrently, and are in memory together
_LETTERBOX_GRAY = 114  # the padding with which YOLO models are trained
# HEIF cannot be decoded, but is listed so that such a file gets an error instead of being skipped.
_FILE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
_SPARK_IMAGE_FIELDS = ("height", "width", "nChannels", "data")


@register_processor(
    "ImagePreprocessing",
    keys=(
        "resize",
        "crop",
        "interpolation",
        "crop_rounding",
        "exif_upright",
        "reduce_jpeg",
        "composite_alpha",
        "letterbox",
        "side_limits",
        "input_type",
    ),
    optional_keys=("letterbox", "side_limits", "input_type"),
)
@dataclass(frozen=True)
class ImagePreprocessing(Preprocessor):
    """Converts encoded images, or Spark's image structs, to the graph's one input: RGB uint8 [height, width, 3].

    A row's metadata is its `ImageGeometry`.

    Attributes:
        resize: The length of the shorter side, or (height, width).
        crop: The (height, width) of the center crop.
        interpolation: The name of a Pillow resampling filter.
        crop_rounding: How an odd margin is halved: "round" as in torchvision, "floor" as in transformers.
        exif_upright: Whether to apply the EXIF orientation.
        reduce_jpeg: Whether to decode a large JPEG file at 1/2, 1/4 or 1/8 scale, which is faster but gives
            slightly different pixels.
        composite_alpha: Whether to blend a transparent image over white. Otherwise alpha is dropped.
        letterbox: Whether to keep the aspect ratio, and center the whole image on gray padding.
        side_limits: If set, each image is scored at its own size, as DETR requires: its short side is resized to
            the first length, or less if its long side would exceed the second. `resize` then applies only in
            `quantize`, `compare` and `profile`.
        input_type: "image" if a row is the image, or "path" if it is the path or URI of a file to read.
    """

    resize: int | tuple[int, int]
    crop: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    crop_rounding: Literal["round", "floor"] = "round"
    exif_upright: bool = True
    reduce_jpeg: bool = False
    composite_alpha: bool = False
    letterbox: bool = False
    side_limits: tuple[int, int] | None = None
    input_type: Literal["image", "path"] = "image"

    option_names: ClassVar[tuple[str, ...]] = ("input_type", "letterbox", "reduce_jpeg")
    deduplicates_rows: ClassVar[bool] = True
    is_bypassed_by_arrays: ClassVar[bool] = True

    def __post_init__(self) -> None:
        crop = freeze_attr(self.crop)
        object.__setattr__(self, "resize", freeze_attr(self.resize))
        object.__setattr__(self, "crop", (crop, crop) if isinstance(crop, int) else crop)
        min_size = self._min_resized_size
        for name, size in ("resize", min_size), ("crop", self.crop or min_size):
            if not _is_valid_size(size):
                raise ModelError(
                    f"{name} must be an integer or (height, width), from 1 to {_MAX_RESIZED_SIDE} pixels, "
                    f"not {getattr(self, name)!r}."
                )
        if self.crop is None and isinstance(self.resize, int):
            raise ModelError(
                f"resize={self.resize} gives images of many shapes. Add a crop, or resize to (height, width)."
            )
        if self.size[0] > min_size[0] or self.size[1] > min_size[1]:
            raise ModelError(f"crop={self.crop} must fit inside the image after resize={self.resize}.")
        if self.interpolation not in INTERPOLATIONS:
            raise ModelError(f"interpolation must be one of {INTERPOLATIONS}, not {self.interpolation!r}.")
        if self.crop_rounding not in ("round", "floor"):
            raise ModelError(f"crop_rounding must be 'round' or 'floor', not {self.crop_rounding!r}.")
        for name in "reduce_jpeg", "composite_alpha", "letterbox":
            if not isinstance(getattr(self, name), bool):
                raise ModelError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.input_type not in ("image", "path"):
            raise ModelError(f"input_type must be 'image' or 'path', not {self.input_type!r}.")
        object.__setattr__(self, "side_limits", freeze_attr(self.side_limits))
        if self.side_limits is not None and not _is_valid_size(self.side_limits):
            raise ModelError(
                f"side_limits must be two lengths from 1 to {_MAX_RESIZED_SIDE}, not {self.side_limits!r}."
            )
        if self.letterbox and self.side_limits:
            raise ModelError("letterbox does not apply to a model that scores each image at its own size.")
        if self.letterbox and self.size != min_size:
            raise ModelError(
                f"letterbox keeps the whole image, but crop={self.crop} is smaller than resize={self.resize}."
            )

    @property
    def _min_resized_size(self) -> tuple[int, int]:
        """The minimum (height, width) of an image after resizing and before cropping."""
        return (self.resize, self.resize) if isinstance(self.resize, int) else self.resize

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) of the graph's input."""
        return self.crop or self._min_resized_size

    @property
    def column_count(self) -> int:
        return 1

    @property
    def _reads_paths(self) -> bool:
        return self.input_type == "path"

    @property
    def file_suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self._reads_paths else _FILE_SUFFIXES

    @property
    def min_batch_rows(self) -> int:  # type: ignore[override]
        return _PATH_BATCH_ROWS if self._reads_paths else 1

    @property
    def max_batch_rows(self) -> int:  # type: ignore[override]
        return _PATH_BATCH_ROWS if self._reads_paths else Preprocessor.max_batch_rows

    def with_static_shapes(self) -> Preprocessor:
        return replace(self, side_limits=None)

    def decode_image(self, source: Any) -> np.ndarray:
        """Converts one image to uint8 [height, width, 3], as the graph takes it. Raises InvalidRowError."""
        pixels, _ = self._decode_image(source, None)
        return pixels

    def _decode_image(self, source: Any, target: np.ndarray | None) -> tuple[np.ndarray, ImageGeometry]:
        """Stores the pixels in `target`, or else in a new array."""
        from bigquant_spark.preprocessing.image.decoding import DecodedImage  # Pillow is slow to import
        from bigquant_spark.preprocessing.image.resize import AxisTransform, resize_and_crop

        min_size = (self.side_limits[0],) * 2 if self.side_limits else self._min_resized_size
        image = DecodedImage(
            source, self.exif_upright, min_size if self.reduce_jpeg else None, self.composite_alpha
        )
        geometry = self._compute_geometry(image.y_axis.length, image.x_axis.length)
        y_transform = AxisTransform(image.y_axis, geometry.resized_height, geometry.visible_rows)
        x_transform = AxisTransform(image.x_axis, geometry.resized_width, geometry.visible_columns)
        if target is None:
            target = np.empty((geometry.input_height, geometry.input_width, 3), np.uint8)
        if self.letterbox:
            target.fill(_LETTERBOX_GRAY)
        top, left = max(geometry.top, 0), max(geometry.left, 0)
        region = target[top : top + len(y_transform.crop), left : left + len(x_transform.crop)]
        resize_and_crop(image, x_transform, y_transform, self.interpolation, region)
        return target, geometry

    def _compute_geometry(self, height: int, width: int) -> ImageGeometry:
        if self.side_limits:
            return fit_side_limits(height, width, *self.side_limits)
        if self.letterbox:
            return fit_letterbox(height, width, *self.size)
        resized_height, resized_width = self._compute_resized_size(height, width)
        top = -self._compute_crop_start(resized_height - self.size[0])
        left = -self._compute_crop_start(resized_width - self.size[1])
        return ImageGeometry(height, width, resized_height, resized_width, *self.size, top, left)

    def _compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize
        shorter_side = min(height, width)
        return self.resize * height // shorter_side, self.resize * width // shorter_side

    def _compute_crop_start(self, margin: int) -> int:
        return round(margin / 2) if self.crop_rounding == "round" else margin // 2

    def check_graph(self, graph: Graph) -> None:
        output_type = TensorType("uint8", (*self.size, 3))
        if list(graph.inputs.values()) != [output_type]:
            input_types = ", ".join(map(str, graph.inputs.values()))
            raise ModelError(
                f"The image preprocessor produces {output_type}, but the model takes {input_types}."
            )
        if self.side_limits:
            declared_types = infer_types(graph)
            resized_types = infer_types(resize_input(graph, (*self.side_limits, 3)))
            if any(resized_types[value] != declared_types[value] for value in graph.outputs.values()):
                raise ModelError(
                    "side_limits needs a model whose outputs have one shape for every image size."
                )

    def check_columns(self, graph: Graph, fields: Sequence[pa.Field]) -> None:
        data_type = arrow.get_value_type(fields[0].type) if len(fields) == self.column_count else None
        if self._reads_paths:
            if data_type is None or not (_is_string_column(data_type) or pa.types.is_null(data_type)):
                raise InputError(
                    "With input_type='path', the model takes one column of paths or URIs (string), but was given "
                    f"{describe_fields(fields)}. For encoded images, use input_type='image'."
                )
        elif data_type is None or not _is_image_column(data_type):
            raise InputError(
                "The model takes one column of encoded images (binary) or of Spark's image structs, but was "
                f"given {describe_fields(fields)}. Spark's binaryFile source puts a file's bytes in 'content'. "
                "For a column of paths, set the model's option input_type='path'."
            )

    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        (column,) = columns

        def read_value(row: int) -> Any:
            return column[row] if isinstance(column, list) else column[row].as_py()

        if not self._reads_paths:
            return self._decode_rows(graph, [partial(read_value, row) for row in range(len(column))], threads)
        from bigquant_spark.preprocessing.image.files import prefetch_files

        with prefetch_files(column if isinstance(column, list) else _decode_paths(column)) as readers:
            return self._decode_rows(graph, readers, threads)

    def _decode_rows(
        self, graph: Graph, readers: Sequence[Callable[[], Any]], threads: int
    ) -> PreprocessedBatch:
        """`readers` has a function for each row that returns its image."""
        (input_name,) = graph.inputs
        row_count = len(readers)
        errors = RowErrors()
        pixels = (
            np.empty(row_count, object)
            if self.side_limits
            else np.empty((row_count, *self.size, 3), np.uint8)
        )

        def decode_row(row: int) -> ImageGeometry | None:
            try:
                if self.side_limits:
                    pixels[row], geometry = self._decode_image(readers[row](), None)
                else:
                    _, geometry = self._decode_image(readers[row](), pixels[row])
            except InvalidRowError as error:
                errors[row] = str(error)
                return None
            return geometry

        geometries = Engine.model.invoke_and_wait(
            [partial(decode_row, row) for row in range(row_count)], threads
        )
        arrays = {input_name: pixels[errors.get_valid_mask(row_count)] if errors else pixels}
        batch = VariableSizeBatch(arrays) if self.side_limits else Batch(arrays)
        return PreprocessedBatch(batch, errors, metadata=list(filter(None, geometries)))

    def build_columns(self, rows: Sequence[Any]) -> list[Column]:
        return [list(rows)]

    def estimate_row_bytes(self, graph: Graph) -> int:
        return _ESTIMATED_PATH_BYTES if self._reads_paths else _ESTIMATED_FILE_BYTES


def _decode_paths(column: pa.Array) -> list[str | None]:
    """Spark's strings need not be UTF-8, and neither must a file name. `as_py` would raise for the entire batch."""
    return [os.fsdecode(scalar.as_buffer().to_pybytes()) if scalar.is_valid else None for scalar in column]


def _is_valid_size(size: Any) -> bool:
    if not isinstance(size, tuple) or len(size) != 2:
        return False
    return all(isinstance(side, int) and 1 <= side <= _MAX_RESIZED_SIDE for side in size)


def _is_image_column(data_type: pa.DataType) -> bool:
    return (
        data_type in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())
        or pa.types.is_fixed_size_binary(data_type)
        or arrow.has_fields(data_type, _SPARK_IMAGE_FIELDS)
    )


def _is_string_column(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())
