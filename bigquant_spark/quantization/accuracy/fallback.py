"""The accuracy fallback: moves the most sensitive layers to int16 or float until the model meets its tolerance."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping

from bigquant_spark.errors import AccuracyError
from bigquant_spark.graph import Graph
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.accuracy.candidate import Candidate, SiteErrors
from bigquant_spark.quantization.accuracy.metrics import PROBABILITY_ERROR, get_max_error
from bigquant_spark.quantization.accuracy.sensitivity import bisect_dominant_site, run_sensitivity_analysis
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.quantization.cost_model import compute_precision_fractions
from bigquant_spark.quantization.precision_rules import find_all_memory_bound_layers
from bigquant_spark.quantization.weights.conversion import quantize_to_int16

_MAX_SITES_IN_MESSAGE = 8


def apply_accuracy_fallback(
    candidate: Candidate, validator: AccuracyValidator, target_error: float
) -> tuple[Graph, SiteErrors]:
    """Moves layers from int8 to int16, and those for which int16 is not enough to float.

    Args:
        candidate: A float graph and its int8 form.
        validator: Measures the error.
        target_error: The error at which to stop.

    Returns:
        The mixed-precision graph, and the sites that were reverted.
    """
    int16_candidate = _create_int16_candidate(candidate, validator.is_tabular)
    float_sites: SiteErrors = {}
    if validator.measure_error(int16_candidate.low_precision) > target_error:
        float_sites = select_fallback_sites(
            int16_candidate, validator, config.INT16_ERROR_FRACTION * target_error
        )

    # The second search is between int8 and that result. The layers that went to float are float on both sides.
    int16_graph = int16_candidate.build_graph(float_sites)
    float_names = {site.layer_name for site in float_sites}
    int8_nodes = [
        high if high.name in float_names else low
        for high, low in zip(int16_graph.nodes, candidate.low_precision.nodes, strict=True)
    ]
    int8_graph = dataclasses.replace(candidate.low_precision, nodes=int8_nodes)
    int8_candidate = dataclasses.replace(candidate, high_precision=int16_graph, low_precision=int8_graph)
    int16_sites = select_fallback_sites(int8_candidate, validator, target_error)
    return int8_candidate.build_graph(int16_sites), float_sites | int16_sites


def select_fallback_sites(
    candidate: Candidate, validator: AccuracyValidator, target_error: float
) -> SiteErrors:
    """Returns the cheapest sites of `candidate` to revert so that it meets `target_error`; at worst, all of them."""
    graph = candidate.build_graph()
    error = validator.measure_error(graph)
    if error <= target_error:
        return {}
    stable_error = validator.measure_stable_error(graph)
    min_dominant_error = config.DOMINANT_SITE_ERROR_RATIO * target_error
    dominant_site = bisect_dominant_site(candidate, validator, stable_error, min_dominant_error)
    if dominant_site and validator.measure_error(candidate.build_graph(dominant_site)) <= target_error:
        return dominant_site

    site_errors = run_sensitivity_analysis(candidate, validator)
    costs = candidate.estimate_fallback_costs()
    fallback_sites: SiteErrors = {}
    while error > target_error and len(fallback_sites) < len(site_errors):
        squared_errors = {site: site_errors[site] ** 2 for site in site_errors if site not in fallback_sites}
        reduction = _estimate_required_reduction(
            sum(squared_errors.values()), error, stable_error, target_error
        )
        for site in find_min_cost_cover(squared_errors, costs, reduction):
            fallback_sites[site] = site_errors[site]
        graph = candidate.build_graph(fallback_sites)
        error = validator.measure_error(graph)
        stable_error = validator.measure_stable_error(graph)
    return fallback_sites


def find_min_cost_cover[Item: Hashable](
    gains: Mapping[Item, float], costs: Mapping[Item, float], required_gain: float
) -> list[Item]:
    """Solves a minimum knapsack problem greedily.

    Args:
        gains: The gain of each item.
        costs: The cost of each item.
        required_gain: The total gain to reach.

    Returns:
        At least one item, and all of them if they cannot reach `required_gain`.
    """
    selected: list[Item] = []
    total_gain = 0.0
    for item in sorted(gains, key=lambda item: -gains[item] / costs[item]):
        if total_gain < required_gain or not selected:
            selected.append(item)
            total_gain += gains[item]
    # A later item can make earlier ones redundant.
    for item in sorted(selected, key=lambda item: -costs[item]):
        if total_gain - gains[item] >= required_gain and len(selected) > 1:
            selected.remove(item)
            total_gain -= gains[item]
    single_item_covers = ([item] for item in gains if gains[item] >= required_gain)
    return min([selected, *single_item_covers], key=lambda cover: sum(costs[item] for item in cover))


def is_fallback_futile(
    graph: Graph, candidate: Candidate, validator: AccuracyValidator, tolerance: float
) -> bool:
    """Returns whether the fallback left `graph` almost entirely in float, because int16 fails on typical rows.

    A model that is in float only because of its worst rows, or of those near a decision boundary, is still usable.
    """
    if max(compute_precision_fractions(graph, "int8", "int16")) >= config.MIN_INTEGER_FRACTION:
        return False
    int16_graph = _create_int16_candidate(candidate, validator.is_tabular).low_precision
    metrics = itertools.chain(*validator.measure_metrics(int16_graph).values())
    typical_row_metrics = (
        metric for metric in metrics if metric.is_stable and metric.name != PROBABILITY_ERROR
    )
    return get_max_error(typical_row_metrics) > tolerance


def create_accuracy_error(int8_error: float, tolerance: float, fallback_sites: SiteErrors) -> AccuracyError:
    """Returns the error for a model that misses `tolerance`. It names the most sensitive of `fallback_sites`."""
    sites = sorted(fallback_sites, key=lambda site: -fallback_sites[site])
    site_list = ", ".join(f"{site} ({fallback_sites[site]:.2%})" for site in sites[:_MAX_SITES_IN_MESSAGE])
    if len(sites) > _MAX_SITES_IN_MESSAGE:
        site_list += f" and {len(sites) - _MAX_SITES_IN_MESSAGE} more"
    return AccuracyError(
        f"The int8 model's error is {int8_error:.2%}, and int16 also misses tolerance={tolerance:g}, so nearly the "
        "whole model would stay in float. The most sensitive layers, with the error that each causes alone: "
        f"{site_list}. Raise `tolerance`, or score with the float model from `import_model`."
    )


def _create_int16_candidate(candidate: Candidate, is_tabular: bool) -> Candidate:
    """Pairs the float graph with its int16 form, which has float layers wherever `candidate` has them."""
    float_layers = {
        node.name: node.precision_reason
        for node in candidate.build_graph().nodes
        if node.precision == "float32"
    }
    float_graph = candidate.high_precision
    float_layers |= dict.fromkeys(
        find_all_memory_bound_layers(float_graph), precision_reasons.MEMORY_BOUND.format(precision="int16")
    )
    int16_graph = quantize_to_int16(float_graph, float_layers, precision_reasons.INT16_FALLBACK, is_tabular)
    return Candidate(float_graph, int16_graph)


def _estimate_required_reduction(
    total_squared_error: float, error: float, stable_error: float, target_error: float
) -> float:
    """Returns how much of the remaining sites' `total_squared_error` the next iteration should remove."""
    if not math.isfinite(error):
        return 0
    allowed_fraction = (config.FALLBACK_STEP_FRACTION * target_error / error) ** 2
    proportional_estimate = total_squared_error * (1 - allowed_fraction)
    # Large errors saturate, so the measured error may understate their sum. Neither estimate is used alone.
    measured_estimate = total_squared_error - allowed_fraction * stable_error**2
    return min(proportional_estimate, max(measured_estimate, proportional_estimate / 2))
