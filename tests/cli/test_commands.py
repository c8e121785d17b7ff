"""The commands, as far as they run without Spark."""

import shlex
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import small_models

import bigquant_spark as bq
from bigquant_spark.cli import main, package, quantize, score

SCORE = ["score", "--model", "model.bq", "--input", "rows", "--output", "scores"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_models.build_tabular_model().save("model.bq")


def test_quantize_forwards_the_import_options():
    text = """<ir_version: 8, opset_import: ["" : 17]>
    pool (float[N, 3, 8, 8] image, float gain) => (float[N, 3] y) {
        mean = ReduceMean <axes = [2, 3], keepdims = 0> (image)
        y = Mul(mean, gain)
    }"""
    onnx.save(onnx.parser.parse_model(text), "pool.onnx")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Path("options.toml").write_text("mean = [0.1, 0.2, 0.3]\nstd = 0.5\ncrop = 7\nconstants = { gain = 2 }")
    options = ["--config", "options.toml", "--labels", "labels.txt", "--resize", "10", "--crop", "8", "8"]
    assert main(["quantize", "pool.onnx", "-o", "pool.bq", "--reduce-jpeg", *options]) == 0
    import_options = {"resize": 10, "crop": 8, "mean": (0.1, 0.2, 0.3), "std": 0.5, "constants": {"gain": 2}}
    expected = bq.quantize("pool.onnx", labels=["red", "green", "blue"], reduce_jpeg=True, **import_options)
    assert "reduce_jpeg=True" in bq.inspect(bq.load("pool.bq")).preprocessing
    assert bq.load("pool.bq").content_hash == expected.content_hash


def test_config_file_accepts_booleans_and_a_shape_for_each_input(monkeypatch):
    parsed = []
    monkeypatch.setattr(quantize, "run", parsed.append)
    Path("options.toml").write_text("constants = { training = false }\ninput_shape = [[3, 8], [5]]")
    main(["quantize", "source", "-o", "new.bq", "--config", "options.toml"])
    assert parsed[0].constants == [("training", False)]
    assert parsed[0].input_shape == [[[3], [8]], [[5]]]


def test_quantize_calibrates_on_a_numpy_file():
    text = """<ir_version: 8, opset_import: ["" : 17]>
    layer (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "layer.onnx")
    np.save("rows.npy", np.random.default_rng(0).normal(size=(200, 2)))
    assert main(["quantize", "layer.onnx", "--calibration", "rows.npy", "-o", "layer.bq"]) == 0
    assert bq.load("layer.bq").report["checked"]


def test_quantize_takes_a_bigdl_input_shape_from_a_numpy_file(pytestconfig):
    source = pytestconfig.rootpath / "tests/data/bigdl/resnet_graph.float.bigdl"
    np.save("rows.npy", np.random.default_rng(0).normal(size=(16, 3, 16, 16)))
    assert main(["quantize", str(source), "--calibration", "rows.npy", "-o", "resnet.bq"]) == 0
    assert bq.load("resnet.bq").graph.inputs["input"].shape == (3, 16, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "missing.onnx", "-o", "model.bq"], "add --overwrite"),
        (["quantize", "m.onnx", "-o", "bad.toml", "--overwrite"], "not a .bq file"),
        (["quantize", "m.onnx", "-o", "new.bq", "--column", "x"], "--calibration, which is missing"),
        ([*SCORE, "--model", "damaged.bq"], "damaged.bq"),
        ([*SCORE, "--config", "model.bq"], "not valid TOML"),
        (["inspect", "model.bq", "--max-length", "8"], "max_length applies on import"),
        (["package", "-o", "libs.zip"], "end --output libs.zip with .tar.gz"),
    ],
)
def test_invalid_arguments_exit_with_a_message(arguments, message, capsys):
    Path("bad.toml").write_text("colum = 'x'")
    Path("damaged.bq").write_bytes(Path("model.bq").read_bytes()[:-9])
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_missing_java_is_reported_without_a_traceback(monkeypatch):
    monkeypatch.setenv("JAVA_HOME", "no-such-directory")
    for arguments in SCORE, ["doctor"]:
        run = subprocess.run(
            [sys.executable, "-m", "bigquant_spark.cli", *arguments], capture_output=True, text=True
        )
        assert run.returncode == 1
        assert "Spark needs Java 17 or newer, and JAVA_HOME is no-such-directory" in run.stdout + run.stderr
        assert "Traceback" not in run.stderr


def test_package_includes_every_kernel_set():
    assert main(["package", "--no-libraries"]) == 0
    with tarfile.open("bigquant.tar.gz") as archive:
        names = {name.partition(".")[0] for name in archive.getnames()}
    assert names >= {f"bigquant_spark/native/_kernels_{name}" for name in bq.available_kernel_sets()}
    assert {"bigquant_spark/spark/worker", "lazy_loader/__init__", "simplejpeg/_jpeg"} <= names
    assert "numpy/__init__" not in names


def test_package_includes_the_imports_of_fallback_operators():
    expected = {"onnx/reference/__init__.py", "google/protobuf/message.py", "ml_dtypes/__init__.py"}
    assert expected <= package._list_library_files(package._WORKER_LIBRARIES).keys()


def test_version_flag_prints_the_project_version(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bigquant {project['version']}\n"


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        ("input_shape = [3, 8]", "--input-shape 3 8"),
        ("input-shapes = { x = [16, 2], y = [3] }", "--input-shapes x=[16,2] y=[3]"),
        ("column = 'a,b'", "--column a b"),
        ("column = ['größe', 'b']", "--column größe b"),
        ("mean = [-0.5, 1e-3]\nstd = 2", "--mean -0.5 0.001 --std 2"),
        ("overwrite = true\npair = false\nnormalize = true", "--overwrite --no-pair --normalize"),
        ("overwrite = false", ""),
        ("prefix = '-query: '", "--prefix='-query: '"),
        ("prefix = ''", "--prefix="),
        ("output = 'overridden.bq'\ntolerance = 0.1", "--tolerance 0.1"),
    ],
)
def test_config_entries_equal_their_flags(entry, flags, monkeypatch):
    parsed = []
    monkeypatch.setattr(quantize, "run", parsed.append)
    Path("options.toml").write_text(entry, "utf-8")
    main(["quantize", "source", "-o", "new.bq", "--config", "options.toml"])
    main(["quantize", "source", "-o", "new.bq", *shlex.split(flags)])
    from_config, from_flags = map(vars, parsed)
    assert from_config | {"config": None} == from_flags


def test_config_file_supplies_required_flags_and_empty_lists(monkeypatch):
    parsed = []
    monkeypatch.setattr(score, "run", parsed.append)
    Path("options.toml").write_text("model = 'm.bq'\ninput = 'in'\noutput = 'out'\nkeep = []\ncolumn = ['a']")
    main(["score", "--column", "b", "--config", "options.toml"])
    assert (parsed[0].model, parsed[0].keep, parsed[0].column) == ("m.bq", [], ["b"])


def test_unknown_config_key_is_a_usage_error(capsys):
    Path("options.toml").write_text("colum = 'x'")
    with pytest.raises(SystemExit, match="2"):
        main([*SCORE, "--config", "options.toml"])
    assert "--colum=x" in capsys.readouterr().err
