"""Converts Arrow columns, images and text to a graph's input tensors, with an error for each invalid row."""

from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.registry import register_processor
from bigquant_spark.preprocessing.row_errors import ErrorCause, RowErrors, parse_cause

__all__ = [
    "Column",
    "ErrorCause",
    "PreprocessedBatch",
    "Preprocessor",
    "RowErrors",
    "parse_cause",
    "register_processor",
]
