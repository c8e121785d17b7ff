"""Structs, groups of columns and missing values through Spark, and the models that come with a DataFrame."""

import json

import numpy as np
import pytest
from pyspark.ml.classification import MultilayerPerceptronClassifier
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from support.spark_sessions import collect_predictions

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.imputation import Imputation
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.spark.sampling import sample_rows

# "height" and "size" are also fields of Spark's image and vector structs, where they are integers.
NAMES = ["id", "height", "size", "color"]
ROWS = [(0, 1.5, 2.5, "green"), (1, None, 3.5, None), (2, 4.5, None, "red")]
EXPECTED = [[1.5, 2.5, 1], [-1, 3.5, 2], None]
COLUMN_GROUPS = {"color": "color", "numbers": ["height", "size"]}


@pytest.fixture(scope="module")
def model():
    """Returns its inputs. It imputes the first number and the color."""
    builder = GraphBuilder()
    numbers = builder.add_input("numbers", "float32", (2,))
    color = builder.add_node("cast", builder.add_input("color", "int32", (1,)), dtype="float32")
    graph = builder.build_graph({"y": builder.add_node("concat", numbers, color, axis=-1)})
    fill_values = ("numbers", (-1.0, None)), ("color", (2,))
    return bq.FloatModel(graph, Imputation(("color",), ("red", "green", "?"), fill_values))


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(ROWS, "id int, height double, size double, color string").coalesce(1)


def list_predictions(scored):
    return [row.prediction for row in sorted(scored.collect(), key=lambda row: int(row.id))]


@pytest.mark.parametrize("udf", ["arrow", "pandas"])
def test_groups_and_structs_supply_named_inputs(df, model, udf):
    assert list_predictions(bq.score(df, model, COLUMN_GROUPS, udf=udf)) == EXPECTED
    features = F.struct("color", F.struct("height", "size").alias("numbers"))
    assert (
        list_predictions(bq.score(df.select("id", features.alias("row")), model, "row", udf=udf)) == EXPECTED
    )
    structs = df.withColumn("numbers", F.struct("height", "size"))
    assert list_predictions(bq.score(structs, model, ["numbers", "color"], udf=udf)) == EXPECTED


def test_group_of_the_wrong_length_is_rejected(df, model):
    with pytest.raises(bq.InputError, match=r"columns\['color'\] lists 2 columns"):
        bq.score(df, model, {"numbers": "height", "color": ["size", "color"]})


def test_calibration_sample_keeps_the_rows_that_are_imputed(df, model):
    sample = sample_rows(df, COLUMN_GROUPS, 10, model)
    assert sorted(sample["size"].to_pylist()) == [2.5, 3.5]


@pytest.mark.classic
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_missing_values_in_text_files_are_imputed(spark, model, suffix, tmp_path):
    if suffix == "csv":
        lines = [",".join("" if value is None else str(value) for value in row) for row in [NAMES, *ROWS]]
    else:
        lines = [json.dumps(dict(zip(NAMES, row, strict=True))) for row in ROWS]
    path = tmp_path / f"rows.{suffix}"
    path.write_text("\n".join(lines))
    plan = InputSource.from_name(spark, str(path), model).plan_scoring(ScoringRequest(model, COLUMN_GROUPS))
    assert list_predictions(plan.score_rows(None)) == EXPECTED


@pytest.fixture(scope="module")
def vectors(spark):
    rows = np.random.default_rng(0).normal(size=(40, 4))
    labeled = [(index, float(index % 3), Vectors.dense(row)) for index, row in enumerate(rows)]
    return spark.createDataFrame(labeled, ["id", "label", "inputs"]).coalesce(1)


def test_mllib_perceptron_matches_its_probabilities(vectors):
    source = MultilayerPerceptronClassifier(featuresCol="inputs", layers=[4, 6, 5, 3], maxIter=3, seed=0).fit(
        vectors
    )
    expected = [row.probability.toArray() for row in source.transform(vectors).orderBy("id").collect()]
    model = bq.import_model(source)
    assert (model.labels, list(model.graph.inputs)) == (("0", "1", "2"), ["inputs"])
    np.testing.assert_allclose(collect_predictions(bq.score(vectors, model, "inputs")), expected, atol=1e-6)
    with pytest.raises(bq.ModelError, match="thresholds"):
        bq.import_model(source.setThresholds([0.2, 0.3, 0.5]))


@pytest.mark.slow
def test_torch_module_takes_its_input_shape_from_a_dataframe(vectors):
    torch = pytest.importorskip("torch")
    source = torch.nn.Linear(4, 2)
    model = bq.quantize(source, calibration=vectors, columns="inputs")
    rows = np.array([row.inputs.toArray() for row in vectors.collect()], np.float32)
    np.testing.assert_allclose(model.predict(rows), source(torch.tensor(rows)).detach(), atol=0.05)
