"""Tiny Hugging Face model directories with random weights, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from support.tiny_tokenizers import list_word_pieces

HIDDEN_SIZE = 32
INTERMEDIATE_SIZE = 48
POSITION_COUNT = 64
LAYER_COUNT = 2


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def update_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def rewrite_weights(directory, transform):
    """Replaces model.safetensors with `transform` of its tensors."""
    path = directory / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(transform(tensors), path)


def create_random_weights(shapes, seed=0):
    """Returns a weight and a bias for each module name. A shape with one axis is that of a norm."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.items():
        weight = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.weight"] = (weight if len(shape) > 1 else 1 + weight / 8).astype(np.float32)
        if not name.endswith("_embeddings"):
            tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    return tensors


def write_bert(directory, labels=None, **config_changes):
    """Writes a BERT whose only tokenizer file is vocab.txt. It has a classification head if it has `labels`."""
    vocabulary = list_word_pieces()
    shapes = {
        "embeddings.word_embeddings": (len(vocabulary), HIDDEN_SIZE),
        "embeddings.position_embeddings": (POSITION_COUNT, HIDDEN_SIZE),
        "embeddings.token_type_embeddings": (2, HIDDEN_SIZE),
        "embeddings.LayerNorm": (HIDDEN_SIZE,),
        "pooler.dense": (HIDDEN_SIZE, HIDDEN_SIZE),
    }
    layer_shapes = {
        "attention.self.query": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.self.key": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.self.value": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.output.dense": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.output.LayerNorm": (HIDDEN_SIZE,),
        "output.LayerNorm": (HIDDEN_SIZE,),
        "intermediate.dense": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "output.dense": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    }
    for index in range(LAYER_COUNT):
        shapes |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer_shapes.items()}
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if labels else "BertModel"],
        "vocab_size": len(vocabulary),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": INTERMEDIATE_SIZE,
        "max_position_embeddings": POSITION_COUNT,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 4,
    }
    if labels:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes["classifier"] = (len(labels), HIDDEN_SIZE)
        config["id2label"] = dict(enumerate(labels))
    write_json(directory / "config.json", config | config_changes)
    save_file(create_random_weights(shapes), directory / "model.safetensors", {"format": "pt"})
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    return directory


def write_modules(directory, *modules):
    """Makes `directory` a sentence-transformers model. Each module is a class name and a config."""
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (class_name, config) in enumerate(modules, 1):
        path = f"{index}_{class_name}"
        entries.append(
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.models.{class_name}",
            }
        )
        write_json(directory / path / "config.json", config)
        weights_path = directory / path / "model.safetensors"
        if class_name == "Dense":
            save_file(_create_dense_weights(config, seed=index), weights_path)
        elif class_name == "LayerNorm":
            save_file(create_random_weights({"norm": (config["dimension"],)}), weights_path)
    write_json(directory / "modules.json", entries)
    return directory


def _create_dense_weights(config, seed):
    shape = config["out_features"], config["in_features"]
    tensors = create_random_weights({"linear": shape, "residual": shape}, seed)
    del tensors["residual.bias"]
    if not config.get("bias", True):
        del tensors["linear.bias"]
    if not config.get("use_residual") or shape[0] == shape[1]:
        del tensors["residual.weight"]
    return tensors


def create_pooling_module(**config):
    return "Pooling", {"word_embedding_dimension": HIDDEN_SIZE} | config
