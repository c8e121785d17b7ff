"""pyarrow plans a job of many files, and must find what Spark's reader does."""

import pytest
from support import small_models
from support.jobs import write_rows

from bigquant_spark.spark.io.parquet import source
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.request import ScoringRequest

pytestmark = pytest.mark.classic


@pytest.mark.parametrize(("pattern", "uses_pyarrow"), [("", True), ("*/*", True), ("*", False)])
def test_pyarrow_and_spark_plan_the_same_rows(spark, tmp_path, monkeypatch, pattern, uses_pyarrow):
    model = small_models.build_tabular_model()
    write_rows(tmp_path / "day=2027-01-01/store=007/a.parquet", range(2))
    write_rows(tmp_path / "day=2027-01-02/store=a%2Fb/a.parquet", range(2, 4), added=["a", "b"])

    def plan_rows():
        input_source = InputSource.from_name(spark, f"{tmp_path}/{pattern}", model)
        plan = input_source.plan_scoring(ScoringRequest(model, "features"))
        scored = plan.score_rows(None)
        return scored.dtypes, scored.collect(), plan.input_files, plan.describe_reader()

    expected = plan_rows()
    monkeypatch.setattr(source, "_MAX_FILES_FOR_SPARK", 1)
    if uses_pyarrow:
        monkeypatch.delattr(source, "open_with_spark")
    assert plan_rows() == expected
