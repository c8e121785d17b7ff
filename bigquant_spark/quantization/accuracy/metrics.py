"""The accuracy metrics of each kind of output, accumulated one batch at a time.

Every limit is a multiple of the tolerance. The metrics' names are stored in `model.report`, and
docs/quantization.md lists them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind, find_class_axis

PROBABILITY_ERROR = "probability_error"

# Probabilities are clipped before their logarithm. float32 resolves no more than the first value near 1, which
# also applies to two classes, since they are often computed as 1 - p and p.
_MIN_BINARY_PROBABILITY = 1e-6
_MIN_SOFTMAX_PROBABILITY = 1e-20
_SIGMOID_SLOPE_AT_ZERO = 1 / 4


class MetricValue(NamedTuple):
    name: str
    value: float
    limit: float  # as a multiple of the tolerance
    is_stable: bool = False  # whether a few rows estimate it well enough for sensitivity analysis

    @property
    def normalized_error(self) -> float:
        """The smallest tolerance that this value meets."""
        return math.inf if math.isnan(self.value) else self.value / self.limit


def get_max_error(values: Iterable[MetricValue]) -> float:
    """Returns the smallest tolerance that all the `values` meet."""
    return max((value.normalized_error for value in values), default=0.0)


class Metric(ABC):
    """Compares the [items, ...] arrays of one output. An item is a row, or a token."""

    @abstractmethod
    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """`actual` may be shorter than `expected`, whose other items then add only to the reference statistics."""

    @abstractmethod
    def compute_values(self) -> list[MetricValue]: ...


def create_metric(kind: OutputKind, is_tabular: bool) -> Metric:
    """Returns an empty metric for an output of this `kind`. A tabular model's limits are stricter."""
    match kind:
        case OutputKind.LABELS:
            return LabelMetric(is_tabular)
        case OutputKind.EMBEDDING:
            return CosineMetric()
        case OutputKind.VALUES:
            return FieldMetric(is_per_channel=not is_tabular)
        case OutputKind.VALUES_OR_LOGITS:
            return ValuesOrLogitsMetric()
    return ClassMetric(kind, is_tabular)


class FieldMetric(Metric):
    """The error of each field, relative to that field's standard deviation.

    A field is an element of a row. With `is_per_channel`, a map's fields are the indices of its shortest axis.
    """

    def __init__(self, is_per_channel: bool) -> None:
        self._is_per_channel = is_per_channel
        self._moments = _ColumnMoments()
        self._item_count = 0
        self._squared_error_sums: np.ndarray | float = 0.0
        self._max_squared_errors: np.ndarray | float = 0.0

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        expected = self._reshape_to_fields(expected)
        self._moments.add_rows(expected.reshape(-1, expected.shape[-1]))
        if len(actual):
            squared_errors = np.square(self._reshape_to_fields(actual) - expected[: len(actual)]).mean(axis=1)
            self._squared_error_sums += squared_errors.sum(axis=0)
            self._max_squared_errors = np.maximum(self._max_squared_errors, squared_errors.max(axis=0))
            self._item_count += len(actual)

    def compute_values(self) -> list[MetricValue]:
        stds = self._moments.compute_stds()
        rms_errors = _divide_or_zero(np.sqrt(self._squared_error_sums / self._item_count), stds)
        max_errors = _divide_or_zero(np.sqrt(self._max_squared_errors), stds)
        return [
            MetricValue("field_error", float(rms_errors.max()), 1, is_stable=True),
            MetricValue("worst_field_error", float(max_errors.max()), config.WORST_FIELD_ERROR_LIMIT),
        ]

    def _reshape_to_fields(self, values: np.ndarray) -> np.ndarray:
        """Returns [items, positions, fields]."""
        axes = [axis for axis in range(1, values.ndim) if values.shape[axis] > 1]
        if not self._is_per_channel or len(axes) < 2:
            return values.reshape(len(values), 1, -1).astype(np.float64)
        values = np.moveaxis(values, min(axes, key=lambda axis: values.shape[axis]), -1)
        return values.reshape(len(values), -1, values.shape[-1]).astype(np.float64)


class CosineMetric(Metric):
    """The distance between each pair of L2-normalized embeddings, which is the square root of 2 - 2 cosine."""

    def __init__(self) -> None:
        self._distances: list[np.ndarray] = []

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if len(actual):
            difference = _normalize_rows(expected[: len(actual)]) - _normalize_rows(actual)
            self._distances.append(np.linalg.norm(difference, axis=1))

    def compute_values(self) -> list[MetricValue]:
        distances = np.concatenate(self._distances)
        return [
            MetricValue("embedding_distance", _compute_rms(distances), 1, is_stable=True),
            MetricValue(
                "worst_embedding_distance", float(distances.max()), config.WORST_EMBEDDING_DISTANCE_LIMIT
            ),
        ]


class LabelMetric(Metric):
    """The fraction of integer labels that change."""

    def __init__(self, is_tabular: bool) -> None:
        self._limit = config.TABULAR_CHANGED_LABELS_LIMIT if is_tabular else 1
        self._changed_count = 0
        self._label_count = 0

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self._changed_count += int(np.count_nonzero(expected[: len(actual)] != actual))
        self._label_count += actual.size

    def compute_values(self) -> list[MetricValue]:
        return [
            MetricValue(
                "changed_labels", self._changed_count / self._label_count, self._limit, is_stable=True
            )
        ]


class ClassMetric(Metric):
    """The errors of class scores: in their probabilities, their decisions and their logits."""

    def __init__(self, kind: OutputKind, is_tabular: bool) -> None:
        self._kind = kind
        self._is_tabular = is_tabular
        self._is_softmax = kind in (OutputKind.SOFTMAX_LOGITS, OutputKind.SOFTMAX_PROBABILITIES)
        self._class_axis: int | None = None
        self._is_map = False  # whether an item has scores for many positions, such as a detector's anchors
        self._logit_moments = _ColumnMoments()
        self._probability_errors: list[np.ndarray] = []
        self._logit_errors: list[np.ndarray] = []
        self._margins: list[np.ndarray] = []
        self._changed_count = 0
        self._decision_count = 0

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if self._kind is OutputKind.SOFTMAX_PROBABILITIES and self._class_axis is None:
            self._class_axis = find_class_axis(expected)
        expected_probabilities, expected_logits = self._decode_scores(expected)
        self._is_map = expected_probabilities.shape[1] > 1 and not self._is_tabular
        self._logit_moments.add_rows(expected_logits.reshape(-1, expected_logits.shape[-1]))
        if not len(actual):
            return
        expected_probabilities = expected_probabilities[: len(actual)]
        expected_logits = expected_logits[: len(actual)]
        with np.errstate(invalid="ignore"):
            actual_probabilities, actual_logits = self._decode_scores(actual)
        self._probability_errors.append(
            np.abs(expected_probabilities - actual_probabilities).max(axis=(1, 2))
        )
        self._logit_errors.append(np.sqrt(np.square(actual_logits - expected_logits).mean(axis=(1, 2))))
        if self._is_tabular:
            self._margins.append(self._compute_margins(expected_logits, actual_logits))
        elif self._is_map:
            # A map has too many margins to keep them all, and one batch may hold all of the smallest.
            margins = self._compute_margins(expected_logits, actual_logits)
            self._margins.append(_select_smallest_margins(margins, config.BOUNDARY_FRACTION))
        is_changed = self._compute_decisions(expected_probabilities) != self._compute_decisions(
            actual_probabilities
        )
        self._changed_count += int(np.count_nonzero(is_changed))
        self._decision_count += is_changed.size

    def compute_values(self) -> list[MetricValue]:
        stds = self._logit_moments.compute_stds()
        logit_errors = _divide_or_zero(np.concatenate(self._logit_errors), _compute_rms(stds))
        # The more classes there are, the more logits belong to classes that no decision depends on.
        logit_limit = min(max(math.sqrt(len(stds)) / 2, 1), config.MAX_LOGIT_ERROR_LIMIT)
        decision_limit = 1 + config.CHANGED_DECISIONS_MARGIN / math.sqrt(self._decision_count)
        values = [
            *self.compute_probability_values(),
            MetricValue("changed_decisions", self._changed_count / self._decision_count, decision_limit),
            MetricValue("logit_error", _compute_rms(logit_errors), logit_limit, is_stable=True),
        ]
        if not self._is_tabular:
            limit = max(
                config.MIN_WORST_LOGIT_ERROR_LIMIT, config.WORST_TO_MEAN_LOGIT_LIMIT_RATIO * logit_limit
            )
            values.append(MetricValue("worst_logit_error", float(logit_errors.max()), limit))
        return values

    def compute_probability_values(self) -> list[MetricValue]:
        """Returns the typical and the worst probability error."""
        errors = np.sort(np.concatenate(self._probability_errors))
        if self._is_tabular:
            typical_error = self._compute_boundary_error(config.BOUNDARY_FRACTION)
            typical_limit = config.BOUNDARY_PROBABILITY_ERROR_LIMIT
            worst_limit = min(1, len(errors) / config.TABULAR_ROWS_FOR_TAIL) ** 0.25
        elif self._is_map:
            typical_error = self._compute_boundary_error(
                config.MAP_BOUNDARY_FRACTION / config.BOUNDARY_FRACTION
            )
            typical_limit = config.MAP_BOUNDARY_PROBABILITY_ERROR_LIMIT
            worst_limit = config.MAP_WORST_PROBABILITY_ERROR_LIMIT
        else:
            trimmed_count = int(config.PROBABILITY_ERROR_TRIM_FRACTION * len(errors))
            typical_error = float(errors[: len(errors) - trimmed_count].mean())
            typical_limit = config.PROBABILITY_ERROR_LIMIT
            worst_limit = config.WORST_PROBABILITY_ERROR_LIMIT
        return [
            MetricValue(
                PROBABILITY_ERROR, typical_error, typical_limit, is_stable=self._is_tabular or self._is_map
            ),
            MetricValue("worst_probability_error", float(errors.max(initial=0)), worst_limit),
        ]

    def _decode_scores(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probabilities and the logits, as [items, positions, classes]."""
        if self._class_axis is None:
            scores = scores.reshape(len(scores), 1, -1).astype(np.float64)
        else:
            scores = np.moveaxis(scores, self._class_axis, -1).astype(np.float64)
            scores = scores.reshape(len(scores), -1, scores.shape[-1])
        if self._kind is OutputKind.SIGMOID_PROBABILITIES:
            clipped = scores.clip(_MIN_BINARY_PROBABILITY, 1 - _MIN_BINARY_PROBABILITY)
            return scores, np.log(clipped / (1 - clipped))
        if self._kind is OutputKind.SIGMOID_LOGITS:
            return (1 + np.tanh(scores / 2)) / 2, scores
        if self._kind is OutputKind.SOFTMAX_PROBABILITIES:
            min_probability = _MIN_BINARY_PROBABILITY if scores.shape[-1] == 2 else _MIN_SOFTMAX_PROBABILITY
            probabilities = scores
            logits = np.log(np.maximum(scores, min_probability))
        else:
            exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
            probabilities = exponentials / exponentials.sum(axis=-1, keepdims=True)
            logits = scores
        return probabilities, logits - logits.mean(axis=-1, keepdims=True)

    def _compute_decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=-1) if self._is_softmax else probabilities > 0.5

    def _compute_margins(self, expected_logits: np.ndarray, actual_logits: np.ndarray) -> np.ndarray:
        """Returns [2, positions]: the expected and the actual logit margin of each position's closest decision."""
        logits = np.stack([expected_logits, actual_logits])
        if self._is_softmax and logits.shape[-1] > 1:
            top_two_classes = np.argsort(expected_logits)[None, ..., -2:]
            margins = np.diff(np.take_along_axis(logits, top_two_classes, axis=-1))
        else:
            closest_class = np.abs(expected_logits).argmin(axis=-1)[None, ..., None]
            margins = np.take_along_axis(logits, closest_class, axis=-1)
        return margins.reshape(2, -1)

    def _compute_boundary_error(self, fraction: float) -> float:
        """Returns the probability error that the smallest margins' errors would cause on the decision boundary."""
        expected, actual = _select_smallest_margins(np.concatenate(self._margins, axis=1), fraction)
        return _compute_rms(actual - expected) * _SIGMOID_SLOPE_AT_ZERO


class ValuesOrLogitsMetric(Metric):
    """For a tabular model's linear head, which may be a regression, or logits for a softmax or for sigmoids."""

    def __init__(self) -> None:
        self._field_metric = FieldMetric(is_per_channel=False)
        self._softmax_metric = ClassMetric(OutputKind.SOFTMAX_LOGITS, is_tabular=True)
        self._sigmoid_metric = ClassMetric(OutputKind.SIGMOID_LOGITS, is_tabular=True)

    def add_batch(self, expected: np.ndarray, actual: np.ndarray) -> None:
        for metric in (self._field_metric, self._softmax_metric, self._sigmoid_metric):
            metric.add_batch(expected, actual)

    def compute_values(self) -> list[MetricValue]:
        pairs = zip(
            self._softmax_metric.compute_probability_values(),
            self._sigmoid_metric.compute_probability_values(),
            strict=True,
        )
        worse_values = [max(pair, key=lambda value: value.normalized_error) for pair in pairs]
        return self._field_metric.compute_values() + worse_values


class _ColumnMoments:
    """The running mean and variance of each column."""

    def __init__(self) -> None:
        self._row_count = 0

    def add_rows(self, rows: np.ndarray) -> None:
        if not self._row_count:
            # The sums are about the first row, since the mean may be far larger than the standard deviation.
            self._origin = rows[0]
            self._sums = np.zeros(rows.shape[1])
            self._squared_sums = np.zeros(rows.shape[1])
            self._nonzero_counts = np.zeros(rows.shape[1])
        centered = rows - self._origin
        self._sums += centered.sum(axis=0)
        self._squared_sums += np.square(centered).sum(axis=0)
        self._nonzero_counts += np.count_nonzero(rows, axis=0)
        self._row_count += len(rows)

    def compute_stds(self) -> np.ndarray:
        """A constant or sparse column gets at least the others' median, or if there are none the columns' RMS."""
        mean_offsets = self._sums / self._row_count
        means = self._origin + mean_offsets
        stds = np.sqrt(np.maximum(self._squared_sums / self._row_count - mean_offsets**2, 0))
        is_dense = self._nonzero_counts / self._row_count >= config.FIELD_MIN_NONZERO_FRACTION
        is_known = (stds > 1e-7 * np.abs(means)) & is_dense
        default_std = np.median(stds[is_known]) if is_known.any() else np.sqrt(np.mean(means**2 + stds**2))
        return np.where(is_known, stds, np.maximum(stds, default_std))


def _divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Division in which 0 / 0 is 0."""
    with np.errstate(all="ignore"):
        return np.where(np.equal(numerator, 0), 0, np.divide(numerator, denominator))


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1).astype(np.float64)
    return _divide_or_zero(rows, np.linalg.norm(rows, axis=1, keepdims=True))


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def _select_smallest_margins(margins: np.ndarray, fraction: float) -> np.ndarray:
    """Returns the `fraction` of the [2, positions] `margins` whose expected margin is nearest to zero."""
    count = math.ceil(fraction * margins.shape[1])
    return margins[:, np.argsort(np.abs(margins[0]))[:count]]
