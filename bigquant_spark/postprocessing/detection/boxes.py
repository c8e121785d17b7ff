"""Box arithmetic. A set of boxes is an array [4, boxes], so that NumPy's inner loops run along the boxes."""

import numpy as np

from bigquant_spark.preprocessing.image.geometry import ImageGeometry

BOX_FORMATS = ("xyxy", "yxyx", "cxcywh")


def convert_to_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Returns float64 x_min, y_min, x_max and y_max. As in ONNX, the two corners may be in either order."""
    first, second = boxes.astype(np.float64, order="C").reshape(2, 2, -1)
    if box_format == "cxcywh":
        first, second = first - second / 2, first + second / 2
    elif box_format == "yxyx":
        first, second = first[::-1], second[::-1]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)])


def compute_iou(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The intersection over union of corner boxes whose other axes broadcast. It is 0 for two empty boxes."""
    overlap = np.maximum(np.minimum(left[2:], right[2:]) - np.maximum(left[:2], right[:2]), 0)
    intersection = overlap[0] * overlap[1]
    union = _compute_area(left) + _compute_area(right) - intersection
    return intersection / np.where(union > 0, union, 1)


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])


def suppress_overlaps(
    boxes: np.ndarray, groups: np.ndarray, iou_threshold: float, max_count: int
) -> np.ndarray:
    """Greedy non-maximum suppression within each group.

    Each iteration keeps the best remaining box of every group at once, so the number of NumPy calls depends on the
    most boxes that one group keeps, and not on the number of groups.

    Args:
        boxes: Corner boxes. Within a group, the best comes first.
        groups: An integer for each box. Only boxes of one group suppress one another.
        iou_threshold: A box is removed if its IoU with a kept box exceeds this.
        max_count: The maximum number of boxes to keep in each group.

    Returns:
        The indices of the kept boxes, in increasing order.
    """
    is_kept = np.zeros(len(groups), bool)
    remaining = np.argsort(groups, kind="stable")
    for _ in range(max_count):
        if not len(remaining):
            break
        remaining_groups = groups[remaining]
        is_best = np.ones(len(remaining), bool)
        is_best[1:] = remaining_groups[1:] != remaining_groups[:-1]
        best = remaining[is_best]
        is_kept[best] = True
        iou = compute_iou(boxes.take(remaining, axis=1), boxes.take(best[is_best.cumsum() - 1], axis=1))
        remaining = remaining[(iou <= iou_threshold) & ~is_best]
    return np.flatnonzero(is_kept)


def map_to_image(
    boxes: np.ndarray, geometry: np.ndarray, is_normalized: bool, is_clipped: bool
) -> np.ndarray:
    """Converts corner boxes in the graph's input to pixels of the original image.

    Args:
        boxes: The boxes.
        geometry: [boxes, fields]: the `ImageGeometry` of each box's image.
        is_normalized: Whether `boxes` are fractions of the input's size. Otherwise they are in its pixels.
        is_clipped: Whether to clip the result to the image.
    """
    fields = ImageGeometry(*geometry.T)
    size = np.array([fields.width, fields.height])
    corners = boxes.reshape(2, 2, -1)
    if is_normalized:
        corners = corners * np.array([fields.input_width, fields.input_height])
    corners = corners - np.array([fields.left, fields.top])
    corners = corners * size / np.array([fields.resized_width, fields.resized_height])
    return (corners.clip(0, size) if is_clipped else corners).reshape(4, -1)
