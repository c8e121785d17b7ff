"""Checks an imported model against the outputs of its source."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.model import FloatModel

# Relative to an output's largest magnitude. Float32 rounding stays well below it, even in deep networks.
_TOLERANCE = 2e-3
_MIN_MAGNITUDE = 1e-2  # an output that is near zero has the rounding error of the larger values before it


def predict_outputs(model: FloatModel, rows: Any, source_name: str) -> dict[str, np.ndarray]:
    """Returns each output for `rows`, by name. Raises ModelError if a row is invalid."""
    try:
        outputs = model.predict(rows)
    except InputError as error:
        raise ModelError(f"{source_name} was imported, but fails on its sample rows: {error}") from error
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(model.output_types, outputs)
    return {name: np.asarray(output) for name, output in outputs.items()}


def describe_mismatch(actual: np.ndarray, expected: np.ndarray) -> str | None:
    """Says how two arrays differ, or returns None if they agree up to rounding and axes of length 1."""
    if actual.squeeze().shape != expected.squeeze().shape:
        return f"has shape {actual.shape} instead of {expected.shape}"
    expected = expected.astype(np.float64).ravel()
    error = np.abs(actual.ravel() - expected).max()
    magnitude = np.abs(expected).max()
    if error <= _TOLERANCE * max(magnitude, _MIN_MAGNITUDE):
        return None
    return f"differs by {error:.3g}, where the largest magnitude is {magnitude:.3g}"


def verify_outputs(model: FloatModel, rows: Any, expected: Sequence[np.ndarray], source_name: str) -> None:
    """Raises ModelError unless `model` gives the `expected` outputs, in order, for `rows`."""
    outputs = predict_outputs(model, rows, source_name)
    for (name, actual), expected_output in zip(outputs.items(), expected, strict=False):
        if mismatch := describe_mismatch(actual, expected_output):
            raise ModelError(
                f"The import of {source_name} does not match the source model: output {name!r} {mismatch}. "
                "The model may be random at inference, or have control flow that depends on its input."
            )
