"""CLIP and SigLIP, on small random checkpoints."""

import json

import numpy as np
import pytest
from support import family_checkpoints as checkpoints
from support import huggingface_oracles as oracle
from support.checkpoints import update_json, write_bert, write_json
from support.family_checkpoints import describe_native_plan, edit_config
from support.huggingface_oracles import assert_matches, transformers
from support.tiny_tokenizers import TEXTS

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.errors import InputError, ModelError

IMAGES = oracle.create_noise_images((50, 71), (83, 40), (20, 20))
PLAIN_TEXTS = [text for text in TEXTS if "</s>" not in text]
LABELS = ["the cat", "a mat", "Café 中文"]
FAMILIES = ["CLIP", "Siglip"]


def write_two_towers(directory, family, head="Model", **config_changes):
    text_config = checkpoints.LAYER_SIZES | {"vocab_size": checkpoints.VOCABULARY_SIZE}
    if family == "CLIP":
        text_config["eos_token_id"] = checkpoints.write_clip_tokenizer(directory)
        processor = {"size": 36, "crop_size": 32, "feature_extractor_type": "CLIPFeatureExtractor"}
    else:
        checkpoints.write_siglip_tokenizer(directory)
        processor = {"size": {"height": 32, "width": 32}, "image_processor_type": "SiglipImageProcessor"}
    vision_config = checkpoints.LAYER_SIZES | {"image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config, vision_config=vision_config, **config_changes
    )
    write_json(directory / "preprocessor_config.json", processor)
    return checkpoints.save_random_model(directory, family + head, config)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_towers_match_transformers(tmp_path, family):
    expected = oracle.compute_tower_outputs(write_two_towers(tmp_path, family), family, IMAGES, PLAIN_TEXTS)
    assert_matches(bq.import_model(tmp_path).predict(IMAGES), expected.image_embeds.numpy())
    assert_matches(bq.import_model(tmp_path, tower="text").predict(PLAIN_TEXTS), expected.text_embeds.numpy())


@pytest.mark.parametrize("family", FAMILIES)
def test_prefix_and_max_length_apply_to_text_tower(tmp_path, family):
    model = bq.import_model(write_two_towers(tmp_path, family), tower="text", prefix="the ", max_length=3)
    expected = oracle.compute_tower_outputs(tmp_path, family, IMAGES[:1], ["the cat"]).text_embeds
    assert model.preprocessor.max_length == 3
    token_count = len(transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the cat"))
    assert_matches(model.with_options(max_length=token_count).predict(["cat sat on"]), expected.numpy())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"hypothesis_template": "hello {} world"}])
def test_candidate_labels_match_zero_shot_pipeline(tmp_path, family, options):
    bq.import_model(write_two_towers(tmp_path, family), candidate_labels=LABELS, **options).save(
        tmp_path / "a.bq"
    )
    expected = oracle.classify_images(tmp_path, family, IMAGES, LABELS, **options)
    oracle.assert_same_ranking(bq.load(tmp_path / "a.bq"), IMAGES, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_image_classifier_matches_transformers(tmp_path, family):
    model = bq.import_model(write_two_towers(tmp_path, family, "ForImageClassification", num_labels=5))
    assert_matches(
        model.predict(IMAGES), oracle.compute_image_outputs(tmp_path, IMAGES, family).logits.numpy()
    )
    with pytest.raises(InputError, match="no text tower"):
        bq.import_model(tmp_path, tower="text")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tower", "rows"), [("image", IMAGES), ("text", TEXTS)], ids=["image", "text"])
def test_quantized_tower_is_native(tmp_path, family, tower, rows):
    float_model = bq.import_model(write_two_towers(tmp_path, family), tower=tower)
    model = bq.quantize(float_model)
    describe_native_plan(model)
    assert not {"activation", "binary"} & {node.op for node in model.graph.nodes}
    assert np.vecdot(model.predict(rows), float_model.predict(rows)).min() > 0.995


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_shot_classifier_has_precisions_of_image_tower(tmp_path, family):
    tower = bq.quantize(write_two_towers(tmp_path, family))
    classifier = bq.quantize(tmp_path, candidate_labels=LABELS)
    expected = [node.precision for node in tower.graph.nodes]
    assert [node.precision for node in classifier.graph.nodes[: len(expected)]] == expected
    assert classifier.predict(IMAGES).shape == (len(IMAGES), len(LABELS))


def test_siglip_2_text_tower_matches_transformers(tmp_path):
    write_two_towers(tmp_path, "Siglip")
    checkpoints.write_gemma_tokenizer(tmp_path, model_input_names=["input_ids"], padding_side="right")
    expected = oracle.compute_tower_outputs(tmp_path, "Siglip", IMAGES[:1], TEXTS).text_embeds
    assert_matches(bq.import_model(tmp_path, tower="text").predict(TEXTS), expected.numpy())


def test_legacy_clip_config_matches_transformers(tmp_path):
    config = json.loads((write_two_towers(tmp_path, "CLIP") / "config.json").read_text())
    text_config = config["text_config"] | {"eos_token_id": 2, "hidden_act": "gelu"}
    edit_config(tmp_path, text_config_dict=text_config, vision_config_dict=None)
    expected = oracle.compute_tower_outputs(tmp_path, "CLIP", IMAGES[:1], TEXTS).text_embeds
    assert_matches(bq.import_model(tmp_path, tower="text").predict(TEXTS), expected.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "a "}, 'pass tower="text"'),
        ({"tower": "text", "candidate_labels": LABELS}, "candidate_labels does not apply to the text tower"),
        ({"tower": "text", "max_length": 78}, "has 77 positions"),
        ({"candidate_labels": LABELS, "multi_label": True}, "multi_label=True does not apply"),
        ({"candidate_labels": LABELS, "hypothesis_template": "a photo"}, "hypothesis_template"),
        ({"candidate_labels": "cat"}, "candidate_labels"),
        ({"candidate_labels": []}, "candidate_labels"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        bq.import_model(write_two_towers(tmp_path, "CLIP"), **options)


@pytest.mark.parametrize(
    ("flags", "options", "rows"),
    [
        (["--tower", "text"], {"tower": "text"}, TEXTS),
        (["--candidate-labels", *LABELS], {"candidate_labels": LABELS}, IMAGES),
    ],
    ids=["text", "zero-shot"],
)
def test_command_line_gives_same_model(tmp_path, flags, options, rows):
    write_two_towers(tmp_path, "CLIP")
    assert main(["quantize", str(tmp_path), "-o", str(tmp_path / "model.bq"), *flags]) == 0
    expected = bq.quantize(tmp_path, **options).predict(rows)
    np.testing.assert_array_equal(bq.load(tmp_path / "model.bq").predict(rows), expected)


def test_tower_is_rejected_for_model_with_one_encoder(tmp_path):
    with pytest.raises(InputError, match="only one encoder"):
        bq.import_model(write_bert(tmp_path), tower="text")


@pytest.mark.parametrize(("key", "value"), [("eos_token_id", 7), ("is_causal", False), ("rope_theta", 100)])
def test_unimplemented_tower_setting_is_rejected(tmp_path, key, value):
    config = json.loads((write_two_towers(tmp_path, "CLIP") / "config.json").read_text())
    edit_config(tmp_path, text_config=config["text_config"] | {key: value})
    with pytest.raises(ModelError, match=f"text_config: {key} = {value}"):
        bq.import_model(tmp_path, tower="text")


@pytest.mark.parametrize(
    ("key", "value"), [("model_input_names", ["input_ids", "attention_mask"]), ("padding_side", "left")]
)
def test_siglip_padding_that_differs_from_training_is_rejected(tmp_path, key, value):
    update_json(write_two_towers(tmp_path, "Siglip") / "tokenizer_config.json", **{key: value})
    with pytest.raises(ModelError, match=key):
        bq.import_model(tmp_path, tower="text")
