import pytest
from support import huggingface_oracles as oracle
from support.checkpoints import write_json
from support.family_checkpoints import describe_native_plan, save_random_model
from support.huggingface_oracles import assert_matches, transformers

import bigquant_spark as bq

IMAGES = oracle.create_noise_images((50, 71), (83, 40), (20, 20))
FAMILIES = ["Dinov2", "Dinov2WithRegisters"]


def write_dinov2(directory, family, head, crop_size=(32, 32), **config_changes):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "patch_size": 8,
        "image_size": 32,
    }
    save_random_model(
        directory, family + head, getattr(transformers, f"{family}Config")(**sizes | config_changes)
    )
    processor = {
        "size": {"shortest_edge": 44},
        "crop_size": dict(zip(("height", "width"), crop_size, strict=True)),
    }
    write_json(
        directory / "preprocessor_config.json", processor | {"image_processor_type": "BitImageProcessor"}
    )
    return directory


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "changes",
    [
        {"use_swiglu_ffn": True, "qkv_bias": False},
        {"image_size": 88, "crop_size": (24, 42)},
        {"image_size": 24, "crop_size": (40, 32)},
    ],
    ids=["same grid", "smaller grid", "larger grid"],
)
def test_embedding_matches_transformers(tmp_path, family, changes):
    model = bq.import_model(write_dinov2(tmp_path, family, "Model", **changes))
    expected = oracle.compute_image_outputs(tmp_path, IMAGES, "Bit", "AutoModel").pooler_output
    assert_matches(model.predict(IMAGES), expected.numpy())


@pytest.mark.parametrize("family", FAMILIES)
def test_classifier_matches_transformers(tmp_path, family):
    model = bq.import_model(write_dinov2(tmp_path, family, "ForImageClassification", num_labels=5))
    assert_matches(
        model.predict(IMAGES), oracle.compute_image_outputs(tmp_path, IMAGES, "Bit").logits.numpy()
    )


def test_layer_scales_and_residuals_are_fused(tmp_path):
    model = bq.quantize(write_dinov2(tmp_path, "Dinov2WithRegisters", "Model"))
    describe_native_plan(model)
    layer_operators = {node.op for node in model.graph.nodes if node.name.startswith("encoder.layer.0.")}
    assert layer_operators == {
        "layer_norm",
        "linear",
        "attention",
        "global_pool",
    }  # the last layer reads one token
