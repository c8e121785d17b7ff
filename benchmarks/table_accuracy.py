"""Quantizes typical tabular models, with and without calibration rows, and checks each against ONNX Runtime."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.special import softmax

import bigquant_spark as bq
from benchmarks import report
from benchmarks.cache import get_or_create_path
from benchmarks.table_models import MODELS, TableModel, load_table
from benchmarks.workloads import parse_positive_integer, select_names

MAX_PROBABILITY_ERROR = 0.1
MAX_WRONG_FRACTION = 0.001
MAX_REGRESSION_ERROR = 0.05


@dataclass(frozen=True)
class Result:
    """`error` is the fraction of rows off by over 0.1 in probability, or the worst output's error over its std."""

    name: str
    mode: str
    error: float
    limit: float
    rejected_count: int
    int8_fraction: float
    int16_fraction: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit and not self.rejected_count


def _predict_with_onnx_runtime(path: Path, rows: np.ndarray) -> np.ndarray:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: rows})[-1].reshape(len(rows), -1)


def _predict_last_output(model: bq.QuantizedModel, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """The last output of each row that is scored, and the number of those that are not."""
    result = model.score_arrow([pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])]).result
    if rejected_count := result.field("prediction").null_count:
        return np.empty(0), rejected_count
    outputs = model.predict(rows)
    return (outputs.popitem()[1] if isinstance(outputs, dict) else outputs).reshape(len(rows), -1), 0


def check_model(model: TableModel, directory: Path, calibration_count: int) -> Iterator[Result]:
    """Tests on the rows that training did not see. `directory` holds the model's export."""
    table = load_table(model.table)
    scaler = model.fit_scaler()
    for path in sorted(directory.glob("*.onnx")):
        features = scaler.transform(table.features) if scaler and path.stem == "scaled" else table.features
        calibration = np.random.default_rng(model.seed).permutation(features[: table.train_count])[
            :calibration_count
        ]
        rows = np.ascontiguousarray(features[table.train_count :])
        float_model = bq.import_model(path)
        expected = _predict_with_onnx_runtime(path, rows)
        for mode, sample in ("calibrated", calibration), ("no-data", None):
            quantized = bq.quantize(float_model, sample)
            actual, rejected_count = _predict_last_output(quantized, rows)
            if rejected_count:
                error = 0.0
                limit = 0.0
            elif table.is_classification:
                probabilities = [
                    softmax(outputs, axis=1) if model.library == "torch" else outputs
                    for outputs in (expected, actual)
                ]
                is_wrong = np.abs(probabilities[0] - probabilities[1]).max(axis=1) > MAX_PROBABILITY_ERROR
                error = float(is_wrong.mean())
                limit = MAX_WRONG_FRACTION
            else:
                errors = np.sqrt(np.square(actual - expected).mean(axis=0)) / expected.std(
                    axis=0, dtype=np.float64
                )
                error = float(errors.max())
                limit = MAX_REGRESSION_ERROR
            summary = bq.inspect(quantized)
            yield Result(
                f"{model}/{path.stem}",
                mode,
                error,
                limit,
                rejected_count,
                summary.int8_share,
                summary.int16_share,
            )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table_accuracy", description=__doc__)
    parser.add_argument("models", nargs="*", help="patterns of LIBRARY-TABLE-SCALER-SEED, by default all")
    parser.add_argument("--calibration-rows", type=parse_positive_integer, default=1000)
    options = parser.parse_args(argv)
    results = [
        result
        for name in select_names(options.models, MODELS)
        for result in check_model(
            MODELS[name],
            get_or_create_path(f"tables/{name}", MODELS[name].export_onnx),
            options.calibration_rows,
        )
    ]
    rows = (
        [
            result.name,
            result.mode,
            f"{result.error:.3%}",
            f"{result.limit:.1%}",
            str(result.rejected_count),
            f"{result.int8_fraction:.0%}",
            f"{result.int16_fraction:.0%}",
            "yes" if result.passed else "NO",
        ]
        for result in results
    )
    report.print_table(
        "Tabular models against ONNX Runtime",
        ["model", "mode", "error", "limit", "rejected", "int8", "int16", "passed"],
        rows,
    )
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
