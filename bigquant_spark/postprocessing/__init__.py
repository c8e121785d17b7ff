"""Converts a graph's output tensors to the `prediction` column."""

from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.raw import RawOutputs
from bigquant_spark.postprocessing.signature import OutputSignature, ScoreKind

__all__ = [
    "OutputBatch",
    "OutputSignature",
    "Postprocessor",
    "RawOutputs",
    "ScoreKind",
]
