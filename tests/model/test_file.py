import json
import os
import pkgutil
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.file_mutation import rewrite_file
from support.small_models import (
    KINDS,
    build_image_model,
    build_tabular_model,
    build_text_model,
    make_tabular_rows,
)

from bigquant_spark.errors import ModelError
from bigquant_spark.model import load, versions
from bigquant_spark.native.descriptors import WeightDescriptor
from bigquant_spark.ops import OPERATORS
from bigquant_spark.postprocessing import RawOutputs
from bigquant_spark.postprocessing.top_k import TopK
from bigquant_spark.preprocessing.text.chunking import Chunking
from bigquant_spark.runtime import evaluate

FIXTURES = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    build_tabular_model().save(tmp_path / "model.bq")
    return tmp_path / "model.bq"


def read_version(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["bigquant"])["format_version"]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_save_and_load_round_trip(kind, int8, tmp_path):
    model = KINDS[kind].build_model(int8)
    rows = KINDS[kind].make_rows(6)
    model.save(tmp_path / "first.bq")
    loaded = load(str(tmp_path / "first.bq"))
    np.testing.assert_equal(loaded.predict(rows), model.predict(rows))
    assert type(loaded) is type(model)
    assert (loaded.frontend, loaded.labels) == (model.frontend, model.labels)
    assert [node.precision_reason for node in loaded.graph.nodes] == [
        node.precision_reason for node in model.graph.nodes
    ]
    assert not int8 or loaded.report == model.report
    assert (
        loaded.content_hash
        == KINDS[kind].build_model(int8).content_hash
        != KINDS[kind].build_model(not int8).content_hash
    )
    loaded.save(tmp_path / "second.bq")
    assert (tmp_path / "second.bq").read_bytes() == (tmp_path / "first.bq").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_files_give_the_stored_outputs(kind):
    directory = FIXTURES / "format_1"
    model = load(directory / f"{kind}.bq")
    expected = json.loads((directory / "outputs.json").read_text())[kind]
    (batch,) = model.iterate_batches(KINDS[kind].make_rows(2))
    actual = evaluate(model.graph, batch)
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values.ravel(), expected[name], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", ["table", "image"])
def test_format_2_files_give_the_stored_bits(kind, kernel_set_name):
    """The table's first layer reads 7 bits, and the image model reduces JPEG files."""
    directory = FIXTURES / "format_2"
    model = load(directory / f"{kind}.bq")
    expected = json.loads((directory / "outputs.json").read_text())[kind]
    np.testing.assert_array_equal(model.predict(KINDS[kind].make_rows(2)).ravel(), np.float32(expected))
    assert kind == "table" or model.frontend.reduce_jpeg


@pytest.mark.parametrize("kind", ["int16", "fallback", "tokens"])
def test_format_3_files_give_the_stored_bits(kind, kernel_set_name):
    """int16 layers with a float row split; int8 with float weights and column names; int16 embedding tables."""
    directory = FIXTURES / "format_3"
    model = load(directory / f"{kind}.bq")
    case = json.loads((directory / "outputs.json").read_text())[kind]
    actual = model.predict(case["rows"])
    np.testing.assert_array_equal(
        actual["taste"] if kind == "tokens" else actual, np.float32(case["outputs"])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_loaded_model_is_independent_of_its_file(kind, path):
    model, rows = KINDS[kind].build_model(True), KINDS[kind].make_rows(6)
    model.save(path)
    content = path.read_bytes()
    loaded = load(path)
    path.write_bytes(bytes(len(content)))
    np.testing.assert_equal(loaded.predict(rows), model.predict(rows))
    loaded.save(path)
    assert path.read_bytes() == content


def test_load_rejects_a_file_that_is_modified_meanwhile(path, monkeypatch):
    monkeypatch.setattr("bigquant_spark.passes.verify_graph", lambda graph: os.utime(path, (0, 0)))
    with pytest.raises(ModelError, match="written to while it was being read"):
        load(path)


def test_load_gives_the_old_model_if_another_is_saved_meanwhile(path, monkeypatch):
    expected = build_tabular_model().content_hash
    loads = json.loads

    def parse_after_save(text):
        build_image_model().save(path)
        return loads(text)

    monkeypatch.setattr(json, "loads", parse_after_save)
    assert load(path).content_hash == expected


@pytest.mark.parametrize("step", ["json.loads", "hashlib.sha256", "bigquant_spark.passes.verify_graph"])
def test_load_rejects_a_file_that_is_truncated_meanwhile(path, step, monkeypatch):
    """`cp` first truncates its target, after which reading a mapped page raises SIGBUS."""
    original = pkgutil.resolve_name(step)

    def run_after_truncation(*arguments):
        path.write_bytes(b"")
        os.utime(path, (0, 0))
        return original(*arguments)

    monkeypatch.setattr(step, run_after_truncation)
    with pytest.raises(ModelError, match=r"truncated|written to"):
        load(path)


def test_checksum_matches_the_specification(path):
    rewrite_file(path, lambda header, tensors: None)
    assert load(path).content_hash == build_tabular_model().content_hash


def test_save_uses_default_permissions_and_leaves_no_temporary_file(path):
    (path.parent / "reference").touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE((path.parent / "reference").stat().st_mode)
    assert sorted(os.listdir(path.parent)) == ["model.bq", "reference"]


def test_failed_save_keeps_the_old_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    expected = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ModelError, match=r"Cannot save .*model\.bq: No space left"):
        build_image_model().save(path)
    assert path.read_bytes() == expected
    assert os.listdir(path.parent) == ["model.bq"]


def test_load_rejects_truncation_and_bit_flips(path):
    content = path.read_bytes()
    version_key = b'format_version\\":'
    version_index = content.index(version_key) + len(version_key)  # another version may be valid too
    for index in set(range(0, len(content), 3)) - {version_index}:
        path.write_bytes(content[:index])
        with pytest.raises(ModelError, match="truncated"):
            load(path)
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        with pytest.raises(ModelError, match=r"Cannot load .*model\.bq"):
            load(path)


def test_load_names_the_cause_for_other_files(path):
    with pytest.raises(ModelError, match="No such file"):
        load(path.with_name("missing.bq"))
    with pytest.raises(ModelError, match="directory"):
        load(path.parent)
    rewrite_file(path, lambda header, tensors: header.update(format_version=6))
    with pytest.raises(ModelError, match=r"format version 6.*Upgrade"):
        load(path)
    path.write_bytes(safetensors.numpy.save({"weight": np.zeros(3)}))
    with pytest.raises(ModelError, match=r"not a \.bq file"):
        load(path)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda model, tensors: model["graph"]["inputs"]["features"].update(shape=[7]),
        lambda model, tensors: model["graph"]["inputs"]["features"].update(shape=[2**40, 6]),
        lambda model, tensors: model["graph"]["nodes"].reverse(),
        lambda model, tensors: model["graph"]["nodes"][0].update(op="system"),
        lambda model, tensors: model["graph"]["nodes"][0]["weights"]["weight"].update(quant_params=None),
        lambda model, tensors: model["graph"].update(outputs={"logits": "nothing"}),
        lambda model, tensors: model.update(frontend={"kind": "Popen", "settings": {}}),
        lambda model, tensors: tensors.update({"1.bias": np.zeros(4, np.float32)}),
        lambda model, tensors: tensors.update({"1.weight.data": np.zeros((5, 15), np.int8)}),
        lambda model, tensors: tensors.update({"1.weight.sum_of_row": np.zeros(1, np.float32)}),
        lambda model, tensors: tensors.pop("0.bias"),
    ],
)
def test_load_rejects_an_invalid_graph_before_packing_weights(path, mutate, monkeypatch):
    rewrite_file(path, lambda header, tensors: mutate(header["model"], tensors))
    monkeypatch.setattr(
        WeightDescriptor, "pack_weights", lambda *arguments: pytest.fail("weights were packed")
    )
    with pytest.raises(ModelError, match="Cannot load"):
        load(path)


def test_load_rejects_an_unknown_setting(path):
    build_image_model().save(path)
    rewrite_file(path, lambda header, tensors: header["model"]["frontend"]["settings"].update(sharpen=True))
    with pytest.raises(ModelError, match=r"'sharpen'.*Upgrade"):
        load(path)


def test_format_4_file_gives_the_stored_predictions():
    directory = FIXTURES / "format_4"
    model = load(directory / "top_k.bq")
    assert model.postprocessor == TopK(2)
    assert (
        model.predict(make_tabular_rows(2)) == json.loads((directory / "outputs.json").read_text())["top_k"]
    )


@pytest.mark.parametrize("name", ["format_1/text", "format_3/fallback", "format_3/int16", "format_4/top_k"])
def test_saving_a_fixture_reproduces_its_content_hash(name, path):
    model = load(FIXTURES / f"{name}.bq")
    expected = model.content_hash
    model.save(path)
    assert model.content_hash == expected


def test_model_has_format_version_4_only_while_it_has_a_postprocessor(path):
    assert read_version(path) == 3
    expected = path.read_bytes()
    load(path).with_options(postprocessor=TopK(2)).save(path)
    assert read_version(path) == 4
    load(path).with_options(postprocessor=RawOutputs()).save(path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    "select_object",
    [
        lambda model: model,
        lambda model: model["graph"],
        lambda model: model["graph"]["inputs"]["features"],
        lambda model: model["graph"]["nodes"][0],
        lambda model: next(iter(model["graph"]["ranges"].values())),
        lambda model: model["graph"]["quant_params"],
    ],
)
def test_load_rejects_an_unknown_key(path, select_object):
    rewrite_file(path, lambda header, tensors: select_object(header["model"]).update(extension=1))
    with pytest.raises(ModelError, match="'extension'"):
        load(path)


def test_new_preprocessor_setting_needs_version_5(path):
    build_text_model().with_options(chunking=Chunking(overlap=1)).save(path)
    assert read_version(path) == 5


@pytest.mark.parametrize("name", ["attention", "image_windows", "top_k"])
def test_format_4_model_is_saved_in_version_4(name, path):
    load(FIXTURES / "format_4" / f"{name}.bq").save(path)
    assert read_version(path) == 4


def test_weight_that_version_4_readers_ignore_needs_version_5(path):
    model = load(FIXTURES / "format_4" / "attention.bq")
    node = next(node for node in model.graph.nodes if node.op == "attention")
    node.weights["position_indices"] = np.zeros(1, np.int32)
    model.save(path)
    assert read_version(path) == 5


def test_every_optional_attribute_has_a_version():
    attributes = {f"{op}.{key}" for op, operator in OPERATORS.items() for key in operator.optional_attrs}
    assert attributes <= set().union(*versions._FEATURES_BY_VERSION.values())
