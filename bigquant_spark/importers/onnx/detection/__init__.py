"""Imports detectors: their class names, and graphs that end in non-maximum suppression.

The number of boxes after suppression varies, so those nodes cannot be part of a graph. `tail` cuts them off, and
`probing` finds the settings with which `Detections` does the same.
"""

import ast
import dataclasses
from collections.abc import Callable

import numpy as np
import onnx

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.onnx.detection.probing import find_settings
from bigquant_spark.importers.onnx.detection.tail import UnsupportedTailError, has_suppression, split_model
from bigquant_spark.model import FloatModel
from bigquant_spark.postprocessing.detections import Detections

# ONNX does not say which axis comes first, as suppression does not depend on it. Each framework has a convention.
_CORNER_FORMATS = {"pytorch": "xyxy", "tf2onnx": "yxyx", "keras2onnx": "yxyx"}
_MAX_NORMALIZED_MEDIAN = 2
_MAX_NAMES_LENGTH = 1 << 20


def is_detector(model: onnx.ModelProto, options: ImportOptions) -> bool:
    return isinstance(options.postprocessor, Detections) or (
        not options.outputs and has_suppression(model.graph)
    )


def convert_detector(
    model: onnx.ModelProto,
    options: ImportOptions,
    convert_model: Callable[[onnx.ModelProto, ImportOptions], FloatModel],
) -> FloatModel:
    """Converts a model for which `is_detector` is true. `convert_model` converts a graph of static shapes.

    Raises:
        InputError: An option that the model needs is missing.
        ModelError: No settings of `Detections` are equivalent to the nodes around the suppression.
    """
    if not options.takes_images:
        raise InputError(
            "A detector takes images, so pass its preprocessing, such as rescale=1/255 and letterbox=True."
        )
    if options.labels is None:
        options = dataclasses.replace(options, labels=_read_class_names(model))
    if options.outputs or not has_suppression(model.graph):
        return convert_model(model, options)
    try:
        head_model, tail = split_model(model, options)
        detector = convert_model(head_model, options)
        outputs = detector.run_batch(detector.preprocessor.make_synthetic_batch(detector.graph, 1))
        is_normalized = bool(np.median(np.abs(outputs["boxes"])) < _MAX_NORMALIZED_MEDIAN)
        settings = find_settings(tail, detector.signature, is_normalized)
    except UnsupportedTailError as error:
        raise ModelError(
            f"The ONNX model's NonMaxSuppression cannot be replaced: {error}. Export the model without it, or end "
            "the graph at its boxes and scores with outputs=[...], and pass postprocessor=Detections(layout=...)."
        ) from error
    if settings.box_format != "cxcywh":
        settings = dataclasses.replace(settings, box_format=_find_corner_format(model, options))
    return detector.with_options(postprocessor=settings)


def _find_corner_format(model: onnx.ModelProto, options: ImportOptions) -> str:
    box_format = getattr(options.postprocessor, "box_format", None) or _CORNER_FORMATS.get(
        model.producer_name
    )
    if box_format is None:
        raise InputError(
            f"The order of the box coordinates is unknown for a model produced by {model.producer_name!r}. "
            "Pass postprocessor=Detections(box_format='xyxy'), or 'yxyx' for a TensorFlow model."
        )
    return box_format


def _read_class_names(model: onnx.ModelProto) -> list[str] | None:
    """Ultralytics stores them in the metadata, as a Python dict by class index."""
    text = next((entry.value for entry in model.metadata_props if entry.key == "names"), "")
    try:
        names = ast.literal_eval(text[:_MAX_NAMES_LENGTH])
        return [str(names[index]) for index in range(len(names))] or None
    except SyntaxError, ValueError, TypeError, LookupError, MemoryError, RecursionError:
        return None
