"""The search space of the accuracy fallback: one graph in two precisions, which can be mixed site by site."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bigquant_spark.graph import Graph, Node
from bigquant_spark.ops import infer_types
from bigquant_spark.ops.analysis import count_macs_per_row
from bigquant_spark.quantization import config, precision_reasons
from bigquant_spark.quantization.calibration.feature_map_ranges import StaticQuantizationGroup
from bigquant_spark.quantization.cost_model import compute_parameter_fractions, count_attention_macs
from bigquant_spark.quantization.precision_reasons import set_reason


@dataclass(frozen=True)
class QuantizationSite:
    """A decision that can be reverted: a layer's precision, or with `static_group` its output's static quantization."""

    layer_name: str
    static_group: StaticQuantizationGroup | None = None

    def __str__(self) -> str:
        return (
            f"static quantization after {self.layer_name!r}" if self.static_group else repr(self.layer_name)
        )


# Sites, each with the output error that it causes when it alone is quantized.
type SiteErrors = dict[QuantizationSite, float]


@dataclass(frozen=True)
class Candidate:
    """A quantized graph, with the higher precision that each of its layers can fall back to.

    Attributes:
        high_precision: The graph in float32 or int16.
        low_precision: The same nodes in the same order, in int16 or int8.
        memory_bound_layers: Float nodes by name. Each is used unless its input is statically quantized.
        static_groups: The feature maps that `low_precision` may quantize statically.
    """

    high_precision: Graph
    low_precision: Graph
    memory_bound_layers: Mapping[str, Node] = dataclasses.field(default_factory=dict)
    static_groups: Sequence[StaticQuantizationGroup] = ()

    def list_sites(self) -> list[QuantizationSite]:
        """Returns the layers in execution order, followed by the static quantization groups."""
        sites = [
            QuantizationSite(high.name)
            for high, low in zip(self.high_precision.nodes, self.low_precision.nodes, strict=True)
            if high.precision != low.precision and high.name not in self.memory_bound_layers
        ]
        producers = self.high_precision.find_producers()
        return sites + [
            QuantizationSite(producers[group.values[0]].name, group) for group in self.static_groups
        ]

    def build_graph(self, fallback_sites: SiteErrors | None = None) -> Graph:
        """Returns the low-precision graph with `fallback_sites` reverted. Their errors go into the nodes' reasons."""
        fallback_sites = fallback_sites or {}
        static_qparams = dict(self.low_precision.static_qparams)
        reverted_groups = {site.static_group for site in fallback_sites}
        for group in self.static_groups:
            if group not in reverted_groups:
                static_qparams |= dict.fromkeys(group.values, group.qparams)

        nodes = {node.name: node for node in self.low_precision.nodes}
        for name, float_node in self.memory_bound_layers.items():
            if float_node.inputs[0] not in static_qparams:
                nodes[name] = set_reason(float_node, precision_reasons.MEMORY_BOUND.format(precision="int8"))
        high_precision_nodes = {node.name: node for node in self.high_precision.nodes}
        # Layers come first, because a reverted group extends the reason that its producer ends up with.
        for site in sorted(fallback_sites, key=lambda site: site.static_group is not None):
            node = nodes[site.layer_name]
            error = fallback_sites[site]
            if site.static_group:
                reason = precision_reasons.STATIC_QUANTIZATION_FALLBACK.format(
                    reason=node.precision_reason, error=error
                )
            else:
                reason = precision_reasons.PRECISION_FALLBACK.format(precision=node.precision, error=error)
                node = high_precision_nodes[site.layer_name]
            nodes[site.layer_name] = set_reason(node, reason)
        return dataclasses.replace(
            self.low_precision, nodes=list(nodes.values()), static_qparams=static_qparams
        )

    def estimate_fallback_costs(self) -> dict[QuantizationSite, float]:
        """Returns the cost in speed and size of reverting each site, as a fraction of the graph's MACs."""
        types = infer_types(self.high_precision)
        macs = count_macs_per_row(self.high_precision)
        macs |= count_attention_macs(self.high_precision)
        total_macs = sum(macs.values()) or 1
        parameter_fractions = compute_parameter_fractions(self.high_precision)

        def estimate_cost(site: QuantizationSite) -> float:
            if site.static_group:
                element_count = sum(types[value].item_size for value in site.static_group.values)
                return element_count * config.MACS_PER_FLOAT_ACTIVATION / total_macs
            size_cost = config.PARAMETER_COST_WEIGHT * parameter_fractions[site.layer_name]
            return macs[site.layer_name] / total_macs + size_cost

        return {site: estimate_cost(site) for site in self.list_sites()}
