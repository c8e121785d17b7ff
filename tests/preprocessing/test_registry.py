import sys
from dataclasses import dataclass

import pyarrow as pa
import pytest
from support.file_mutation import rewrite_file
from support.small_models import build_tabular_model

import bigquant_spark as bq
from bigquant_spark.preprocessing.registry import decode_processor, encode_processor


@bq.register_processor("test.rounding", keys=("digits", "shape"))
@dataclass(frozen=True)
class Rounding(bq.Postprocessor):
    digit_count: int
    shape: tuple = ()

    def get_prediction_type(self, signature):
        return pa.float32()

    def build_predictions(self, signature, outputs):
        return pa.array(outputs.arrays["logits"][:, 0].round(self.digit_count))


def test_settings_are_stored_under_their_registered_keys():
    assert encode_processor(Rounding(2)) == {"kind": "test.rounding", "settings": {"digits": 2, "shape": ()}}
    assert decode_processor(bq.Postprocessor, kind="test.rounding", settings={"digits": 2}) == Rounding(2)


def test_load_restores_tuple_settings(tmp_path):
    build_tabular_model().with_options(postprocessor=Rounding(2, (1, (2, 3)))).save(tmp_path / "model.bq")
    assert bq.load(tmp_path / "model.bq").postprocessor == Rounding(2, (1, (2, 3)))


@pytest.mark.parametrize("key", ["frontend", "postprocessor"])
@pytest.mark.parametrize("kind", ["importable_module", "importable_module.Class", "importable_module:Class"])
def test_load_never_imports_a_module_that_the_file_names(key, kind, tmp_path, monkeypatch):
    (tmp_path / "importable_module.py").write_text("class Class: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "model.bq"
    build_tabular_model().save(path)
    rewrite_file(path, lambda header, tensors: header["model"].update({key: {"kind": kind, "settings": {}}}))
    with pytest.raises(bq.ModelError, match=f"'{kind}' is not registered"):
        bq.load(path)
    assert "importable_module" not in sys.modules


def test_postprocessor_is_not_loaded_as_a_preprocessor():
    with pytest.raises(bq.ModelError, match="preprocessor 'TopK' is not registered"):
        decode_processor(bq.Preprocessor, kind="TopK", settings={"k": 1})


def test_save_rejects_an_unregistered_subclass_and_a_setting_that_is_not_json(tmp_path):
    class Subclass(Rounding):
        pass

    with pytest.raises(bq.ModelError, match="Subclass is not registered"):
        build_tabular_model().with_options(postprocessor=Subclass(2)).save(tmp_path / "model.bq")
    with pytest.raises(bq.ModelError, match="only JSON values, not the set"):
        build_tabular_model().with_options(postprocessor=Rounding(2, {1})).save(tmp_path / "model.bq")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("test.rounding", None, "already registered"),
        ("Categories", None, "already registered"),
        ("test.other", ("digits",), "one distinct key for each"),
    ],
)
def test_register_processor_rejects_a_used_name_and_mismatched_keys(name, keys, message):
    @dataclass(frozen=True)
    class Other(Rounding):
        pass

    with pytest.raises(bq.InputError, match=message):
        bq.register_processor(name, keys=keys)(Other)


def test_register_processor_rejects_a_class_that_is_not_a_dataclass():
    with pytest.raises(bq.InputError, match="Other is not a dataclass"):
        bq.register_processor("test.other")(type("Other", (Rounding,), {}))


def test_repeated_definition_replaces_the_registered_class():
    for _ in range(2):

        @bq.register_processor("test.redefined")
        @dataclass(frozen=True)
        class Redefined(Rounding):
            pass

    actual = decode_processor(bq.Postprocessor, kind="test.redefined", settings={"digit_count": 1})
    assert type(actual) is Redefined
