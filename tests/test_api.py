import ast
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.networks import build_mlp, make_features
from support.small_models import build_tabular_model, make_tabular_rows

import bigquant_spark as bq


def test_every_public_name_resolves():
    assert {"quantize", "import_model", "load", "compare", "score", "score_files", "predict_udf"} < set(
        dir(bq)
    )
    assert all(getattr(bq, name).__name__.removeprefix("bigquant_spark.") == name for name in bq.__all__)


def test_type_stub_imports_every_public_name():
    stub = ast.parse(Path(bq.__file__).with_suffix(".pyi").read_text())
    imports = [statement for statement in stub.body if isinstance(statement, ast.ImportFrom)]
    assert sorted(alias.name for statement in imports for alias in statement.names) == sorted(
        [*bq.__all__, "nn"]
    )


def test_star_import_does_not_bind_nn():
    assert "nn" not in bq.__all__


@pytest.mark.parametrize(
    "name", ["compare", "import_model", "inspect", "load", "profile", "quantize", "score"]
)
def test_public_function_has_a_signature(name):
    assert inspect.signature(getattr(bq, name)).parameters


def test_importing_the_package_imports_no_large_library():
    script = "import sys, bigquant_spark; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True).stdout
    assert not {"numpy", "pyarrow", "pyspark"} & set(loaded.split())


def test_quantized_model_saves_loads_and_compares(tmp_path):
    float_model = bq.FloatModel(build_mlp((48, 96, 2)).graph, labels=("ant", "bee"))
    rows = make_features(300)
    expected = float_model.predict(rows)
    with bq.quantize(float_model, calibration=rows) as model:
        model.save(tmp_path / "model.bq")
    loaded = bq.load(tmp_path / "model.bq")
    error = np.linalg.norm(loaded.predict(rows) - expected) / np.linalg.norm(expected)
    assert 0 < error < 0.05
    assert bq.compare(float_model, loaded, rows).outputs[0].relative_error == pytest.approx(error, rel=1e-3)
    assert loaded.labels == float_model.labels


def test_quantize_samples_a_dataframe_without_its_invalid_rows(spark, caplog):
    float_model = build_tabular_model(int8=False)
    rows = [None, [1.0], *make_tabular_rows(200).tolist()]
    df = spark.createDataFrame(list(enumerate(rows)), "id int, features array<float>")
    model = bq.quantize(float_model, calibration=df, columns="features")
    assert model.report["checked"]
    assert "a null input: 1 of all 202" in caplog.text
    assert "(wrong length): 1 of 201 sampled" in caplog.text
    assert bq.compare(float_model, model, df.select("features")).rows == 200
    assert bq.compare(float_model, model, df, columns="features", sample_size=50).rows == 50
    with pytest.raises(bq.InputError, match="takes 'features'"):
        bq.quantize(float_model, calibration=df.select("id"))


def test_arguments_that_would_be_ignored_are_rejected():
    with pytest.raises(bq.InputError, match="already quantized"):
        bq.quantize(build_tabular_model())
    with pytest.raises(bq.InputError, match="labels does not apply to a model with"):
        bq.quantize(build_tabular_model(int8=False), labels=["a"])
    with pytest.raises(bq.InputError, match="reduce_jpeg applies to a model that takes encoded images"):
        bq.import_model(bq.nn.Linear(4, 2), input_shape=[4], reduce_jpeg=True)
    with pytest.raises(bq.InputError, match="apply to a Spark DataFrame"):
        bq.quantize(build_tabular_model(int8=False), make_tabular_rows(9), columns="features")
