"""Decodes one image, of any supported format, mode and EXIF orientation."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from bigquant_spark.preprocessing.image.pixel_view import view_pixels
from bigquant_spark.preprocessing.row_errors import ErrorCause, InvalidRowError

MAX_PIXELS = 128_000_000
MAX_SIDE = 65_535

# Pillow reads more formats, but passes some to other programs, such as PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_JPEG_FORMATS = ("JPEG", "MPO")
# The EXIF orientations that reverse the stored x axis, reverse the stored y axis, and swap the two.
_X_FLIPPED_ORIENTATIONS = (2, 3, 7, 8)
_Y_FLIPPED_ORIENTATIONS = (3, 4, 6, 7)
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# Pillow's mode and raw mode, by the `nChannels` of Spark's image struct.
_SPARK_MODES = {1: ("L", "L"), 3: ("RGB", "BGR"), 4: ("RGBA", "BGRA")}


class ImageAxis(NamedTuple):
    """An axis of `length` pixels in the file, decoded at a scale of 1 / `reduction`."""

    length: int
    reduction: int
    is_flipped: bool

    @property
    def decoded_length(self) -> int:
        return -(-self.length // self.reduction)

    @property
    def origin(self) -> float:
        """Where the image starts, in decoded pixels. The last stored pixel may be partly padding."""
        return self.decoded_length - self.length / self.reduction if self.is_flipped else 0


class DecodedImage:
    """A decoded image, read as 8-bit RGB in its EXIF orientation.

    It is transposed and converted a region at a time, so that a large image is never in memory twice.

    Args:
        source: An encoded file, a Pillow image, or Spark's image struct as a mapping.
        exif_transpose: Whether to apply the EXIF orientation.
        min_size: If set, a JPEG file is decoded at the smallest scale that leaves this (height, width).
        composite_alpha: Whether to blend transparent pixels over white. Otherwise alpha is dropped.
    """

    def __init__(
        self, source: Any, exif_transpose: bool, min_size: tuple[int, int] | None, composite_alpha: bool
    ) -> None:
        with _convert_decoding_errors(source):
            self._image = image = _open_image(source)
            width, height = image.size
            _check_size(width, height)
            reduction = 1
            if min_size and image is not source and image.format in _JPEG_FORMATS:
                is_transposed = exif_transpose and _read_orientation(image) in _TRANSPOSED_ORIENTATIONS
                if draft := image.draft(None, min_size if is_transposed else min_size[::-1]):
                    _, (_, _, draft_width, _) = draft
                    reduction = round(width / draft_width)
            jpeg_pixels = _decode_jpeg(source, image) if reduction == 1 else None
            if jpeg_pixels is None:
                image.load()
        if reduction == 1:
            width, height = image.size  # loading applies a TIFF's orientation
        self._white_point = _get_white_point(image)
        has_alpha = "A" in image.getbands() or image.info.get("transparency") is not None
        self._needs_compositing = composite_alpha and has_alpha
        self._pixels = jpeg_pixels
        if jpeg_pixels is None and not (image is source or self._needs_compositing):
            self._pixels = view_pixels(image)
        orientation = _read_orientation(image) if exif_transpose else 1
        self._is_transposed = orientation in _TRANSPOSED_ORIENTATIONS
        self._stored_axes = (
            ImageAxis(width, reduction, orientation in _X_FLIPPED_ORIENTATIONS),
            ImageAxis(height, reduction, orientation in _Y_FLIPPED_ORIENTATIONS),
        )
        self.x_axis, self.y_axis = self._stored_axes[::-1] if self._is_transposed else self._stored_axes

    def read_region(self, x_range: range, y_range: range) -> np.ndarray:
        """Returns uint32 [len(y_range), len(x_range)], with the bytes of each pixel in RGBX order."""
        if self._is_transposed:
            x_range, y_range = y_range, x_range
        x_step, y_step = (-1 if axis.is_flipped else 1 for axis in self._stored_axes)
        left = x_range.start if x_step > 0 else self._image.width - x_range.stop
        top = y_range.start if y_step > 0 else self._image.height - y_range.stop
        pixels = self._read_stored_region(left, top, left + len(x_range), top + len(y_range))
        pixels = pixels[::y_step, ::x_step]
        return pixels.T if self._is_transposed else pixels

    def _read_stored_region(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        if self._pixels is not None:
            return self._pixels[top:bottom, left:right]
        region = self._image.crop((left, top, right, bottom))
        if self._white_point > 255:  # Pillow's own conversion clips instead of scaling
            values = np.asarray(region).astype(np.int32)
            scaled = (values * 255 + self._white_point // 2) // self._white_point
            if self._needs_compositing:
                scaled[values == self._image.info["transparency"]] = 255
            region = Image.fromarray(scaled.astype(np.uint8))
        elif self._needs_compositing:
            region = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region.convert("RGBA"))
        if region.mode != "RGB":
            region.info.pop("transparency", None)  # or Pillow would warn that alpha is dropped
            region = region.convert("RGB")
        return np.frombuffer(region.tobytes("raw", "RGBX"), np.uint32).reshape(region.height, region.width)


def _open_image(source: Any) -> Image.Image:
    if source is None:
        raise InvalidRowError(ErrorCause.NULL)
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, Mapping):
        return _read_spark_image(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        detail = f"expected a file's bytes, found {type(source).__name__}"
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, detail)
    return Image.open(io.BytesIO(source), formats=_FORMATS)


def _decode_jpeg(source: Any, image: Image.Image) -> np.ndarray | None:
    """uint32 [height, width] in RGBX order, or None unless `source` is an intact RGB or gray JPEG file.

    Both libraries decode with libjpeg-turbo, to the same pixels. simplejpeg is faster, as it copies none.
    """
    if image is source or image.format not in _JPEG_FORMATS or image.mode not in ("RGB", "L"):
        return None
    try:
        # The two parsers may read different sizes from a corrupt header, and only Pillow's has been checked.
        if simplejpeg.decode_jpeg_header(source)[:2] != image.size[::-1]:
            return None
        return simplejpeg.decode_jpeg(source, "RGBX").view(np.uint32)[..., 0]
    except ValueError, KeyError:  # Pillow decides which defects are errors
        return None


@contextmanager
def _convert_decoding_errors(source: Any) -> Iterator[None]:
    try:
        yield
    except InvalidRowError:
        raise
    except UnidentifiedImageError:
        detail = "not a known format" if source else "the file is empty"
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, detail) from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InvalidRowError(ErrorCause.IMAGE_TOO_LARGE, f"the limit is {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise InvalidRowError(ErrorCause.IMAGE_TOO_LARGE, "there is no memory to decode it") from None
    except Exception as error:  # Pillow's decoders raise many types for a corrupt file
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, str(error)[:200]) from None


def _check_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, "it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        detail = f"{width} x {height}; the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side"
        raise InvalidRowError(ErrorCause.IMAGE_TOO_LARGE, detail)


def _read_spark_image(row: Mapping[str, Any]) -> Image.Image:
    height, width, channels, data = map(row.get, ("height", "width", "nChannels", "data"))
    if not (isinstance(height, int) and isinstance(width, int) and channels in _SPARK_MODES):
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, "Spark could not read it")
    _check_size(width, height)
    if not isinstance(data, bytes | bytearray) or len(data) != height * width * channels:
        detail = f"its data is not {width} x {height} x {channels} bytes"
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, detail)
    mode, raw_mode = _SPARK_MODES[channels]
    return Image.frombytes(mode, (width, height), data, "raw", raw_mode)


def _get_white_point(image: Image.Image) -> int:
    """The pixel value of white."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]  # TIFF also has 12
        return 2**bits - 1
    if image.mode in ("I", "F"):
        detail = "its pixels are signed or 32-bit, so their range is undefined"
        raise InvalidRowError(ErrorCause.UNDECODABLE_IMAGE, detail)
    return 255


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in range(1, 9) else 1
    except Exception:  # corrupt EXIF data is common, and the pixels are still valid
        return 1
