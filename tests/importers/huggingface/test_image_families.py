import io
import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support import huggingface_oracles as oracle
from support.checkpoints import update_json, write_json
from support.huggingface_oracles import assert_matches, torch, transformers

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers import import_model

IMAGES = oracle.create_noise_images((50, 71), (83, 40), (45, 47), (20, 20))
NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
TIMM_PRETRAINED_CONFIG = {
    "input_size": [3, 32, 32],
    "interpolation": "bicubic",
    "crop_pct": 0.95,
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.25],
}


def create_resnet(class_name="ResNetForImageClassification", **config_changes):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [2, 1, 2, 1], "num_labels": 5}
    return oracle.randomize_weights(
        getattr(transformers, class_name)(transformers.ResNetConfig(**sizes | config_changes))
    )


def create_vit(class_name="ViTForImageClassification", **config_changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ViTConfig(**sizes | {"image_size": 32, "patch_size": 8} | config_changes)
    return oracle.randomize_weights(getattr(transformers, class_name)(config))


def save_checkpoint(directory, model, **processor):
    model.save_pretrained(directory)
    write_json(directory / "preprocessor_config.json", {"size": 32} | NORMALIZATION | processor)
    return directory


@pytest.mark.parametrize(
    "config_changes",
    [
        {},
        {"layer_type": "basic", "hidden_act": "silu"},
        {"downsample_in_first_stage": True, "downsample_in_bottleneck": True, "hidden_act": "gelu"},
    ],
)
def test_resnet_matches_transformers(tmp_path, config_changes):
    model = import_model(save_checkpoint(tmp_path, create_resnet(**config_changes), crop_pct=0.9))
    assert_matches(
        model.predict(IMAGES), oracle.compute_image_outputs(tmp_path, IMAGES, "ConvNext").logits.numpy()
    )
    assert model.labels == ("0", "1", "2", "3", "4")


def test_headless_resnet_outputs_pooled_features(tmp_path):
    save_checkpoint(tmp_path, create_resnet("ResNetModel"), size={"shortest_edge": 384})
    expected = oracle.compute_image_outputs(tmp_path, IMAGES[:1], "ConvNext", "AutoModel").pooler_output
    assert_matches(import_model(tmp_path).predict(IMAGES[:1]), expected.flatten(1).numpy())


def save_timm_checkpoint(directory, network, **config):
    tensors = {
        oracle.convert_to_timm_name(name): tensor.numpy() for name, tensor in network.state_dict().items()
    }
    save_file(tensors, directory / "model.safetensors")
    write_json(
        directory / "config.json",
        {"architecture": "resnet18", "pretrained_cfg": TIMM_PRETRAINED_CONFIG} | config,
    )
    return directory


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_timm_resnet_matches_transformers_resnet(tmp_path, layer_type):
    network = create_resnet(layer_type=layer_type)
    model = import_model(
        save_timm_checkpoint(tmp_path, network, label_names=list("abcde"), model_args={"drop_rate": 0.1})
    )
    with torch.no_grad():
        assert_matches(
            model.predict(IMAGES),
            network(oracle.compute_timm_pixels(IMAGES, TIMM_PRETRAINED_CONFIG)).logits.numpy(),
        )
    assert model.labels == tuple("abcde")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        # These are not native, so they go to timm, whose architecture has other layers than the test's weights.
        ({"architecture": "resnet50d"}, "timm cannot load"),
        ({"global_pool": "max"}, "timm cannot load"),
        ({"model_args": {"output_stride": 8}}, "timm cannot load"),
        ({"pretrained_cfg": TIMM_PRETRAINED_CONFIG | {"crop_mode": "border"}}, "crop_mode"),
        ({"pretrained_cfg": TIMM_PRETRAINED_CONFIG | {"label_offset": 1}}, "label_offset"),
        (
            {"pretrained_cfg": TIMM_PRETRAINED_CONFIG | {"hf_hub_filename": "ema.safetensors"}},
            "hf_hub_filename",
        ),
        ({"pretrained_cfg": TIMM_PRETRAINED_CONFIG | {"channel_order": "bgr"}}, "channel_order"),
        ({"do_pooling": False}, "do_pooling"),
        ({"act_layer": "silu"}, "act_layer"),
    ],
)
def test_unsupported_timm_config_is_rejected(tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        import_model(save_timm_checkpoint(tmp_path, create_resnet(), **config))


@pytest.mark.parametrize(
    ("config_changes", "processor"),
    [
        ({}, {}),
        ({"qkv_bias": False, "hidden_act": "gelu_new"}, {"do_normalize": False, "resample": 3}),
        ({"image_size": [32, 24], "patch_size": [8, 4]}, {"size": {"height": 32, "width": 24}}),
        ({}, {"size": 37, "do_center_crop": True, "crop_size": 32, "rescale_factor": 0.005}),
        ({}, {"size": 37, "default_to_square": False, "do_center_crop": True, "crop_size": 32}),
        ({}, {"size": {"shortest_edge": 36}, "do_center_crop": True, "crop_size": 32, "note": "tuned"}),
    ],
)
def test_vit_matches_transformers(tmp_path, config_changes, processor):
    save_checkpoint(
        tmp_path, create_vit(id2label={0: "cat", 1: "dog", 2: "eel"}, **config_changes), **processor
    )
    model = import_model(tmp_path)
    assert_matches(
        model.predict(IMAGES), oracle.compute_image_outputs(tmp_path, IMAGES, "ViT").logits.numpy()
    )
    assert model.labels == ("cat", "dog", "eel")


def test_headless_vit_outputs_class_token(tmp_path):
    expected = oracle.compute_image_outputs(
        save_checkpoint(tmp_path, create_vit("ViTModel")), IMAGES, "ViT", "AutoModel"
    )
    assert_matches(import_model(tmp_path).predict(IMAGES), expected.last_hidden_state[:, 0].numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
        ({"do_resize": False}, "do_resize"),
        ({"do_resize": None}, "do_resize"),
        ({"default_to_square": False}, "default_to_square"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"auto_map": {"AutoImageProcessor": "custom.Processor"}}, "auto_map"),
        ({"size": 40}, "image_size"),
    ],
)
def test_unsupported_processor_config_is_rejected(tmp_path, change, message):
    update_json(save_checkpoint(tmp_path, create_vit()) / "preprocessor_config.json", **change)
    with pytest.raises(ModelError, match=message):
        import_model(tmp_path)


@pytest.mark.parametrize("nests_image_processor", [True, False])
def test_processor_config_takes_precedence(tmp_path, nests_image_processor):
    save_checkpoint(tmp_path, create_vit())
    nested = {"image_processor": {"size": 32, "image_mean": [0.1, 0.2, 0.3], "resample": 0}}
    write_json(tmp_path / "processor_config.json", nested if nests_image_processor else {"note": "none"})
    expected = oracle.compute_image_outputs(tmp_path, IMAGES, "ViT").logits.numpy()
    model = import_model(tmp_path)
    assert_matches(model.predict(IMAGES), expected)
    assert model.frontend.interpolation == ("nearest" if nests_image_processor else "bilinear")


def test_do_convert_rgb_composites_transparent_images(tmp_path, rng):
    rgba = Image.fromarray(rng.integers(0, 2, (41, 50, 4), np.uint8) * 200)
    variants = [(rgba, {}), (rgba.convert("LA"), {}), (rgba.quantize(16), {}), (rgba.convert("RGB"), {})]
    variants += [(rgba.convert("RGB"), {"transparency": (0, 0, 0)}), (rgba.convert("L"), {"transparency": 0})]
    files = []
    for image, options in variants:
        file = io.BytesIO()
        image.save(file, "PNG", **options)
        files.append(file.getvalue())
    network = create_vit()
    save_checkpoint(tmp_path, network, do_convert_rgb=True)
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
    with torch.no_grad():
        pixels = processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
        assert_matches(import_model(tmp_path).predict(files), network(**pixels).logits.numpy())


def test_model_config_checks_apply_to_image_models(tmp_path):
    update_json(save_checkpoint(tmp_path, create_vit()) / "config.json", is_causal=True)
    with pytest.raises(ModelError, match="is_causal"):
        import_model(tmp_path)
    write_json(tmp_path / "adapter_config.json", {})
    with pytest.raises(ModelError, match="PEFT adapter"):
        import_model(tmp_path)


@pytest.mark.parametrize("class_count", [0, 3])
def test_resnet_saved_by_timm_matches_timm(tmp_path, class_count):
    timm = pytest.importorskip("timm")
    network = oracle.randomize_weights(timm.create_model("resnet18", num_classes=class_count))
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_bytes())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    with torch.no_grad():
        expected = network(transform(oracle.decode_images(IMAGES)[0])[None]).numpy()
    np.testing.assert_allclose(import_model(tmp_path).predict(IMAGES[:1]), expected, rtol=1e-4, atol=1e-4)


def test_timm_resnet_with_additional_layers_is_rejected(tmp_path):
    network = create_resnet()
    network.resnet.encoder.stages[0].layers[0].se = torch.nn.Linear(2, 2)
    with pytest.raises(ModelError, match=r"has the weight 'layer1\.0\.se\."):
        import_model(save_timm_checkpoint(tmp_path, network))


def test_text_options_are_rejected(tmp_path):
    with pytest.raises(InputError, match="takes images, so prefix"):
        import_model(save_checkpoint(tmp_path, create_vit()), prefix="query: ")
