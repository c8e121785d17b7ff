"""Each source that cannot be imported gets a message that says what to do."""

import collections

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.small_models import build_tabular_model

import bigquant_spark as bq


@pytest.mark.parametrize(
    ("filename", "advice"),
    [
        ("model.pt", "torch.export.save"),
        ("model.PTH", "pass the module"),
        ("model.pkl", "load it yourself"),
        ("model.joblib", "scikit-learn estimator"),
        ("model.h5", 'format="onnx"'),
        ("model.keras", 'format="onnx"'),
        ("model.tflite", "tf2onnx"),
        ("model.gguf", "Hugging Face id"),
        ("model.bq", "bigquant_spark.load"),
    ],
)
def test_unsupported_file_is_rejected_with_advice(filename, advice, tmp_path):
    (tmp_path / filename).write_bytes(b"content")
    with pytest.raises(bq.InputError, match=advice):
        bq.import_model(tmp_path / filename)


@pytest.mark.parametrize(("filename", "advice"), [("saved_model.pb", "tf2onnx"), ("MLmodel", "load_model")])
def test_unsupported_directory_is_rejected_with_advice(filename, advice, tmp_path):
    (tmp_path / filename).touch()
    with pytest.raises(bq.InputError, match=advice):
        bq.import_model(tmp_path)


def create_instance(module_name, class_name):
    return type(class_name, (), {"__module__": module_name})()


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (collections.OrderedDict(weight=np.ones(2)), "load_state_dict"),
        (create_instance("keras.src.models", "Sequential"), 'format="onnx"'),
        (create_instance("xgboost.core", "Booster"), "trees have no matrix products"),
        (create_instance("pyspark.ml.pipeline", "PipelineModel"), "one of its stages"),
        (create_instance("pyspark.ml.classification", "GBTClassificationModel"), "only MLlib model"),
        (b"content", "onnx.load_from_string"),
        (None, "Pass a path"),
    ],
)
def test_unsupported_object_is_rejected_with_advice(source, advice):
    with pytest.raises(bq.InputError, match=f"has the type {type(source).__name__}.*{advice}"):
        bq.quantize(source)


def test_imported_model_is_not_imported_again():
    with pytest.raises(bq.InputError, match="already imported"):
        bq.import_model(build_tabular_model())


def test_onnx_model_in_memory_is_a_source():
    values = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 2])] for name in "xy")
    source = helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", *values))
    assert bq.quantize(source).predict([[-1, 2]]).tolist() == [[0, 2]]
