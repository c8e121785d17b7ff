"""Detectors whose outputs are constants, and an independent implementation of their post-processing."""

import io

import numpy as np
from PIL import Image

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder

CORNERS = ("x_min", "y_min", "x_max", "y_max")


def build_constant_detector(outputs, postprocessor, preprocessor=None, labels=None):
    preprocessor = preprocessor or bq.ImagePreprocessing((100, 200))
    builder = GraphBuilder()
    image = builder.add_input("image", "uint8", (*preprocessor.size, 3))
    values = {
        name: builder.add_node("constant", image, weights={"value": np.float32(value)})
        for name, value in outputs.items()
    }
    return bq.FloatModel(builder.build_graph(values), preprocessor, labels, postprocessor=postprocessor)


def encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def convert_to_table(detections):
    """A row of the index, the score and the corners for each detection."""
    rows = [[detection[key] for key in ("index", "score", *CORNERS)] for detection in detections]
    return np.array(rows).reshape(-1, 6)


def compute_iou(left, right):
    width = max(min(left[2], right[2]) - max(left[0], right[0]), 0)
    height = max(min(left[3], right[3]) - max(left[1], right[1]), 0)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (left, right))
    return width * height / (areas - width * height)


def suppress_greedily(table, iou_threshold, class_agnostic=False):
    """The textbook algorithm, on rows as `convert_to_table` gives them."""
    kept = []
    for row in sorted(table.tolist(), key=lambda row: -row[1]):
        others = [other for other in kept if class_agnostic or other[0] == row[0]]
        if all(compute_iou(row[2:], other[2:]) <= iou_threshold for other in others):
            kept.append(row)
    return np.array(kept).reshape(-1, 6)
