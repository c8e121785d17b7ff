from pathlib import PurePath

import numpy as np
import pyarrow.parquet as pq
from support.checkpoints import write_json
from support.detectors import encode_image
from support.examples import run_example
from support.huggingface_oracles import randomize_weights, transformers


def write_classifier(directory):
    config = transformers.ViTConfig(
        hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    randomize_weights(transformers.ViTForImageClassification(config)).save_pretrained(directory)
    write_json(directory / "preprocessor_config.json", {"size": 32})
    return directory


def test_resized_copy_is_the_only_pair(spark, tmp_path, rng, capsys):
    directory = tmp_path / "images"
    directory.mkdir()
    images = rng.integers(0, 256, (4, 8, 8, 3), np.uint8).repeat(32, axis=1).repeat(32, axis=2)
    for index, pixels in enumerate(images):
        (directory / f"{index}.png").write_bytes(encode_image(pixels))
    (directory / "copy 100%.jpg").write_bytes(encode_image(images[2, ::2, ::2], "JPEG", subsampling=0))
    (directory / "corrupt.png").write_bytes(b"not an image")

    run_example("near_duplicate_images", write_classifier(tmp_path / "model"), directory, tmp_path / "pairs")

    (pair,) = pq.read_table(tmp_path / "pairs").to_pylist()
    assert (PurePath(pair["first"]).name, PurePath(pair["second"]).name) == ("2.png", "copy 100%.jpg")
    assert 0.95 < pair["cosine"] < 1
    assert "corrupt.png: undecodable image" in capsys.readouterr().out
