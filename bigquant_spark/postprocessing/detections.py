"""Object detection: the boxes of each image."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.detection.boxes import (
    BOX_FORMATS,
    compute_iou,
    convert_to_corners,
    map_to_image,
    suppress_overlaps,
)
from bigquant_spark.postprocessing.detection.layouts import (
    LAYOUTS,
    Candidates,
    Head,
    Layout,
    are_outputs_ambiguous,
    select_candidates,
    sort_outputs,
)
from bigquant_spark.postprocessing.detection.plausibility import find_layout_mismatch
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.preprocessing import Preprocessor, arrow, register_processor
from bigquant_spark.preprocessing.image.geometry import ImageGeometry
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing
from bigquant_spark.preprocessing.lazy_arrow import pa

MAX_DETECTIONS = 3000
_DEFAULT_MAX_DETECTIONS = 300
_MAX_CANDIDATES = 30_000  # of one image, before suppression; Ultralytics has the same limit
_ESTIMATED_DETECTION_BYTES = 64
_CORNER_FIELDS = ("x_min", "y_min", "x_max", "y_max")
# The accuracy check looks for each float detection above this score, with at least this IoU.
_CONFIDENT_SCORE = 0.7
_MATCHING_IOU = 0.5

# The settings whose default depends on the layout.
_LAYOUT_SETTINGS = ("score_threshold", "iou_threshold", "multi_label", "box_format", "normalized")


@register_processor(
    "Detections",
    keys=(
        *("layout", "score_threshold", "iou_threshold", "max_detections", "class_agnostic"),
        *("multi_label", "box_format", "normalized"),
    ),
)
@dataclass(frozen=True)
class Detections(TaskPostprocessor):
    """Gives each image's structs of `label`, `index`, `score`, `x_min`, `y_min`, `x_max` and `y_max`, best first.

    Boxes are in pixels of the original image, in its EXIF orientation. A setting of None keeps the value that the
    model already has, and otherwise takes the layout's default. docs/detection.md lists the layouts.

    Attributes:
        layout: The kind of head: "yolov5", "yolov8", "yolov10", "ssd", "fastestdet", "detr" or "boxes".
        score_threshold: The score that a box must exceed.
        iou_threshold: A box is suppressed if its IoU with a better one exceeds this. 1 suppresses none.
        max_detections: The maximum number of boxes for one image; 300 by default.
        class_agnostic: Whether boxes of different classes suppress one another; False by default.
        multi_label: Whether an anchor gives a box for every class above the threshold, or only for its best.
        box_format: The order of the model's four coordinates: "xyxy", "yxyx" or "cxcywh".
        normalized: Whether those are fractions of the input's size. Otherwise they are in its pixels.
    """

    layout: str | None = None
    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    class_agnostic: bool | None = None
    multi_label: bool | None = None
    box_format: str | None = None
    normalized: bool | None = None

    option_names: ClassVar[tuple[str, ...]] = (
        "score_threshold",
        "iou_threshold",
        "max_detections",
        "class_agnostic",
    )
    agreement_name: ClassVar[str] = "detections_kept"
    min_agreement: ClassVar[float] = 0.98
    max_score_error: ClassVar[float] = 0.035  # FastestDet loses 0.54 times this fraction of its detections

    def __post_init__(self) -> None:
        for name, choices in ("layout", tuple(LAYOUTS)), ("box_format", BOX_FORMATS):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        self._convert_number("score_threshold", Real, 0, 1)
        self._convert_number("iou_threshold", Real, 0, 1)
        self._convert_number("max_detections", Integral, 1, MAX_DETECTIONS)
        for name in "class_agnostic", "multi_label", "normalized":
            if not isinstance(getattr(self, name), bool | None):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def _convert_number(self, name: str, number_type: Any, low: int, high: int) -> None:
        """Validates a setting, and stores it as a type that JSON has."""
        value = getattr(self, name)
        if value is None:
            return
        if not isinstance(value, number_type) or isinstance(value, bool) or not low <= value <= high:
            kind = "an integer" if number_type is Integral else "a number"
            raise InputError(f"{name} must be {kind} from {low} to {high}, not {value!r}.")
        object.__setattr__(self, name, int(value) if number_type is Integral else float(value))

    @property
    def has_arbitrary_synthetic_outputs(self) -> bool:
        return self.layout == "detr"  # a synthetic image has no object for its queries to find

    def inherit_settings(self, previous: Postprocessor) -> Self:
        if not isinstance(previous, Detections) or self.layout not in (None, previous.layout):
            return self
        inherited = {name: getattr(previous, name) for name, value in vars(self).items() if value is None}
        return dataclasses.replace(self, **inherited)

    def select_top_k(self, k: int) -> Postprocessor:
        return dataclasses.replace(self, max_detections=k)

    def adapt_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        if not isinstance(preprocessor, ImagePreprocessing):
            raise InputError(
                "Detections needs a model that takes images. Import it with the image options, such as "
                "rescale=1/255."
            )
        return preprocessor

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        self._check_outputs(signature)
        fields = [("label", pa.string()), ("index", pa.int32())]
        return pa.list_(pa.struct(fields + [(name, pa.float32()) for name in ("score", *_CORNER_FIELDS)]))

    def estimate_row_bytes(self, signature: OutputSignature) -> int:
        return (self.max_detections or _DEFAULT_MAX_DETECTIONS) * _ESTIMATED_DETECTION_BYTES

    def _check_outputs(self, signature: OutputSignature) -> None:
        class_counts = _count_classes_by_layout(signature)
        outputs = ", ".join(f"{name!r} ({output_type})" for name, output_type in signature.types.items())
        if class_counts:
            advice = f"Those shapes match layout={' or '.join(map(repr, class_counts))}."
        else:
            advice = "No layout matches those shapes. Select the detection head with outputs=[...]."
        if self.layout is None:
            raise InputError(f"Detections needs a layout for the outputs {outputs}. {advice}")
        if self.layout not in class_counts:
            raise InputError(
                f"layout={self.layout!r} needs {LAYOUTS[self.layout].description}, but the model has {outputs}. "
                f"{advice}"
            )
        if are_outputs_ambiguous(signature.types):
            raise InputError(f"Either of {outputs} could be the boxes. Put 'box' in the name of that output.")
        if self.layout in ("detr", "fastestdet") and signature.score_kind != "logits":
            raise InputError(f"layout={self.layout!r} needs scores='logits', not {signature.score_kind!r}.")
        class_count = class_counts[self.layout]
        if signature.labels is not None and class_count not in (0, len(signature.labels)):
            background = ", of which the first is the background" if LAYOUTS[self.layout].first_class else ""
            raise InputError(
                f"There are {len(signature.labels)} labels, but with layout={self.layout!r} the model has "
                f"{class_count} classes{background}."
            )

    def _resolve_layout(self) -> Layout:
        """The layout, with these settings in place of its defaults."""
        settings = {name: getattr(self, name) for name in _LAYOUT_SETTINGS if getattr(self, name) is not None}
        return LAYOUTS[str(self.layout)]._replace(**settings)

    def read_head(self, signature: OutputSignature, arrays: Mapping[str, np.ndarray]) -> Head:
        """Arranges the outputs of one or more rows by anchor."""
        return self._resolve_layout().read_head(
            signature, [arrays[name] for name in sort_outputs(signature.types)]
        )

    def select_detections(self, head: Head) -> tuple[Candidates, np.ndarray]:
        """Thresholds and suppresses. Returns the detections by row and then best first, and their corners."""
        layout = self._resolve_layout()
        max_count = self.max_detections or _DEFAULT_MAX_DETECTIONS
        candidates = select_candidates(layout, head, layout.score_threshold, layout.multi_label)
        # The sort is stable, so of equal scores the first anchor comes first.
        order = np.lexsort((-candidates.scores, candidates.rows))
        candidates = _take_candidates(candidates, order[_rank_within_rows(candidates.rows) < _MAX_CANDIDATES])
        corners = convert_to_corners(candidates.boxes.T, layout.box_format)
        kept = np.arange(len(candidates.rows))
        if layout.iou_threshold < 1:
            groups = candidates.rows
            if not self.class_agnostic:
                groups = groups + len(head.boxes) * candidates.classes
            kept = suppress_overlaps(corners, groups, layout.iou_threshold, max_count)
        kept = kept[_rank_within_rows(candidates.rows[kept]) < max_count]
        return _take_candidates(candidates, kept), corners[:, kept]

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        layout = self._resolve_layout()
        head = self.read_head(signature, outputs.arrays)
        if mismatch := find_layout_mismatch(layout, head):
            self._raise_mismatch(mismatch)
        detections, corners = self.select_detections(head)
        row_count = len(head.boxes)
        geometries: Any = outputs.metadata
        if geometries is None:  # the rows were arrays of the input's size
            (input_type,) = signature.input_types.values()
            geometries = [ImageGeometry(*input_type.shape[:2] * 3)] * row_count
        corners = map_to_image(
            corners, np.array(geometries)[detections.rows], layout.normalized, layout.is_clipped
        )
        indices = arrow.build_number_array(detections.classes.astype(np.int32))
        fields = {
            "label": self._build_labels(signature, detections.classes, indices),
            "index": indices,
            "score": arrow.build_number_array(detections.scores),
        }
        fields |= zip(_CORNER_FIELDS, map(arrow.build_number_array, corners.astype(np.float32)), strict=True)
        lengths = np.bincount(detections.rows, minlength=row_count)
        return arrow.build_list_array(lengths, arrow.build_struct_array(fields))

    def _build_labels(self, signature: OutputSignature, classes: np.ndarray, indices: pa.Array) -> pa.Array:
        if signature.labels is None:
            return indices.cast(pa.string())
        if classes.max(initial=0) >= len(signature.labels):
            self._raise_mismatch(
                f"it gives class {classes.max()}, but there are {len(signature.labels)} labels"
            )
        return signature.get_label_array(len(signature.labels)).take(indices)

    def _raise_mismatch(self, reason: str) -> NoReturn:
        raise InputError(f"The model's outputs do not match layout={self.layout!r}: {reason}.")

    def count_agreement(self, expected: pa.Array, actual: pa.Array) -> AgreementCounts:
        counts = AgreementCounts()
        for expected_row, actual_row in zip(expected, actual, strict=True):
            counts = counts.merge(_match_detections(expected_row.values, actual_row.values))
        return counts


def _count_classes_by_layout(signature: OutputSignature) -> dict[str, int]:
    """The layouts that match the outputs' shapes, and the number of classes that each implies."""
    types = [signature.types[name] for name in sort_outputs(signature.types)]
    if any(output_type.dtype != "float32" or output_type.is_ragged for output_type in types):
        return {}
    shapes = [output_type.shape for output_type in types]
    class_counts = {name: layout.count_classes(shapes) for name, layout in LAYOUTS.items()}
    return {name: count for name, count in class_counts.items() if count is not None}


def _take_candidates(candidates: Candidates, indices: np.ndarray) -> Candidates:
    return Candidates(*(values[indices] for values in candidates))


def _rank_within_rows(sorted_rows: np.ndarray) -> np.ndarray:
    """For each element, the number of earlier elements of its row."""
    return np.arange(len(sorted_rows)) - np.searchsorted(sorted_rows, sorted_rows)


def _match_detections(expected: pa.StructArray, actual: pa.StructArray) -> AgreementCounts:
    """Pairs each confident detection of one image with the unpaired one of its class that overlaps it most."""
    expected_classes, expected_scores, expected_corners = _read_detections(expected)
    actual_classes, actual_scores, actual_corners = _read_detections(actual)
    confident_count = int(np.count_nonzero(expected_scores > _CONFIDENT_SCORE))
    iou = compute_iou(expected_corners[:, :confident_count, None], actual_corners[:, None])
    iou[expected_classes[:confident_count, None] != actual_classes] = 0
    errors = []
    for index, overlaps in enumerate(iou):
        if overlaps.max(initial=0) >= _MATCHING_IOU:
            match = overlaps.argmax()
            errors.append(abs(float(expected_scores[index]) - float(actual_scores[match])))
            iou[:, match] = 0
    return AgreementCounts(confident_count, len(errors), sum(errors))


def _read_detections(detections: pa.StructArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    classes, scores, *corners = (
        arrow.view_numbers(detections.field(name)) for name in ("index", "score", *_CORNER_FIELDS)
    )
    return classes, scores, np.array(corners, np.float64)
