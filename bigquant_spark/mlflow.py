"""The MLflow flavor, which needs the `mlflow` extra. A logged model also loads with `mlflow.pyfunc.load_model`."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlflow
import mlflow.artifacts
import mlflow.models
import mlflow.pyfunc

from bigquant_spark import __version__
from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.model import FloatModel, Model, QuantizedModel, load

__all__ = ["FLAVOR_NAME", "load_model", "log_model", "save_model"]

FLAVOR_NAME = "bigquant_spark"

_MODEL_FILE = "model.bq"
_REPORT_FILE = "accuracy.json"
_DATA_DIRECTORY = "data"  # where pyfunc copies the model file


def save_model(
    model: Model,
    path: str | os.PathLike[str],
    *,
    pip_requirements: Sequence[str] | str | None = None,
    extra_pip_requirements: Sequence[str] = (),
    mlflow_model: mlflow.models.Model | None = None,
    **options: Any,
) -> None:
    """Saves a model as an MLflow model directory, with its accuracy report in `accuracy.json`.

    Args:
        model: A float or quantized model.
        path: A local directory that does not exist or is empty.
        pip_requirements: The environment's requirements. The default is this release of bigquant_spark.
        extra_pip_requirements: Requirements to add to the default.
        mlflow_model: The MLflow model to add the flavor to, which `log_model` supplies.
        **options: Options of `mlflow.pyfunc.save_model`, such as `signature`, `input_example` and `metadata`.

    Raises:
        InputError: `model` is not a model of this package.
    """
    _check_model(model)
    if pip_requirements is not None and extra_pip_requirements:
        raise InputError("Pass either pip_requirements or extra_pip_requirements, not both.")
    if pip_requirements is None and options.get("conda_env") is None:
        pip_requirements = [f"bigquant_spark=={__version__}", *extra_pip_requirements]
    mlflow_model = mlflow_model or mlflow.models.Model()
    mlflow_model.add_flavor(
        FLAVOR_NAME, version=__version__, data=f"{_DATA_DIRECTORY}/{_MODEL_FILE}", **_describe_model(model)
    )
    with tempfile.TemporaryDirectory() as directory:
        model_path = os.path.join(directory, _MODEL_FILE)
        model.save(model_path)
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=__name__,
            data_path=model_path,
            mlflow_model=mlflow_model,
            pip_requirements=pip_requirements,
            **options,
        )
    if isinstance(model, QuantizedModel):
        Path(path, _REPORT_FILE).write_text(json.dumps(model.report, indent=2) + "\n")


def log_model(model: Model, name: str = "model", **options: Any) -> mlflow.models.model.ModelInfo:
    """Logs a model. Its hash and source become parameters, and its accuracy figures become metrics.

    If no run is active, this creates one and ends it.

    Args:
        model: A float or quantized model.
        name: The logged model's name.
        **options: Options of `save_model`, and of `mlflow.models.Model.log`, such as `registered_model_name`.

    Returns:
        MLflow's description of the logged model, whose `model_uri` `load_model` takes.
    """
    _check_model(model)
    options["params"] = _describe_model(model) | (options.get("params") or {})
    has_run = mlflow.active_run() or options.get("run_id")
    with contextlib.nullcontext() if has_run else mlflow.start_run():
        info = mlflow.models.Model.log(None, sys.modules[__name__], name=name, model=model, **options)
        if metrics := _collect_metrics(model):
            mlflow.log_metrics(metrics, run_id=info.run_id, model_id=info.model_id)
    return info


def load_model(model_uri: str, dst_path: str | None = None) -> FloatModel | QuantizedModel:
    """Loads a model that `log_model` or `save_model` wrote. It runs no code from the MLflow model.

    Args:
        model_uri: A directory, or any model URI of MLflow, such as `models:/churn/3`.
        dst_path: An existing local directory to download into. The default is a temporary one.

    Raises:
        ModelError: The MLflow model lacks this flavor, or its model file is damaged.
    """
    directory = mlflow.artifacts.download_artifacts(os.fspath(model_uri), dst_path=dst_path)
    flavors = mlflow.models.Model.load(directory).flavors
    if FLAVOR_NAME not in flavors:
        raise ModelError(
            f"The MLflow model {model_uri} has the flavors {sorted(flavors)}, and not {FLAVOR_NAME}."
        )
    return load(os.path.join(directory, _DATA_DIRECTORY, _MODEL_FILE))


class _PyfuncModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        return self._model.predict(model_input)


def _load_pyfunc(data_path: str) -> _PyfuncModel:
    """MLflow calls this function by name."""
    return _PyfuncModel(load(data_path))


def _check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"model must be the result of quantize, load or import_model, not a {type(model).__name__}."
        )


def _describe_model(model: Model) -> dict[str, str]:
    source, revision = model.source or (None, None)
    entries = {"content_hash": model.content_hash, "source": source, "revision": revision}
    return {name: value for name, value in entries.items() if value is not None}


def _collect_metrics(model: Model) -> dict[str, float]:
    report = model.report if isinstance(model, QuantizedModel) else {}
    metrics = {name: report.get(name) for name in ("relative_error", "tolerance", "top1_agreement")}
    if task := report.get("task"):
        metrics[task["metric"]] = task["agreement"]
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
