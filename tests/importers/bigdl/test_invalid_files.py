"""Files that are corrupt, unsupported, or would exhaust memory."""

import contextlib

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY

import bigquant_spark as bq


def assert_import_raises(path, message, **options):
    with pytest.raises(bq.BigQuantError, match=message):
        bq.import_model(path, **options)


def test_one_error_lists_all_unsupported_classes(writer):
    root = writer.Sequential(
        writer.Cosine(),
        writer.TimeDistributed(layer=writer.Bottle(writer.Cosine())),
        writer.Recurrent(topology=writer.ConvLSTMPeephole()),
        writer.encode_module("ops.Gather"),
    )
    assert_import_raises(writer.save(root), r"Bottle, ConvLSTMPeephole, Cosine \(2 times\), ops.Gather")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\xac\xed\x00\x05sr", "saveModule"), (b"", "nor a BigDL model")],
    ids=["java", "empty"],
)
def test_import_explains_other_file_formats(tmp_path, content, message):
    (tmp_path / "model").write_bytes(content)
    assert_import_raises(tmp_path / "model", message)


def test_import_rejects_missing_file(tmp_path):
    assert_import_raises(tmp_path / "missing.bigdl", "Cannot read")


def test_import_rejects_option_of_another_format():
    assert_import_raises(GOLDEN_DIRECTORY / "mlp.float.bigdl", "no option tokenizer", tokenizer="x")


def test_import_rejects_missing_wrong_or_corrupt_weight_file(tmp_path):
    path = GOLDEN_DIRECTORY / "mlp.split.bigdl"
    assert_import_raises(path, "weights=")
    assert_import_raises(path, "does not belong", weights=GOLDEN_DIRECTORY / "lenet5.split.bin")
    assert_import_raises(path, "not a BigDL weight file", weights=path)
    content = (GOLDEN_DIRECTORY / "mlp.split.bin").read_bytes()
    for corrupt_content in content[:-1], content[:100] + b"?" + content[101:]:
        (tmp_path / "corrupt.bin").write_bytes(corrupt_content)
        assert_import_raises(path, "checksum", weights=tmp_path / "corrupt.bin")


@pytest.mark.parametrize(
    "layout",
    [
        {"offset": 2},
        {"offset": 0},
        {"strides": (4, 1)},
        {"strides": (-3, 1), "offset": 4},
        {"strides": (3,)},
        {"shape": (2, -3)},
        {"shape": (2**31 - 1, 2**31 - 1), "strides": (0, 0)},
    ],
)
def test_import_rejects_tensor_outside_its_storage(writer, layout):
    weight = writer.encode_tensor(np.ones((2, 3)), **layout)
    root = writer.Linear(parameters=[weight], inputSize=3, outputSize=2)
    assert_import_raises(writer.save(root), "malformed: a tensor")


def test_import_rejects_sizes_that_differ_from_the_weight(writer):
    root = writer.Linear(parameters=[np.ones((2, 3))], inputSize=3, outputSize=2**31 - 1)
    assert_import_raises(writer.save(root), r"weight has shape \(2, 3\)")


def test_import_rejects_nan_weight(writer):
    assert_import_raises(writer.save(writer.encode_linear(np.full((2, 3), np.nan))), "NaN")


def test_import_rejects_layers_along_the_batch_axis(writer):
    concat = writer.Concat(writer.Identity(), writer.Identity(), dimension=1)
    for root in concat, writer.Select(dimension=1, index=1), writer.Reverse(dim=1), writer.SoftMax():
        assert_import_raises(writer.save(root), "batch axis", input_shape=(3, 4))


@pytest.mark.parametrize("predecessor", ["b", "undefined"], ids=["cycle", "missing_node"])
def test_import_rejects_malformed_graph(writer, predecessor):
    root = writer.encode_graph(
        ["x"], ["b"], x=(writer.Input(),), a=(writer.CAddTable(), "x", predecessor), b=(writer.Tanh(), "a")
    )
    assert_import_raises(writer.save(root), "malformed", input_shape=3)


def test_import_rejects_edges_whose_indices_bigdl_lost(writer):
    split = writer.SplitTable(dimension=2, nInputDims=-1)
    root = writer.encode_graph(["x"], ["y"], x=(split,), y=(writer.CSubTable(), ("x", 1), ("x", 2)))
    assert_import_raises(writer.save(root), "only one index", input_shape=(2, 3))


def test_import_limits_module_nesting(writer):
    root = writer.Tanh()
    for _ in range(2000):
        root = writer.Sequential(root)
    assert_import_raises(writer.save(root), "nested less than 100")


def test_import_limits_table_nesting(writer):
    root = writer.Sequential(*[writer.ConcatTable(writer.Identity())] * 2000)
    assert_import_raises(writer.save(root), "nested more than", input_shape=3)


def test_import_limits_table_size(writer):
    doubling_layers = [writer.ConcatTable(writer.Identity(), writer.Identity()), writer.FlattenTable()]
    assert_import_raises(
        writer.save(writer.Sequential(*doubling_layers * 60)), "model exceeds", input_shape=3
    )


def test_import_limits_weight_sharing(writer):
    layer = writer.Linear(parameters=[writer.encode_tensor(np.eye(128))], inputSize=128, outputSize=128)
    assert_import_raises(writer.save(writer.Sequential(*[layer] * 1000)), "weights more than 64 times")


@pytest.mark.parametrize(("name", "shape"), [("gru.quant", (7, 12)), ("inception_lrn.quant", (3, 32, 32))])
def test_mutated_file_imports_or_raises_bigquant_error(name, shape, tmp_path, rng):
    content = np.fromfile(GOLDEN_DIRECTORY / f"{name}.bigdl", np.uint8)
    success_count = 0
    for _ in range(100):
        mutated = content.copy()
        mutated[rng.choice(np.flatnonzero(content < 32), 2)] = rng.integers(0, 128, 2)
        mutated.tofile(tmp_path / "mutated")
        with contextlib.suppress(bq.BigQuantError):
            bq.import_model(tmp_path / "mutated", input_shape=shape).predict(np.ones((1, *shape)))
            success_count += 1
    assert 0 < success_count < 100
