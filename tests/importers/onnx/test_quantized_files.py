"""Files that ONNX Runtime has quantized."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support.onnx_oracle import list_ops, run_row_by_row, write_onnx_model

import bigquant_spark as bq

NETWORK = """g (float[N, 3, 8, 8] x) => (float[N, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
    b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv(c, second)
    e = Sigmoid(d)
    f = Mul(d, e)
    g = Add(f, c)
    h = AveragePool<kernel_shape = [2, 2]>(g)
    i = LeakyRelu<alpha = 0.2>(h)
    j = Concat<axis = 1>(h, i)
    k = GlobalAveragePool(j)
    l = Flatten(k)
    m = Gemm<transB = 1>(l, third, bias)
    n = MatMul(m, fourth)
    y = Softmax(n)
}"""


@pytest.fixture
def path(tmp_path, rng):
    shapes = {"first": (6, 3, 3, 3), "bias": (6,), "second": (6, 6, 1, 1), "third": (6, 12), "fourth": (6, 5)}
    return write_onnx_model(
        tmp_path, NETWORK, **{name: rng.normal(size=shape) / 4 for name, shape in shapes.items()}
    )


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("quant_format", "activation_type"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")]
)
def test_static_quantization_matches_onnx_runtime_within_three_steps(
    path, quant_format, activation_type, per_channel, rng
):
    rows = {"x": rng.normal(size=(32, 3, 8, 8)).astype(np.float32)}
    batches = iter([rows])
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quantization.QuantFormat[quant_format],
        per_channel=per_channel,
        activation_type=quantization.QuantType[activation_type],
    )
    model = bq.import_model(path)
    np.testing.assert_allclose(model.predict(rows), run_row_by_row(path, rows)["y"], atol=3 / 255)
    assert model.scores == "probabilities"
    requantized = bq.quantize(model)
    assert not {"round_to_steps", "affine", "formula", "transpose"} & set(list_ops(requantized))
    np.testing.assert_allclose(requantized.predict(rows), model.predict(rows), atol=8 / 255)


def test_dynamic_quantization_imports_as_the_float_layers(path, rng):
    rows = {"x": rng.normal(size=(8, 3, 8, 8)).astype(np.float32)}
    float_model = bq.import_model(path)
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    assert {"ConvInteger", "MatMulInteger"} < {node.op_type for node in onnx.load(path).graph.node}
    model = bq.import_model(path)
    assert list_ops(model) == list_ops(float_model)
    np.testing.assert_allclose(model.predict(rows), run_row_by_row(path, rows)["y"], atol=3 / 255)
