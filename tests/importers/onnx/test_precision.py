"""Features far from zero are centered exactly, at import and through quantization."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, RobustScaler, StandardScaler
from support.onnx_oracle import assert_close, list_ops, write_onnx_model, write_onnx_nodes

import bigquant_spark as bq

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DATE = 20260300
EPOCH_SECONDS = 1_700_000_000
SCALERS = [StandardScaler(), RobustScaler(), MinMaxScaler(clip=True), StandardScaler(with_std=False)]
ROW_COUNT = 400


def make_rows(rng, offset, dtype):
    return np.c_[offset + rng.integers(30, size=ROW_COUNT), rng.normal(0, 9, (ROW_COUNT, 3))].astype(dtype)


def fit_and_import(steps, rows, directory):
    network = MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=3, random_state=0)
    pipeline = make_pipeline(*steps, network).fit(rows, np.linspace(-1, 1, len(rows)))
    (directory / "model.onnx").write_bytes(to_onnx(pipeline, rows[:1]).SerializeToString())
    bq.import_model(directory / "model.onnx").save(directory / "model.bq")
    return pipeline, bq.load(directory / "model.bq")


def import_network(nodes, element_type, directory, rng, **constants):
    """Returns the model, and the function that its layers after the value `scaled` compute."""
    first = rng.normal(size=(4, 64))
    second = rng.normal(size=(64, 2))
    nodes += "; h = MatMul(scaled, first); a = Relu(h); y = MatMul(a, second)"
    path = write_onnx_nodes(
        directory, f"{element_type}[N, 4] x", nodes, first=first, second=second, **constants
    )
    return bq.import_model(path), lambda scaled: np.maximum(scaled @ first, 0) @ second


def assert_accurate_in_float_and_quantized(model, rows, expected):
    assert_close(model.predict(rows).reshape(expected.shape), expected)
    for calibration in None, rows:
        actual = bq.quantize(model, calibration=calibration).predict(rows).reshape(expected.shape)
        assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.05 * expected.std()


@pytest.mark.parametrize("scaler", SCALERS, ids=repr)
@pytest.mark.parametrize(("offset", "dtype"), [(DATE, np.float32), (EPOCH_SECONDS, np.float64)])
def test_sklearn_scalers_center_exactly(scaler, offset, dtype, rng, tmp_path):
    rows = make_rows(rng, offset, dtype)
    pipeline, model = fit_and_import([scaler], rows, tmp_path)
    assert_accurate_in_float_and_quantized(model, rows, pipeline.predict(rows))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Sub(x, mean); scaled = Div(c, std)",
        "c = Sub(mean, x); n = Neg(c); d = Mul(n, gain); scaled = Div(d, std)",
        "scaled = BatchNormalization<epsilon = 0.0>(x, gain, bias, mean, variance)",
        "a = Unsqueeze(x, axis); b = Sub(a, mean); c = Squeeze(b, axis); scaled = Div(c, std)",
        "a = Sub(x, mean); b = Add(a, mean); c = Sub(b, mean); scaled = Div(c, std)",
    ],
)
def test_exported_arithmetic_centers_exactly(nodes, rng, tmp_path):
    rows = make_rows(rng, DATE, np.float32)
    mean = np.array([DATE + 14.0, 0, 0, 0])
    std = np.full(4, 9.0)
    constants = {"mean": mean, "std": std, "variance": std**2, "gain": np.ones(4), "bias": np.zeros(4)}
    model, network = import_network(nodes, "float", tmp_path, rng, axis=[1], **constants)
    assert_accurate_in_float_and_quantized(model, rows, network((rows - mean) / std))


@pytest.mark.parametrize(("element_type", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_scaler_centers_before_it_rounds(element_type, dtype, rng, tmp_path):
    nodes = f"scaled = ai.onnx.ml.Scaler<offset = [{EPOCH_SECONDS}.0, 0.0, 0.0, 0.0], scale = [0.125]>(x)"
    model, network = import_network(nodes, element_type, tmp_path, rng)
    rows = make_rows(rng, EPOCH_SECONDS, dtype)
    assert_accurate_in_float_and_quantized(model, rows, network((rows - [EPOCH_SECONDS, 0, 0, 0]) / 8))


def test_explicit_cast_rounds_before_centering(rng, tmp_path):
    mean = np.array([EPOCH_SECONDS, 0.0, 0, 0])
    model, network = import_network(
        "a = Cast<to = 1>(x); scaled = Sub(a, mean)", "double", tmp_path, rng, mean=mean
    )
    rows = make_rows(rng, EPOCH_SECONDS + 50, np.float64)
    assert_close(model.predict(rows), network(rows.astype(np.float32) - mean))


def test_difference_of_two_float64_inputs_is_exact(tmp_path):
    path = write_onnx_model(
        tmp_path, "g (double[N] start, double[N] end) => (double[N] y) { y = Sub(end, start) }"
    )
    rows = {"start": np.array([EPOCH_SECONDS + 0.25]), "end": np.array([EPOCH_SECONDS + 3.0])}
    assert bq.import_model(path).predict(rows).tolist() == [2.75]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scaler", [StandardScaler(), RobustScaler(), MinMaxScaler()], ids=repr)
def test_ordinary_features_keep_one_float32_affine(scaler, dtype, rng, tmp_path):
    _, model = fit_and_import([scaler], make_rows(rng, 40, dtype), tmp_path)
    assert list_ops(model) == ["affine", "linear", "linear", "linear"]
    assert model.graph.inputs["X"].dtype == "float32"
    assert not any("center" in node.weights for node in model.graph.nodes)


@pytest.mark.parametrize("time_dtype", [np.float64, np.int64])
def test_scaler_centers_several_input_columns_exactly(time_dtype, rng, tmp_path):
    table = pd.DataFrame(make_rows(rng, EPOCH_SECONDS, np.float64), columns=["time", "a", "b", "c"])
    # skl2onnx stores float64 offsets only if the first column is float64.
    table = table.astype({"time": time_dtype})[["a", "time", "b", "c"]]
    pipeline, model = fit_and_import([StandardScaler()], table, tmp_path)
    assert_close(model.predict(table).ravel(), pipeline.predict(table))


@pytest.fixture
def timestamps(rng, tmp_path):
    """A table with float64 epoch seconds, its model and scikit-learn's predictions."""
    table = pd.DataFrame(make_rows(rng, EPOCH_SECONDS, np.float64), columns=["time", "a", "b", "c"])
    table["kind"] = rng.choice(["p", "q"], ROW_COUNT)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((numbers, ["time", "a", "b", "c"]), (OneHotEncoder(), ["kind"]))
    pipeline, model = fit_and_import([columns], table, tmp_path)
    return table, model, pipeline.predict(table)


def test_float64_columns_are_not_rounded(timestamps):
    table, model, expected = timestamps
    assert_accurate_in_float_and_quantized(model, table, expected)
    for rows in table.astype({"time": np.int64}), pa.table(table), list(table.itertuples(index=False)):
        assert_close(model.predict(rows).ravel(), expected)
    scored = model.score_arrow(pa.table(table).columns).result.field("prediction")
    assert_close(np.ravel(scored.to_pylist()), expected)


def test_float64_columns_are_not_rounded_in_spark(timestamps, spark):
    table, model, expected = timestamps
    scored = bq.score(spark.createDataFrame(table), model, list(table)).select("prediction").collect()
    assert_close(np.ravel(scored), expected)
