"""Where an image lies in a graph's input, after resizing and then cropping or padding."""

from typing import NamedTuple


class ImageGeometry(NamedTuple):
    """The metadata of an image row. All values are in pixels.

    Attributes:
        height: The original image's height, in its EXIF orientation.
        width: Likewise, its width.
        resized_height: The whole image's height after resizing.
        resized_width: Likewise, its width.
        input_height: The height of the graph's input.
        input_width: Likewise, its width.
        top: The input row at which the resized image starts: positive if padded, and negative if cropped.
        left: Likewise, the input column.
    """

    height: int
    width: int
    resized_height: int
    resized_width: int
    input_height: int
    input_width: int
    top: int = 0
    left: int = 0

    @property
    def visible_rows(self) -> range:
        """The rows of the resized image that are in the input."""
        return range(max(-self.top, 0), min(self.input_height - self.top, self.resized_height))

    @property
    def visible_columns(self) -> range:
        """The columns of the resized image that are in the input."""
        return range(max(-self.left, 0), min(self.input_width - self.left, self.resized_width))


def fit_letterbox(height: int, width: int, input_height: int, input_width: int) -> ImageGeometry:
    """Centers the image at the largest scale that fits, with Ultralytics' rounding."""
    scale = min(input_height / height, input_width / width)
    resized_height = max(round(height * scale), 1)
    resized_width = max(round(width * scale), 1)
    top = (input_height - resized_height) // 2
    left = (input_width - resized_width) // 2
    return ImageGeometry(height, width, resized_height, resized_width, input_height, input_width, top, left)


def fit_side_limits(height: int, width: int, short_side: int, max_long_side: int) -> ImageGeometry:
    """Resizes to `short_side`, or less if the long side would exceed `max_long_side`, with transformers' rounding."""
    short, long = sorted((height, width))
    target: float = short_side
    if long / short * short_side > max_long_side:
        target = max_long_side * short / long
    resized_short = max(round(target), 1)
    # transformers keeps an image whose short side already has its target length.
    keeps_size = short == round(target)
    resized_long = long if keeps_size else int(target * long / short)
    size = (resized_long, resized_short) if width < height else (resized_short, resized_long)
    return ImageGeometry(height, width, *size, *size)
