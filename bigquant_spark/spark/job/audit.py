"""The audit: repeats the accuracy check on a sample of a job's rows. Only the driver holds the float model."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from bigquant_spark.errors import InputError
from bigquant_spark.model import FloatModel, Model, QuantizedModel, load
from bigquant_spark.preprocessing import ErrorCause, parse_cause
from bigquant_spark.preprocessing.tensor import TENSOR_PREPROCESSOR
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.reports.comparison import check_comparable, compare
from bigquant_spark.spark.broadcast.driver import broadcast_model
from bigquant_spark.spark.job.audit_sample import (
    AuditCollector,
    AuditSample,
    DriftCounts,
    SampleRule,
    samples_tensors,
)
from bigquant_spark.spark.job.statistics import CollectorFactory
from bigquant_spark.spark.request import ScoringRequest
from bigquant_spark.storage import Location

DEFAULT_AUDIT_FRACTION = 0.001

_MAX_SAMPLE_BYTES = 1 << 30
# In multiples of the preprocessor's calibration sample, which is 4,096 table rows or 256 others.
_MAX_SAMPLE_RATIO = 4
# A tabular model may change 1% of its labels. In 500 rows, a true rate of 0.4% would exceed that in 2% of runs.
_MIN_TABULAR_ROWS = 1000
_MIN_OTHER_ROWS = 32
# The minimum is reached unless the input has more than this many rows for each distinct one.
_MAX_DUPLICATION = 8


class Audit:
    """Compares `model` with its float source on a sample of the rows that a job scores.

    Args:
        model: The model that the job scores with.
        audit_model: The float model, or its path or URI.
        fraction: The fraction of the distinct rows to sample, within the limits that docs/audit.md gives.
        tolerance: The largest error that passes. The default is the one that `model` was quantized with.

    Raises:
        InputError: An argument is invalid, or the two models do not match.
    """

    def __init__(
        self,
        model: Model,
        audit_model: Model | Location,
        fraction: float = DEFAULT_AUDIT_FRACTION,
        tolerance: float | None = None,
    ) -> None:
        if tolerance is None:
            report = model.report if isinstance(model, QuantizedModel) else {}
            tolerance = report.get("tolerance", DEFAULT_TOLERANCE)
        if not (isinstance(fraction, int | float) and 0 < fraction <= 1):
            raise InputError(
                f"audit_fraction must be above 0 and at most 1, not {fraction!r}; 0.1% is 0.001."
            )
        if not (isinstance(tolerance, int | float) and 0 < tolerance < float("inf")):
            raise InputError(f"audit_tolerance must be a positive number, not {tolerance!r}; 5% is 0.05.")
        reference = audit_model if isinstance(audit_model, Model) else load(audit_model)
        if not isinstance(reference, FloatModel):
            raise InputError(
                "audit_model is quantized, and must be the float model. Save that with "
                "`bigquant_spark.import_model(source).save(path)`."
            )
        self._reference_hash = reference.content_hash
        self._model = model
        self._sample_model = model  # takes the sample's columns
        if samples_tensors(model) and model.preprocessor != TENSOR_PREPROCESSOR:
            self._sample_model = model.with_options(preprocessor=TENSOR_PREPROCESSOR)
        preprocessor = self._sample_model.preprocessor
        if reference.graph.inputs == model.graph.inputs and reference.preprocessor != preprocessor:
            # One float file then serves every prefix, length limit and input type.
            reference = reference.with_options(preprocessor=preprocessor)
        check_comparable(reference, self._sample_model)
        self._reference = reference
        self._fraction = float(fraction)
        self._tolerance = float(tolerance)

    def get_options(self) -> dict[str, Any]:
        """What the splits' samples depend on. A run with another tolerance or float model can reuse them."""
        return {"audit_fraction": self._fraction}

    def create_collector_factory(
        self, spark: SparkSession, request: ScoringRequest, row_count: int | None
    ) -> CollectorFactory:
        """`row_count` counts the resumed rows too, and is None if it is unknown."""
        model_handle = broadcast_model(spark, request.model)  # the handle that scoring uses
        return functools.partial(AuditCollector, model_handle, self.create_sample_rules(row_count))

    def create_sample_rules(self, row_count: int | None) -> list[SampleRule]:
        """With `row_count`, the splits together store little more than the final sample, however many they are."""
        preprocessor = self._model.preprocessor
        row_bytes = max(1, preprocessor.estimate_row_bytes(self._model.graph))
        max_rows = max(1, min(_MAX_SAMPLE_RATIO * preprocessor.sample_size, _MAX_SAMPLE_BYTES // row_bytes))
        is_tabular = preprocessor.is_tabular(self._model.graph)
        min_rows = min(_MIN_TABULAR_ROWS if is_tabular else _MIN_OTHER_ROWS, max_rows)
        stored_fraction = _MAX_DUPLICATION / (row_count or 1)
        return [
            SampleRule(min(self._fraction, stored_fraction * max_rows), max_rows),
            SampleRule(stored_fraction * min_rows, min_rows),
            SampleRule(1, max(1, min_rows // _MAX_DUPLICATION)),  # so that no input has an empty sample
        ]

    def evaluate(self, parts: Sequence[bytes]) -> tuple[dict[str, Any], str | None]:
        """The `audit` entry of the summary, and the reason to reject the result, if there is one."""
        sample = AuditSample.from_parts(parts)
        rows, drift = self._select_scored_rows(sample)
        result: dict[str, Any] = {
            "rows": 0,
            "relative_error": None,
            "tolerance": self._tolerance,
            "figures": [],
        }
        reason = None
        if rows:
            comparison = compare(
                self._reference, self._sample_model, rows, tolerance=self._tolerance, measures_layers=False
            )
            result = json.loads(comparison.to_json()) | {"rows": rows.num_rows}
            del result["layers"], result["layer_rows"]
            if not comparison.relative_error <= self._tolerance:
                reason = (
                    f"the audit measured an error of {comparison.relative_error:.1%} against the float model on "
                    f"{rows.num_rows:,} rows, over the tolerance of {self._tolerance:.1%}"
                )
        has_limits = isinstance(self._model, QuantizedModel) and bool(self._model.limits)
        return result | {
            "passed": reason is None,
            "model_hash": self._reference_hash,
            "counted_rows": drift.rows,
            "out_of_range_fraction": drift.out_of_range_rows / drift.rows
            if has_limits and drift.rows
            else None,
            "unknown_categories": dict(drift.unknown_categories),
        }, reason

    def _select_scored_rows(self, sample: AuditSample) -> tuple[pa.Table | None, DriftCounts]:
        """The sampled rows that have a prediction, and the drift counts."""
        model = self._sample_model
        table = sample.merge_rows()
        if table is None:
            return None, sample.drift
        errors = model.score_arrow(table.columns).result.field("prediction_error")
        rows = table.filter(errors.is_null())
        if samples_tensors(self._model):
            return rows, sample.drift
        rejected_count = list(map(parse_cause, errors.drop_null().to_pylist())).count(ErrorCause.UNCALIBRATED)
        drift = DriftCounts(rejected_count, rejected_count)
        for batch in model.iterate_batches(rows) if rows else ():
            drift.add_batch(model, batch)
        return rows, drift
