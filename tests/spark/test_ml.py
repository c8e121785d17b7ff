"""The pipeline stages. Never regenerate tests/data/pipelines: users have saved pipelines in that format."""

import json
from pathlib import Path

import numpy as np
import pytest
from pyspark.errors import PySparkException
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import LinearRegression
from support import small_models
from support.spark_sessions import collect_predictions, create_feature_frame
from support.spy_model import SpyModel

import bigquant_spark as bq
from bigquant_spark.preprocessing.categorical import Categories

ROWS = small_models.make_tabular_rows(120)
SAVED_PIPELINES = Path(__file__).parents[1] / "data/pipelines/format_1"


@pytest.fixture(scope="module")
def float_model():
    return small_models.build_tabular_model(int8=False)


@pytest.fixture
def spy_model(tmp_path):
    return SpyModel.from_model(small_models.build_tabular_model(), tmp_path / "log")


@pytest.fixture(scope="module")
def partly_invalid_df(spark):
    """Rows 0 and 3 are valid."""
    features = [ROWS[0].tolist(), None, [1.0], ROWS[3].tolist()]
    return spark.createDataFrame(list(enumerate(features)), "id long, features array<float>").coalesce(1)


def get_explicit_params(stage):
    return {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}


def test_pipeline_calibrates_feeds_mllib_and_round_trips(spark, float_model, tmp_path):
    labels = float_model.predict(ROWS)[:, 0]
    df = spark.createDataFrame(np.c_[np.arange(120), labels, ROWS].tolist(), ["id", "label", *"abcdef"])
    stage = bq.BigQuantEstimator(float_model, inputCol="x", outputCol="logits", outputType="vector")
    assembler = VectorAssembler(inputCols=list("abcdef"), outputCol="x")
    fitted = Pipeline(stages=[assembler, stage, LinearRegression(featuresCol="logits")]).fit(df)
    assert fitted.stages[1].model.report["checked"]
    fitted.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))
    assert loaded.stages[1].uid == fitted.stages[1].uid
    assert loaded.stages[1].model.content_hash == fitted.stages[1].model.content_hash
    actual = collect_predictions(loaded.transform(df))
    assert np.linalg.norm(actual - labels) < 0.05 * np.linalg.norm(labels)


def test_estimator_round_trips_model_and_params(spark, float_model, tmp_path):
    stage = bq.BigQuantEstimator(float_model, inputCols=["a"], topK=2, tolerance=0.1, handleInvalid="error")
    stage.save(str(tmp_path / "stage"))
    loaded = bq.BigQuantEstimator.load(str(tmp_path / "stage"))
    assert loaded.model.content_hash == stage.model.content_hash
    assert loaded.explainParams() == stage.explainParams()
    assert loaded.getHandleInvalid() == "error"


def test_saved_pipeline_model_loads_its_params_and_gives_same_bits(spark):
    expected = json.loads((SAVED_PIPELINES / "outputs.json").read_text())
    pipeline = PipelineModel.load(str(SAVED_PIPELINES / "fitted"))
    assert [stage.uid for stage in pipeline.stages] == expected["uids"]
    assert [stage.model.content_hash for stage in pipeline.stages] == expected["content_hashes"]
    assert list(map(get_explicit_params, pipeline.stages)) == [
        {"inputCol": "features", "outputCol": "logits", "outputType": "vector"},
        {"inputCols": ["features"], "topK": 2},
    ]
    assert [stage.getHandleInvalid() for stage in pipeline.stages] == ["keep", "keep"]
    rows = pipeline.transform(create_feature_frame(spark, np.array(expected["features"]))).collect()
    assert [row.logits.tolist() for row in rows] == expected["logits"]
    assert [[entry.asDict() for entry in row.prediction] for row in rows] == expected["prediction"]


def test_saved_pipeline_loads_its_estimator(spark):
    estimator = Pipeline.load(str(SAVED_PIPELINES / "unfitted")).getStages()[0]
    assert (estimator.getSampleSize(), estimator.getTolerance()) == (100, 0.1)
    fitted = estimator.fit(create_feature_frame(spark, ROWS))
    assert fitted.model.report["checked"]
    assert (fitted.getOutputCol(), fitted.getOutputType()) == ("logits", "vector")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("InputCol", "x"),
        ("InputCols", ["a", "b"]),
        ("OutputCol", "y"),
        ("TopK", 3),
        ("OutputType", "vector"),
        ("HandleInvalid", "skip"),
        ("SampleSize", 7),
        ("Tolerance", 0.5),
    ],
)
def test_setter_returns_stage_and_getter_returns_value(float_model, name, value):
    stage = bq.BigQuantEstimator(float_model)
    assert getattr(stage, f"set{name}")(value) is stage
    assert getattr(stage, f"get{name}")() == value
    assert get_explicit_params(stage) == {name[0].lower() + name[1:]: value}


def test_getters_return_defaults(float_model):
    stage = bq.BigQuantModel(float_model)
    actual = stage.getOutputCol(), stage.getTopK(), stage.getOutputType(), stage.getHandleInvalid()
    assert actual == ("prediction", None, "array", "keep")


def test_default_sample_size_comes_from_preprocessor():
    categorical = small_models.build_identity_model(
        "int32", (1,), preprocessor=Categories(("x",), ("a", "b"))
    )
    assert bq.BigQuantEstimator(categorical).getSampleSize() == 4096
    assert bq.BigQuantEstimator(small_models.build_text_model(int8=False)).getSampleSize() == 256


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"handleInvalid": "drop"}, "handleInvalid must be one of 'error', 'skip', 'keep', not 'drop'"),
        ({"outputType": "list"}, "outputType must be one of 'array', 'vector', not 'list'"),
        ({"inputColumn": "x"}, "no param 'inputColumn'"),
    ],
)
def test_stage_rejects_invalid_param(float_model, params, message):
    with pytest.raises(bq.InputError, match=message):
        bq.BigQuantModel(float_model, **params)


def test_vector_output_rejects_prediction_of_another_type(float_model, partly_invalid_df):
    stage = bq.BigQuantModel(float_model, inputCol="features", topK=2, outputType="vector")
    with pytest.raises(bq.InputError, match="array<float>, not array<struct"):
        stage.transform(partly_invalid_df)


def test_handle_invalid_keep_gives_null_vector_and_error(float_model, partly_invalid_df):
    stage = bq.BigQuantModel(float_model, inputCol="features", outputType="vector")
    valid_row, null_row, *_ = stage.transform(partly_invalid_df).collect()
    assert valid_row.prediction.tolist() == float_model.predict(ROWS[:1])[0].tolist()
    assert (null_row.prediction, null_row.prediction_error) == (None, "null input")


def test_handle_invalid_skip_drops_invalid_rows_and_scores_each_row_once(spy_model, partly_invalid_df):
    stage = bq.BigQuantModel(spy_model, inputCol="features", outputCol="a.b", handleInvalid="skip")
    scored = stage.transform(partly_invalid_df)
    assert scored.columns == ["id", "features", "a.b", "a.b_error"]
    actual = {row.id: row["a.b"] for row in scored.collect()}
    assert spy_model.pop_scored_row_count() == 4
    assert actual == dict(zip([0, 3], spy_model.predict(ROWS[[0, 3]]).tolist(), strict=True))


@pytest.mark.parametrize("output_type", ["array", "vector"])
def test_handle_invalid_error_fails_only_on_invalid_row(spy_model, partly_invalid_df, output_type):
    stage = bq.BigQuantModel(spy_model, inputCol="features", outputType=output_type, handleInvalid="error")
    rows = stage.transform(partly_invalid_df.where("id in (0, 3)")).collect()
    assert spy_model.pop_scored_row_count() == 2
    assert [list(row.prediction) for row in rows] == spy_model.predict(ROWS[[0, 3]]).tolist()
    with pytest.raises(PySparkException, match=r"handleInvalid is 'error'.*invalid row \(null input\)"):
        stage.transform(partly_invalid_df).collect()


def test_handle_invalid_survives_fit_save_and_load(spark, float_model, partly_invalid_df, tmp_path):
    estimator = bq.BigQuantEstimator(float_model).setInputCol("features").setHandleInvalid("skip")
    estimator.fit(create_feature_frame(spark, ROWS).union(partly_invalid_df)).save(str(tmp_path / "stage"))
    loaded = bq.BigQuantModel.load(str(tmp_path / "stage"))
    assert [row.id for row in loaded.transform(partly_invalid_df).collect()] == [0, 3]
    assert len(loaded.transform(partly_invalid_df, {loaded.handleInvalid: "keep"}).collect()) == 4
