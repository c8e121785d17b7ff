"""Calibration samples from a DataFrame."""

import numpy as np
import pytest
from support import small_models
from support.spark_sessions import create_feature_frame

import bigquant_spark as bq
from bigquant_spark.spark.sampling import sample_rows


def test_sample_rows_covers_frame_and_excludes_invalid_rows(spark):
    rows = np.repeat(np.arange(400.0), 6).reshape(400, 6)
    rows[::9] = np.nan
    df = create_feature_frame(spark, rows).union(spark.sql("select 1, cast(null as array<float>)"))
    sample = sample_rows(df, "features", 50, small_models.build_tabular_model())
    row_ids = np.array(sample.column(0).to_pylist())[:, 0]
    assert len(set(row_ids)) == 50
    assert np.isfinite(row_ids).all()
    assert set(row_ids // 100) == {0, 1, 2, 3}
    with pytest.raises(bq.InputError, match="no valid row"):
        bq.quantize(small_models.build_tabular_model(int8=False), df.where("id = 0"), columns="features")
