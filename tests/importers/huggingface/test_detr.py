import io

import numpy as np
import pytest
from PIL import Image
from support import huggingface_oracles as oracle
from support.checkpoints import update_json
from support.detectors import convert_to_table, encode_image
from support.huggingface_oracles import torch, transformers

import bigquant_spark as bq
from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.preprocessing.image.geometry import fit_side_limits

IMAGES = oracle.create_noise_images((50, 71), (83, 40), (45, 45), (9, 200), (96, 120))


def save_detr(directory, backbone, size=None):
    if backbone == "timm":
        backbone_config = transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[1, 2, 3, 4])
    else:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}
        backbone_config = transformers.ResNetConfig(**sizes, out_features=["stage4"])
    config = transformers.DetrConfig(
        backbone_config=backbone_config,
        d_model=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=2,
        encoder_ffn_dim=48,
        decoder_ffn_dim=40,
        num_queries=10,
        id2label=dict(enumerate(["ant", "bee", "crane"])),
    )
    oracle.randomize_weights(transformers.DetrForObjectDetection(config)).save_pretrained(directory)
    size = size or {"shortest_edge": 96, "longest_edge": 160}
    transformers.DetrImageProcessorPil(size=size).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_detr(tmp_path_factory.mktemp("detr"), "transformers")


@torch.no_grad()
def assert_matches_transformers(source, images, threshold):
    """The steps of transformers' pipeline, which also truncates the coordinates to integers."""
    processor = transformers.DetrImageProcessorPil.from_pretrained(source)
    network = transformers.AutoModelForObjectDetection.from_pretrained(source)
    model = bq.import_model(source, postprocessor=bq.Detections(score_threshold=threshold))
    for file, actual in zip(images, model.predict(images), strict=True):
        image = transformers.image_utils.load_image(Image.open(io.BytesIO(file)))
        outputs = network(**processor([image], return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
        expected = np.column_stack([result["labels"], result["scores"], result["boxes"]])
        expected = expected[np.argsort(-expected[:, 1])]
        assert len(expected) > 3
        np.testing.assert_allclose(convert_to_table(actual)[:, :2], expected[:, :2], atol=1e-4)
        np.testing.assert_allclose(convert_to_table(actual)[:, 2:], expected[:, 2:], atol=0.02)
        assert [box["label"] for box in actual] == [network.config.id2label[box["index"]] for box in actual]


def rotate_with_exif(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(Image.open(io.BytesIO(file)).convert("RGB")), "JPEG", exif=exif)


def test_each_image_size_matches_transformers(directory):
    assert_matches_transformers(directory, [*IMAGES, rotate_with_exif(IMAGES[0])], 0)


def test_timm_backbone_with_fixed_size_matches_transformers(tmp_path):
    assert_matches_transformers(save_detr(tmp_path, "timm", {"height": 64, "width": 96}), IMAGES[:2], 0)


@pytest.mark.hub
def test_detr_resnet_50_matches_transformers(test_data):
    file = (test_data / "imagenet/n03769881_minibus.JPEG").read_bytes()
    assert_matches_transformers("facebook/detr-resnet-50", [rotate_with_exif(file)], 0.5)


def test_resized_size_matches_transformers(rng):
    for height, width in [(800, 1333), (800, 1334), (600, 1334), *rng.integers(9, 3000, (2000, 2)).tolist()]:
        expected = transformers.image_transforms.get_size_with_aspect_ratio((height, width), 800, 1333)
        assert fit_side_limits(height, width, 800, 1333)[2:4] == expected


@pytest.mark.parametrize("calibration", [None, pytest.param(IMAGES, marks=pytest.mark.slow)])
def test_quantized_rows_do_not_depend_on_their_batch(directory, tmp_path, calibration):
    with bq.quantize(
        directory, calibration=calibration, postprocessor=bq.Detections(score_threshold=0)
    ) as model:
        model.save(tmp_path / "model.bq")
        expected = model.predict(IMAGES, threads=2)
    for image, detections in zip(IMAGES, expected, strict=True):
        with bq.load(tmp_path / "model.bq") as loaded:
            assert loaded.predict([image], threads=1) == [detections]


def test_unsupported_settings_are_rejected(directory, tmp_path):
    with pytest.raises(InputError, match="letterbox"):
        bq.import_model(directory, letterbox=True)
    update_json(directory.copy(tmp_path / "copy") / "config.json", position_embedding_type="learned")
    with pytest.raises(ModelError, match="position_embedding_type"):
        bq.import_model(tmp_path / "copy")
