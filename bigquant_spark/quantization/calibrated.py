"""Quantization with calibration rows: static quantization where it is faster, validated against the float model."""

from typing import Any, NamedTuple

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.ops import get_operator
from bigquant_spark.postprocessing.agreement import TaskPostprocessor
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.candidate import Candidate, SiteErrors
from bigquant_spark.quantization.accuracy.error_statistics import get_top1_agreement
from bigquant_spark.quantization.accuracy.fallback import (
    apply_accuracy_fallback,
    create_accuracy_error,
    is_fallback_futile,
)
from bigquant_spark.quantization.accuracy.long_rows import validate_int8_attention
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind
from bigquant_spark.quantization.accuracy.task_metric import predicts_spans
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator, TaskValidator
from bigquant_spark.quantization.calibration.dataset import Dataset, sample_indices
from bigquant_spark.quantization.calibration.feature_map_ranges import calibrate_static_quantization_groups
from bigquant_spark.quantization.calibration.input_limits import calibrate_input_limits
from bigquant_spark.quantization.calibration.statistics import collect_channel_statistics
from bigquant_spark.quantization.calibration.vector_ranges import apply_static_quantization_to_vectors
from bigquant_spark.quantization.cost_model import count_rows_in_budget
from bigquant_spark.quantization.data_free import create_dynamic_quantization_candidate
from bigquant_spark.quantization.precision_rules import find_float_layers, find_memory_bound_layers
from bigquant_spark.quantization.transforms.smoothquant import apply_smoothquant
from bigquant_spark.quantization.weights.conversion import add_float_fallback_weights, quantize_to_int8


class _Attempt(NamedTuple):
    candidate: Candidate
    error: float
    stable_error: float


def quantize_with_calibration(
    model: Model, float_graph: Graph, dataset: Dataset, tolerance: float
) -> QuantizedModel:
    """Calibrates, quantizes and validates a model.

    Args:
        model: The float model, which is the reference.
        float_graph: A transformed copy of its graph.
        dataset: The rows to calibrate and to validate on.
        tolerance: The relative error that the outputs may have.

    Raises:
        InputError: The float model's output is not finite for some row.
        AccuracyError: Neither int8 nor int16 meets `tolerance`.
    """
    max_holdout_rows = count_rows_in_budget(
        float_graph, config.VALIDATION_MAC_BUDGET, config.MIN_BUDGETED_HOLDOUT_ROWS, dataset.row_count
    )
    calibration_indices, holdout_indices = dataset.split_indices(max_holdout_rows)
    validator = _create_validator(model, float_graph, dataset, calibration_indices, holdout_indices)
    # The fallback starts if the first candidate's error is above `accepted_error`, and ends at `target_error`.
    if validator.is_tabular:
        accepted_error = target_error = config.TABULAR_TARGET_ERROR_FRACTION * tolerance
    else:
        accepted_error = tolerance
        target_error = config.TARGET_ERROR_FRACTION * tolerance

    if len(calibration_indices):
        candidate, initial_error, _ = _select_candidate(
            model, float_graph, dataset, calibration_indices, validator, accepted_error
        )
    else:
        candidate, _ = create_dynamic_quantization_candidate(model, float_graph)
        initial_error = validator.measure_error(candidate.build_graph())

    fallback_sites: SiteErrors = {}
    if initial_error > accepted_error:
        graph, fallback_sites = apply_accuracy_fallback(candidate, validator, target_error)
    else:
        graph = candidate.build_graph()
    if len(calibration_indices) and validator.measure_error(graph) < target_error:
        indices = sample_indices(calibration_indices, config.MAX_VECTOR_CALIBRATION_ROWS)
        batches = dataset.iterate_batches("Calibrating vectors", indices)
        graph = apply_static_quantization_to_vectors(graph, batches, validator, target_error)
    batches = dataset.iterate_batches("Validating attention", holdout_indices)
    graph = validate_int8_attention(model, graph, batches, tolerance)

    if validator.measure_error(graph) > tolerance:
        raise create_accuracy_error(initial_error, tolerance, fallback_sites)
    report = _build_report(
        graph, validator, tolerance, len(calibration_indices), len(holdout_indices), fallback_sites
    )
    if is_fallback_futile(graph, candidate, validator, tolerance):
        raise create_accuracy_error(initial_error, tolerance, fallback_sites)

    limits = {}
    if _needs_input_limits(graph):
        is_source_float = all(node.precision == "float32" for node in candidate.high_precision.nodes)
        has_float_fallback = validator.is_tabular and is_source_float
        if has_float_fallback:
            graph = add_float_fallback_weights(graph, candidate.high_precision)
        limits = calibrate_input_limits(
            graph, dataset.iterate_batches("Calibrating inputs"), has_float_fallback
        )
    return QuantizedModel.from_model(
        model, graph, report=report, limits=limits, column_names=dataset.column_names
    )


def _create_validator(
    model: Model,
    float_graph: Graph,
    dataset: Dataset,
    calibration_indices: np.ndarray,
    holdout_indices: np.ndarray,
) -> AccuracyValidator:
    validation_indices = holdout_indices
    if model.preprocessor.is_tabular(model.graph):
        max_rows = min(config.MAX_TABULAR_VALIDATION_ROWS, dataset.max_validation_rows)
        row_count = count_rows_in_budget(float_graph, config.TABULAR_VALIDATION_MAC_BUDGET, 0, max_rows)
        extra_indices = sample_indices(calibration_indices, max(row_count - len(holdout_indices), 0))
        validation_indices = np.union1d(holdout_indices, extra_indices)
    validator: AccuracyValidator
    if isinstance(model.postprocessor, TaskPostprocessor):
        rows = dataset.iterate_preprocessed("Scoring in float", validation_indices)
        validator = TaskValidator(model, model.postprocessor, rows)
        if validator.has_finite_outputs and not validator.has_enough_items and len(calibration_indices):
            # The metrics of the tensors are far stricter than the task needs, so they are the last resort.
            row_count = config.MAX_TASK_VALIDATION_ROWS_RATIO * len(holdout_indices)
            indices = dataset.sample_whole_rows(max(row_count, config.MIN_BUDGETED_HOLDOUT_ROWS))
            rows = dataset.iterate_preprocessed("Scoring in float", indices)
            extended_validator = TaskValidator(model, model.postprocessor, rows)
            if extended_validator.has_enough_items:
                validator = extended_validator
                validation_indices = indices
    else:
        batches = dataset.iterate_batches("Scoring in float", validation_indices)
        validator = AccuracyValidator(model, model.graph, batches)
    if not validator.has_finite_outputs:
        raise InputError(
            "The float model gives NaN or infinity for a calibration row: a value overflowed, or an id is "
            "outside its embedding table. Remove such rows from `calibration`."
        )
    if (
        OutputKind.VALUES in validator.output_kinds.values()
        and validator.row_count < config.MIN_ROWS_FOR_FIELD_STD
    ):
        reference_indices = sample_indices(
            np.setdiff1d(calibration_indices, validation_indices),
            min(config.MIN_ROWS_FOR_FIELD_STD, dataset.max_validation_rows),
        )
        validator.add_reference_rows(
            model.graph, dataset.iterate_batches("Scoring in float", reference_indices)
        )
    return validator


def _select_candidate(
    model: Model,
    float_graph: Graph,
    dataset: Dataset,
    calibration_indices: np.ndarray,
    validator: AccuracyValidator,
    accepted_error: float,
) -> _Attempt:
    """Tries the fastest int8 form of the graph, and then a more accurate one if that is needed."""
    is_recurrent = any(node.op == "recurrent" for node in float_graph.nodes)
    max_rows = config.MAX_STATISTICS_SEQUENCES if is_recurrent else config.MAX_STATISTICS_ROWS
    row_count = count_rows_in_budget(
        float_graph, config.STATISTICS_MAC_BUDGET, config.MIN_STATISTICS_ROWS, max_rows
    )
    batches = dataset.iterate_batches("Collecting statistics", sample_indices(calibration_indices, row_count))
    statistics = collect_channel_statistics(float_graph, batches)
    float_layers = find_float_layers(float_graph)
    # A graph with a token axis cannot have a saturation check.
    allow_clipping = validator.tolerates_clipping or bool(float_graph.max_tokens)

    attempts = []
    for error_threshold, uses_span_thresholds, limit_weight_norms in (
        (config.SMOOTHQUANT_ERROR_THRESHOLD, predicts_spans(model), True),
        (config.SMOOTHQUANT_RETRY_ERROR_THRESHOLD, False, False),
    ):
        smoothed = apply_smoothquant(
            float_graph,
            statistics,
            float_layers,
            error_threshold,
            is_synthetic=False,
            predicts_spans=uses_span_thresholds,
        )
        int8_graph = quantize_to_int8(smoothed.graph, float_layers, smoothed.statistics, limit_weight_norms)
        batches = dataset.iterate_batches("Calibrating", calibration_indices)
        groups = calibrate_static_quantization_groups(
            int8_graph, batches, smoothed.statistics, allow_clipping
        )
        candidate = Candidate(smoothed.graph, int8_graph, find_memory_bound_layers(smoothed.graph), groups)
        graph = candidate.build_graph()
        error = validator.measure_error(graph)
        attempts.append(_Attempt(candidate, error, validator.measure_stable_error(graph)))
        # Logits can pass with a large L2 error, but then the second attempt is usually worth its cost.
        l2_error = max(output.relative_error for output in validator.measure_error_statistics(graph).values())
        if max(error, l2_error) <= accepted_error:
            break
    # Among the attempts that pass, the stable error decides.
    return min(attempts, key=lambda attempt: (max(attempt.error, accepted_error), attempt.stable_error))


def _build_report(
    graph: Graph,
    validator: AccuracyValidator,
    tolerance: float,
    calibration_row_count: int,
    holdout_row_count: int,
    fallback_sites: SiteErrors,
) -> dict[str, Any]:
    """Builds `model.report`. Its keys and their order are part of the file format."""
    return {
        "checked": True,
        "tolerance": tolerance,
        "calibration_rows": calibration_row_count,
        "rows": holdout_row_count,
        "checked_rows": validator.row_count,
        "relative_error": validator.measure_error(graph),
        "top1_agreement": get_top1_agreement(validator.measure_error_statistics(graph)),
        **validator.describe_accuracy(graph, tolerance),
        "raised": [site.layer_name for site in fallback_sites if not site.static_group],
    }


def _needs_input_limits(graph: Graph) -> bool:
    has_int8_gemm = any(node.precision == "int8" and get_operator(node).uses_gemm for node in graph.nodes)
    return has_int8_gemm or bool(graph.static_qparams)
