"""Published models, from the encoded image or the text to the output."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from support import huggingface_oracles as oracle
from support.huggingface_oracles import assert_matches, torch, transformers
from support.tiny_tokenizers import TEXTS, make_long_texts

from bigquant_spark.errors import ModelError
from bigquant_spark.importers import import_model

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@pytest.fixture(scope="module")
def images():
    directory = Path(pytest.importorskip("skimage.data").data_dir)
    return [(directory / name).read_bytes() for name in ("chelsea.png", "coffee.png", "rocket.jpg")]


@pytest.mark.parametrize(
    ("name", "processor"), [("microsoft/resnet-50", "ConvNext"), ("google/vit-base-patch16-224", "ViT")]
)
def test_image_classifier_matches_transformers(images, name, processor):
    model = import_model(name)
    logits = model.predict(images)
    assert_matches(logits, oracle.compute_image_outputs(name, images, processor).logits.numpy())
    assert "cat" in model.labels[logits[0].argmax()]


@pytest.mark.parametrize(
    ("name", "config_changes"),
    [
        (
            "timm/resnet18.a1_in1k",
            {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        ),
        ("timm/resnet50.a1_in1k", {}),
    ],
)
def test_timm_resnet_matches_transformers_resnet(images, name, config_changes):
    network = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000, **config_changes)
    )
    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    network.load_state_dict(
        {key: torch.tensor(tensors[oracle.convert_to_timm_name(key)]) for key in network.state_dict()}
    )
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())["pretrained_cfg"]
    with torch.no_grad():
        expected = network.eval()(oracle.compute_timm_pixels(images, config)).logits.numpy()
    model = import_model(name)
    assert_matches(model.predict(images), expected)
    assert model.labels[281] == "tabby, tabby cat"


@pytest.mark.parametrize(
    ("name", "prefix", "max_length"),
    [
        (MINILM, None, 256),
        (MULTILINGUAL, None, 128),
        ("sentence-transformers/all-mpnet-base-v2", None, 384),
        ("intfloat/e5-small-v2", "query: ", 512),
        ("google-bert/bert-base-uncased", None, 512),
        ("distilbert/distilbert-base-uncased", None, 512),
        ("FacebookAI/roberta-base", None, 512),
        ("FacebookAI/xlm-roberta-base", None, 512),
    ],
)
def test_embeddings_match_sentence_transformers(name, prefix, max_length):
    with import_model(name, prefix=prefix) as model:
        assert model.frontend.max_length == max_length
        assert_matches(model.predict(TEXTS), oracle.compute_embeddings(name, TEXTS, prompt=prefix))


def test_modernbert_matches_sentence_transformers():
    name = "answerdotai/ModernBERT-base"
    with import_model(name, max_length=200) as model:  # longer than the sliding window
        assert_matches(model.predict(TEXTS), oracle.compute_embeddings(name, TEXTS, max_length=200))


def test_dinov2_matches_transformers(images):
    name = "facebook/dinov2-small"
    expected = oracle.compute_image_outputs(name, images, "Bit", "AutoModel").pooler_output
    assert_matches(import_model(name).predict(images), expected.numpy())


def test_siglip_matches_transformers(images):
    name = "google/siglip-base-patch16-224"
    texts = ["a cat", TEXTS[4], TEXTS[5]]
    expected = oracle.compute_tower_outputs(name, "Siglip", images[:1], texts)
    assert_matches(import_model(name).predict(images[:1]), expected.image_embeds.numpy())
    assert_matches(import_model(name, tower="text").predict(texts), expected.text_embeds.numpy())
    labels = ["a rocket", "a cat", "un café"]
    ranking = oracle.classify_images(name, "Siglip", images[:2], labels)
    oracle.assert_same_ranking(import_model(name, candidate_labels=labels), images[:2], ranking)


def test_text_classifier_matches_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = import_model(name)
    assert_matches(model.predict(TEXTS), oracle.compute_text_logits(name, TEXTS))
    assert model.labels == ("NEGATIVE", "POSITIVE")


def test_cross_encoder_matches_sentence_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [*(("where did the cat sit?", text) for text in TEXTS), (TEXTS[-1] + "more", TEXTS[-1])]
    assert_matches(import_model(name).predict(pairs), oracle.compute_pair_scores(name, pairs))


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL, "FacebookAI/roberta-base"])
def test_truncated_long_texts_match_transformers_tokens(name):
    model = import_model(name, max_length=64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    combining_marks = {"marks on a space": "\u200d\u05b0a \u200d\u05b0b"}
    for kind, text in (make_long_texts(100_000) | combining_marks).items():
        (batch,) = model.iterate_batches([text])
        assert batch.arrays["input_ids"].tolist() == tokenizer.encode(text, truncation=True, max_length=64), (
            kind
        )


def test_error_names_unknown_id():
    with pytest.raises(ModelError, match="microsoft/resnet-5o is not a directory, and the Hugging Face Hub"):
        import_model("microsoft/resnet-5o")
