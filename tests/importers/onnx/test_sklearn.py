"""Pipelines as skl2onnx writes them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from support.onnx_oracle import assert_close

import bigquant_spark as bq
from bigquant_spark.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def import_pipeline(pipeline, rows, directory, **options):
    (directory / "model.onnx").write_bytes(
        to_onnx(pipeline, rows[:1], options=options or None).SerializeToString()
    )
    bq.import_model(directory / "model.onnx").save(directory / "model.bq")
    return bq.load(directory / "model.bq")


def fit_classifier(table, labels, encoder):
    string_columns = [name for name in table if table[name].dtype.kind not in "if"]
    numeric_columns = [name for name in table if name not in string_columns]
    columns = make_column_transformer(
        (preprocessing.StandardScaler(), numeric_columns), (encoder, string_columns)
    )
    return make_pipeline(columns, MLPClassifier((32,), max_iter=20, random_state=0)).fit(table, labels)


@pytest.fixture
def table(rng):
    colors = rng.choice(["red", "green", "bleu ciel é"], 200)
    sizes = rng.choice(["S", "red"], 200)
    return pd.DataFrame({"color": colors, "price": rng.normal(1e4, 50, 200).astype("f"), "size": sizes})


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", [["no", "yes"], [30, 10, 20]])
def test_classifiers_keep_their_labels(table, classes, zipmap, rng, tmp_path):
    pipeline = fit_classifier(
        table, rng.choice(classes, 200), preprocessing.OneHotEncoder(handle_unknown="ignore")
    )
    model = import_pipeline(pipeline, table, tmp_path, zipmap=zipmap)
    table.loc[0, "color"] = "unseen"
    label, probabilities = model.predict(table).values()
    assert_close(probabilities, pipeline.predict_proba(table))
    onnx_runtime_feeds = {name: table[[name]].to_numpy() for name in table}
    for rows in onnx_runtime_feeds, table.to_numpy(), list(table.itertuples(index=False)):
        np.testing.assert_array_equal([*model.predict(rows).values()][1], probabilities)
    assert model.labels == tuple(map(str, sorted(classes)))
    class_names = np.take(model.labels, label) if isinstance(classes[0], str) else label
    np.testing.assert_array_equal(class_names, pipeline.predict(table))
    top_class = model.score_arrow(pa.table(table).columns, top_k=1).result.field("prediction").flatten()
    assert top_class.field("label").to_pylist() == list(map(str, pipeline.predict(table)))
    assert_close(top_class.field("probability").to_numpy(), probabilities.max(axis=1))


def test_null_or_unknown_category_invalidates_its_row(table, rng, tmp_path):
    pipeline = fit_classifier(table, rng.integers(2, size=200), preprocessing.OneHotEncoder())
    model = bq.quantize(import_pipeline(pipeline, table, tmp_path))
    columns = [pa.array(["red", "unseen", None, "S"]), pa.array([1e4] * 4), pa.array(["S"] * 4)]
    errors = model.score_arrow(columns).result.field("prediction_error").to_pylist()
    assert [error and error.partition(":")[0] for error in errors] == [
        None,
        "non-finite output",
        "null input",
        "non-finite output",
    ]
    with pytest.raises(InputError, match="'color' takes text"):
        model.score_arrow([columns[1], *columns[1:]])


def test_category_absent_from_calibration_is_scored(rng, tmp_path):
    table = pd.DataFrame({"kind": rng.choice(["a", "b"], 400), "shop": np.arange(400).astype(str)})
    table["price"] = rng.normal(size=400).astype("f")
    pipeline = fit_classifier(
        table, rng.integers(2, size=400), preprocessing.OneHotEncoder(handle_unknown="ignore")
    )
    model = bq.quantize(import_pipeline(pipeline, table, tmp_path), calibration=table)
    table["kind"] = "unseen"
    np.testing.assert_allclose(
        model.predict(table)["output_probability"], pipeline.predict_proba(table), atol=0.02
    )


def test_spark_calibrates_and_scores_string_columns(table, spark, rng, tmp_path):
    pipeline = fit_classifier(table, rng.choice(["no", "yes"], 200), preprocessing.OneHotEncoder())
    dataframe = spark.createDataFrame(table)
    model = bq.quantize(import_pipeline(pipeline, table, tmp_path), calibration=dataframe)
    actual = bq.score(dataframe, model, list(table)).select("prediction.output_probability").collect()
    np.testing.assert_array_equal([row[0] for row in actual], model.predict(table)["output_probability"])


def test_one_input_can_hold_several_string_features(table, rng, tmp_path):
    rows = table[["color", "size"]].to_numpy(object)
    pipeline = make_pipeline(preprocessing.OrdinalEncoder(), Ridge()).fit(rows, rng.normal(size=200))
    model = import_pipeline(pipeline, rows.astype(str), tmp_path)
    assert_close(model.predict(rows)[:, 0], pipeline.predict(rows))
    scored = model.score_arrow([pa.array([list(rows[0]), None, ["red"]])]).result
    assert scored.field("prediction").is_valid().to_pylist() == [True, False, False]


@pytest.mark.parametrize(
    "step",
    [
        SimpleImputer(),
        preprocessing.MinMaxScaler(clip=True),
        preprocessing.RobustScaler(),
        preprocessing.Normalizer("l1"),
        preprocessing.Normalizer("max"),
        preprocessing.Binarizer(threshold=1),
        preprocessing.PolynomialFeatures(),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"),
        PCA(2, whiten=True),
    ],
    ids=repr,
)
def test_numeric_transformer_matches_sklearn(step, rng, tmp_path):
    rows = rng.integers(9, size=(100, 3)).astype(np.float32)
    network = MLPRegressor(hidden_layer_sizes=(8,), activation="tanh", max_iter=5, random_state=0)
    pipeline = make_pipeline(step, network).fit(rows, rows[:, 0])
    assert_close(import_pipeline(pipeline, rows, tmp_path).predict(rows)[:, 0], pipeline.predict(rows))


def test_linear_classifier_matches_sklearn(rng, tmp_path):
    rows = rng.normal(size=(90, 4)).astype(np.float32)
    pipeline = LogisticRegression().fit(rows, rng.choice(["a", "b", "c"], 90))
    model = import_pipeline(pipeline, rows, tmp_path)
    label, probabilities = model.predict(rows).values()
    assert_close(probabilities, pipeline.predict_proba(rows))
    assert (np.take(model.labels, label) == pipeline.predict(rows)).all()
    assert model.scores == "probabilities"


def test_adult_census_pipeline_keeps_its_accuracy_when_quantized(test_data, tmp_path):
    table = pd.read_csv(test_data / "tabular" / "adult-train.csv", nrows=6000)
    income = table.pop("income").to_numpy(str)
    table = table.rename(columns=lambda name: name.replace("-", "_"))
    pipeline = fit_classifier(table, income, preprocessing.OneHotEncoder(handle_unknown="ignore"))
    model = import_pipeline(pipeline, table, tmp_path)
    assert_close(model.predict(table)["output_probability"], pipeline.predict_proba(table))
    for calibration in None, table[:1000]:
        label = bq.quantize(model, calibration=calibration).predict(table)["output_label"]
        assert (np.take(model.labels, label) == income).mean() >= 0.99 * pipeline.score(table, income)
