"""Fitted estimators in memory, against their own predictions."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from support.onnx_oracle import assert_close

import bigquant_spark as bq
from bigquant_spark.importers.exported import extras

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROW_COUNT = 300


@pytest.fixture
def table(rng):
    """Its names are not ONNX identifiers, and each of its first three columns has missing values."""
    table = pd.DataFrame(
        {
            "unit price": rng.normal(1e4, 50, ROW_COUNT),
            "color": rng.choice(["red", "green", "bleu é"], ROW_COUNT),
            "label": rng.choice(["S", "M"], ROW_COUNT),
            "unit-count": rng.integers(1, 9, ROW_COUNT),
            "floor": rng.choice([1, 5, 20], ROW_COUNT),
            "id": np.arange(ROW_COUNT).astype(str),
        }
    )
    for name in table.columns[:3]:
        table.loc[rng.random(ROW_COUNT) < 0.15, name] = None
    return table


def fit_table_pipeline(table, string_steps):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler()), ["unit price"]),
        (preprocessing.MinMaxScaler(), ["unit-count"]),
        (preprocessing.OneHotEncoder(), ["floor"]),
        (make_pipeline(*string_steps), ["color", "label"]),
    )
    is_positive = (table["color"].isna() | (table["unit price"] > 1e4)).to_numpy()
    network = MLPClassifier((64, 64), max_iter=30, random_state=0)
    return make_pipeline(columns, network).fit(table, np.where(is_positive, "yes", "no"))


@pytest.mark.parametrize(
    "string_steps",
    [
        [SimpleImputer(strategy="most_frequent"), preprocessing.OneHotEncoder()],
        [SimpleImputer(strategy="constant", fill_value="none"), preprocessing.OrdinalEncoder()],
        [preprocessing.OneHotEncoder(handle_unknown="ignore")],
    ],
    ids=["most frequent", "constant", "missing category"],
)
def test_missing_values_are_imputed_as_in_sklearn(table, string_steps, tmp_path):
    pipeline = fit_table_pipeline(table, string_steps)
    pickled = pickle.dumps(pipeline)
    bq.import_model(pipeline).save(tmp_path / "model.bq")
    assert pickle.dumps(pipeline) == pickled
    model = bq.load(tmp_path / "model.bq")
    assert list(model.graph.inputs) == ["unit price", "color", "label", "unit-count", "floor"]
    assert model.labels == ("no", "yes")
    expected = pipeline.predict_proba(table)
    actual = model.predict(table)["probabilities"]
    assert_close(actual, expected)
    for rows in pa.table(table), table[table.columns[::-1]], table.convert_dtypes(), table.astype(object):
        np.testing.assert_array_equal(model.predict(rows)["probabilities"], actual)
    for calibration in None, table:
        quantized = bq.quantize(pipeline, calibration=calibration)
        np.testing.assert_allclose(quantized.predict(table)["probabilities"], expected, atol=0.05)


def test_column_without_an_imputer_still_invalidates_its_row(table):
    model = bq.import_model(fit_table_pipeline(table, [preprocessing.OneHotEncoder()]))
    rows = table[:3].drop(columns="id").astype({"unit-count": float})
    rows.loc[1, "unit-count"] = None
    rows.loc[2, "unit price"] = np.inf
    errors = model.score_arrow(pa.table(rows).columns).result.field("prediction_error").to_pylist()
    assert errors == [None, "null input", "non-finite input: NaN or infinity"]


@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(), preprocessing.StandardScaler()],
        [preprocessing.StandardScaler(), SimpleImputer(strategy="median")],
        [preprocessing.MinMaxScaler(), SimpleImputer(strategy="constant", fill_value=-1)],
    ],
    ids=["imputer first", "standard scaler first", "min-max scaler first"],
)
@pytest.mark.filterwarnings("ignore:Skipping features", "ignore::RuntimeWarning")
def test_matrix_is_imputed_in_every_form(steps, rng):
    rows = rng.normal(5, 2, (ROW_COUNT, 4))
    targets = rows[:, 0].copy()
    rows[rng.random(rows.shape) < 0.2] = np.nan
    pipeline = make_pipeline(*steps, MLPRegressor(hidden_layer_sizes=(8,), max_iter=5)).fit(rows, targets)
    model = bq.import_model(pipeline)
    actual = model.predict(rows)
    assert_close(actual[:, 0], pipeline.predict(rows))
    lists = np.where(np.isnan(rows), None, rows).tolist()
    vectors = pa.array([{"type": 1, "size": 4, "indices": [0], "values": row} for row in rows.tolist()])
    for form in lists, pa.array(lists), pd.DataFrame(rows), vectors:
        np.testing.assert_array_equal(model.predict(form), actual)
    scored = model.score_arrow([pa.array([None, [1.0], [None] * 4])]).result
    assert scored.field("prediction").is_valid().to_pylist() == [False, False, True]


def test_timestamp_is_imputed_in_float64_and_other_columns_are_ignored(rng):
    table = pd.DataFrame({"time": rng.normal(1.7e9, 100, 50), "id": range(50)})
    table.loc[::5, "time"] = None
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), ["time"])
    )
    pipeline = make_pipeline(columns, Ridge()).fit(table, table["time"].fillna(1.7e9) - 1.7e9)
    assert_close(bq.import_model(pipeline).predict(table)[:, 0], pipeline.predict(table))


def test_feature_that_also_bypasses_its_imputer_is_not_imputed(rng):
    rows = rng.normal(size=(50, 2))
    columns = make_column_transformer((SimpleImputer(), [0, 1]), ("passthrough", [1]))
    model = bq.import_model(make_pipeline(columns, Ridge()).fit(rows, rows[:, 0]))
    errors = model.score_arrow([pa.array([[None, 1.0], [1.0, None]])]).result.field("prediction_error")
    assert errors.to_pylist() == [None, "null input: a feature of 'features' that has no imputer is missing"]


def test_columns_are_matched_by_their_fitted_names(rng, tmp_path):
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    estimator = Ridge().fit(table, table["a"] - 2 * table["c"])
    shuffled = table[["c", "a", "b"]]
    for model in bq.import_model(estimator), bq.quantize(estimator), bq.quantize(estimator, shuffled):
        model.save(tmp_path / "model.bq")
        loaded = bq.load(tmp_path / "model.bq")
        assert (type(loaded), loaded.column_names) == (type(model), ("a", "b", "c"))
        for rows in shuffled, pa.table(shuffled).to_struct_array(), table.to_numpy():
            np.testing.assert_allclose(loaded.predict(rows)[:, 0], estimator.predict(table), atol=0.1)


@pytest.mark.parametrize(
    "classifier",
    [LogisticRegression(), LinearSVC(), GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2)],
    ids=lambda classifier: type(classifier).__name__,
)
@pytest.mark.parametrize("classes", [["b", "a", "c"], [7, 3], [True, False]])
def test_top_class_is_the_classifiers(classifier, classes, rng):
    rows = rng.normal(size=(90, 4))
    classifier.fit(rows, rng.choice(classes, 90))
    top_class = bq.import_model(classifier).score_arrow([pa.array(rows.tolist())], top_k=1).result
    indices = top_class.field("prediction").flatten().field("index")
    np.testing.assert_array_equal(classifier.classes_[indices], classifier.predict(rows))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (make_pipeline(SimpleImputer(), RandomForestClassifier(2)), "RandomForestClassifier is a tree model"),
        (make_pipeline(SimpleImputer(add_indicator=True), Ridge()), "add_indicator=True"),
        (
            make_pipeline(preprocessing.FunctionTransformer(np.abs), Ridge()),
            "skl2onnx cannot convert.*pipeline",
        ),
        (SVC(), "cannot be imported|cannot convert"),
    ],
)
def test_unsupported_estimator_is_rejected(estimator, message, rng):
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(estimator.fit(rng.normal(size=(20, 2)), [0, 1] * 10))


def test_estimator_that_is_unfitted_or_takes_text_is_rejected():
    with pytest.raises(bq.InputError, match="Ridge is not fitted"):
        bq.import_model(Ridge())
    with pytest.raises(bq.ModelError, match="does not take a table of features"):
        bq.import_model(make_pipeline(TfidfVectorizer(), Ridge()).fit(["aa bb", "cc"], [0, 1]))


def test_conversion_that_differs_from_the_estimator_is_rejected(rng):
    estimator = Ridge().fit(rng.normal(size=(20, 2)), rng.normal(size=20))
    estimator.predict = lambda rows: Ridge.predict(estimator, rows) + 1
    with pytest.raises(bq.ModelError, match="does not match its predict method"):
        bq.import_model(estimator)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(bq.SetupError, match=r"needs skl2onnx. Run `pip install 'bigquant_spark\[sklearn\]'`"):
        bq.import_model(Ridge())


def test_adult_census_rows_with_missing_values_are_scored(test_data):
    table = pd.read_csv(test_data / "tabular" / "adult-train.csv", nrows=6000, na_values="?")
    income = table.pop("income")
    numeric_names = list(table.select_dtypes("number"))
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), numeric_names),
        remainder=make_pipeline(SimpleImputer(strategy="most_frequent"), encoder),
    )
    pipeline = make_pipeline(columns, MLPClassifier((64,), max_iter=10, random_state=0)).fit(table, income)
    assert table.isna().any(axis=1).mean() > 0.05
    assert_close(bq.import_model(pipeline).predict(table)["probabilities"], pipeline.predict_proba(table))
    model = bq.quantize(pipeline, calibration=table[:2000])
    assert (np.take(model.labels, model.predict(table)["label"]) == pipeline.predict(table)).mean() > 0.995
