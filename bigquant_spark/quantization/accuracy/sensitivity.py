"""Sensitivity analysis: the output error that each quantization site causes when all others are reverted."""

import math
from collections import defaultdict
from collections.abc import Sequence

from bigquant_spark.ops.analysis import count_macs_per_row
from bigquant_spark.progress import show_progress
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.candidate import Candidate, QuantizationSite, SiteErrors
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.quantization.dense_layers import is_dense

type _SiteGroup = tuple[QuantizationSite, ...]


def run_sensitivity_analysis(candidate: Candidate, validator: AccuracyValidator) -> SiteErrors:
    """Returns the error of every site of `candidate`, in a bounded number of runs of `validator`.

    If the budget has a run for each site, each is measured alone. Otherwise similar sites are measured in groups,
    and the group with the largest error is halved until the budget is spent.
    """
    sites = candidate.list_sites()
    run_macs = config.MIN_SENSITIVITY_ROWS * _count_row_macs(candidate)
    max_runs = max(config.MIN_SENSITIVITY_RUNS, int(config.MAX_SENSITIVITY_MACS / run_macs))
    pending_groups = [(site,) for site in sites] if len(sites) <= max_runs else _group_sites(candidate)
    group_errors: dict[_SiteGroup, float] = {}
    run_count = 0
    with show_progress("Sensitivity analysis") as update_progress:
        while pending_groups:
            group = pending_groups.pop(0)
            group_errors[group] = _measure_sensitivity(candidate, validator, group)
            run_count += 1
            update_progress(run_count, min(len(sites), max_runs))
            divisible_groups = [group for group in group_errors if len(group) > 1]
            if divisible_groups and not pending_groups and run_count + 2 <= max_runs:
                group = max(divisible_groups, key=group_errors.__getitem__)
                del group_errors[group]
                middle = len(group) // 2
                pending_groups = [group[:middle], group[middle:]]
    # Independent errors add as squares, and the sites of a group are assumed to contribute equally.
    return {site: error / math.sqrt(len(group)) for group, error in group_errors.items() for site in group}


def bisect_dominant_site(
    candidate: Candidate, validator: AccuracyValidator, total_error: float, min_error: float
) -> SiteErrors:
    """Searches for one site that causes most of the error, in a logarithmic number of runs.

    Args:
        candidate: The sites to search.
        validator: Measures the error of each half.
        total_error: The stable error with all sites quantized.
        min_error: The error that the site must exceed alone.

    Returns:
        That site with its error, or an empty dict if bisection finds none.
    """
    sites = candidate.list_sites()
    error = total_error
    while len(sites) > 1 and error > min_error:
        middle = len(sites) // 2
        first_half_error = _measure_sensitivity(candidate, validator, sites[:middle])
        # Independent errors add as squares, which saves measuring the second half.
        second_half_error = math.sqrt(max(error**2 - first_half_error**2, 0))
        sites = sites[:middle] if first_half_error > second_half_error else sites[middle:]
        error = max(first_half_error, second_half_error)
    if error <= min_error:
        return {}
    error = _measure_sensitivity(candidate, validator, sites)
    return dict.fromkeys(sites, error) if error > min_error else {}


def _group_sites(candidate: Candidate) -> list[_SiteGroup]:
    """Groups the sites by operator, and dense layers also by whether they widen, keep or narrow their input."""
    nodes = {node.name: node for node in candidate.high_precision.nodes}
    groups: defaultdict[tuple[str, int], list[QuantizationSite]] = defaultdict(list)
    for site in candidate.list_sites():
        node = nodes[site.layer_name]
        if site.static_group:
            key = ("static quantization", 0)
        elif is_dense(node):
            shape = node.weights["weight"].shape
            key = (node.op, (shape[0] > shape[-1]) - (shape[0] < shape[-1]))
        else:
            key = (node.op, 0)
        groups[key].append(site)
    return list(map(tuple, groups.values()))


def _count_row_macs(candidate: Candidate) -> int:
    return max(1, sum(count_macs_per_row(candidate.high_precision).values()))


def _measure_sensitivity(
    candidate: Candidate, validator: AccuracyValidator, quantized_sites: Sequence[QuantizationSite]
) -> float:
    sites = candidate.list_sites()
    row_macs = _count_row_macs(candidate) * max(1, len(sites))
    max_rows = max(config.MIN_SENSITIVITY_ROWS, int(config.SENSITIVITY_MAC_BUDGET / row_macs))
    reverted_sites = {site: 0.0 for site in sites if site not in quantized_sites}
    return validator.measure_stable_error(candidate.build_graph(reverted_sites), max_rows)
