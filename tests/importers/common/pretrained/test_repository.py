import pytest
from support.checkpoints import create_pooling_module, write_bert, write_modules

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers import import_model


@pytest.fixture
def directory(tmp_path):
    return write_bert(tmp_path / "model")


@pytest.mark.parametrize("target", ["missing", "modules.json"], ids=["dangling", "loop"])
def test_unreadable_optional_file_is_not_treated_as_absent(directory, target):
    (directory / "modules.json").symlink_to(target)
    with pytest.raises(ModelError, match=r"modules\.json of .* cannot be read"):
        import_model(directory)


def test_encoder_may_be_in_subdirectory_but_not_outside_repository(directory, tmp_path):
    repository = tmp_path / "legacy"
    write_bert(repository / "0_Transformer")
    modules_path = write_modules(repository, create_pooling_module()) / "modules.json"
    modules_path.write_text(modules_path.read_text().replace('""', '"0_Transformer"'))
    assert import_model(repository).content_hash == import_model(directory).content_hash
    modules_path.write_text(modules_path.read_text().replace("0_Transformer", "../model"))
    with pytest.raises(ModelError, match="outside the model"):
        import_model(repository)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "vocab.txt"])
def test_error_names_missing_file(directory, filename):
    (directory / filename).unlink()
    with pytest.raises(ModelError, match=f"has no .*({filename}|vocabulary file)"):
        import_model(directory)


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("config.json", "not valid JSON"),
        ("model.safetensors", "corrupt"),
        ("tokenizer.json", "not valid JSON"),
    ],
)
def test_error_names_corrupt_file(directory, filename, message):
    (directory / filename).write_text('{"truncated": ')
    with pytest.raises(ModelError, match=f"{filename} of .* is {message}"):
        import_model(directory)


def test_import_rejects_invalid_source(directory):
    for source, message in [
        (directory / "missing", "no model directory"),
        (str(directory / "missing"), "no model directory"),
        ("./missing", "no model directory"),
        ("not an id", "neither a model directory nor a Hugging Face id"),
        (directory / "model.safetensors", "Pass the directory"),
        (7, "has the type int"),
    ]:
        with pytest.raises((InputError, ModelError), match=message):
            import_model(source)
