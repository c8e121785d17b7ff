"""`score` and `predict_udf`, with both UDF types."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from support import small_models
from support.spark_sessions import collect_predictions, create_feature_frame

import bigquant_spark as bq

ROWS = small_models.make_tabular_rows(40)


@pytest.fixture(scope="module")
def model():
    return small_models.build_tabular_model()


@pytest.fixture(params=["pandas", "arrow"])
def udf(request):
    return request.param


def test_score_matches_predict_bitwise_for_any_partitioning(spark, model, udf):
    df = create_feature_frame(spark, ROWS)
    for frame in df.coalesce(1), df.repartition(3, "id"):
        assert (
            collect_predictions(bq.score(frame, model, "features", udf=udf)).tobytes()
            == model.predict(ROWS).tobytes()
        )


def test_score_reports_cause_for_each_invalid_row(spark, model, udf):
    valid = ROWS[0].tolist()
    rows = [None, valid, valid[:2], [*valid[1:], float("inf")], [*valid[1:], None], [], valid, None]
    df = spark.createDataFrame(list(enumerate(rows)), "id long, x array<double>")
    actual = bq.score(df.repartitionByRange(3, "id"), model, "x", udf=udf).collect()
    causes = [row.prediction_error and row.prediction_error.split(":")[0] for row in actual]
    null_element = "null element" if udf == "arrow" else "non-finite input"  # pandas has made it NaN
    assert causes == [
        "null input",
        None,
        "wrong length",
        "non-finite input",
        null_element,
        "wrong length",
        None,
        "null input",
    ]
    expected = model.predict(ROWS[:1])[0].tolist()
    assert [row.prediction for row in actual] == [None if cause else expected for cause in causes]


def test_score_accepts_ml_vectors_and_scalar_columns(spark, model, udf):
    rows = ROWS[:4].copy()
    rows[1::2, 1:4] = 0
    vectors = [
        Vectors.dense(r) if r.all() else Vectors.sparse(6, {n: v for n, v in enumerate(r) if v}) for r in rows
    ]
    data = [(n, vector, *row) for n, (vector, row) in enumerate(zip(vectors, rows.tolist(), strict=True))]
    df = spark.createDataFrame([*data, (4, *[None] * 7)], ["id", "vector", *"abcdef"])
    scored = bq.score(df, model, "vector", udf=udf)
    scored = bq.score(scored, model, list("abcdef"), udf=udf, output_column="second").collect()
    expected = [*model.predict(rows).tolist(), None]
    assert [row.prediction for row in scored] == [row.second for row in scored] == expected
    assert scored[4].prediction_error == scored[4].second_error == "null input"


def test_score_maps_named_inputs_and_returns_struct_of_outputs(spark, udf):
    model = small_models.build_token_model()
    rows = small_models.make_token_rows(5)
    data = [*zip(rows["user"].tolist(), rows["ids"], strict=True), (None, [1])]
    df = spark.createDataFrame(data, "who long, words array<int>").coalesce(1)
    *actual, last = bq.score(df, model, {"user": "who", "ids": "words"}, udf=udf).collect()
    expected = model.predict(rows)
    assert [row.prediction.tokens for row in actual] == [tokens.tolist() for tokens in expected["tokens"]]
    assert [row.prediction.taste for row in actual] == expected["taste"].tolist()
    assert (last.prediction, last.prediction_error) == (None, "null input")


def test_score_accepts_nested_arrays(spark, udf):
    df = spark.createDataFrame([([[1, 2], [3, 4]],), ([[1, 2], None],), (None,)], "x array<array<int>>")
    actual = bq.score(
        df.coalesce(1), small_models.build_identity_model("float32", (2, 2)), "x", udf=udf
    ).collect()
    assert [row.prediction for row in actual] == [[[1, 2], [3, 4]], None, None]


def test_score_accepts_encoded_images_and_image_structs(spark, udf, tmp_path):
    model = small_models.build_image_model()
    images = small_models.make_image_rows(2)
    for n, image in enumerate([*images, b"not an image"]):
        (tmp_path / f"{n}.png").write_bytes(image)
    expected = [*model.predict(images).tolist(), None]
    for source, column, path in ("binaryFile", "content", "path"), ("image", "image", "image.origin"):
        scored = bq.score(spark.read.format(source).load(str(tmp_path)), model, column, udf=udf)
        assert [row[1] for row in sorted(scored.select(path, "prediction").collect())] == expected


def test_score_accepts_text(spark, udf):
    model = small_models.build_text_model()
    texts = small_models.make_text_rows(3)
    df = spark.createDataFrame([(text,) for text in [None, *texts]], "text string").coalesce(1)
    actual = [row.prediction for row in bq.score(df, model, "text", udf=udf).collect()]
    assert actual == [None, *(tokens.tolist() for tokens in model.predict(texts))]


def test_score_with_top_k_returns_most_probable_labels(spark, model, udf):
    actual = bq.score(create_feature_frame(spark, ROWS[:3]), model, "features", top_k=2, udf=udf).collect()
    top_indices = np.argsort(-model.predict(ROWS[:3]))[:, :2]
    assert [[(p.label, p["index"]) for p in row.prediction] for row in actual] == [
        [(small_models.LABELS[n], n) for n in row] for row in top_indices
    ]


def test_score_resolves_special_characters_and_nested_fields(spark, model):
    names = ["a.b", "with space", "back`tick", "*", "é", "${env:HOME}"]
    df = spark.createDataFrame(ROWS[:2].tolist(), names)
    scored = bq.score(df, model, names, output_column="my.score")
    assert scored.columns == [*names, "my.score", "my.score_error"]
    assert [row["my.score"] for row in scored.collect()] == model.predict(ROWS[:2]).tolist()
    nested = create_feature_frame(spark, ROWS[:2]).select("id", F.struct("features").alias("event"))
    assert (collect_predictions(bq.score(nested, model, "event.features")) == model.predict(ROWS[:2])).all()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("featurs", {}, "no column 'featurs'. Did you mean 'features'"),
        ("name", {}, r"takes 'features' \(float32\[6\]\), but was given 'name' \(string\)"),
        ({"x": "features"}, {}, r"keys \['x'\], but .* inputs are \['features'\]"),
        ("features", {"output_column": "NAME"}, "already a column 'name'"),
        ("features", {"top_k": 0}, "top_k must be"),
        ("features", {"udf": "scala"}, "'pandas' or 'arrow'"),
    ],
)
def test_score_rejects_invalid_arguments_on_driver(spark, model, columns, options, message):
    df = spark.createDataFrame([], "name string, features array<float>")
    with pytest.raises(bq.InputError, match=message):
        bq.score(df, model, columns, **options)


def test_predict_udf_works_as_sql_function(spark, model):
    spark.udf.register("predict", bq.predict_udf(model))
    actual = spark.sql(
        "select id, predict(features).prediction from {df}", df=create_feature_frame(spark, ROWS)
    )
    assert (collect_predictions(actual.toDF("id", "prediction")) == model.predict(ROWS)).all()


def test_score_works_in_structured_streaming(spark, model, tmp_path):
    df = create_feature_frame(spark, ROWS)
    df.write.parquet(str(tmp_path / "in"))
    stream = bq.score(spark.readStream.schema(df.schema).parquet(str(tmp_path / "in")), model, "features")
    writer = stream.writeStream.trigger(availableNow=True).option(
        "checkpointLocation", str(tmp_path / "state")
    )
    writer.start(str(tmp_path / "out")).awaitTermination()
    assert (collect_predictions(spark.read.parquet(str(tmp_path / "out"))) == model.predict(ROWS)).all()


def test_score_returns_no_rows_for_empty_frame(spark, model):
    assert bq.score(create_feature_frame(spark, ROWS[:0]), model, "features").collect() == []
