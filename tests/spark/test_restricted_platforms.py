"""Scoring on platforms that lock their settings, and with partitions beyond Arrow's 2 GiB limit."""

import sys

import pytest
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F
from support import small_models
from support.spark_sessions import collect_predictions, create_feature_frame

import bigquant_spark as bq


def test_score_works_when_settings_are_unreadable_and_locked(spark, monkeypatch):
    get_setting = type(spark.conf).get

    def deny_access(conf, key, *value, **default):
        if sys._getframe(1).f_globals["__name__"].startswith("pyspark."):  # PySpark reads settings itself
            return get_setting(conf, key, *value, **default)
        raise AnalysisException(f"Configuration {key} is not available.")

    model = small_models.build_tabular_model()
    rows = small_models.make_tabular_rows(5)
    df = create_feature_frame(spark, rows)
    with monkeypatch.context() as patch:
        patch.setattr(type(spark.conf), "get", deny_access)
        patch.setattr(type(spark.conf), "set", deny_access)
        scored = bq.score(df, model, "features")
    assert collect_predictions(scored).tobytes() == model.predict(rows).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("udf", ["pandas", None])
def test_score_handles_partition_with_3_gb_of_images(spark, udf):
    model = small_models.build_image_model()
    (image,) = small_models.make_image_rows(1)
    # A PNG decoder stops before the padding.
    padding = F.repeat(F.format_string("%01024d", "id"), 4096).cast("binary")
    df = spark.range(0, 750, 1, 1).select(F.concat(F.lit(image), padding).alias("content"))
    actual = bq.score(df, model, "content", udf=udf).select("prediction").collect()
    assert [row.prediction for row in actual] == model.predict([image]).tolist() * 750
