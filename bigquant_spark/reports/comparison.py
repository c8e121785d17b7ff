"""`compare`: the error of one model against another, for each output and after each layer."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

from bigquant_spark.errors import InputError
from bigquant_spark.model import Model, QuantizedModel
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.quantization.accuracy.error_statistics import ErrorStatistics, get_top1_agreement
from bigquant_spark.quantization.accuracy.metrics import Metric, create_metric, get_max_error
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind, infer_output_kinds
from bigquant_spark.quantization.accuracy.task_metric import (
    are_finite,
    build_predictions,
    compute_task_metrics,
    describe_agreement,
)
from bigquant_spark.quantization.calibration.dataset import Dataset
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.quantization.cost_model import count_rows_in_budget
from bigquant_spark.reports.content import Column, Table, format_count, format_percent
from bigquant_spark.reports.layer_errors import LayerErrorAccumulator
from bigquant_spark.reports.records import (
    LayerRecord,
    MetricRecord,
    build_layer_table,
    build_metric_table,
    describe_layers,
)
from bigquant_spark.reports.report import Report

# Layers are compared on as many of the first rows as this many MACs allow.
_LAYER_MAC_BUDGET = 5e10
_MIN_LAYER_ROWS = 4
_MAX_LAYER_ROWS = 4096


@dataclass(frozen=True)
class OutputErrorRecord:
    name: str
    kind: str
    relative_error: float  # L2
    largest_difference: float
    top1_agreement: float | None
    mean_cosine: float | None
    worst_cosine: float | None


@dataclass(frozen=True)
class LayerErrorRecord(LayerRecord):
    # L2, including that of earlier layers; None if the reference has no such layer.
    relative_error: float | None


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The result of `compare`."""

    rows: int
    relative_error: float  # the smallest tolerance that all the metrics meet
    tolerance: float  # sets the metrics' limits
    top1_agreement: float | None
    figures: list[MetricRecord]
    outputs: list[OutputErrorRecord]
    layer_rows: int  # the number of rows that `layers` were measured on
    layers: list[LayerErrorRecord]
    task: dict[str, Any] | None = None  # as in `model.report`, if the postprocessor has its own metric

    title = "Accuracy against float"

    def format_summary(self) -> dict[str, str]:
        summary = {
            "Rows": format_count(self.rows),
            "Error": f"{format_percent(self.relative_error)}, against a tolerance of {format_percent(self.tolerance)}",
        }
        if self.task is None:
            return summary | {"Top-1 agreement": format_percent(self.top1_agreement)}
        agreement = format_percent(self.task["agreement"])
        return summary | {"Agreement": f"{self.task['metric']} {agreement}, on {self.task['items']:,} items"}

    def build_tables(self) -> list[Table]:
        output_columns = (
            Column("Output", "name"),
            Column("Kind", "kind"),
            Column("L2 error", "relative_error", format_percent),
            Column("Largest difference", "largest_difference", "{:.3g}".format),
            Column("Top-1 agreement", "top1_agreement", format_percent),
            Column("Mean cosine", "mean_cosine", "{:.5f}".format),
            Column("Worst cosine", "worst_cosine", "{:.5f}".format),
        )
        tables = [build_metric_table(self.figures), Table("Outputs", output_columns, self.outputs)]
        if self.layer_rows:
            heading = f"Error after each layer, on {format_count(self.layer_rows)} rows"
            error_column = Column("L2 error", "relative_error", format_percent, has_chart=True)
            tables.append(build_layer_table(heading, self.layers, error_column))
        return tables


def check_comparable(reference: Model, model: Model) -> None:
    """Raises InputError if `reference` and `model` differ in their inputs, outputs or preprocessing."""
    if reference.graph.inputs != model.graph.inputs or reference.output_types != model.output_types:
        raise InputError(f"The models differ in their inputs or outputs: {reference!r} and {model!r}.")
    if reference.preprocessor != model.preprocessor:
        raise InputError(
            f"The models differ in their preprocessing: {reference.preprocessor!r} and {model.preprocessor!r}. "
            "Import both with the same options."
        )


def compare(
    reference: Model, model: Model, rows: Any, *, tolerance: float | None = None, measures_layers: bool = True
) -> Comparison:
    """Scores `rows` with both models as `predict` would, one batch at a time.

    Args:
        reference: The model that gives the expected outputs, usually the float source of `model`.
        model: The model to measure.
        rows: Rows in any form that `predict` takes.
        tolerance: Sets the metrics' limits. Defaults to the tolerance that `model` was quantized with.
        measures_layers: Whether to measure the error after each layer too, which scores some rows again.

    Raises:
        InputError: The models differ in their inputs, outputs or preprocessing, or a row is invalid.
    """
    check_comparable(reference, model)
    dataset = Dataset(model, rows)
    report = model.report if isinstance(model, QuantizedModel) else {}
    # The kinds that the model was validated with take precedence over those that these rows suggest.
    validated_kinds = {name: OutputKind(output["kind"]) for name, output in report.get("outputs", {}).items()}
    is_tabular = reference.preprocessor.is_tabular(reference.graph)
    kinds: dict[str, OutputKind] = {}
    metrics: dict[str, Metric] = {}
    statistics = {name: ErrorStatistics() for name in reference.output_types}
    max_layer_rows = count_rows_in_budget(
        reference.graph, _LAYER_MAC_BUDGET, _MIN_LAYER_ROWS, _MAX_LAYER_ROWS
    )
    postprocessor = model.postprocessor
    agreement_counts = AgreementCounts()
    has_finite_outputs = True

    accumulator = LayerErrorAccumulator(reference, model) if measures_layers else contextlib.nullcontext()
    with accumulator as layer_errors:
        for batch_rows in dataset.iterate_preprocessed("Comparing"):
            batch = batch_rows.batch
            expected = reference.run_batch(batch)
            actual = model.run_batch(batch)
            if not kinds:
                kinds = infer_output_kinds(reference, expected) | validated_kinds
                metrics = {name: create_metric(kinds[name], is_tabular) for name in expected}
            for name in expected:
                statistics[name].add_batch(expected[name], actual[name])
                metrics[name].add_batch(expected[name], actual[name])
            if isinstance(postprocessor, TaskPostprocessor):
                has_finite_outputs &= are_finite(expected) and are_finite(actual)
                if has_finite_outputs:
                    predictions = (
                        build_predictions(model, batch_rows, arrays) for arrays in (expected, actual)
                    )
                    agreement_counts = agreement_counts.merge(postprocessor.count_agreement(*predictions))
            if layer_errors and layer_errors.row_count < max_layer_rows:
                layer_row_count = min(batch.row_count, max_layer_rows - layer_errors.row_count)
                layer_errors.add_batch(batch.slice_rows(reference.graph, range(layer_row_count)))

    if not has_finite_outputs:  # the metrics of the tensors then report an infinite error
        agreement_counts = AgreementCounts()
    if task_metrics := compute_task_metrics(postprocessor, agreement_counts):
        metric_values = {"prediction": task_metrics}
    else:
        metric_values = {name: metric.compute_values() for name, metric in metrics.items()}
    if tolerance is None:
        tolerance = report.get("tolerance", DEFAULT_TOLERANCE)
    return Comparison(
        rows=dataset.row_count,
        relative_error=get_max_error(itertools.chain(*metric_values.values())),
        tolerance=tolerance,
        top1_agreement=get_top1_agreement(statistics),
        figures=[
            MetricRecord(name, metric.name, metric.value, metric.limit * tolerance)
            for name, values in metric_values.items()
            for metric in values
        ],
        outputs=[_describe_output(name, kinds[name], statistics[name]) for name in statistics],
        layer_rows=layer_errors.row_count if layer_errors else 0,
        layers=_describe_layer_errors(model, layer_errors) if layer_errors else [],
        task=describe_agreement(postprocessor, agreement_counts, tolerance),
    )


def _describe_layer_errors(model: Model, layer_errors: LayerErrorAccumulator) -> list[LayerErrorRecord]:
    return [
        LayerErrorRecord(**vars(layer), relative_error=layer_errors.compute_error(layer.name))
        for layer in describe_layers(model.graph)
        if layer.weighted
    ]


def _describe_output(name: str, kind: OutputKind, statistics: ErrorStatistics) -> OutputErrorRecord:
    return OutputErrorRecord(
        name=name,
        kind=str(kind),
        relative_error=statistics.relative_error,
        largest_difference=statistics.max_difference,
        top1_agreement=statistics.top1_agreement,
        mean_cosine=statistics.mean_cosine,
        worst_cosine=statistics.min_cosine,
    )
