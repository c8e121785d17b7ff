"""Graphs that end in NonMaxSuppression, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from support.detectors import convert_to_table
from support.onnx_oracle import create_session, write_onnx_model

import bigquant_spark as bq
from bigquant_spark.errors import InputError, ModelError

SIDE = 64
CLASS_COUNT = 3
PIXELS = np.random.default_rng(0).integers(0, 256, (1, SIDE, SIDE, 3), np.uint8)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


class Detector(torch.nn.Module):
    """One convolution gives 64 overlapping boxes inside the image, from which `select` chooses."""

    def __init__(self, select):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Conv2d(3, 4 + CLASS_COUNT, 8, 8)
        self.select = select

    def forward(self, images):
        values = (self.head(images - 0.5) * 8).sigmoid().flatten(2)[0].T
        corners = torch.cat([values[:, :2] * 30, values[:, 2:4] * 30 + 32], dim=1)
        return self.select(corners, values[:, 4:])


def select_with_nms(boxes, scores):
    best, classes = scores.max(dim=1)
    kept = torchvision.ops.nms(boxes, best, 0.4)[:7]
    return classes[kept], best[kept], boxes[kept]


def select_with_batched_nms(boxes, scores):
    best, classes = scores.max(dim=1)
    mask = best > 0.6
    boxes, best, classes = boxes[mask], best[mask], classes[mask]
    kept = torchvision.ops.batched_nms(boxes, best, classes, 0.5)
    return classes[kept], best[kept], boxes[kept]


def select_each_class(boxes, scores):
    """As torchvision's SSD: class 0 is the background, and each other class has its own candidates."""
    parts = []
    for index in range(1, CLASS_COUNT):
        mask = scores[:, index] > 0.55
        class_scores = scores[:, index][mask]
        parts.append((torch.full_like(class_scores, index, dtype=torch.int64), class_scores, boxes[mask]))
    classes, best, boxes = map(torch.cat, zip(*parts, strict=True))
    kept = torchvision.ops.batched_nms(boxes, best, classes, 0.45)[:20]
    return classes[kept], best[kept], boxes[kept]


def select_with_padding(boxes, scores):
    """As Ultralytics' nms=True: scaled class offsets, and one output that is padded to a fixed length."""
    best, classes = scores.max(dim=1)
    indices = (best > 0.3).nonzero()[:, 0]
    boxes, best, classes = boxes[indices], best[indices], classes[indices]
    kept = torchvision.ops.nms((boxes / SIDE + classes[:, None]) / CLASS_COUNT, best, 0.7)[:40]
    table = torch.cat([classes[kept, None].float(), best[kept, None], boxes[kept]], dim=1)
    return (torch.cat([table, torch.zeros(40, 6)])[:40],)


def select_wide_boxes(boxes, scores):
    classes, best, boxes = select_with_nms(boxes, scores)
    is_wide = boxes[:, 2] - boxes[:, 0] > 20
    return classes[is_wide], best[is_wide], boxes[is_wide]


def export_detector(directory, select):
    path = directory / "detector.onnx"
    torch.onnx.export(Detector(select).eval(), (torch.zeros(1, 3, SIDE, SIDE),), path, dynamo=False)
    return path


def run_onnx_runtime(path, images):
    session = create_session(path)
    return session.run(None, {session.get_inputs()[0].name: np.float32(images / 255)})


@pytest.mark.parametrize(
    ("select", "expected_settings"),
    [
        (select_with_nms, ("boxes", 0, 0.4, 7, True, False)),
        (select_with_batched_nms, ("boxes", 0.6, 0.5, 3000, False, False)),
        (select_each_class, ("ssd", 0.55, 0.45, 20, False, True)),
        (select_with_padding, ("boxes", 0.3, 0.7, 40, False, False)),
    ],
)
def test_pytorch_export_matches_onnx_runtime(tmp_path, select, expected_settings):
    path = export_detector(tmp_path, select)
    model = bq.import_model(path, rescale=1 / 255)
    assert model.postprocessor == bq.Detections(*expected_settings, "xyxy", False)
    expected = np.column_stack(run_onnx_runtime(path, PIXELS.transpose(0, 3, 1, 2)))
    expected = expected[expected[:, 1] > 0]
    assert 5 < len(expected) < 50
    np.testing.assert_allclose(convert_to_table(model.predict(PIXELS)[0]), expected, atol=1e-3)


def test_tail_that_does_more_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"NonMaxSuppression cannot be replaced.*outputs="):
        bq.import_model(export_detector(tmp_path, select_wide_boxes), rescale=1 / 255)


def write_tensorflow_detector(directory, producer="tf2onnx", center_point_box=0):
    """The form that tf2onnx gives combined_non_max_suppression: an NHWC input, and normalized y, x, y, x."""
    text = f"""
        g (float[N, {SIDE}, {SIDE}, 3] image) => (int64[?, 1] classes, float[?] best, float[?, 4] corners) {{
            planes = Transpose <perm = [0, 3, 1, 2]> (image)
            maps = Conv <strides = [8, 8]> (planes, weight)
            flat = Reshape (maps, flat_shape)
            values = Sigmoid (flat)
            offsets, scores = Split <axis = 1> (values, widths)
            transposed = Transpose <perm = [0, 2, 1]> (offsets)
            scaled = Mul (transposed, scale)
            boxes = Add (scaled, origin)
            selected = NonMaxSuppression <center_point_box = {center_point_box}> (boxes, scores, count, iou, threshold)
            rows, classes, anchors = Split <axis = 1> (selected)
            best = GatherND (scores, selected)
            pairs = Concat <axis = 1> (rows, anchors)
            corners = GatherND (boxes, pairs)
        }}"""
    weight = np.random.default_rng(1).normal(size=(4 + CLASS_COUNT, 3, 8, 8)) / 4
    path = write_onnx_model(
        directory,
        text,
        weight=weight - weight.mean(axis=(1, 2, 3), keepdims=True),
        flat_shape=[0, 0, -1],
        widths=[4, CLASS_COUNT],
        scale=0.3,
        origin=[0.35, 0.35, 0.2, 0.2] if center_point_box else [0, 0.1, 0.5, 0.7],
        count=[100],
        iou=[0.5],
        threshold=[0.4],
    )
    model = onnx.load(path)
    model.producer_name = producer
    onnx.helper.set_model_props(model, {"names": "{0: 'ant', 1: 'bee', 2: 'crane'}"})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_tensorflow_export_matches_onnx_runtime(tmp_path, center_point_box):
    path = write_tensorflow_detector(tmp_path, center_point_box=center_point_box)
    classes, scores, boxes = run_onnx_runtime(path, PIXELS)
    if center_point_box:
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    else:
        corners = boxes[:, [1, 0, 3, 2]]
    expected = np.column_stack([classes, scores, corners * SIDE])[np.argsort(-scores)]
    model = bq.import_model(path, rescale=1 / 255)
    assert model.labels == ("ant", "bee", "crane")
    assert len(expected) > 5
    np.testing.assert_allclose(convert_to_table(model.predict(PIXELS)[0]), expected, atol=1e-3)


def test_unknown_producer_needs_a_box_format(tmp_path):
    path = write_tensorflow_detector(tmp_path, producer="other")
    with pytest.raises(InputError, match="box_format"):
        bq.import_model(path, rescale=1 / 255)
    with pytest.raises(InputError, match="rescale"):
        bq.import_model(path)
    model = bq.quantize(
        path, rescale=1 / 255, postprocessor=bq.Detections(score_threshold=0.9, box_format="yxyx")
    )
    assert model.postprocessor == bq.Detections("boxes", 0.9, 0.5, 3000, False, True, "yxyx", True)
