"""The Arrow settings that scoring changes. io/test_scan_batch_size.py covers the size limits."""

import pytest
from support import small_models

import bigquant_spark as bq


@pytest.mark.parametrize(("user_value", "expected"), [("true", "true"), (None, "false")])
def test_score_disables_columnar_input_unless_user_set_it(spark, user_value, expected):
    key = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
    spark.conf.unset(key)
    try:
        if user_value:
            spark.conf.set(key, user_value)
        bq.score(spark.createDataFrame([], "x array<float>"), small_models.build_tabular_model(), "x")
        assert spark.conf.get(key) == expected
    finally:
        spark.conf.unset(key)
