"""How close outputs are to the float model's."""

from dataclasses import dataclass

import numpy as np

from benchmarks.data import Dataset, compute_cosines


@dataclass(frozen=True)
class Accuracy:
    row_count: int
    relative_error: float  # L2, over all outputs
    mean_cosine: float
    worst_cosine: float
    top1_agreement: float
    metric: str
    score: float | None
    float_score: float | None
    # A fraction of the float model's task score, or the mean cosine if the rows have no labels.
    retained_score: float

    @property
    def is_acceptable(self) -> bool:
        return self.retained_score >= 0.99


def measure_accuracy(actual: np.ndarray, expected: np.ndarray, dataset: Dataset) -> Accuracy:
    actual = actual.reshape(len(actual), -1).astype(np.float64)
    expected = expected.reshape(len(expected), -1).astype(np.float64)
    cosine = compute_cosines(actual, expected)
    score = float_score = None
    retained_score = float(cosine.mean())
    if dataset.score:
        score, float_score = dataset.score(actual), dataset.score(expected)
        retained_score = score / float_score if dataset.higher_is_better else float_score / score
    return Accuracy(
        len(expected),
        float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)),
        float(cosine.mean()),
        float(cosine.min()),
        float(np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))),
        dataset.metric,
        score,
        float_score,
        retained_score,
    )
