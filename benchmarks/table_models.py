"""Trains typical tabular models with scikit-learn or PyTorch, and exports them to ONNX."""

import functools
import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import neural_network, pipeline, preprocessing

from benchmarks import data

SCALERS = {
    "standard": preprocessing.StandardScaler,
    "robust": preprocessing.RobustScaler,
    "minmax": preprocessing.MinMaxScaler,
    "none": None,
}
# Each seed has another architecture.
_HIDDEN_SIZES = ((100,), (256, 128), (64, 64, 32))
_TRAINING_STEPS = 800
_BATCH_SIZE = 200


class Table(NamedTuple):
    """Integer targets are classes. The first `train_count` rows are for training."""

    features: np.ndarray
    targets: np.ndarray
    train_count: int

    @property
    def is_classification(self) -> bool:
        return self.targets.dtype.kind == "i"


def _join_split(split: data.Split, train_count: int) -> Table:
    features = np.concatenate([split.train, split.test.rows])
    return Table(features, split.train_targets[:train_count], train_count)


def _load_working_hours() -> Table:
    """Adult as a regression of its last numeric column, hours per week."""
    features, _, train_count = load_table("adult")
    return Table(np.delete(features, 5, axis=1), features[:train_count, 5:6], train_count)


def _generate_forecast() -> Table:
    """Hourly air pressure near 1013 hPa: the next 12 values from the last 48."""
    rng = np.random.default_rng(0)
    hours = np.arange(16_000)
    weather = np.convolve(rng.normal(size=len(hours)), 0.985 ** np.arange(400))[: len(hours)]
    pressure = 1013 + weather + 2 * np.sin(hours * 2 * np.pi / 24) + rng.normal(0, 0.3, len(hours))
    windows = np.lib.stride_tricks.sliding_window_view(pressure.astype(np.float32), 60)
    return Table(windows[:, :48].copy(), windows[:8000, 48:].copy(), 8000)


TABLES = {
    "adult": lambda: _join_split(data.load_adult(), 20_000),
    "hours": _load_working_hours,
    "letter": lambda: _join_split(data.load_letter(), 10_000),
    "forecast": _generate_forecast,
}


@functools.cache
def load_table(name: str) -> Table:
    return TABLES[name]()


@dataclass(frozen=True)
class TableModel:
    library: str  # sklearn or torch
    table: str
    scaler: str
    seed: int

    def __str__(self) -> str:
        return f"{self.library}-{self.table}-{self.scaler}-{self.seed}"

    def fit_scaler(self) -> Any:
        features, _, train_count = load_table(self.table)
        scaler_type = SCALERS[self.scaler]
        return scaler_type and scaler_type().fit(features[:train_count])

    def export_onnx(self, directory: Path) -> None:
        """Writes `scaled.onnx`, which takes scaled features, and with a scaler `raw.onnx`, which includes it."""
        directory.mkdir()
        table = load_table(self.table)
        scaler = self.fit_scaler()
        features = table.features[: table.train_count]
        features = scaler.transform(features) if scaler else features
        targets = table.targets
        target_mean = 0.0
        target_std = 1.0
        if scaler and not table.is_classification:  # the last layer then restores the target's scale
            target_mean, target_std = float(targets.mean()), float(targets.std())
            targets = (targets - target_mean) / target_std
        train = _train_sklearn if self.library == "sklearn" else _train_torch
        with warnings.catch_warnings(action="ignore"):
            train(features, targets, (target_mean, target_std), scaler, self.seed, directory)


def _train_sklearn(
    features: np.ndarray,
    targets: np.ndarray,
    target_scaling: tuple[float, float],
    scaler: Any,
    seed: int,
    directory: Path,
) -> None:
    from skl2onnx import to_onnx

    is_classification = targets.dtype.kind == "i"
    network_type = neural_network.MLPClassifier if is_classification else neural_network.MLPRegressor
    epochs = _TRAINING_STEPS * _BATCH_SIZE // len(features)
    network = network_type(
        hidden_layer_sizes=_HIDDEN_SIZES[seed], learning_rate_init=3e-3, max_iter=epochs, random_state=seed
    )
    network.fit(features, targets.squeeze())
    mean, std = target_scaling
    network.coefs_[-1] *= std
    network.intercepts_[-1] = network.intercepts_[-1] * std + mean
    options = {id(network): {"zipmap": False}} if is_classification else None
    estimators = {"scaled": network} | ({"raw": pipeline.make_pipeline(scaler, network)} if scaler else {})
    for name, estimator in estimators.items():
        exported = to_onnx(estimator, features[:1], options=options)
        (directory / f"{name}.onnx").write_bytes(exported.SerializeToString())


def _train_torch(
    features: np.ndarray,
    targets: np.ndarray,
    target_scaling: tuple[float, float],
    scaler: Any,
    seed: int,
    directory: Path,
) -> None:
    import torch

    from benchmarks import exports

    torch.manual_seed(seed)
    is_classification = targets.dtype.kind == "i"
    output_size = targets.max() + 1 if is_classification else targets.shape[1]
    network = exports.build_mlp(features.shape[1], *_HIDDEN_SIZES[seed], output_size)
    loss = torch.nn.functional.cross_entropy if is_classification else torch.nn.functional.mse_loss
    epochs = _TRAINING_STEPS * _BATCH_SIZE // len(features)
    exports.train_network(network, {"input": features}, targets, loss, epochs)
    mean, std = target_scaling
    with torch.no_grad():
        network[-1].weight.mul_(std)
        network[-1].bias.mul_(std).add_(mean)
    example = {"input": torch.tensor(features[:2])}
    exports.export_network(network, example, directory / "scaled.onnx")
    if scaler:
        center, unit = scaler.inverse_transform(np.repeat([[0.0], [1.0]], features.shape[1], axis=1))
        offset, scale = (torch.tensor(array, dtype=torch.float32) for array in (center, unit - center))
        with_scaler = exports.WrappedNetwork(network, lambda network, raw: network((raw - offset) / scale))
        exports.export_network(with_scaler, example, directory / "raw.onnx")


MODELS = {
    str(model): model
    for model in itertools.starmap(
        TableModel, itertools.product(("sklearn", "torch"), TABLES, SCALERS, range(len(_HIDDEN_SIZES)))
    )
}
