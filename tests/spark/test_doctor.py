"""The checks of `bigquant doctor`."""

import sys

import pytest

from bigquant_spark.spark.doctor import check_driver, check_executors


@pytest.mark.classic
def test_check_executors_reports_python_version_mismatch(spark, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "pythonVer", "3.9")
    (result,) = check_executors(spark)
    assert not result.passed
    assert f"they run Python 3.{sys.version_info.minor}, and the driver runs" in result.detail
    assert "PYSPARK_PYTHON" in result.detail


def test_self_test_passes_on_driver_and_executors(spark):
    results = [check_driver(), *check_executors(spark)]
    assert len(results) > 1
    assert [result for result in results if not result.passed] == []
