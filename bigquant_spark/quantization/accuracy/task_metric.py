"""The accuracy metrics of a model whose postprocessor compares predictions, such as spans or boxes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bigquant_spark.model import Model
from bigquant_spark.postprocessing import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.preprocessing import PreprocessedBatch, arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.metrics import MetricValue


def build_predictions(model: Model, rows: PreprocessedBatch, outputs: Mapping[str, np.ndarray]) -> pa.Array:
    """Applies the postprocessor of `model` to the finite `outputs` that some graph gives for `rows`."""
    segment_counts = None if rows.segment_counts is None else np.asarray(rows.segment_counts)
    output_batch = OutputBatch(outputs, rows.batch.token_offsets, rows.metadata, segment_counts)
    return model.postprocessor.build_predictions(model.signature, output_batch)


def predicts_spans(model: Model) -> bool:
    """Whether the model's task decides on the scores of single tokens."""
    has_token_outputs = any(output_type.is_ragged for output_type in model.output_types.values())
    return has_token_outputs and isinstance(model.postprocessor, TaskPostprocessor)


def are_finite(outputs: Mapping[str, np.ndarray]) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def count_model_agreement(model: Model, expected: pa.Array, actual: pa.Array) -> AgreementCounts | None:
    """Compares two `prediction` columns of `score_arrow` for the same rows, without the rows that are null.

    Args:
        model: The model whose postprocessor built both columns.
        expected: The float model's predictions.
        actual: The predictions to measure.

    Returns:
        The counts, or None if the postprocessor has no metric of its own.
    """
    postprocessor = model.postprocessor
    if not isinstance(postprocessor, TaskPostprocessor):
        return None
    prediction_type = postprocessor.get_prediction_type(model.signature)
    while True:
        is_valid = arrow.build_number_array(~(arrow.get_null_mask(expected) | arrow.get_null_mask(actual)))
        expected = expected.filter(is_valid)
        actual = actual.filter(is_valid)
        if expected.type == prediction_type:
            return postprocessor.count_agreement(expected, actual)
        # Chunking and `array<string>` columns nest the predictions, in the same way for both models.
        if arrow.is_list(expected.type):
            expected, actual = expected.flatten(), actual.flatten()
        else:
            expected, actual = expected.field("prediction"), actual.field("prediction")


def compute_task_metrics(postprocessor: Postprocessor, counts: AgreementCounts) -> list[MetricValue]:
    """Returns the metrics that judge a task, or none if `counts` has too few items to judge it by."""
    if not isinstance(postprocessor, TaskPostprocessor) or counts.item_count < config.MIN_TASK_ITEMS:
        return []
    max_loss = 1 - postprocessor.min_agreement
    margin = config.TASK_AGREEMENT_STANDARD_ERRORS * math.sqrt(max_loss / counts.item_count)
    changed_fraction = 1 - counts.matched_count / counts.item_count
    score_error = counts.score_error / max(counts.matched_count, 1)
    return [
        MetricValue("changed_predictions", changed_fraction, (max_loss + margin) / config.DEFAULT_TOLERANCE),
        MetricValue("score_error", score_error, postprocessor.max_score_error / config.DEFAULT_TOLERANCE),
    ]


def describe_agreement(
    postprocessor: Postprocessor, counts: AgreementCounts, tolerance: float
) -> dict[str, Any] | None:
    """Returns the entry `task` of a report, or None if `postprocessor` has no metric of its own."""
    if not isinstance(postprocessor, TaskPostprocessor):
        return None
    return {
        "metric": postprocessor.agreement_name,
        "agreement": counts.agreement,
        "items": counts.item_count,
        "figures": describe_metrics(compute_task_metrics(postprocessor, counts), tolerance),
    }


def describe_metrics(metrics: list[MetricValue], tolerance: float) -> dict[str, dict[str, float]]:
    """Returns the entry `figures` of a report: the value and the limit of each of `metrics`, by name."""
    return {metric.name: {"value": metric.value, "limit": metric.limit * tolerance} for metric in metrics}
