"""Selects the importer of a source, and imports no library that the source does not need."""

import functools
import os
from typing import Any

from bigquant_spark.importers.common.runner import Importer
from bigquant_spark.importers.exported.extras import require_extra
from bigquant_spark.importers.unsupported_sources import (
    create_object_error,
    list_class_paths,
    reject_unsupported_file,
)


def select_importer(source: Any, rows: Any) -> Importer:
    """Returns a function of the source and its options.

    Args:
        source: What the user passed to `import_model`.
        rows: The calibration rows or None, for an importer that traces or checks its source on them.

    Raises:
        InputError: No importer takes `source`.
        SetupError: Its importer needs an extra that is not installed.
    """
    if isinstance(source, str | os.PathLike):
        return _select_path_importer(source)
    return _select_object_importer(source, rows)


def _select_path_importer(path: str | os.PathLike[str]) -> Importer:
    suffix = "" if os.path.isdir(path) else os.path.splitext(path)[1].lower()
    reject_unsupported_file(path, suffix)
    if suffix == ".onnx":
        from bigquant_spark.importers.onnx import import_onnx

        return import_onnx
    if suffix == ".pt2":
        require_extra("torch", "Importing a .pt2 file", "torch", "onnxscript")
        from bigquant_spark.importers.exported.torch_program import import_pt2_file

        return import_pt2_file
    if suffix == ".bigdl" or os.path.isfile(path):  # BigDL has no standard file extension
        from bigquant_spark.importers.bigdl import import_bigdl

        return import_bigdl
    from bigquant_spark.importers.exported.pretrained import import_pretrained

    return import_pretrained


def _select_object_importer(source: Any, rows: Any) -> Importer:
    class_paths = list_class_paths(source)
    if "bigquant_spark.Module" in class_paths:
        from bigquant_spark.nn.conversion import import_layer

        return import_layer
    if "onnx.ModelProto" in class_paths:
        from bigquant_spark.importers.onnx import import_onnx

        return import_onnx
    if "pyspark.MultilayerPerceptronClassificationModel" in class_paths:
        from bigquant_spark.importers.mllib import import_perceptron

        return import_perceptron
    if "sklearn.BaseEstimator" in class_paths:
        require_extra("sklearn", "Importing a scikit-learn estimator", "skl2onnx")
        from bigquant_spark.importers.exported.scikit_learn import import_estimator

        return functools.partial(import_estimator, rows=rows)
    if "torch.ExportedProgram" in class_paths:
        require_extra("torch", "Importing a PyTorch program", "onnxscript")
        from bigquant_spark.importers.exported.torch_program import import_program

        return import_program
    is_torch_model = "torch.Module" in class_paths or "transformers.Pipeline" in class_paths
    if is_torch_model and class_paths.isdisjoint(("torch.ScriptModule", "keras.Layer")):
        from bigquant_spark.importers.exported.pretrained.objects import import_torch_object

        return functools.partial(import_torch_object, rows=rows)
    raise create_object_error(source)
