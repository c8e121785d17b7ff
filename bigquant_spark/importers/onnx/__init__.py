"""Imports ONNX files."""

import os
from typing import Any

import onnx

from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.onnx.conversion import convert_model
from bigquant_spark.importers.onnx.file import read_model, validate_model
from bigquant_spark.model import FloatModel

__all__ = ["import_onnx"]


def import_onnx(source: str | os.PathLike[str] | onnx.ModelProto, **options: Any) -> FloatModel:
    """Imports an ONNX file, or a model in memory, which is left unchanged.

    docs/onnx.md lists the options and the supported operators.
    """
    import_options = ImportOptions.from_dict(options, "onnx")
    if isinstance(source, onnx.ModelProto):
        validate_model(source)
        return convert_model(source, import_options)
    return convert_model(read_model(source), import_options)
