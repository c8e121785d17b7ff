"""How a model reaches the workers."""

import os
import re

import numpy as np
import pytest
from support.spark_sessions import collect_predictions, create_feature_frame
from support.spy_model import SpyModel, build_wide_model

import bigquant_spark as bq
from bigquant_spark.spark.session import is_connect


def test_broadcast_model_is_memory_mapped_by_workers(spark, tmp_path):
    model = SpyModel.from_model(bq.quantize(build_wide_model(64, 1024, 1100, 3)), tmp_path / "log")
    rows = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    scored = bq.score(create_feature_frame(spark, rows), model, "features")
    assert collect_predictions(scored).tobytes() == model.predict(rows).tobytes()
    if os.path.isdir("/proc"):
        with open(f"/proc/{model.read_events('loads')[0]['pid']}/maps") as maps:
            mapped_paths = re.findall(r"/bigquant/[^/]+/(\S+)$", maps.read(), re.MULTILINE)
        assert "model" in mapped_paths
        assert len(set(mapped_paths)) > 1  # the packed weights


def test_broadcast_falls_back_to_closure_if_workers_cannot_read_artifacts(spark, monkeypatch):
    if not is_connect(spark):
        pytest.skip("only Spark Connect sends artifacts: pass --connect")
    monkeypatch.setattr(spark, "addArtifact", lambda *paths, **options: None)
    model = build_wide_model(2, 600, 600)
    rows = np.ones((2, 2), np.float32)
    scored = bq.score(create_feature_frame(spark, rows), model, "features")
    assert collect_predictions(scored).tobytes() == model.predict(rows).tobytes()
