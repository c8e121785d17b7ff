"""Quantized models, made through the public API and cached until the code that makes them changes."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

import bigquant_spark as bq
from benchmarks import baseline_tuning, cache, subprocess_measurement
from benchmarks.baselines import ORT_FLOAT
from benchmarks.cache import compute_digest, compute_file_digest, get_or_compute_array, get_or_create_path
from benchmarks.data import Rows, slice_rows
from benchmarks.metrics import Accuracy, measure_accuracy
from benchmarks.models import Model

MODES = CALIBRATED, NO_DATA = "calibrated", "no-data"
_PACKAGES_UNUSED_BY_QUANTIZER = ("spark", "cli", "nn")


@functools.cache
def compute_build_digest(excluded_packages: tuple[str, ...] = ()) -> str:
    """A hash of the package's code and kernels."""
    root = Path(bq.__file__).parent
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".so"))
    return compute_digest(
        *(compute_file_digest(f) for f in files if f.relative_to(root).parts[0] not in excluded_packages)
    )


def _get_source(model: Model) -> str | Path:
    return (model.get_source or model.get_onnx_path)()


def import_float_model(model: Model) -> Any:
    return bq.import_model(_get_source(model), **model.get_import_options())


@functools.cache
def get_quantized_path(model: Model, mode: str, any_build: bool = False) -> Path:
    """The `.bq` file. With `any_build`, the newest cached file from any build."""
    source = model.get_source() if model.get_source else compute_file_digest(model.get_onnx_path())
    name = f"{model.name}-{compute_digest(source, model.get_import_options())}-{mode}"
    if any_build and (cached_paths := list(cache.get_cache_directory().glob(f"bigquant/*/{name}/model.bq"))):
        return max(cached_paths, key=lambda path: path.stat().st_mtime)

    def write_model(directory: Path) -> None:
        directory.mkdir()
        rows = model.load_calibration_rows() if mode == CALIBRATED else None
        metrics = subprocess_measurement.measure_in_subprocess(
            subprocess_measurement.measure_bigquant_quantization,
            _get_source(model),
            model.get_import_options(),
            rows,
            directory / "model.bq",
        )
        (directory / "cost.json").write_text(json.dumps(metrics))

    return (
        get_or_create_path(
            f"bigquant/{compute_build_digest(_PACKAGES_UNUSED_BY_QUANTIZER)}/{name}", write_model
        )
        / "model.bq"
    )


def read_quantization_cost(path: Path) -> subprocess_measurement.Metrics:
    """The CPU time and peak memory that quantizing the model at `path` took."""
    return json.loads(path.with_name("cost.json").read_text())


@functools.lru_cache(maxsize=len(MODES))
def load_model(path: Path) -> Any:
    return bq.load(path)


def _predict_first_output(model: Any, rows: Rows) -> np.ndarray:
    """Accuracy is measured on a model's first output, which for a detector is its scores."""
    outputs = model.predict(rows, threads=1)
    return next(iter(outputs.values())) if isinstance(outputs, dict) else outputs


def get_outputs(model: Any, rows: Rows) -> np.ndarray:
    """Cached across builds, for as long as the content hash and the first rows' outputs are unchanged."""
    first_outputs = _predict_first_output(model, slice_rows(rows, slice(4)))
    name = f"bigquant/outputs/{model.content_hash[:12]}-{compute_digest(rows, first_outputs)}"
    return get_or_compute_array(name, lambda: _predict_first_output(model, rows))


@functools.cache
def get_accuracy(model: Model, path: Path) -> Accuracy:
    """Against the same reference as the baselines: float32 ONNX Runtime."""
    dataset = model.load_validation_set()
    expected = baseline_tuning.get_outputs(model, ORT_FLOAT, dataset.rows)
    actual = get_outputs(load_model(path), dataset.rows)
    if model.family == "text":  # the baselines' exports always end in an L2 normalization
        actual = actual / np.linalg.norm(actual, axis=1, keepdims=True)
    return measure_accuracy(actual, expected, dataset)
