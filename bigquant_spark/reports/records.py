"""The table rows that several reports have. Their field names are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from bigquant_spark.graph import Graph, Node
from bigquant_spark.native import QuantizedTensor
from bigquant_spark.ops.analysis import count_macs_per_row
from bigquant_spark.reports.content import Column, Table, format_percent
from bigquant_spark.runtime import Session


@dataclass(frozen=True)
class LayerRecord:
    name: str
    op: str
    precision: str
    why: str  # the reason for its precision
    output: str  # the output's type, as it is stored while the model runs
    weighted: bool  # whether it has a weight matrix, which could be quantized
    bytes: int  # of its weights
    multiplies: int  # MACs for one row, which is assumed to have at most 64 tokens
    native: bool  # false if it runs in NumPy


@dataclass(frozen=True)
class MetricRecord:
    output: str
    name: str
    value: float
    limit: float


def describe_layers(graph: Graph) -> list[LayerRecord]:
    """Returns a record for each node of `graph`, in execution order."""
    macs = count_macs_per_row(graph)
    with Session(graph) as session:
        plan = session.describe_plan()
    numpy_nodes = plan.numpy_nodes

    def describe_layer(node: Node) -> LayerRecord:
        is_native = node.name not in numpy_nodes
        reasons = [node.precision_reason] if is_native else [node.precision_reason, "runs in NumPy"]
        stored_dtype = "u8" if node.output in plan.quantized_values else "f32"
        return LayerRecord(
            name=node.name,
            op=node.op,
            precision=node.precision,
            why="; ".join(filter(None, reasons)),
            output=str(session.types[node.output]).replace("float32", stored_dtype).replace(" ", ""),
            weighted="weight" in node.weights,
            bytes=_count_weight_bytes(node),
            multiplies=macs[node.name],
            native=is_native,
        )

    return list(map(describe_layer, graph.nodes))


def build_layer_table(heading: str, layers: Sequence[LayerRecord], *columns: Column) -> Table:
    """Returns a table of `layers` with `columns` between the standard ones."""
    standard_columns = Column("Layer", "name"), Column("Operator", "op"), Column("Precision", "precision")
    return Table(heading, (*standard_columns, *columns, Column("Reason", "why", uses_footnotes=True)), layers)


def build_metric_table(metrics: Sequence[MetricRecord]) -> Table:
    columns = (
        Column("Output", "output"),
        Column("Metric", "name"),
        Column("Value", "value", format_percent),
        Column("Limit", "limit", format_percent),
    )
    return Table("Accuracy metrics", columns, metrics)


def _count_weight_bytes(node: Node) -> int:
    return sum(
        sum(array.nbytes for array in weight.stored) if isinstance(weight, QuantizedTensor) else weight.nbytes
        for weight in node.weights.values()
    )
