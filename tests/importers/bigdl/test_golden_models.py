"""Models that BigDL 0.13.0 saved, against its outputs."""

import io
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.bigdl_files import GOLDEN_DIRECTORY, compute_relative_error

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.importers.bigdl import schema

FILE_STEMS = sorted(path.stem for path in GOLDEN_DIRECTORY.glob("*.bigdl"))
MODELS_WITH_INFERRED_SHAPE = ("mlp", "lenet5")


def load_golden_case(stem):
    name, kind = stem.split(".")
    golden = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    options = {} if name in MODELS_WITH_INFERRED_SHAPE else {"input_shape": golden["input"].shape[1:]}
    if kind == "split":
        options["weights"] = GOLDEN_DIRECTORY / f"{stem}.bin"
    return GOLDEN_DIRECTORY / f"{stem}.bigdl", options, golden


def assert_as_accurate_as_bigdl(actual, golden):
    bigdl_error = compute_relative_error(golden["quant_output"], golden["float_output"])
    assert compute_relative_error(actual, golden["float_output"]) <= max(bigdl_error, 0.01)


@pytest.mark.parametrize("stem", [stem for stem in FILE_STEMS if "quant" not in stem])
def test_float_model_matches_bigdl(stem):
    path, options, golden = load_golden_case(stem)
    actual = bq.import_model(path, **options).predict(golden["input"])
    assert compute_relative_error(actual, golden["float_output"]) < 1e-6


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("stem", FILE_STEMS)
def test_quantized_model_is_as_accurate_as_bigdl(stem, is_calibrated, rng):
    path, options, golden = load_golden_case(stem)
    x = golden["input"]
    rows = np.concatenate([x, rng.choice(x.ravel(), (60, *x.shape[1:]))]) if is_calibrated else None
    assert_as_accurate_as_bigdl(bq.quantize(path, rows, **options).predict(x), golden)


def collect_rows(data, statistics):
    return {(row.tobytes(), *values) for row, *values in zip(data, *statistics, strict=True)}


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("stem", [stem for stem in FILE_STEMS if "quant" in stem])
def test_quantize_preserves_stored_int8_weights(stem, is_calibrated, tmp_path):
    path, options, golden = load_golden_case(stem)
    bq.quantize(path, golden["input"] if is_calibrated else None, **options).save(tmp_path / "model.bq")
    model_rows = set()
    for node in bq.load(tmp_path / "model.bq").graph.nodes:
        if node.precision == "int8":
            data, *statistics = node.weights["weight"].stored
            data = data.transpose(0, 3, 1, 2) if node.op == "conv" else data
            model_rows |= collect_rows(data, statistics)
    root = schema.Module.FromString(path.read_bytes())
    (table,) = (entry.value.table for entry in root.attrs if entry.key == "global_storage")
    stored_tensors = [entry.value.tensor for entry in table.attrs if entry.value.tensor.is_quantized]
    assert stored_tensors
    for tensor in stored_tensors:
        rows = np.frombuffer(tensor.storage.blobs[0], np.int8).reshape(tensor.size[0], -1)
        statistics = np.array(tensor.storage.floats, np.float32).reshape(3, -1)
        assert collect_rows(rows, statistics) <= model_rows


def test_unknown_input_shape_is_requested_or_taken_from_calibration_rows():
    with pytest.raises(bq.InputError, match=r"input_shape=\(3, height, width\)"):
        bq.import_model(GOLDEN_DIRECTORY / "resnet_graph.float.bigdl")
    with pytest.raises(bq.InputError, match=r"input_shape=\(time, 12\)"):
        bq.quantize(GOLDEN_DIRECTORY / "lstm.float.bigdl")
    model = bq.quantize(
        GOLDEN_DIRECTORY / "lstm.float.bigdl", np.load(GOLDEN_DIRECTORY / "lstm.npz")["input"]
    )
    assert model.graph.inputs["input"].shape == (7, 12)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 32, 32), "81 output rows"),
        ((16, 16, 3), "3 channels"),
        ((1, 3, 16, 16), "expected 4 axes"),
        ((3, 0, 16), "shape of one row"),
        ((3, 10**6, 10**6), "the limit"),
    ],
)
def test_import_rejects_wrong_input_shape(shape, message):
    with pytest.raises(bq.BigQuantError, match=message):
        bq.import_model(GOLDEN_DIRECTORY / "resnet_graph.float.bigdl", input_shape=shape)


def test_image_options_make_model_take_encoded_images(rng):
    pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "png")
    path, options, _ = load_golden_case("inception_lrn.float")
    model = bq.import_model(
        path, resize=(32, 32), mean=0.5, std=0.25, channels="BGR", labels=list("abcdefghij")
    )
    x = (pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = bq.import_model(path, **options).predict(x)
    assert compute_relative_error(model.predict([encoded.getvalue()]), expected) < 1e-5
    assert (model.scores, model.labels[1]) == ("probabilities", "b")


@pytest.mark.classic
@pytest.mark.parametrize("stem", FILE_STEMS)
def test_job_scores_golden_model(stem, spark, tmp_path, monkeypatch):
    path, options, golden = load_golden_case(stem)
    flags = [f"--weights={options['weights']}"] if "weights" in options else []
    flags += ["--input-shape", *map(str, options["input_shape"])] if "input_shape" in options else []
    assert main(["quantize", str(path), "-o", str(tmp_path / "model.bq"), *flags]) == 0
    rows = golden["input"].reshape(len(golden["input"]), -1)
    pq.write_table(pa.table({"id": range(len(rows)), "features": list(rows)}), tmp_path / "in.parquet")
    paths = {"model": "model.bq", "input": "in.parquet", "output": "out"}
    arguments = [f"--{flag}={tmp_path / name}" for flag, name in paths.items()]
    monkeypatch.setattr(sys, "argv", ["score.py", *arguments, "--column=features"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(__file__).parents[3] / "jobs" / "score.py"), run_name="__main__")
    predictions = pq.read_table(tmp_path / "out").sort_by("id")["prediction"].to_pylist()
    assert_as_accurate_as_bigdl(np.array(predictions), golden)
