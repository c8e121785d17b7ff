"""Recognizes a wrong layout from values, as several kinds of head have outputs of the same shapes."""

import numpy as np

from bigquant_spark.postprocessing.detection.layouts import Head, Layout

_SAMPLE_SIZE = 64  # anchors
_PROBABILITY_TOLERANCE = 0.05  # for an output that is stored as u8
_MAX_NORMALIZED_COORDINATE = 4  # boxes can extend past the image


def find_layout_mismatch(layout: Layout, head: Head) -> str | None:
    """Why a sample of the first row's anchors cannot be of `layout`, or None if it can.

    The tests are loose, so that no unusual image fails a job whose layout is right.
    """
    sample = 0, slice(None, None, max(head.boxes.shape[1] // _SAMPLE_SIZE, 1))
    for scores in head.scores, head.objectness:
        if scores is not None and np.abs(scores[sample] - 0.5).max() > 0.5 + _PROBABILITY_TOLERANCE:
            return (
                f"its scores range from {scores[0].min():.3g} to {scores[0].max():.3g}, and not from 0 to 1"
            )
    if head.classes is not None and (np.abs(head.classes[sample].round()) != head.classes[sample]).any():
        return "its last column does not hold class indices"
    boxes = head.boxes[sample]
    boxes = boxes[boxes.any(axis=1)]  # a fixed number of detections may be padded with zeros
    if len(boxes) < _SAMPLE_SIZE // 2:
        return None
    sizes = boxes[:, 2:] if layout.box_format == "cxcywh" else boxes[:, 2:] - boxes[:, :2]
    if np.count_nonzero((sizes < 0).any(axis=1)) > len(boxes) / 2:
        return (
            f"most boxes have a negative size in box_format={layout.box_format!r}. They have another format, or "
            "are offsets that the exported graph must decode"
        )
    large_count = np.count_nonzero(boxes.max(axis=1) > _MAX_NORMALIZED_COORDINATE)
    if layout.normalized and large_count > len(boxes) / 2:
        return "its boxes are in pixels. Pass normalized=False"
    if not layout.normalized and not large_count:
        return "its boxes are not in pixels. Pass normalized=True if they are fractions of the input's size"
    return None
