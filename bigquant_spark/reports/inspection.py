"""`inspect`: a model's inputs, outputs and validation result, and each layer's precision and size."""

from dataclasses import dataclass
from typing import Any

from rich import filesize

from bigquant_spark.graph.analysis import count_parameters
from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.quantization.cost_model import compute_precision_fractions
from bigquant_spark.reports.content import Column, Table, format_count, format_percent
from bigquant_spark.reports.records import (
    LayerRecord,
    MetricRecord,
    build_layer_table,
    build_metric_table,
    describe_layers,
)
from bigquant_spark.reports.report import Report

_FLOAT32_BYTES = 4
_HASH_PREFIX_LENGTH = 16


@dataclass(frozen=True, repr=False)
class Inspection(Report):
    """The result of `inspect`."""

    content_hash: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    preprocessing: str | None
    report: dict[str, Any] | None  # `model.report`, or None for a float model
    limited_inputs: list[str]  # the inputs in `model.limits`
    bytes: int  # of the weights
    float_bytes: int  # of the same parameters in float32
    int8_share: float  # the fraction of the MACs
    int16_share: float
    layers: list[LayerRecord]
    source: str | None = None  # the name in `model.source`
    revision: str | None = None

    title = "Model"

    def format_summary(self) -> dict[str, str]:
        size_ratio = self.bytes / (self.float_bytes or 1)
        summary = {
            "Inputs": _format_types(self.inputs),
            "Outputs": _format_types(self.outputs),
            "Preprocessing": self.preprocessing or "none",
            "Weights": f"{filesize.decimal(self.bytes)}, {size_ratio:.2f} of float32",
            "MACs in int8": format_percent(self.int8_share),
        }
        if self.int16_share:
            summary["MACs in int16"] = format_percent(self.int16_share)
        summary["Accuracy"] = self._format_accuracy()
        if self.limited_inputs:
            summary["Inputs with limits"] = ", ".join(self.limited_inputs)
        if numpy_layers := [layer for layer in self.layers if not layer.native]:
            summary["Layers in NumPy"] = f"{len(numpy_layers)}; some such layers may differ between CPUs"
        if self.source:
            summary["Source"] = self.source
        if self.revision:
            summary["Revision"] = self.revision
        summary["Hash"] = self.content_hash[:_HASH_PREFIX_LENGTH]
        return summary

    def build_tables(self) -> list[Table]:
        layer_table = build_layer_table(
            "Layers",
            self.layers,
            Column("Output", "output"),
            Column("Size", "bytes", filesize.decimal, has_chart=True),
            Column("MACs", "multiplies", format_count, has_chart=True),
        )
        report = self.report or {}
        outputs = report.get("outputs", {}) | ({"prediction": report["task"]} if report.get("task") else {})
        metrics = [
            MetricRecord(output_name, metric_name, metric["value"], metric["limit"])
            for output_name, output in outputs.items()
            for metric_name, metric in output["figures"].items()
        ]
        return [build_metric_table(metrics), layer_table] if metrics else [layer_table]

    def _format_accuracy(self) -> str:
        if self.report is None:
            return "float32"
        if not self.report.get("checked"):
            return "unchecked: quantized without calibration rows"
        error = format_percent(self.report.get("relative_error"))
        tolerance = format_percent(self.report.get("tolerance"))
        text = f"error {error} on {describe_checked_rows(self.report)}, tolerance {tolerance}"
        if task := self.report.get("task"):
            return f"{text}; {task['metric']} {format_percent(task['agreement'])}"
        agreement = self.report.get("top1_agreement")
        return text if agreement is None else f"{text}; top-1 agreement {format_percent(agreement)}"


def inspect(model: Model) -> Inspection:
    """Describes a model without running it.

    Args:
        model: A float or quantized model.

    Returns:
        A report that prints as tables, and has `to_json()` and `to_html()`.
    """
    graph = model.graph
    layers = describe_layers(graph)
    int8_mac_fraction, _ = compute_precision_fractions(graph, "int8")
    int16_mac_fraction, _ = compute_precision_fractions(graph, "int16")
    return Inspection(
        content_hash=model.content_hash,
        inputs={name: str(input_type) for name, input_type in graph.inputs.items()},
        outputs={name: str(output_type) for name, output_type in model.output_types.items()},
        preprocessing=repr(model.frontend) if model.frontend else None,
        report=model.report if isinstance(model, QuantizedModel) else None,
        limited_inputs=list(model.limits) if isinstance(model, QuantizedModel) else [],
        bytes=sum(layer.bytes for layer in layers),
        float_bytes=_FLOAT32_BYTES * sum(map(count_parameters, graph.nodes)),
        int8_share=int8_mac_fraction,
        int16_share=int16_mac_fraction,
        layers=layers,
        source=model.source.name if model.source else None,
        revision=model.source.revision if model.source else None,
    )


def describe_checked_rows(report: dict[str, Any]) -> str:
    """Returns the validation rows of a `model.report` in words, such as "25 held-out rows and 75 others"."""
    holdout_count = report.get("rows", 0)
    other_count = report.get("checked_rows", holdout_count) - holdout_count
    text = f"{holdout_count:,} held-out rows"
    return f"{text} and {other_count:,} others" if other_count else text


def _format_types(types: dict[str, str]) -> str:
    return ", ".join(f"{name}: {tensor_type}" for name, tensor_type in types.items())
