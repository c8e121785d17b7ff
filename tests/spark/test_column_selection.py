"""A model that was calibrated on named columns reads them by name, through each interface."""

import numpy as np
import pytest
from pyspark.sql import functions as F
from support import networks
from support.spark_sessions import collect_predictions

import bigquant_spark as bq

NAMES = ["age", "income", "visits"]
SHUFFLED_NAMES = ["visits", "age", "income"]


@pytest.fixture(scope="module")
def calibrated(spark):
    rows = networks.make_features(64, 3)
    df = spark.createDataFrame([(n, *row) for n, row in enumerate(rows.tolist())], ["id", *NAMES])
    model = bq.quantize(networks.build_mlp((3, 64, 64, 2)), df, columns=NAMES)
    return df, model, model.predict(rows)


def test_score_matches_calibrated_columns_by_name(calibrated):
    df, model, expected = calibrated
    assert model.column_names == tuple(NAMES)
    np.testing.assert_array_equal(collect_predictions(bq.score(df, model, SHUFFLED_NAMES)), expected)


def test_predict_udf_matches_calibrated_columns_by_name(calibrated, spark):
    df, model, expected = calibrated
    function = bq.predict_udf(model)
    spark.udf.register("score_in_order", function)
    for result in (
        function.asNondeterministic()(df.visits, F.col("age"), "income"),
        F.expr("score_in_order(age, income, visits)"),
    ):
        scored = df.select("id", result.alias("result")).select("id", "result.*")
        np.testing.assert_array_equal(collect_predictions(scored), expected)
