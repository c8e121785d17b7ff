"""Quantization without calibration rows.

Activations use dynamic quantization: each row gets its own scale as the model runs, so nothing clips. Only a
feature map that the model itself bounds has a static range. Synthetic rows stand in for real ones to choose the
transforms, and the layers that stay in float.
"""

from bigquant_spark.graph import Graph
from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.native import QuantParams
from bigquant_spark.postprocessing.agreement import TaskPostprocessor
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.accuracy.candidate import Candidate
from bigquant_spark.quantization.accuracy.fallback import apply_accuracy_fallback, select_fallback_sites
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind
from bigquant_spark.quantization.accuracy.task_metric import predicts_spans
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.quantization.calibration.feature_map_ranges import find_clipped_groups
from bigquant_spark.quantization.calibration.synthetic import (
    collect_synthetic_statistics,
    make_calibration_batch,
    remove_input_scalers,
)
from bigquant_spark.quantization.embedding_fallback import apply_embedding_fallback, find_embedding
from bigquant_spark.quantization.input_analysis import find_large_bias_layers
from bigquant_spark.quantization.precision_rules import find_float_layers, find_memory_bound_layers
from bigquant_spark.quantization.transforms.equalization import equalize_input_features
from bigquant_spark.quantization.transforms.smoothquant import apply_smoothquant
from bigquant_spark.quantization.weights.conversion import quantize_to_int8, quantize_to_int16
from bigquant_spark.runtime import Batch


def quantize_without_data(model: Model, float_graph: Graph) -> QuantizedModel:
    """Quantizes `float_graph`, a transformed copy of `model`'s graph, and marks the result as not validated."""
    candidate, synthetic_batch = create_dynamic_quantization_candidate(model, float_graph)
    if synthetic_batch is None:
        graph = candidate.build_graph()
    elif embedding := find_embedding(model):
        graph = apply_embedding_fallback(model, candidate, synthetic_batch, embedding)
    elif isinstance(task := model.postprocessor, TaskPostprocessor) and task.max_synthetic_error:
        graph = _apply_int16_fallback(model, candidate, synthetic_batch, task.max_synthetic_error)
    else:
        graph = _apply_synthetic_fallback(model, candidate, synthetic_batch)
    return QuantizedModel.from_model(model, graph, report={"checked": False})


def create_dynamic_quantization_candidate(model: Model, float_graph: Graph) -> tuple[Candidate, Batch | None]:
    """Chooses each layer's precision without real rows.

    Args:
        model: The float model.
        float_graph: A transformed copy of its graph.

    Returns:
        The candidate, and the synthetic rows that it is based on. A tabular model is int16 and has no such rows,
        because they say nothing about its features. Non-default `quant_params` request int8 for it too.
    """
    float_layers = find_float_layers(float_graph)
    if model.preprocessor.is_tabular(model.graph) and float_graph.quant_params == QuantParams():
        reason = precision_reasons.TABULAR_WITHOUT_DATA
        return Candidate(
            float_graph, quantize_to_int16(float_graph, float_layers, reason, is_tabular=True)
        ), None

    float_layers = (
        dict.fromkeys(find_large_bias_layers(float_graph), precision_reasons.LARGE_BIAS) | float_layers
    )
    float_graph = equalize_input_features(float_graph)
    batch = make_calibration_batch(model, float_graph)
    smoothed = apply_smoothquant(
        float_graph,
        collect_synthetic_statistics(model, float_graph, batch),
        excluded_layers={*float_layers, *find_memory_bound_layers(float_graph)},
        error_threshold=config.SMOOTHQUANT_ERROR_THRESHOLD,
        is_synthetic=True,
        predicts_spans=predicts_spans(model),
    )
    for name, error in smoothed.predicted_errors.items():
        if error > config.MAX_LAYER_ERROR:
            float_layers[name] = precision_reasons.HIGH_PREDICTED_ERROR.format(error=error)
    int8_graph = quantize_to_int8(smoothed.graph, float_layers, smoothed.statistics)
    groups = find_clipped_groups(int8_graph, batch, smoothed.statistics)
    return Candidate(smoothed.graph, int8_graph, find_memory_bound_layers(smoothed.graph), groups), batch


def _apply_int16_fallback(model: Model, candidate: Candidate, batch: Batch, max_error: float) -> Graph:
    validator = AccuracyValidator(model, candidate.high_precision, [batch])
    graph = candidate.build_graph()
    if validator.has_finite_outputs and validator.measure_error(graph) > max_error:
        graph, _ = apply_accuracy_fallback(candidate, validator, max_error)
    return graph


def _apply_synthetic_fallback(model: Model, candidate: Candidate, batch: Batch) -> Graph:
    """Runs the whole model, since a layer's predicted error does not show how later layers amplify it."""
    trial = Candidate(
        remove_input_scalers(candidate.high_precision),
        remove_input_scalers(candidate.low_precision),
        candidate.memory_bound_layers,
        candidate.static_groups,
    )
    validator = AccuracyValidator(model, trial.high_precision, [batch])
    # Synthetic features do not show how large real logits are.
    for name, kind in validator.output_kinds.items():
        if kind is OutputKind.VALUES_OR_LOGITS:
            validator.output_kinds[name] = OutputKind.VALUES
    start_error = config.DATA_FREE_FALLBACK_START_ERROR
    if (
        isinstance(model.postprocessor, TaskPostprocessor)
        and model.postprocessor.has_arbitrary_synthetic_outputs
    ):
        start_error = config.DATA_FREE_QUERY_FALLBACK_START_ERROR
    if validator.has_finite_outputs and _estimate_error(model, trial.build_graph(), validator) > start_error:
        return candidate.build_graph(
            select_fallback_sites(trial, validator, config.DATA_FREE_FALLBACK_TARGET_ERROR)
        )
    return candidate.build_graph()


def _estimate_error(model: Model, graph: Graph, validator: AccuracyValidator) -> float:
    error = validator.measure_stable_error(graph)
    is_text_classifier = (
        graph.max_tokens > 0
        and set(validator.output_kinds.values()) == {OutputKind.SOFTMAX_LOGITS}
        and not any(output_type.is_ragged for output_type in model.output_types.values())
    )
    if not is_text_classifier or validator.row_count >= config.MIN_ROWS_TO_ESTIMATE_STD:
        return error
    # So few texts often have the same class, and the logits' standard deviation is then far below that of real rows.
    l2_error = max(output.relative_error for output in validator.measure_error_statistics(graph).values())
    return min(error, l2_error)
