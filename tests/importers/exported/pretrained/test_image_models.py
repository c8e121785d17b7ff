"""Image architectures that are not native, against timm and transformers."""

import numpy as np
import pytest
from support.checkpoints import update_json
from support.huggingface_oracles import (
    assert_matches,
    compute_image_outputs,
    create_noise_images,
    decode_images,
    randomize_weights,
    torch,
    transformers,
)

import bigquant_spark as bq

pytestmark = pytest.mark.slow
timm = pytest.importorskip("timm")

IMAGES = create_noise_images((70, 90), (120, 64))
# Small variants: the arguments of each architecture.
TIMM_ARCHITECTURES = {
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)},
    "swin_tiny_patch4_window7_224": {
        "depths": (2, 1),
        "num_heads": (2, 2),
        "embed_dim": 16,
        "window_size": 4,
    },
    "vit_tiny_patch16_224": {"depth": 1, "embed_dim": 24},
    "regnety_002": {},
    "resnet10t": {},
    "test_efficientnet": {},
}


def create_timm_model(architecture, class_count, **arguments):
    overlay = {"input_size": (3, 64, 64)}
    model = timm.create_model(
        architecture, num_classes=class_count, pretrained_cfg_overlay=overlay, **arguments
    )
    return randomize_weights(model)


@torch.no_grad()
def compute_timm_outputs(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.eval()(torch.stack([transform(image) for image in decode_images(images)])).numpy()


@pytest.mark.parametrize("architecture", TIMM_ARCHITECTURES)
def test_timm_checkpoint_matches_timm(architecture, tmp_path):
    arguments = TIMM_ARCHITECTURES[architecture]
    source = create_timm_model(architecture, 5, **arguments)
    timm.models._hub.save_for_hf(source, tmp_path, model_args=arguments, safe_serialization=True)
    model = bq.import_model(tmp_path)
    assert_matches(model.predict(IMAGES), compute_timm_outputs(source, IMAGES))
    assert model.labels == tuple("01234")
    assert "onnx_fallback" not in {node.op for node in model.graph.nodes}


def test_timm_model_in_memory_keeps_its_preprocessing_and_replaced_layers():
    source = create_timm_model("test_efficientnet", 0).train()
    source.conv_stem = torch.nn.Sequential(source.conv_stem, torch.nn.Tanh())
    model = bq.import_model(source)
    assert source.training
    assert list(model.output_types) == ["embedding"]
    assert_matches(model.predict(IMAGES), compute_timm_outputs(source, IMAGES))


@pytest.mark.parametrize(
    "options", [{"prefix": "a"}, {"max_length": 8}, {"tower": "text"}, {"revision": "v2"}], ids=min
)
def test_timm_model_in_memory_rejects_options_that_do_not_apply(options):
    with pytest.raises(bq.InputError, match=min(options)):
        bq.import_model(create_timm_model("test_efficientnet", 0), **options)


@pytest.mark.parametrize(
    ("class_name", "processor", "settings"),
    [
        ("ConvNextForImageClassification", "ConvNext", {"depths": [1] * 4, "hidden_sizes": [8] * 4}),
        ("MobileNetV1Model", "MobileNetV1", {"depth_multiplier": 0.25}),
        ("MobileNetV2ForImageClassification", "MobileNetV2", {"depth_multiplier": 0.25}),
    ],
)
def test_transformers_checkpoint_matches_transformers(class_name, processor, settings, tmp_path):
    model_class = getattr(transformers, class_name)
    randomize_weights(model_class(model_class.config_class(**settings))).save_pretrained(tmp_path)
    sizes = {"size": {"shortest_edge": 64}} | ({} if processor == "ConvNext" else {"crop_size": 56})
    getattr(transformers, f"{processor}ImageProcessorPil")(**sizes).save_pretrained(tmp_path)
    outputs = compute_image_outputs(tmp_path, IMAGES, processor, class_name)
    expected = outputs.pooler_output if class_name.endswith("Model") else outputs.logits
    assert_matches(bq.import_model(tmp_path).predict(IMAGES), expected.numpy())


def test_options_and_heads_that_do_not_apply_are_rejected(tmp_path):
    update_json(tmp_path / "config.json", model_type="yolos", architectures=["YolosForObjectDetection"])
    update_json(tmp_path / "preprocessor_config.json")
    with pytest.raises(bq.ModelError, match="Export it to ONNX"):
        bq.import_model(tmp_path)
    with pytest.raises(bq.InputError, match="takes images, so prefix does not apply"):
        bq.import_model(tmp_path, prefix="query: ")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0"])
def test_timm_classifier_imports_by_id(name, test_data):
    model_id = f"timm/{name}.ra_in1k"
    images = [path.read_bytes() for path in sorted((test_data / "imagenet").glob("*.JPEG"))[:3]]
    model = bq.import_model(model_id)
    expected = compute_timm_outputs(timm.create_model(f"hf-hub:{model_id}", pretrained=True), images)
    np.testing.assert_allclose(model.predict(images), expected, atol=1e-3)
    assert model.labels[:2] == ("tench, Tinca tinca", "goldfish, Carassius auratus")
