import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import HIDDEN_SIZE, rewrite_weights, write_bert, write_json

from bigquant_spark.errors import ModelError
from bigquant_spark.importers import import_model


@pytest.fixture
def directory(tmp_path):
    return write_bert(tmp_path / "model")


def cast_weights(directory, dtype):
    rewrite_weights(
        directory, lambda tensors: {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_are_converted_losslessly(directory, dtype):
    cast_weights(directory, dtype)
    actual = import_model(directory).content_hash
    cast_weights(directory, np.float32)
    assert actual == import_model(directory).content_hash


def test_bfloat16_is_read_in_process_without_ml_dtypes_imported(directory):
    cast_weights(directory, ml_dtypes.bfloat16)
    script = "import sys, bigquant_spark as bq; print(bq.import_model(sys.argv[1]).content_hash)"
    output = subprocess.check_output([sys.executable, "-c", script, directory], text=True)
    assert output.strip() == import_model(directory).content_hash


def test_shards_with_prefix_and_legacy_names_give_same_model(directory):
    expected = import_model(directory).content_hash
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(directory / "model.safetensors").items()
    }
    weight_map = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, directory / shard)
    write_json(directory / "model.safetensors.index.json", {"weight_map": weight_map})
    (directory / "model.safetensors").unlink()
    assert import_model(directory).content_hash == expected
    (directory / "part-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"has no part-1\.safetensors"):
        import_model(directory)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, "lacks the weight 'encoder.layer.1.output.dense.weight'"),
        (np.zeros((32, 48), np.int8), "is I8"),
        (np.full((32, 48), np.nan, np.float32), "NaN"),
        (np.zeros((32, 47), np.float32), "encoder.layer.1.output.dense.* 47 features"),
    ],
    ids=["missing", "int8", "nan", "shape"],
)
def test_error_names_invalid_weight(directory, replacement, message):
    def replace_weight(tensors):
        tensors["encoder.layer.1.output.dense.weight"] = replacement
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    rewrite_weights(directory, replace_weight)
    with pytest.raises(ModelError, match=message):
        import_model(directory)


def test_unused_weight_inside_layer_is_rejected(directory):
    name = "encoder.layer.1.attention.self.query.lora_A.weight"
    rewrite_weights(directory, lambda tensors: tensors | {name: np.ones((2, HIDDEN_SIZE), np.float32)})
    with pytest.raises(ModelError, match=f"has the weight '{name}'"):
        import_model(directory)
