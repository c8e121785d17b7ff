"""The MLflow flavor, with a local store."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.networks import build_mlp, make_features
from support.small_models import build_text_model

import bigquant_spark as bq
from bigquant_spark.model.source import ModelSource

mlflow = pytest.importorskip("mlflow")
flavor = pytest.importorskip("bigquant_spark.mlflow")


@pytest.fixture(autouse=True)
def _local_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.chdir(tmp_path)


def test_logged_model_loads_with_its_report_and_as_pyfunc():
    rows = make_features(400)
    float_model = build_mlp()
    float_model.source = ModelSource("mlp.onnx", "sha256:01")
    model = bq.quantize(float_model, rows)
    with mlflow.start_run():
        info = flavor.log_model(model, "mlp", input_example=rows[:2], registered_model_name="mlp")

    loaded = flavor.load_model("models:/mlp/1")
    assert (loaded.content_hash, loaded.source) == (model.content_hash, model.source)
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(info.model_uri).predict(rows), model.predict(rows))
    directory = Path(mlflow.artifacts.download_artifacts(info.model_uri))
    assert json.loads((directory / "accuracy.json").read_text()) == loaded.report
    assert f"bigquant_spark=={bq.__version__}" in (directory / "requirements.txt").read_text()
    logged = mlflow.get_logged_model(info.model_id)
    assert logged.params == {
        "content_hash": model.content_hash,
        "source": "mlp.onnx",
        "revision": "sha256:01",
    }
    assert {metric.key: metric.value for metric in logged.metrics}["relative_error"] == model.report[
        "relative_error"
    ]


def test_log_model_without_a_run_leaves_no_run_active():
    model = bq.quantize(build_mlp(), make_features(400))
    assert flavor.load_model(flavor.log_model(model).model_uri).content_hash == model.content_hash
    assert mlflow.active_run() is None


def test_saved_text_model_scores_a_frame_as_pyfunc(tmp_path):
    model = build_text_model()
    flavor.save_model(model, tmp_path / "model")
    texts = ["a b", "c"]
    actual = mlflow.pyfunc.load_model(tmp_path / "model").predict(pd.DataFrame({"text": texts}))
    np.testing.assert_equal(actual, model.predict(texts))


def test_load_model_rejects_another_flavor(tmp_path):
    mlflow.models.Model().add_flavor("other").save(tmp_path / "MLmodel")
    with pytest.raises(bq.ModelError, match=r"\['other'\], and not bigquant_spark"):
        flavor.load_model(tmp_path)
