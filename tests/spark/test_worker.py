"""How often the workers load the model, how many rows each query scores, and what the workers import."""

import subprocess
import sys

import pytest
from pyspark.sql import functions as F
from support import small_models
from support.spy_model import SpyModel

import bigquant_spark as bq


@pytest.fixture
def model(tmp_path):
    return SpyModel.from_model(small_models.build_tabular_model(), tmp_path / "log")


def create_range_frame(spark, row_count, partition_count):
    features = F.array(*(F.sin(F.col("id") + n) for n in range(small_models.FEATURE_COUNT)))
    return spark.range(0, row_count, 1, partition_count).withColumn("features", features)


def test_worker_loads_model_once_across_tasks_and_queries(spark, model):
    for partition_count in 200, 2:
        scored = bq.score(create_range_frame(spark, 400, partition_count), model, "features")
        assert len(scored.select("prediction").collect()) == 400
    batches = model.read_events("rows")
    loads = [event["pid"] for event in model.read_events("loads")]
    assert sum(event["rows"] for event in batches) == 800
    assert sorted(loads) == sorted({event["pid"] for event in batches})
    assert len(loads) <= 6
    assert {event["threads"] for event in batches} == {1}


def test_query_scores_only_required_rows(spark, model, tmp_path):
    create_range_frame(spark, 1000, 1).withColumn("part", F.col("id") % 10).write.parquet(
        str(tmp_path / "rows")
    )
    df = spark.read.parquet(str(tmp_path / "rows"))
    scored = bq.score(df, model, "features")
    assert len(scored.select("id").collect()) == 1000
    assert model.pop_scored_row_count() == 0
    scored.show(5)
    assert model.pop_scored_row_count() == 6
    assert len(scored.where("part = 3").collect()) == model.pop_scored_row_count() == 100
    one_pass_rows = (
        bq.score(df, model, "features", one_pass=True).where("prediction[0] > 0 and part < 5").collect()
    )
    assert model.pop_scored_row_count() == 500
    assert one_pass_rows == scored.where("prediction[0] > 0 and part < 5").collect() != []


def test_two_score_calls_with_one_model_give_independent_results(spark, model):
    df = create_range_frame(spark, 20, 1).withColumn("other", F.reverse("features"))
    bq.predict_udf(model).asNondeterministic()
    first = bq.score(df, model, "features")
    both = bq.score(first, model, "other", output_column="a.`b").collect()
    assert model.pop_scored_row_count() == 40
    for inputs, results in ("features", "prediction"), ("other", "a.`b"):
        expected = model.predict([row[inputs] for row in both])
        assert [row[results] for row in both] == expected.tolist()


@pytest.mark.parametrize(
    ("module", "unexpected_modules"),
    [
        ("worker", ["pyarrow.fs", "pyarrow.parquet"]),
        ("io.binary_files.split", ["pyarrow.parquet"]),
        ("io.parquet.split", []),
    ],
)
def test_worker_modules_import_no_driver_dependencies(module, unexpected_modules):
    code = f"import sys, bigquant_spark.spark.{module}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())
    driver_modules = (
        "bigquant_spark.quantization",
        "bigquant_spark.spark.request",
        "pyspark.ml",
        "pandas",
        "PIL",
    )
    assert imported.intersection([*driver_modules, *unexpected_modules]) == set()
