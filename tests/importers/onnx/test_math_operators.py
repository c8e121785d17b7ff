"""ONNX's float functions and reductions import as kernels."""

import numpy as np
import pytest
from support import onnx_oracle
from support.graphs import sample_normal
from support.native_runs import assert_within_ulps, list_numpy_nodes

import bigquant_spark as bq

REDUCTION_ORACLES = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, axis: np.abs(x).sum(axis),
    "ReduceL2": lambda x, axis: np.sqrt(np.square(x).sum(axis)),
    "ReduceSumSquare": lambda x, axis: np.square(x).sum(axis),
    "ReduceLogSum": lambda x, axis: np.log(x.sum(axis)),
    "ReduceLogSumExp": lambda x, axis: np.log(np.exp(x).sum(axis)),
}


def import_natively(directory, text, **weights):
    model = bq.import_model(onnx_oracle.write_onnx_model(directory, text, opset=18, **weights))
    assert not list_numpy_nodes(model.graph)
    return model


@pytest.mark.parametrize("op", REDUCTION_ORACLES)
@pytest.mark.parametrize("axes", [(1,), (3,), (1, 2), (1, 3), (1, 2, 3)])
def test_onnx_reduction_has_no_numpy_stage(tmp_path, rng, op, axes):
    text = f"g (float[N, 3, 4, 5] x) => (float y) {{ y = {op}<keepdims = 0>(x, axes) }}"
    x = rng.uniform(1, 2, (2, 3, 4, 5)).astype(np.float32)
    actual = import_natively(tmp_path, text, axes=axes).predict(x)
    assert_within_ulps(actual, REDUCTION_ORACLES[op](x.astype(np.float64), axes), 4)


@pytest.mark.parametrize(
    "body",
    [
        *(
            f"y = {op}(x)"
            for op in ("Exp", "Log", "Sqrt", "Erf", "Softplus", "Mish", "Sin", "Cos", "Elu", "Selu")
        ),
        "y = Pow(x, x)",
        "y = Pow(x, constant)",
        "y = Pow(constant, x)",
        "y = Pow(x, axis)",
        "root = Sqrt(x) y = Div(constant, root)",
        "y = CumSum(x, axis)",
        "y = MatMul(x, x)",
    ],
)
def test_onnx_operator_has_no_numpy_stage(tmp_path, rng, body):
    text = f"g (float[N, 6, 6] x) => (float[N, 6, 6] y) {{ {body} }}"
    model = import_natively(tmp_path, text, constant=1.7, axis=-2)
    onnx_oracle.assert_matches_onnx_runtime(
        model, tmp_path / "model.onnx", {"x": np.abs(sample_normal(rng, 3, 6, 6))}
    )


def test_power_with_a_computed_integer_exponent_runs_natively(tmp_path):
    text = "g (float[N, 2] x, int64[N, 2] n) => (float[N, 2] y) { y = Pow(x, n) }"
    model = bq.import_model(onnx_oracle.write_onnx_model(tmp_path, text))
    assert not list_numpy_nodes(model.graph)
    assert model.predict({"x": np.float32([[-2, 4]]), "n": np.int64([[3, -1]])}).tolist() == [[-8, 0.25]]


def test_mish_is_as_accurate_as_the_tanh_activation(tmp_path, kernel_set_name):
    """Mish imports as x * tanh(softplus(x)), and the `tanh` activation is accurate to about 1e-6."""
    model = import_natively(tmp_path, "g (float[N, 1] x) => (float[N, 1] y) { y = Mish(x) }")
    x = np.float32([*np.linspace(-87, 100, 50_001), *np.geomspace(1e-44, 3e38, 999), 0])[:, None]
    expected = x * np.tanh(np.logaddexp(0, x.astype(np.float64)))
    assert_within_ulps(model.predict(x), expected, 16)
