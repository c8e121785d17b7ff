"""Third-party files, and the classic networks of the `onnx` package's light test data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_oracle import (
    assert_matches_onnx_runtime,
    list_ops,
    make_random_rows,
    predict_outputs,
    run_row_by_row,
)

import bigquant_spark as bq

FILES = [
    "gesture-lstm",
    "magika-tf2onnx",
    "mlp-regressor-skl2onnx",
    "mnist-cntk",
    "mobilenetv2-035-tf2onnx",
    "tinycnn-float",
    "ultraface-rfb-320",
]
LARGE_NETWORKS = ["bvlc_alexnet", "densenet121", "inception_v2", "resnet50", "vgg19", "zfnet512"]
CLASSIC_NETWORKS = [
    "inception_v1",
    "shufflenet",
    "squeezenet",
    *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE_NETWORKS),
]


def assert_quantizes_and_scores(model, rows, directory):
    bq.quantize(model).save(directory / "model.bq")
    quantized_outputs = predict_outputs(bq.load(directory / "model.bq"), rows)
    for name, expected in predict_outputs(model, rows).items():
        actual = quantized_outputs[name]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # The tolerance is loose because the rows are noise. The accuracy tests use real rows.
        if expected.dtype.kind == "f":
            assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FILES)
def test_file_matches_onnx_runtime_and_quantizes(name, test_data, rng, tmp_path):
    path = test_data / "onnx" / f"{name}.onnx"
    constants = {"score_threshold": 0.5} if name == "gesture-lstm" else {}
    model = bq.import_model(path, constants=constants)
    rows = make_random_rows(model, 40 if constants else 2, rng, integer_limit=257)
    assert_matches_onnx_runtime(model, path, rows, **constants)
    assert "onnx_fallback" not in list_ops(model)
    assert_quantizes_and_scores(model, rows, tmp_path)


def test_quantized_file_matches_onnx_runtime_within_three_steps(test_data, rng, tmp_path):
    path = test_data / "onnx" / "tinycnn-int8-qoperator.onnx"
    model = bq.import_model(path)
    output_scale = 0.0643163
    rows = make_random_rows(model, 16, rng)
    np.testing.assert_allclose(
        model.predict(rows), run_row_by_row(path, rows)["logits"], atol=3 * output_scale
    )
    assert "round_to_steps" not in list_ops(bq.quantize(model))
    assert_quantizes_and_scores(model, rows, tmp_path)


def test_unfused_layers_and_padding_fold_into_convolutions(test_data):
    model = bq.import_model(test_data / "onnx" / "mobilenetv2-035-tf2onnx.onnx")
    assert list_ops(model) == ["conv"] * 52 + ["global_pool", "linear", "softmax"]
    assert model.scores == "probabilities"


def randomize_weights(model, rng):
    """The light networks fill their weights with one number, and end in a softmax that would hide errors."""
    graph = model.graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {
        node.input[index] for node in graph.node if node.op_type == "BatchNormalization" for index in (1, 4)
    }
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(initializers[node.input[0]])
        weight = rng.random(shape, np.float32)
        if len(shape) > 1:
            weight = (weight - 0.5) * np.float32(np.sqrt(18 * shape[0] / weight.size))
        else:
            is_scale = node.output[0] in scales or node.output[0].endswith("_w_0")
            weight = 0.75 + weight / 2 if is_scale else (weight - 0.5) / 5
        graph.initializer.append(onnx.numpy_helper.from_array(weight, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        del graph.node[-1].attribute[:]
    model.ir_version = max(model.ir_version, 4)
    return model


@pytest.mark.parametrize("name", CLASSIC_NETWORKS)
def test_classic_network_matches_onnx_runtime_and_quantizes(name, rng, tmp_path):
    light_path = Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx"
    path = tmp_path / "model.onnx"
    onnx.save(randomize_weights(onnx.load(light_path), rng), path)
    model = bq.import_model(path)
    rows = make_random_rows(model, 1, rng)
    assert_matches_onnx_runtime(model, path, rows)
    assert "onnx_fallback" not in list_ops(model)
    assert list_ops(model).count("transpose") == (16 if name == "shufflenet" else 0)
    path.unlink()
    assert_quantizes_and_scores(model, rows, tmp_path)
    (tmp_path / "model.bq").unlink()
