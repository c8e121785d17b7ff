"""Finds the `Detections` that is equivalent to a detector's tail, by running both on constructed boxes.

Exporters write thresholds, class offsets and padding in many ways, and structural patterns would miss some.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bigquant_spark.importers.onnx.detection.tail import SUPPRESSION, Tail, UnsupportedTailError
from bigquant_spark.postprocessing import OutputSignature
from bigquant_spark.postprocessing.detection.boxes import convert_to_corners, suppress_overlaps
from bigquant_spark.postprocessing.detection.layouts import view_by_anchor
from bigquant_spark.postprocessing.detections import MAX_DETECTIONS, Detections

_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MIN_ANCHORS = 8


class NonMaxSuppression(OpRun):
    """Replaces onnx's implementation, which loops over pairs of boxes in Python."""

    def _run(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        max_count: Any = None,
        iou_threshold: Any = None,
        score_threshold: Any = None,
        center_point_box: int = 0,
    ) -> tuple[np.ndarray]:
        classes, anchors = np.nonzero(scores[0] > _get_scalar(score_threshold, -math.inf))
        order = np.lexsort((-scores[0, classes, anchors], classes))
        classes, anchors = classes[order], anchors[order]
        corners = convert_to_corners(boxes[0, anchors].T, "cxcywh" if center_point_box else "xyxy")
        kept = suppress_overlaps(corners, classes, _get_scalar(iou_threshold, 0), _get_scalar(max_count, 0))
        return (np.stack([np.zeros_like(kept), classes[kept], anchors[kept]], axis=1),)


class TopK(OpRun):
    """Replaces onnx's implementation, which rejects k = 0, the count for a class with no box."""

    def _run(
        self, x: np.ndarray, k: np.ndarray, axis: int = -1, largest: int = 1, sorted: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        indices = np.argsort(-x if largest else x, axis, kind="stable").take(np.arange(k.item()), axis)
        return np.take_along_axis(x, indices, axis), indices


def _get_scalar(array: np.ndarray | None, default: float) -> Any:
    return default if array is None or not array.size else array.flat[0].item()


def find_settings(tail: Tail, signature: OutputSignature, is_normalized: bool) -> Detections:
    """Returns the settings. A `box_format` of "xyxy" stands for either order of the axes.

    Args:
        tail: The nodes to replace.
        signature: That of the model without them.
        is_normalized: Whether its boxes are fractions of the input's size.

    Raises:
        UnsupportedTailError: No settings select the boxes that `tail` does.
    """
    probe = _Probe(tail, signature, is_normalized)
    settings = dataclasses.replace(_read_thresholds(tail), normalized=is_normalized)
    for box_format in "xyxy", "cxcywh":
        settings = dataclasses.replace(settings, box_format=box_format)
        # Boxes that do not overlap give the limit on their number.
        grid = probe.create_grid(settings)
        kept_count = len(probe.run_tail(grid))
        if not kept_count:
            continue
        is_limited = kept_count < np.count_nonzero(grid["scores"])
        limited = dataclasses.replace(settings, max_detections=kept_count if is_limited else MAX_DETECTIONS)
        cases = probe.create_cases(limited)
        expected = probe.run_tail(cases)
        for variant in probe.iterate_variants(limited):
            if probe.run_detections(variant, cases) == expected and probe.is_format_used(variant):
                return variant
    raise UnsupportedTailError("the nodes around it do more than threshold, suppress and limit the boxes")


def _read_thresholds(tail: Tail) -> Detections:
    (suppression,) = (node for node in tail.nodes if node.op_type == SUPPRESSION)
    iou_name, score_name = [*suppression.input, "", "", ""][3:5]
    if any(name and name not in tail.constants for name in (iou_name, score_name)):
        raise UnsupportedTailError("its thresholds are not constants")
    compared_names = [name for node in tail.nodes if node.op_type in _COMPARISONS for name in node.input]
    constants = [tail.constants[name] for name in (score_name, *compared_names) if name in tail.constants]
    # Another comparison may be of a box's size. If its constant is the largest, no settings pass the probe.
    thresholds = [constant.item() for constant in constants if constant.size == 1 and 0 < constant.item() < 1]
    iou_threshold = np.clip(_get_scalar(tail.constants.get(iou_name), 0), 0, 1)
    return Detections(
        score_threshold=_shorten_float(max(thresholds, default=0)),
        iou_threshold=_shorten_float(iou_threshold),
    )


def _shorten_float(value: float) -> float:
    """The shortest decimal that rounds to the same float32, such as 0.45 for 0.449999988."""
    return float(str(np.float32(value)))


class _Probe:
    """Builds inputs in which each score is unique, so that a set of scores identifies a set of detections."""

    def __init__(self, tail: Tail, signature: OutputSignature, is_normalized: bool) -> None:
        self._tail = tail
        self._signature = signature
        (input_type,) = signature.input_types.values()
        self._scale = 1 if is_normalized else min(input_type.shape[:2])
        self._anchor_count = signature.types["boxes"].item_size // 4
        self._class_count = signature.types["scores"].item_size // self._anchor_count
        if self._anchor_count < _MIN_ANCHORS:
            raise UnsupportedTailError(f"it selects from only {self._anchor_count} boxes")
        self._suppression = next(node for node in tail.nodes if node.op_type == SUPPRESSION)
        graph = onnx.GraphProto(node=tail.nodes)
        self._evaluator = ReferenceEvaluator(
            graph, opsets={"": tail.opset}, new_ops=[NonMaxSuppression, TopK]
        )

    def iterate_variants(self, settings: Detections) -> Iterator[Detections]:
        layouts = ("boxes", "ssd") if self._class_count > 1 else ("boxes",)
        for layout, multi_label, class_agnostic in itertools.product(layouts, (False, True), (False, True)):
            yield dataclasses.replace(
                settings, layout=layout, multi_label=multi_label, class_agnostic=class_agnostic
            )

    def create_grid(self, settings: Detections) -> dict[str, np.ndarray]:
        """Disjoint boxes, of every class but the first, which may be the background."""
        count = min(self._anchor_count, MAX_DETECTIONS)
        side = math.isqrt(count) + 1
        indices = np.arange(count)
        corners = np.stack([indices % side, indices // side] * 2, axis=1) + np.array([0, 0, 0.9, 0.9])
        scores = np.zeros((count, self._class_count))
        classes = self._class_count - 1 - indices % max(self._class_count - 1, 1)
        scores[indices, classes] = _create_scores(settings, count)
        return self._build_inputs(settings, corners / side, scores)

    def create_cases(self, settings: Detections) -> dict[str, np.ndarray]:
        """A few boxes, which each setting of `iterate_variants` and each threshold treats differently."""
        last_class = self._class_count - 1
        other_class = max(last_class - 1, 0)
        box = np.array([0.1, 0.1, 0.3, 0.3])
        offset = np.array([0.3, 0, 0.3, 0])
        threshold = settings.score_threshold or 0
        high_scores = iter(_create_scores(settings, 7))
        cases = [
            (box, {last_class: next(high_scores)}),
            (box + 0.001, {other_class: next(high_scores)}),  # kept unless suppression ignores the class
            (box + 0.002, {last_class: next(high_scores)}),  # suppressed
            (box + offset, {other_class: next(high_scores), last_class: next(high_scores)}),
            (box + 2 * offset, {0: next(high_scores)}),  # dropped if class 0 is the background
            (box + 0.3, {last_class: threshold * 1.01 + 1e-4}),
            (box + 0.6, {last_class: threshold * 0.99}),
        ]
        scores = np.zeros((len(cases), self._class_count))
        for index, (_, class_scores) in enumerate(cases):
            scores[index, list(class_scores)] = list(class_scores.values())
        return self._build_inputs(settings, np.array([corners for corners, _ in cases]), scores)

    def is_format_used(self, settings: Detections) -> bool:
        """Whether the tail keeps adjacent small boxes. Read in another format, they overlap almost entirely."""
        corners = np.array([[0.9, 0.9, 0.91, 0.91], [0.911, 0.9, 0.921, 0.91]])
        scores = np.zeros((2, self._class_count))
        scores[:, -1] = _create_scores(settings, 2)
        inputs = self._build_inputs(settings, corners, scores)
        return self.run_tail(inputs) == self.run_detections(settings, inputs)

    def _build_inputs(
        self, settings: Detections, corners: np.ndarray, scores: np.ndarray
    ) -> dict[str, np.ndarray]:
        """One row of the head's outputs. The remaining anchors are zeros."""
        boxes = corners * self._scale
        if settings.box_format == "cxcywh":
            boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        arrays = {}
        for name, values in ("boxes", boxes), ("scores", scores):
            arrays[name] = np.zeros((1, *self._signature.types[name].shape), np.float32)
            view_by_anchor(arrays[name], self._anchor_count)[0, : len(values)] = values
        return arrays

    def run_detections(self, settings: Detections, inputs: dict[str, np.ndarray]) -> set[float]:
        detections, _ = settings.select_detections(settings.read_head(self._signature, inputs))
        return set(detections.scores.tolist())

    def run_tail(self, inputs: dict[str, np.ndarray]) -> set[float]:
        """The nonzero scores that the tail outputs, or those that it selects if it outputs none."""
        selected_scores, output_scores = self._evaluate_tail(inputs)
        return output_scores if self._has_score_output else selected_scores

    @functools.cached_property
    def _has_score_output(self) -> bool:
        scores = np.full((1, self._class_count), 0.999123)
        inputs = self._build_inputs(
            Detections(), np.array([[0.3, 0.3, 0.9, 0.9]]), scores
        )  # valid in any format
        _, output_scores = self._evaluate_tail(inputs)
        return bool(output_scores)

    def _evaluate_tail(self, inputs: dict[str, np.ndarray]) -> tuple[set[float], set[float]]:
        """The nonzero scores that the suppression selects, and those that are in the tail's outputs."""
        tail = self._tail
        feeds = dict(tail.constants)
        for name, tensor in ("boxes", tail.boxes), ("scores", tail.scores):
            feeds[tensor.name] = inputs[name].reshape(tensor.shape).astype(tensor.dtype)
        names = [self._suppression.input[1], self._suppression.output[0], *tail.outputs]
        try:
            with np.errstate(all="ignore"):
                results: Any = self._evaluator.run(names, feeds)
        except Exception as error:  # onnx's evaluator raises many types
            raise UnsupportedTailError(f"the nodes around it fail on a probe ({error})") from error
        scores, selected, *outputs = results
        known_scores = set(inputs["scores"][inputs["scores"] > 0].tolist())
        output_values = set().union(*(np.ravel(output).tolist() for output in outputs))
        return known_scores & set(scores[tuple(selected.T)].tolist()), known_scores & output_values


def _create_scores(settings: Detections, count: int) -> np.ndarray:
    """Decreasing scores above the threshold. The bounds are irregular, so that none equals a coordinate."""
    threshold = settings.score_threshold or 0
    return threshold + (1 - threshold) * np.linspace(0.987654, 0.543219, count)
