"""Runs graphs: as plans of native steps, or in NumPy as the float reference."""

from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.runtime.batch import Batch, RunResult
from bigquant_spark.runtime.reference import evaluate
from bigquant_spark.runtime.session import Session

__all__ = ["Batch", "FastPath", "PlanOptions", "RunResult", "Session", "evaluate"]
