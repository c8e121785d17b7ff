import numpy as np
import onnx
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, write_onnx_model, write_onnx_nodes

import bigquant_spark as bq
from bigquant_spark.importers.onnx import import_onnx


def write_linear_model(directory, weight):
    return write_onnx_nodes(directory, "float[N, 3] x", "y = MatMul(x, w)", w=weight)


@pytest.fixture
def model_with_external_data(tmp_path, rng):
    """The path of model/model.onnx, whose weight is in model/w.bin."""
    directory = tmp_path / "model"
    directory.mkdir()
    path = write_linear_model(directory, rng.normal(size=(3, 2)))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data_is_read_from_the_model_directory(model_with_external_data, rng):
    model = bq.import_model(model_with_external_data)
    assert_matches_onnx_runtime(model, model_with_external_data, {"x": rng.normal(size=(2, 3))})


@pytest.mark.parametrize("location", ["w.bin", "../w.bin", "{absolute_path}", "link.bin"])
def test_external_data_outside_the_model_directory_is_rejected(location, model_with_external_data, tmp_path):
    path = model_with_external_data
    moved_data = path.with_name("w.bin").rename(tmp_path / "w.bin")
    path.with_name("link.bin").symlink_to(moved_data)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(absolute_path=moved_data)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(bq.ModelError, match="external data"):
        bq.import_model(path)


def move_to_hub_cache(path, cache_directory):
    """Stores the files in the directory of `path` as huggingface_hub does, and returns the model's new path."""
    repository = cache_directory / "models--owner--name"
    snapshot = repository / "snapshots" / "0123abcd" / "onnx"
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for index, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(repository / "blobs" / f"blob{index}")
        (snapshot / file.name).symlink_to(f"../../../blobs/blob{index}")
    return snapshot / path.name


@pytest.mark.parametrize("is_blob_shared", [False, True])
def test_external_data_is_read_from_the_hub_cache(is_blob_shared, model_with_external_data, tmp_path):
    expected = bq.import_model(model_with_external_data).content_hash
    path = move_to_hub_cache(model_with_external_data, tmp_path / "hub")
    if is_blob_shared:
        blob = path.with_name("w.bin").resolve()
        (tmp_path / "hub/blobs/ab").mkdir(parents=True)
        blob.symlink_to(blob.rename(tmp_path / "hub/blobs/ab/abcd"))
    (tmp_path / "linked_hub").symlink_to("hub")
    for cache_name in ("hub", "linked_hub"):
        linked_path = tmp_path / cache_name / path.relative_to(tmp_path / "hub")
        assert bq.import_model(linked_path).content_hash == expected


@pytest.mark.parametrize("link", ["snapshots/0123abcd/onnx/w.bin", "blobs/blob1", "blobs"])
def test_link_out_of_the_hub_cache_is_rejected(link, model_with_external_data, tmp_path):
    path = move_to_hub_cache(model_with_external_data, tmp_path / "hub")
    link_path = tmp_path / "hub/models--owner--name" / link
    target = link_path.resolve().rename(tmp_path / "outside")
    link_path.unlink(missing_ok=True)
    link_path.symlink_to(target)
    with pytest.raises(bq.ModelError, match="external data"):
        bq.import_model(path)


@pytest.mark.parametrize("location", ["../../../blobs/blob1", "{absolute_path}"])
def test_location_of_a_hub_cache_blob_is_rejected(location, model_with_external_data, tmp_path):
    path = move_to_hub_cache(model_with_external_data, tmp_path / "hub")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(absolute_path=path.with_name("w.bin"))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(bq.ModelError, match="external data"):
        bq.import_model(path)


def test_model_in_memory_imports_like_its_file_and_is_unchanged(tmp_path, rng):
    text = """
        g (float[N, 3] x) => (float[N, 2] y) { y = own.Layer(x, w) }
        <domain: "own", opset_import: ["": 17]>
        Layer (x, w) => (y) { product = MatMul(x, w)  y = Relu(product) }
    """
    path = write_onnx_model(tmp_path, text, w=rng.normal(size=(3, 2)))
    proto = onnx.load(path)
    model = import_onnx(proto)
    assert proto == onnx.load(path)
    assert model.content_hash == bq.import_model(path).content_hash
    assert_matches_onnx_runtime(model, path, {"x": rng.normal(size=(2, 3))})


def test_model_in_memory_needs_its_external_data_loaded(model_with_external_data, monkeypatch):
    expected = bq.import_model(model_with_external_data).content_hash
    assert import_onnx(onnx.load(model_with_external_data)).content_hash == expected
    monkeypatch.chdir(model_with_external_data.parent)
    with pytest.raises(bq.ModelError, match=r"'w' .* external data that was not loaded"):
        import_onnx(onnx.load(model_with_external_data, load_external_data=False))


def test_empty_model_in_memory_is_rejected():
    with pytest.raises(bq.ModelError, match="no graph with an output"):
        import_onnx(onnx.ModelProto())


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_error_names_a_missing_or_corrupt_file(content, tmp_path):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(bq.ModelError, match=r"model\.onnx"):
        bq.import_model(tmp_path / "model.onnx")


def test_error_names_a_tensor_with_too_little_data(tmp_path):
    path = write_linear_model(tmp_path, np.ones((3, 2)))
    model = onnx.load(path)
    model.graph.initializer[0].dims[0] = 1 << 40
    onnx.save(model, path)
    with pytest.raises(bq.ModelError, match="'w' is corrupt"):
        bq.import_model(path)
