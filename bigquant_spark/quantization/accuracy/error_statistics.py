"""L2 error, top-1 agreement and cosine similarity, which are reported for every kind of output."""

import math
from collections.abc import Mapping

import numpy as np


class ErrorStatistics:
    """Running sums over the expected and actual [items, ...] arrays of one output. Vectors lie on the last axis."""

    def __init__(self) -> None:
        self.max_difference = 0.0
        self._is_discrete = False
        self._element_count = 0
        self._mismatch_count = 0
        self._squared_error = 0.0
        self._squared_norm = 0.0
        self._vector_count = 0
        self._top1_match_count = 0
        self._cosine_sum = 0.0
        self._min_cosine = 1.0

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if not expected.size:
            return
        self._is_discrete = expected.dtype.kind != "f"
        self._element_count += expected.size
        self._mismatch_count += int(np.count_nonzero(expected != actual))
        width = expected.shape[-1] if expected.ndim > 1 else 1
        expected = expected.reshape(-1, width).astype(np.float64)
        actual = actual.reshape(-1, width).astype(np.float64)
        difference = np.nan_to_num(actual - expected, nan=np.inf, posinf=np.inf, neginf=-np.inf)
        self.max_difference = max(self.max_difference, float(np.abs(difference).max()))
        self._squared_error += float(np.square(difference).sum())
        self._squared_norm += float(np.square(expected).sum())
        if width > 1 and not self._is_discrete:
            self._add_vectors(expected, actual)

    def _add_vectors(self, expected: np.ndarray, actual: np.ndarray) -> None:
        norm_products = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
        # A zero vector has a cosine of 1 with another zero vector, and of 0 with any other.
        cosines = np.where((expected == actual).all(axis=1), 1.0, 0.0)
        np.divide((expected * actual).sum(axis=1), norm_products, out=cosines, where=norm_products > 0)
        self._vector_count += len(expected)
        self._top1_match_count += int(np.count_nonzero(expected.argmax(axis=1) == actual.argmax(axis=1)))
        self._cosine_sum += float(cosines.sum())
        self._min_cosine = min(self._min_cosine, float(cosines.min()))

    @property
    def relative_error(self) -> float:
        """The relative L2 error. For integers, such as class labels, the fraction that differ."""
        if self._is_discrete:
            return self._mismatch_count / self._element_count
        return compute_relative_l2_error(self._squared_error, self._squared_norm)

    @property
    def top1_agreement(self) -> float | None:
        if self._is_discrete:
            return 1 - self.relative_error
        return self._top1_match_count / self._vector_count if self._vector_count else None

    @property
    def mean_cosine(self) -> float | None:
        return self._cosine_sum / self._vector_count if self._vector_count else None

    @property
    def min_cosine(self) -> float | None:
        return self._min_cosine if self._vector_count else None


def compute_relative_l2_error(squared_error: float, squared_norm: float) -> float:
    """Returns the square root of `squared_error / squared_norm`, where 0 / 0 is 0."""
    if not squared_norm:
        return math.inf if squared_error else 0.0
    return math.sqrt(squared_error / squared_norm)


def get_top1_agreement(outputs: Mapping[str, ErrorStatistics]) -> float | None:
    """Returns the top-1 agreement of the first of the `outputs` that has one."""
    agreements = (statistics.top1_agreement for statistics in outputs.values())
    return next((agreement for agreement in agreements if agreement is not None), None)
