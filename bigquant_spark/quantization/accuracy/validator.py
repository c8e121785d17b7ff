"""Measures a quantized graph's error against the float graph, on the real kernels."""

import itertools
import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.model import Model
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.preprocessing import PreprocessedBatch
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.error_statistics import ErrorStatistics
from bigquant_spark.quantization.accuracy.metrics import MetricValue, create_metric, get_max_error
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind, infer_output_kinds, is_vector_output
from bigquant_spark.quantization.accuracy.task_metric import (
    are_finite,
    build_predictions,
    compute_task_metrics,
    describe_agreement,
    describe_metrics,
)
from bigquant_spark.runtime import Batch, Session

type _Outputs = dict[str, np.ndarray]


class AccuracyValidator:
    """Holds the validation rows and their float outputs.

    Args:
        model: The float model, from which the kind of each output is inferred.
        float_graph: The graph that gives the expected outputs.
        batches: The validation rows.

    Attributes:
        has_finite_outputs: Whether all the expected outputs are finite. If not, no error can be measured.
        tolerates_clipping: Whether every output is one vector of classes or one embedding. A detection or a
            regression can depend on the largest activations, of content that the calibration rows lack.
    """

    def __init__(self, model: Model, float_graph: Graph, batches: Iterable[Batch]) -> None:
        self._batches = list(batches)
        with Session(float_graph) as session:
            self._expected = [session.run(batch) for batch in self._batches]
        self.row_count = sum(batch.row_count for batch in self._batches)
        outputs = {
            name: np.concatenate([expected[name] for expected in self._expected])
            for name in float_graph.outputs
        }
        self.has_finite_outputs = are_finite(outputs)
        self.output_kinds = infer_output_kinds(model, outputs) if self.has_finite_outputs else {}
        self.is_tabular = model.preprocessor.is_tabular(model.graph)
        self.tolerates_clipping = not self.is_tabular and all(
            kind not in (OutputKind.VALUES, OutputKind.VALUES_OR_LOGITS) and is_vector_output(outputs[name])
            for name, kind in self.output_kinds.items()
        )
        # The last graph that is measured is often measured again, for another metric or for the report.
        self._cached_graph: Graph | None = None
        self._cached_outputs: list[_Outputs] = []

    def add_reference_rows(self, float_graph: Graph, batches: Iterable[Batch]) -> None:
        """Adds rows that only `float_graph` scores, to estimate each field's standard deviation better."""
        with Session(float_graph) as session:
            for batch in batches:
                self._batches.append(batch.slice_rows(float_graph, range(0)))
                self._expected.append(session.run(batch))

    def measure_metrics(self, graph: Graph, max_rows: int | None = None) -> dict[str, list[MetricValue]]:
        """Returns the metrics of `graph` by output name, on the first `max_rows` rows or on all."""
        metrics = {name: create_metric(kind, self.is_tabular) for name, kind in self.output_kinds.items()}
        for expected, actual in zip(self._expected, self._run_graph(graph, max_rows), strict=True):
            for name, metric in metrics.items():
                metric.add_batch(expected[name], actual[name])
        return {name: metric.compute_values() for name, metric in metrics.items()}

    def measure_error_statistics(self, graph: Graph) -> dict[str, ErrorStatistics]:
        """Returns the L2 error, top-1 agreement and cosine similarity of `graph`, by output name."""
        results = {name: ErrorStatistics() for name in graph.outputs}
        for expected, actual in zip(self._expected, self._run_graph(graph, None), strict=True):
            for name, statistics in results.items():
                statistics.add_batch(expected[name][: len(actual[name])], actual[name])
        return results

    def measure_error(self, graph: Graph) -> float:
        """Returns the smallest tolerance that every metric of every output of `graph` meets."""
        return get_max_error(itertools.chain(*self.measure_metrics(graph).values()))

    def measure_stable_error(self, graph: Graph, max_rows: int | None = None) -> float:
        """As `measure_error`, on the first `max_rows` rows, by only the metrics that can rank layers."""
        metrics = itertools.chain(*self.measure_metrics(graph, max_rows).values())
        error = get_max_error(metric for metric in metrics if metric.is_stable)
        return min(error, config.MAX_SENSITIVITY_ERROR)

    def describe_accuracy(self, graph: Graph, tolerance: float) -> dict[str, Any]:
        """Returns the entries of `model.report` that hold the metrics of `graph`."""
        metrics = self.measure_metrics(graph)
        outputs = {
            name: {"kind": str(kind), "figures": describe_metrics(metrics[name], tolerance)}
            for name, kind in self.output_kinds.items()
        }
        return {"outputs": outputs}

    def _run_graph(self, graph: Graph, max_rows: int | None) -> list[_Outputs]:
        """Returns the outputs for each batch. Those of the batches beyond `max_rows` are empty."""
        if graph is self._cached_graph and not max_rows:
            return self._cached_outputs
        outputs = []
        remaining_rows = max_rows or self.row_count
        with Session(graph) as session:
            for batch in self._batches:
                row_count = min(remaining_rows, batch.row_count)
                outputs.append(session.run(batch.slice_rows(graph, range(row_count))))
                remaining_rows -= row_count
        self._cached_graph = None if max_rows else graph
        self._cached_outputs = outputs
        return outputs


class TaskValidator(AccuracyValidator):
    """Judges a graph by the predictions of the model's postprocessor, if `rows` have enough items for that.

    The metrics of the tensors still rank the layers, because a few rows estimate them well.

    Args:
        model: The float model.
        postprocessor: Its postprocessor.
        rows: The validation rows, with all their segments and their metadata.
    """

    def __init__(
        self, model: Model, postprocessor: TaskPostprocessor, rows: Iterable[PreprocessedBatch]
    ) -> None:
        self._model = model
        self._postprocessor = postprocessor
        self._rows = list(rows)
        super().__init__(model, model.graph, (batch_rows.batch for batch_rows in self._rows))
        self._expected_predictions = (
            self._build_predictions(self._expected) if self.has_finite_outputs else []
        )

    @property
    def has_enough_items(self) -> bool:
        """Whether the float model predicts enough items, such as entities or boxes, to judge a graph by them."""
        return self._count_agreement(self._expected_predictions).item_count >= config.MIN_TASK_ITEMS

    def measure_error(self, graph: Graph) -> float:
        outputs = self._run_graph(graph, None)
        if not all(map(are_finite, outputs)):
            return math.inf
        counts = self._count_agreement(self._build_predictions(outputs))
        metrics = compute_task_metrics(self._postprocessor, counts)
        return get_max_error(metrics) if metrics else super().measure_error(graph)

    def describe_accuracy(self, graph: Graph, tolerance: float) -> dict[str, Any]:
        entries = super().describe_accuracy(graph, tolerance)
        counts = self._count_agreement(self._build_predictions(self._run_graph(graph, None)))
        if compute_task_metrics(self._postprocessor, counts):
            for output in entries["outputs"].values():
                output["figures"] = {}
        return entries | {"task": describe_agreement(self._postprocessor, counts, tolerance)}

    def _build_predictions(self, outputs: list[_Outputs]) -> list[Any]:
        # The batches of `add_reference_rows` come last, and have no predictions.
        pairs = zip(self._rows, outputs, strict=False)
        return [build_predictions(self._model, rows, arrays) for rows, arrays in pairs]

    def _count_agreement(self, predictions: list[Any]) -> AgreementCounts:
        counts = map(
            self._postprocessor.count_agreement, self._expected_predictions, predictions, strict=True
        )
        return reduce(AgreementCounts.merge, counts, AgreementCounts())
