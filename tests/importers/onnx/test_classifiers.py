"""top_k on the classifiers that skl2onnx converts, against scikit-learn."""

import numpy as np
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.naive_bayes import BernoulliNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

import bigquant_spark as bq
from bigquant_spark.errors import InputError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

MLP = MLPClassifier((8,), max_iter=15, learning_rate_init=0.05, random_state=0)
BASE_ESTIMATORS = [("linear", LogisticRegression()), ("mlp", MLP)]
CLASSIFIERS = {
    "adaboost": AdaBoostClassifier(LogisticRegression(), n_estimators=2),
    "adaboost_svc": AdaBoostClassifier(LinearSVC(), n_estimators=2),
    "bagging": BaggingClassifier(LogisticRegression(), 2, max_features=0.6, random_state=0),
    "bernoulli_nb": BernoulliNB(binarize=3.5),
    "calibrated_isotonic": CalibratedClassifierCV(LinearSVC(), method="isotonic", cv=2),
    "calibrated_sigmoid": CalibratedClassifierCV(MLP, cv=2),
    "calibrated_temperature": CalibratedClassifierCV(LogisticRegression(), method="temperature", cv=2),
    "complement_nb": ComplementNB(),
    "dummy": DummyClassifier(),
    "gaussian_nb": GaussianNB(),
    "lda": LinearDiscriminantAnalysis(),
    "linear_svc": LinearSVC(),
    "multinomial_nb": MultinomialNB(),
    "one_vs_one": OneVsOneClassifier(LogisticRegression()),
    "one_vs_rest": OneVsRestClassifier(LogisticRegression()),
    "one_vs_rest_huber": OneVsRestClassifier(SGDClassifier("modified_huber", random_state=0)),
    "one_vs_rest_log_loss": OneVsRestClassifier(SGDClassifier("log_loss", random_state=0)),
    "one_vs_rest_svc": OneVsRestClassifier(LinearSVC()),
    "qda": QuadraticDiscriminantAnalysis(),
    "ridge": RidgeClassifier(),
    "sgd_log_loss": SGDClassifier("log_loss", random_state=0),
    "sgd_modified_huber": SGDClassifier("modified_huber", random_state=0),
    "stacking": StackingClassifier(BASE_ESTIMATORS, cv=2),
    "stacking_svc": StackingClassifier(BASE_ESTIMATORS[:1], LinearSVC(), cv=2),
    "voting_hard": VotingClassifier([*BASE_ESTIMATORS, ("bayes", GaussianNB())], flatten_transform=False),
    "voting_soft": VotingClassifier(BASE_ESTIMATORS, voting="soft", weights=[3, 1], flatten_transform=False),
}
WITHOUT_ZIPMAP_OPTION = (LinearSVC, RidgeClassifier)


def fit_estimator(estimator, classes, rng):
    indices = rng.integers(len(classes), size=120)
    rows = (rng.normal(3, size=(120, 5)) + 1.5 * np.eye(5)[indices]).clip(0).astype(np.float32)
    return clone(estimator).fit(rows, np.array(classes)[indices]), rows


def import_estimator(estimator, rows, directory, **options):
    converted = to_onnx(estimator, rows[:1], options={id(estimator): options} if options else None)
    (directory / "model.onnx").write_bytes(converted.SerializeToString())
    bq.import_model(directory / "model.onnx").save(directory / "model.bq")
    return bq.load(directory / "model.bq")


def assert_matches_sklearn(model, estimator, rows):
    class_count = len(estimator.classes_)
    expected_labels = estimator.predict(rows)
    assert model.labels == tuple(map(str, estimator.classes_))
    label = next(iter(model.predict(rows).values())).ravel()
    is_text = expected_labels.dtype.kind != "i"
    np.testing.assert_array_equal(np.take(model.labels, label) if is_text else label, expected_labels)
    ranked = model.score_arrow([pa.array(rows.tolist())], top_k=class_count).result.field("prediction")
    labels, indices, probabilities = (
        np.reshape(field.to_pylist(), (-1, class_count)) for field in ranked.flatten().flatten()
    )
    np.testing.assert_array_equal(labels[:, 0], expected_labels.astype(str))
    if hasattr(estimator, "predict_proba"):
        expected = np.take_along_axis(estimator.predict_proba(rows), indices, axis=1)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(
    ("classes", "zipmap"),
    [([3, 1], False), (["no", "yes"], True), ([1, 2, 3], True), (["c", "1", "b", "d"], False)],
    ids=str,
)
def test_top_k_matches_sklearn(name, classes, zipmap, rng, tmp_path):
    estimator, rows = fit_estimator(CLASSIFIERS[name], classes, rng)
    options = {} if isinstance(estimator, WITHOUT_ZIPMAP_OPTION) else {"zipmap": zipmap}
    assert_matches_sklearn(import_estimator(estimator, rows, tmp_path, **options), estimator, rows)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"zipmap": "columns"}, np.float32), ({"raw_scores": True}, np.float32), ({}, np.float64)],
    ids=str,
)
@pytest.mark.parametrize("classes", [["no", "yes"], [1, 2, 3]], ids=str)
def test_top_k_matches_sklearn_under_converter_options(options, dtype, classes, rng, tmp_path):
    estimator, rows = fit_estimator(LogisticRegression(), classes, rng)
    rows = rows.astype(dtype)
    assert_matches_sklearn(import_estimator(estimator, rows, tmp_path, **options), estimator, rows)


def test_top_k_starts_with_the_class_of_a_tuned_threshold(rng, tmp_path):
    classifier = FixedThresholdClassifier(LogisticRegression(), threshold=0.15)
    estimator, rows = fit_estimator(classifier, ["no", "yes"], rng)
    assert (estimator.predict(rows) != estimator.classes_[estimator.predict_proba(rows).argmax(axis=1)]).any()
    assert_matches_sklearn(import_estimator(estimator, rows, tmp_path), estimator, rows)


def test_import_rejects_more_scores_than_classes(rng, tmp_path):
    estimator, rows = fit_estimator(OneVsRestClassifier(LinearSVC()), [1, 2, 3], rng)
    with pytest.raises(ModelError, match=r"3 classes.*raw_scores"):
        import_estimator(estimator, rows, tmp_path, raw_scores=True)


@pytest.mark.parametrize("estimator", [Ridge(), KMeans(3, n_init=1, random_state=0)], ids=repr)
def test_top_k_rejects_a_model_without_class_scores(estimator, rng, tmp_path):
    rows = rng.normal(size=(50, 4)).astype(np.float32)
    model = import_estimator(estimator.fit(rows, rows[:, :3]), rows, tmp_path)
    assert model.scores == "values"
    with pytest.raises(InputError, match="top_k needs class scores"):
        model.result_type(top_k=1)
