import contextlib
import dataclasses
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.preprocessing.image.pixel_view import view_pixels
from bigquant_spark.preprocessing.image.preprocessor import INTERPOLATIONS, ImagePreprocessing

PREPROCESSOR = ImagePreprocessing(20, (16, 16), "bicubic")


def build_graph(preprocessor):
    return Graph({"image": TensorType("uint8", (*preprocessor.size, 3))}, [], {"image": "image"})


def preprocess_images(preprocessor, column, threads=1):
    batch, errors, *_ = preprocessor.preprocess_columns(build_graph(preprocessor), [column], threads)
    return batch.arrays["image"], errors


def make_noise_image(width, height, channels=3, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(values[..., 0] if channels == 1 else values)


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def resize_with_pillow(image, preprocessor):
    """The oracle: resizes the entire image, then crops it."""
    if isinstance(preprocessor.resize, int):
        width, height = (int(preprocessor.resize * side / min(image.size)) for side in image.size)
    else:
        height, width = preprocessor.resize
    resized = image.convert("RGB").resize(
        (width, height), Image.Resampling[preprocessor.interpolation.upper()]
    )
    top, left = round((height - preprocessor.size[0]) / 2), round((width - preprocessor.size[1]) / 2)
    return np.asarray(resized)[top : top + preprocessor.size[0], left : left + preprocessor.size[1]]


def compute_max_difference(actual, expected):
    return np.abs(actual.astype(int) - expected).max()


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_resize_matches_pillow_for_random_sizes(interpolation, kernel_set_name):
    rng = np.random.default_rng(1)
    images = [make_noise_image(*rng.integers(1, 120, 2), seed=index) for index in range(40)]
    for resize, crop in (24, (17, 20)), ((19, 31), None), ((30, 22), (12, 21)):
        preprocessor = ImagePreprocessing(resize, crop, interpolation)
        pixels, errors = preprocess_images(preprocessor, [encode_image(image) for image in images])
        assert not errors
        np.testing.assert_array_equal(pixels, [resize_with_pillow(image, preprocessor) for image in images])


@pytest.mark.parametrize("size", [(1700, 1300), (900, 2500), (9000, 2), (3, 9000)])
def test_resize_in_strips_matches_pillow(size):
    image = make_noise_image(*size)
    np.testing.assert_array_equal(
        preprocess_images(PREPROCESSOR, [image])[0][0], resize_with_pillow(image, PREPROCESSOR)
    )


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("size", [(39, 80), (41, 47), (131, 85), (333, 170), (161, 1001)])
def test_reduce_jpeg_matches_pillow_draft(size, interpolation):
    file = encode_image(make_noise_image(*size), "JPEG")
    drafted = Image.open(io.BytesIO(file))
    _, box = drafted.draft(None, (20, 20))
    resized = [20 * side // min(size) for side in size]
    uncropped = np.asarray(drafted.resize(resized, Image.Resampling[interpolation.upper()], box))
    left, top = (round((side - 16) / 2) for side in resized)
    pixels, _ = preprocess_images(ImagePreprocessing(20, 16, interpolation, reduce_jpeg=True), [file])
    np.testing.assert_array_equal(pixels[0], uncropped[top : top + 16, left : left + 16])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_reduce_jpeg_aligns_with_full_decoding_in_every_orientation(orientation, mode):
    exif = Image.Exif()
    exif[0x0112] = orientation
    smooth = make_noise_image(6, 4).resize((401, 169), Image.Resampling.BICUBIC).convert(mode)
    file = encode_image(smooth, "JPEG", exif=exif, quality=98, subsampling=0)
    full = ImagePreprocessing((40, 20), (34, 16))
    reduced = dataclasses.replace(full, reduce_jpeg=True)
    assert (
        0
        < compute_max_difference(preprocess_images(reduced, [file])[0], preprocess_images(full, [file])[0])
        <= 5
    )


def test_reduce_jpeg_ignores_other_sources_and_reports_truncated_files():
    file = encode_image(make_noise_image(200, 300), "JPEG")
    rows = [encode_image(make_noise_image(200, 300)), Image.open(io.BytesIO(file)), file[: len(file) // 2]]
    pixels, errors = preprocess_images(dataclasses.replace(PREPROCESSOR, reduce_jpeg=True), rows)
    np.testing.assert_array_equal(pixels, preprocess_images(PREPROCESSOR, [rows[0], file])[0])
    assert {row: parse_cause(error) for row, error in errors.items()} == {2: "undecodable image"}


@pytest.mark.parametrize(("option", "value"), [("alignment", 64), ("block_size", 4096)])
def test_decoding_is_independent_of_pillow_memory_layout(option, value):
    image = make_noise_image(101, 67)
    original_value = getattr(Image.core, f"get_{option}")()
    file = encode_image(image)
    expected = resize_with_pillow(image, PREPROCESSOR)
    set_option = getattr(Image.core, f"set_{option}")
    set_option(value)
    try:
        np.testing.assert_array_equal(preprocess_images(PREPROCESSOR, [file])[0][0], expected)
    finally:
        set_option(original_value)


def test_floor_crop_rounding_matches_transformers():
    transforms = pytest.importorskip("transformers.image_transforms")
    preprocessor = ImagePreprocessing(19, (16, 16), "bicubic", crop_rounding="floor")
    image = make_noise_image(57, 38)
    size = transforms.get_resize_output_image_size(np.asarray(image), 19, default_to_square=False)
    resized = transforms.resize(np.asarray(image), size, Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(
        preprocess_images(preprocessor, [image])[0][0], transforms.center_crop(resized, (16, 16))
    )


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_applies_every_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode_image(make_noise_image(151, 60), format, exif=exif)
    transposed = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert transposed.size == ((60, 151) if orientation >= 5 else (151, 60))
    np.testing.assert_array_equal(
        preprocess_images(PREPROCESSOR, [file])[0][0], resize_with_pillow(transposed, PREPROCESSOR)
    )


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_intact_jpeg_gives_the_pixels_of_pillow_without_its_decoder(mode, options, monkeypatch):
    sizes = (1, 1), (3, 2), (17, 33), (64, 48)
    files = [encode_image(make_noise_image(*size).convert(mode), "JPEG", **options) for size in sizes]
    expected = [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
    monkeypatch.delattr(Image.core, "jpeg_decoder")
    for file, pixels in zip(files, expected, strict=True):
        np.testing.assert_array_equal(ImagePreprocessing(pixels.shape[:2]).decode_image(file), pixels)


def test_corrupt_jpeg_gives_the_pixels_or_the_error_of_pillow(rng):
    file = np.frombuffer(encode_image(make_noise_image(24, 24), "JPEG"), np.uint8)
    corrupt = np.tile(file, (300, 1))
    corrupt[np.arange(300), rng.integers(0, len(file), 300)] = rng.integers(0, 256, 300)
    files = [row.tobytes() for row in corrupt] + [file[:-count].tobytes() for count in (1, 2, 3, 50)]
    expected = {}
    for row, content in enumerate(files):
        with contextlib.suppress(OSError):
            expected[row] = resize_with_pillow(Image.open(io.BytesIO(content)), PREPROCESSOR)
    pixels, errors = preprocess_images(PREPROCESSOR, files)
    assert set(errors) == set(range(len(files))) - set(expected) != set()
    np.testing.assert_array_equal(pixels, list(expected.values()))


def test_decoding_ignores_disabled_or_corrupt_exif():
    exif = Image.Exif()
    image = make_noise_image(40, 30)
    exif[0x0112] = 6
    as_stored = ImagePreprocessing(20, (16, 16), "bicubic", exif_upright=False)
    np.testing.assert_array_equal(
        preprocess_images(as_stored, [encode_image(image, exif=exif)])[0][0],
        resize_with_pillow(image, PREPROCESSOR),
    )
    corrupt = encode_image(image, exif=b"Exif\0\0not a directory")
    np.testing.assert_array_equal(
        preprocess_images(PREPROCESSOR, [corrupt])[0][0], resize_with_pillow(image, PREPROCESSOR)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr"])
def test_decoding_converts_every_mode_to_rgb(mode):
    image = make_noise_image(33, 47, 4).convert(mode)
    np.testing.assert_array_equal(
        preprocess_images(PREPROCESSOR, [image])[0][0], resize_with_pillow(image, PREPROCESSOR)
    )


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_decoding_scales_16_bit_gray(format):
    gray = make_noise_image(33, 47, 1)
    gray_16_bit = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    np.testing.assert_array_equal(
        preprocess_images(PREPROCESSOR, [encode_image(gray_16_bit, format)])[0][0],
        resize_with_pillow(gray, PREPROCESSOR),
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_decoding_matches_pillow_on_unusual_real_images(test_data, interpolation):
    preprocessor = ImagePreprocessing(256, (224, 224), interpolation)
    paths = [path for path in sorted((test_data / "odd-images").iterdir()) if path.suffix != ".csv"]
    pixels, errors = preprocess_images(preprocessor, [path.read_bytes() for path in paths], threads=2)
    assert not errors
    for path, actual in zip(paths, pixels, strict=True):
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        image.info.pop("transparency", None)
        if image.mode.startswith("I;16"):
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        assert compute_max_difference(actual, resize_with_pillow(image, preprocessor)) == 0, path.name


def make_png_with_size(width, height):
    file = bytearray(encode_image(make_noise_image(4, 4)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("data_type", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_decoding_reports_invalid_files_per_row(data_type, threads):
    jpeg = encode_image(make_noise_image(64, 64), "JPEG")
    rows = [
        (None, "null input"),
        (jpeg, None),
        (b"", "undecodable image"),
        (b"<html>Not found</html>", "undecodable image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "undecodable image"),
        (jpeg[: len(jpeg) // 2], "undecodable image"),
        (encode_image(make_noise_image(64, 64))[:3000], "undecodable image"),
        (encode_image(make_noise_image(8, 8, 1).convert("F"), "TIFF"), "undecodable image"),
        (make_png_with_size(12_000, 12_000), "image too large"),
        (make_png_with_size(60_000, 60_000), "image too large"),
        (make_png_with_size(1, 70_000), "image too large"),
        (jpeg, None),
    ]
    pixels, errors = preprocess_images(PREPROCESSOR, pa.array([file for file, _ in rows], data_type), threads)
    assert [errors.get(index) and parse_cause(errors[index]) for index in range(len(rows))] == [
        cause for _, cause in rows
    ]
    np.testing.assert_array_equal(
        pixels, [resize_with_pillow(Image.open(io.BytesIO(jpeg)), PREPROCESSOR)] * 2
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"])
def test_decoding_never_raises_for_corrupt_files(format):
    rng = np.random.default_rng(2)
    file = np.frombuffer(encode_image(make_noise_image(12, 9), format), np.uint8)
    corrupt = np.tile(file, (100, 1))
    corrupt[np.arange(100), rng.integers(0, min(len(file), 160), 100)] = rng.integers(0, 256, 100)
    pixels, errors = preprocess_images(PREPROCESSOR, [row.tobytes() for row in corrupt])
    assert errors
    assert len(pixels) + len(errors) == 100


def test_decoding_reads_bgr_bgra_and_gray_spark_structs():
    images = [make_noise_image(30, 21, channels) for channels in (3, 4, 1)]
    orders = [np.s_[..., ::-1], np.s_[..., [2, 1, 0, 3]], np.s_[...]]
    rows = [
        {"height": 21, "width": 30, "nChannels": len(image.mode), "data": np.asarray(image)[order].tobytes()}
        for image, order in zip(images, orders, strict=True)
    ]
    unreadable = {"height": -1, "width": -1, "nChannels": -1, "data": b""}
    column = pa.array([*rows, unreadable, rows[0] | {"height": 22}, None])
    PREPROCESSOR.check_columns(build_graph(PREPROCESSOR), [pa.field("image", column.type)])
    pixels, errors = preprocess_images(PREPROCESSOR, column)
    np.testing.assert_array_equal(pixels, [resize_with_pillow(image, PREPROCESSOR) for image in images])
    assert [parse_cause(errors[row]) for row in (3, 4, 5)] == ["undecodable image"] * 2 + ["null input"]


def test_check_columns_rejects_paths_with_a_hint():
    with pytest.raises(InputError, match=r"'path' \(string\).*'content'"):
        PREPROCESSOR.check_columns(build_graph(PREPROCESSOR), [pa.field("path", pa.string())])


@pytest.mark.parametrize(
    "arguments", [(20,), (20, (21, 4)), (0, (1, 1)), ((4, 4, 4),), (2.5, (1, 1)), ((4, 4), None, "cubic")]
)
def test_constructor_rejects_invalid_settings(arguments):
    with pytest.raises(ModelError):
        ImagePreprocessing(*arguments)


def test_check_graph_rejects_another_input_size():
    with pytest.raises(
        ModelError, match=r"produces uint8\[8, 8, 3\], but the model takes uint8\[16, 16, 3\]"
    ):
        ImagePreprocessing((8, 8)).check_graph(build_graph(PREPROCESSOR))


def test_predict_on_a_list_of_images_does_not_import_pyarrow():
    script = """
import sys
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing
from bigquant_spark.graph import Graph, TensorType
from bigquant_spark.model import FloatModel
graph = Graph({"image": TensorType("uint8", (4, 4, 3))}, [], {"image": "image"})
pixels = FloatModel(graph, ImagePreprocessing((4, 4))).predict([sys.stdin.buffer.read()])
print(pixels[0, 3, 3], "pyarrow.lib" in sys.modules)
"""
    file = encode_image(Image.new("RGB", (9, 7), (1, 2, 3)))
    assert subprocess.check_output([sys.executable, "-c", script], input=file) == b"[1 2 3] False\n"


def test_composite_alpha_blends_spark_structs_and_16_bit_images_over_white():
    preprocessor = ImagePreprocessing((1, 2), interpolation="nearest", composite_alpha=True)
    struct_row = {"height": 1, "width": 2, "nChannels": 4, "data": bytes([10, 20, 30, 255, 0, 0, 0, 51])}
    assert preprocessor.decode_image(struct_row).tolist() == [[[30, 20, 10], [204, 204, 204]]]
    Image.fromarray(np.array([[257, 514]], np.uint16)).save(file := io.BytesIO(), "PNG", transparency=514)
    assert preprocessor.decode_image(file.getvalue()).tolist() == [[[1, 1, 1], [255, 255, 255]]]


def test_view_pixels_gives_the_pixels_of_an_rgb_image():
    image = Image.open(io.BytesIO(encode_image(make_noise_image(7, 5))))
    image.load()
    expected = np.asarray(image)
    view = view_pixels(image)
    del image
    np.testing.assert_array_equal(view[..., None].view(np.uint8)[..., :3], expected)
