"""Reference outputs from transformers and sentence-transformers. Importing this skips a test without them."""

import io
import re

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
sentence_transformers = pytest.importorskip("sentence_transformers")


def assert_matches(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def compute_embeddings(source, texts, max_length=None, **options):
    model = sentence_transformers.SentenceTransformer(str(source), device="cpu")
    model.max_seq_length = max_length or model.max_seq_length
    return model.encode(texts, batch_size=1, **options)


def compute_pair_scores(source, pairs):
    model = sentence_transformers.CrossEncoder(str(source), device="cpu")
    return model.predict(pairs, batch_size=1).reshape(len(pairs), -1)


@torch.no_grad()
def compute_text_logits(source, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    return torch.cat(
        [model(**tokenizer(text, truncation=True, return_tensors="pt")).logits for text in texts]
    ).numpy()


def decode_images(images):
    return [Image.open(io.BytesIO(image)).convert("RGB") for image in images]


@torch.no_grad()
def compute_image_outputs(source, images, processor, class_name="AutoModelForImageClassification"):
    image_processor = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(source)
    return getattr(transformers, class_name).from_pretrained(source)(
        **image_processor(decode_images(images), return_tensors="pt")
    )


@torch.no_grad()
def compute_tower_outputs(source, family, images, texts):
    """The output of a CLIP or SigLIP model, with each text padded to the model's positions."""
    model = transformers.AutoModel.from_pretrained(source)
    max_length = model.config.text_config.max_position_embeddings
    tokens = transformers.AutoTokenizer.from_pretrained(source)(
        texts, padding="max_length", truncation=True, max_length=max_length, return_tensors="pt"
    )
    image_processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(source)
    return model(**tokens, **image_processor(decode_images(images), return_tensors="pt"))


def classify_images(source, family, images, labels, **options):
    image_processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(source)
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", str(source), image_processor=image_processor, device="cpu"
    )
    return pipeline(decode_images(images), candidate_labels=labels, **options)


def assert_same_ranking(model, rows, expected):
    """`expected` has each row's labels and scores, best first, as a transformers pipeline returns them."""
    result, _ = model.score_arrow([pa.array(rows)], top_k=len(expected[0]))
    for actual_row, expected_row in zip(result.field("prediction").to_pylist(), expected, strict=True):
        assert [entry["label"] for entry in actual_row] == [entry["label"] for entry in expected_row]
        assert [entry["probability"] for entry in actual_row] == pytest.approx(
            [entry["score"] for entry in expected_row], rel=1e-3
        )


@torch.no_grad()
def randomize_weights(model):
    """New models have zero biases and unit norm weights, which would mask a misplaced parameter."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            if tensor.ndim > 1:
                tensor.normal_(0, 1 if "relative" in name else tensor[0].numel() ** -0.5)
            elif name.endswith(("weight", "running_var")):
                tensor.uniform_(0.7, 1.3)
            else:
                tensor.normal_(0, 0.1)
    return model.eval()


def convert_to_timm_name(name):
    """timm's name for a weight of a transformers ResNet, which is the same network."""
    name = name.removeprefix("resnet.").replace("classifier.1", "fc")
    name = name.replace("embedder.embedder", "layer.0")
    name = name.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", name)
    timm_prefixes = {"convolution": "conv", "normalization": "bn"}
    return re.sub(r"layer\.(\d)\.(\w+)", lambda match: f"{timm_prefixes[match[2]]}{int(match[1]) + 1}", name)


def compute_timm_pixels(images, config):
    """torchvision's Resize, CenterCrop and Normalize, as timm sets them up."""
    crop_size = config["input_size"][1]
    shortest_edge = int(crop_size / config["crop_pct"])
    rows = []
    for image in decode_images(images):
        width, height = (int(shortest_edge * size / min(image.size)) for size in image.size)
        left, top = round((width - crop_size) / 2), round((height - crop_size) / 2)
        image = image.resize((width, height), Image.Resampling[config["interpolation"].upper()])
        pixels = np.asarray(image)[top : top + crop_size, left : left + crop_size]
        rows.append((pixels / 255 - config["mean"]) / config["std"])
    return torch.tensor(np.stack(rows).transpose(0, 3, 1, 2), dtype=torch.float32)


def create_noise_images(*sizes):
    rng = np.random.default_rng(0)
    images = []
    for size in sizes:
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(file, "PNG")
        images.append(file.getvalue())
    return images
