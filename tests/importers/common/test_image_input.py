import io

import numpy as np
import pytest
from PIL import Image
from support.onnx_oracle import assert_close, list_ops, write_onnx_model, write_onnx_nodes

import bigquant_spark as bq

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def write_identity_model(directory, tensor_type):
    return write_onnx_model(directory, f"g ({tensor_type} x) => ({tensor_type} y) {{ y = Identity(x) }}")


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "png")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("tensor_type", "options", "compute_expected"),
    [
        (
            "float[N, 3, 4, 6]",
            {"mean": MEAN, "std": STD},
            lambda x: ((x / 255 - MEAN) / STD).transpose(2, 0, 1),
        ),
        (
            "float[1, 4, 6, 3]",
            {"rescale": 1, "mean": (9, 8, 7), "channels": "BGR"},
            lambda x: x[..., ::-1] - (9, 8, 7),
        ),
        ("float[N, 1, 4, 6]", {"rescale": 1 / 255}, lambda x: (x @ (0.299, 0.587, 0.114))[None] / 255),
        ("uint8[N, H, W, 3]", {"resize": 4, "crop": 4}, lambda x: x[:, 1:5]),
    ],
)
def test_image_input_applies_the_options(tensor_type, options, compute_expected, tmp_path, rng):
    pixels = rng.integers(256, size=(4, 6, 3), dtype=np.uint8)
    model = bq.import_model(write_identity_model(tmp_path, tensor_type), **options)
    assert_close(model.predict([encode_png(pixels)])[0], compute_expected(pixels))


def test_image_classifier_stays_channels_last_and_reads_a_label_file(tmp_path, rng):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    weight = rng.normal(size=(2, 3, 4, 4))
    path = write_onnx_nodes(tmp_path, "float[N, 3, 4, 4] x", "a = Conv(x, w); y = Flatten(a)", w=weight)
    model = bq.import_model(path, resize=5, mean=MEAN, std=STD, labels=tmp_path / "labels.txt")
    assert list_ops(model) == ["cast", "affine", "conv"]
    assert (model.labels, model.scores, model.frontend.crop) == (("cat", "dog"), "logits", (4, 4))


@pytest.mark.parametrize(
    ("tensor_type", "options", "message"),
    [
        ("float[N, 3, 4, 4]", {"resize": 4}, "Pass rescale, mean or std"),
        ("float[N, 3, 4, 4]", {"mean": 127.5, "std": 127.5}, "mean=127.5 .* add rescale=1"),
        ("float[N, 3, 4, 4]", {"rescale": 1, "crop": 3}, r"images of size \[4, 4\], .* crop=3"),
        ("float[N, 3, 4, 4]", {"mean": (0.5, 0.5)}, r"mean must be .* 3 of them, not \(0.5, 0.5\)"),
        ("float[N, 3, 4, 4]", {"std": 0}, "must not be zero"),
        ("uint8[N, 3, 4, 4]", {"rescale": 1}, "has dtype uint8"),
        ("float[N, 3, H, W]", {"rescale": 1}, "Pass resize="),
        ("float[N, 8]", {"rescale": 1}, "not an image"),
    ],
)
def test_image_input_rejects_options_that_do_not_match(tensor_type, options, message, tmp_path):
    with pytest.raises(bq.InputError, match=message):
        bq.import_model(write_identity_model(tmp_path, tensor_type), **options)
