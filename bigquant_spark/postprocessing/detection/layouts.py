"""How each kind of detection head arranges its boxes and scores."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import TensorType
from bigquant_spark.postprocessing.signature import OutputSignature

type Shape = tuple[int, ...]

_FIFTH_ROOT_ITERATIONS = 8  # enough for float64, from a start within a factor of 2


class Head(NamedTuple):
    """A batch's outputs in one arrangement. The arrays are views where that is possible.

    Attributes:
        boxes: [rows, anchors, 4], in the layout's box format.
        scores: [rows, anchors, classes]: probabilities, without any background class.
        objectness: [rows, anchors]: the probability that an anchor has any object, if the head predicts it.
        classes: [rows, anchors]: the class index, if the graph chose it. `scores` then has one class.
    """

    boxes: np.ndarray
    scores: np.ndarray
    objectness: np.ndarray | None = None
    classes: np.ndarray | None = None


class Candidates(NamedTuple):
    """The boxes above the score threshold, by row and then by anchor. Each array has an element for each box."""

    rows: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray  # [boxes, 4]


class Layout(NamedTuple):
    """A kind of detection head, and the defaults of its reference implementation.

    Attributes:
        description: The outputs that it has, for error messages.
        count_classes: Takes the outputs' shapes, in the order of `sort_outputs`. Returns the number of classes,
            0 if the shapes do not determine it, or None if they are not this layout's.
        read_head: Takes the signature and the outputs, in the same order.
        box_format: See `Detections`, as for the next four.
        normalized: Whether boxes are fractions of the input's size.
        score_threshold: The score that a box must exceed.
        iou_threshold: 1 if the head predicts no duplicates.
        multi_label: Whether an anchor can give a box for each of several classes.
        first_class: The index of the first class that is not the background.
        is_clipped: Whether boxes are clipped to the image.
        combine_scores: Gives the score from the objectness and the class probability.
        bound_score: Gives an upper bound of that score from the objectness alone.
    """

    description: str
    count_classes: Callable[[list[Shape]], int | None]
    read_head: Callable[[OutputSignature, list[np.ndarray]], Head]
    box_format: str = "xyxy"
    normalized: bool = False
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    multi_label: bool = False
    first_class: int = 0
    is_clipped: bool = True
    combine_scores: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.multiply
    bound_score: Callable[[np.ndarray], np.ndarray] = np.asarray


def sort_outputs(types: Mapping[str, TensorType]) -> list[str]:
    """The names of the outputs. Of two, the scores precede the boxes; their names decide if both shapes fit."""

    def rank_as_boxes(name: str) -> tuple[bool, bool]:
        return 4 in types[name].shape, any(word in name.lower() for word in ("box", "loc"))

    return sorted(types, key=rank_as_boxes)


def are_outputs_ambiguous(types: Mapping[str, TensorType]) -> bool:
    """Whether there are two outputs, and the order of `sort_outputs` is a guess."""
    return len(types) == 2 and sort_outputs(types) != sort_outputs(dict(reversed(list(types.items()))))


def _find_matrix(shape: Shape, anchor_count: int) -> int | None:
    """The number of values for each anchor, if `shape` is a matrix with `anchor_count` rows or columns."""
    lengths = [length for length in shape if length != 1]
    if len(lengths) > 2 or anchor_count not in (lengths or [1]):
        return None
    return int(np.prod(shape)) // anchor_count


def _count_score_columns(shapes: list[Shape]) -> int | None:
    if len(shapes) != 2 or 4 not in shapes[1]:
        return None
    anchor_count = int(np.prod(shapes[1])) // 4
    return _find_matrix(shapes[0], anchor_count) if _find_matrix(shapes[1], anchor_count) == 4 else None


def view_by_anchor(values: np.ndarray, anchor_count: int) -> np.ndarray:
    """Views a matrix for each row as [rows, anchors, values]. The first axis is the anchors' if it can be."""
    first_length = next((length for length in values.shape[1:] if length != 1), 1)
    if first_length == anchor_count:
        return values.reshape(len(values), anchor_count, -1)
    return values.reshape(len(values), -1, anchor_count).transpose(0, 2, 1)


def _read_boxes(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    scores, boxes = arrays
    anchor_count = boxes[0].size // 4
    return Head(view_by_anchor(boxes, anchor_count), view_by_anchor(scores, anchor_count))


def _count_ssd_classes(shapes: list[Shape]) -> int | None:
    column_count = _count_score_columns(shapes)
    return None if column_count == 1 else column_count


def _read_ssd(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    head = _read_boxes(signature, arrays)
    return head._replace(scores=head.scores[..., 1:])


def _count_detr_classes(shapes: list[Shape]) -> int | None:
    column_count = _count_ssd_classes(shapes)
    return column_count and column_count - 1


def _read_detr(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    head = _read_boxes(signature, arrays)
    return head._replace(scores=_compute_softmax(signature, head.scores)[..., :-1])  # the last is "no object"


def _compute_softmax(signature: OutputSignature, logits: np.ndarray) -> np.ndarray:
    flat_logits = np.ascontiguousarray(logits).reshape(-1, logits.shape[-1])
    return signature.compute_probabilities(flat_logits).reshape(logits.shape)


def _count_yolov5_classes(shapes: list[Shape]) -> int | None:
    match shapes:
        case [(anchor_count, width)] if anchor_count > width > 5:
            return width - 5
    return None


def _read_yolov5(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    (values,) = arrays
    return Head(values[..., :4], values[..., 5:], objectness=values[..., 4])


def _count_yolov8_classes(shapes: list[Shape]) -> int | None:
    match shapes:
        case [(width, anchor_count)] if anchor_count > width > 4:
            return width - 4
    return None


def _read_yolov8(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    values = arrays[0].transpose(0, 2, 1)
    return Head(values[..., :4], values[..., 4:])


def _count_yolov10_classes(shapes: list[Shape]) -> int | None:
    return 0 if len(shapes) == 1 and shapes[0][1:] == (6,) else None


def _read_yolov10(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    (values,) = arrays
    return Head(values[..., :4], values[..., 4:5], classes=values[..., 5])


def _count_fastestdet_classes(shapes: list[Shape]) -> int | None:
    match shapes:
        case [(channel_count, _, _)] if channel_count > 5:
            return channel_count - 5
    return None


def _read_fastestdet(signature: OutputSignature, arrays: list[np.ndarray]) -> Head:
    row_count, channel_count, height, width = arrays[0].shape
    values = arrays[0].reshape(row_count, channel_count, -1)
    # A center is its cell plus tanh(x), which is 2 * sigmoid(2 * x) - 1, and a size is sigmoid(x).
    logits = np.zeros((row_count, 4, height * width, 2), np.float32)
    logits[..., 0] = values[:, 1:5] * np.array([[2], [2], [1], [1]], np.float32)
    boxes = _compute_softmax(signature, logits)[..., 0]
    cell_rows, cell_columns = np.indices((height, width), np.float32).reshape(2, -1)
    boxes[:, 0] = (cell_columns + 2 * boxes[:, 0] - 1) / width
    boxes[:, 1] = (cell_rows + 2 * boxes[:, 1] - 1) / height
    return Head(boxes.transpose(0, 2, 1), values[:, 5:].transpose(0, 2, 1), objectness=values[:, 0])


def _combine_fastestdet_scores(objectness: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """objectness ** 0.6 * scores ** 0.4, by Newton's method, as NumPy's power differs between CPUs."""
    product = objectness.astype(np.float64) * scores
    fifth_power = product * product * objectness
    root = np.ldexp(1.0, -(-np.frexp(fifth_power)[1] // 5))
    for _ in range(_FIFTH_ROOT_ITERATIONS):
        root = (4 * root + fifth_power / np.square(np.square(root))) / 5
    return np.where(fifth_power > 0, root, 0).astype(np.float32)


LAYOUTS = {
    "boxes": Layout("scores [anchors, classes] and boxes [anchors, 4]", _count_score_columns, _read_boxes),
    "detr": Layout(
        "logits [queries, classes + 1] and boxes [queries, 4]",
        _count_detr_classes,
        _read_detr,
        box_format="cxcywh",
        normalized=True,
        score_threshold=0.5,
        iou_threshold=1,
        is_clipped=False,
    ),
    "fastestdet": Layout(
        "one output [5 + classes, height, width]",
        _count_fastestdet_classes,
        _read_fastestdet,
        box_format="cxcywh",
        normalized=True,
        score_threshold=0.65,
        combine_scores=_combine_fastestdet_scores,
        bound_score=lambda objectness: np.sqrt(np.abs(objectness)),
    ),
    "ssd": Layout(
        "scores [anchors, 1 + classes] and boxes [anchors, 4]",
        _count_ssd_classes,
        _read_ssd,
        normalized=True,
        score_threshold=0.5,
        multi_label=True,
        first_class=1,
    ),
    "yolov5": Layout("one output [anchors, 5 + classes]", _count_yolov5_classes, _read_yolov5, "cxcywh"),
    "yolov8": Layout("one output [4 + classes, anchors]", _count_yolov8_classes, _read_yolov8, "cxcywh"),
    "yolov10": Layout("one output [detections, 6]", _count_yolov10_classes, _read_yolov10, iou_threshold=1),
}


def select_candidates(layout: Layout, head: Head, score_threshold: float, multi_label: bool) -> Candidates:
    """Finds the scores above `score_threshold`: all of them with `multi_label`, or else each anchor's best."""
    threshold = np.float32(score_threshold)
    anchor_count = head.scores.shape[1]
    if multi_label and head.objectness is None:
        rows, anchors, classes = np.unravel_index(np.flatnonzero(head.scores > threshold), head.scores.shape)
        scores = head.scores[rows, anchors, classes]
    else:
        # A bound on each anchor's score, which avoids reading most anchors' class scores twice, or at all.
        bounds = head.scores.max(axis=2) if head.objectness is None else layout.bound_score(head.objectness)
        rows, anchors = np.divmod(np.flatnonzero(bounds > threshold), anchor_count)
        class_scores = head.scores[rows, anchors]
        if multi_label:
            indices, classes = np.indices(class_scores.shape).reshape(2, -1)
        else:
            indices, classes = np.arange(len(rows)), class_scores.argmax(axis=1)
        rows, anchors, scores = rows[indices], anchors[indices], class_scores[indices, classes]
        if head.objectness is not None:
            scores = layout.combine_scores(head.objectness[rows, anchors], scores)
            is_above = scores > threshold
            rows, anchors, classes, scores = (values[is_above] for values in (rows, anchors, classes, scores))
    if head.classes is not None:
        classes = np.rint(head.classes[rows, anchors]).astype(np.int64)
    return Candidates(rows, classes + layout.first_class, scores, head.boxes[rows, anchors])
