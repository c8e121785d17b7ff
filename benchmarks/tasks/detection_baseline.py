"""The baselines' face detection, as UltraFace's ONNX example does it, with OpenCV's faster suppression.

OpenCV's bilinear resize has no antialiasing, so it is less work than Pillow's.
"""

from typing import Any

import numpy as np

from benchmarks.baselines import Infer

SCORE_THRESHOLD = 0.5
IOU_THRESHOLD = 0.3
_INPUT_SIZE = (320, 240)


def detect_faces(infer: Infer, batch_size: int, images: list[Any]) -> list[Any]:
    """The model's batch size is fixed at 1. Its output has two scores and four corners for each anchor."""
    import cv2

    cv2.setNumThreads(1)  # each Spark task has one core
    results = []
    for encoded in images:
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
        height, width, _ = pixels.shape
        output = infer({"input": cv2.dnn.blobFromImage(pixels, 1 / 128, _INPUT_SIZE, (127, 127, 127))})[0]
        candidates = output[output[:, 1] > SCORE_THRESHOLD]
        scores = candidates[:, 1]
        corners = candidates[:, 2:] * (width, height, width, height)
        rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        kept = cv2.dnn.NMSBoxes(rectangles, scores, SCORE_THRESHOLD, IOU_THRESHOLD) if len(scores) else ()
        corners = corners.clip(0, (width, height, width, height))
        results.append([_describe_face(float(scores[index]), corners[index].tolist()) for index in kept])
    return results


def _describe_face(score: float, corners: list[float]) -> dict[str, Any]:
    box = dict(zip(("x_min", "y_min", "x_max", "y_max"), corners, strict=True))
    return {"label": "face", "index": 1, "score": score} | box
