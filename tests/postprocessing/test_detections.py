import pickle

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps
from support.detectors import (
    CORNERS,
    build_constant_detector,
    convert_to_table,
    encode_image,
    suppress_greedily,
)

import bigquant_spark as bq
from bigquant_spark.errors import InputError
from bigquant_spark.postprocessing import OutputBatch

INPUT_SIZE = np.array([200, 100, 200, 100])
IMAGE = encode_image(np.zeros((100, 200, 3), np.uint8))
ANCHOR_COUNT = 120


def sample_head(rng, class_count=3):
    """Overlapping boxes inside the input, as corners and as centers with sizes, and their class scores."""
    centers = rng.uniform(0.3, 0.7, (ANCHOR_COUNT, 2))
    sizes = rng.uniform(0.1, 0.5, (ANCHOR_COUNT, 2))
    corners = np.hstack([centers - sizes / 2, centers + sizes / 2]) * INPUT_SIZE
    return corners, np.hstack([centers, sizes]) * INPUT_SIZE, rng.random((ANCHOR_COUNT, class_count)) ** 3


def select_best_classes(corners, scores, threshold):
    table = np.column_stack([scores.argmax(axis=1), scores.max(axis=1), corners])
    return table[table[:, 1] > threshold]


def assert_detects(outputs, postprocessor, expected):
    (actual,) = build_constant_detector(outputs, postprocessor).predict([IMAGE])
    assert len(expected) > 3
    np.testing.assert_allclose(convert_to_table(actual), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_yolov8_matches_greedy_suppression(rng, class_agnostic):
    corners, centers, scores = sample_head(rng)
    expected = suppress_greedily(select_best_classes(corners, scores, 0.25), 0.45, class_agnostic)
    postprocessor = bq.Detections("yolov8", class_agnostic=class_agnostic)
    assert_detects({"y": np.hstack([centers, scores]).T}, postprocessor, expected)


def test_yolov5_multiplies_by_objectness(rng):
    corners, centers, scores = sample_head(rng)
    objectness = rng.random((ANCHOR_COUNT, 1))
    expected = suppress_greedily(select_best_classes(corners, scores * objectness, 0.1), 0.6)
    assert_detects(
        {"y": np.hstack([centers, objectness, scores])}, bq.Detections("yolov5", 0.1, 0.6), expected
    )


def test_yolov10_is_not_suppressed(rng):
    corners, _, scores = sample_head(rng)
    output = np.column_stack([corners, scores.max(axis=1), scores.argmax(axis=1)])
    expected = suppress_greedily(select_best_classes(corners, scores, 0.25), 1)
    assert_detects({"y": output}, bq.Detections("yolov10"), expected)


@pytest.mark.parametrize("class_count", [2, 4])  # with 4, the scores have the shape of the boxes
def test_ssd_skips_background_and_keeps_every_class(rng, class_count):
    corners, _, scores = sample_head(rng, class_count)
    anchors, classes = np.nonzero(scores[:, 1:] > 0.5)
    expected = suppress_greedily(
        np.column_stack([classes + 1, scores[anchors, classes + 1], corners[anchors]]), 0.45
    )
    assert_detects({"boxes": corners / INPUT_SIZE, "scores": scores}, bq.Detections("ssd"), expected)


def test_boxes_layout_reads_transposed_outputs_in_another_format(rng):
    corners, _, scores = sample_head(rng)
    outputs = {"a": (corners / INPUT_SIZE)[:, [1, 0, 3, 2]].T, "b": scores.T}
    expected = suppress_greedily(select_best_classes(corners, scores, 0.25), 0.45)[:5]
    postprocessor = bq.Detections("boxes", max_detections=5, box_format="yxyx", normalized=True)
    assert_detects(outputs, postprocessor, expected)


def test_fastestdet_decodes_its_grid(rng):
    output = np.concatenate([rng.random((1, 6, 7)), rng.normal(size=(4, 6, 7)), rng.random((3, 6, 7))])
    output[0, 0, :2] = 0, 1e-30
    cell_rows, cell_columns = np.indices((6, 7))
    centers = np.array([(cell_columns + np.tanh(output[1])) / 7, (cell_rows + np.tanh(output[2])) / 6])
    sizes = 1 / (1 + np.exp(-output[3:5]))
    corners = np.concatenate([centers - sizes / 2, centers + sizes / 2]).reshape(4, -1).T * INPUT_SIZE
    scores = (output[0] ** 0.6 * output[5:] ** 0.4).reshape(3, -1).T
    expected = suppress_greedily(select_best_classes(corners, scores, 0.65), 0.45)
    expected[:, 2:] = expected[:, 2:].clip(0, INPUT_SIZE)
    assert_detects({"y": output}, bq.Detections("fastestdet"), expected)


def test_rows_of_a_batch_are_independent(rng):
    heads = [np.hstack(sample_head(rng)[1:]).T for _ in range(5)]
    heads[2][4:] = 0
    model = build_constant_detector({"y": heads[0]}, bq.Detections("yolov8", max_detections=20))

    def predict(rows):
        outputs = OutputBatch({"y": np.float32(rows)})
        return model.postprocessor.build_predictions(model.signature, outputs).to_pylist()

    assert predict(heads) == [predict([head])[0] for head in heads]
    assert list(map(len, predict(heads))) == [20, 20, 0, 20, 20]


def test_threshold_of_zero_keeps_only_the_best_of_many_boxes(rng):
    positions = np.indices((100, 200))[::-1].reshape(2, -1).T
    scores = rng.permutation(60_000).reshape(-1, 3) / 60_000
    outputs = {"boxes": np.hstack([positions, positions + 1]), "scores": scores}
    postprocessor = bq.Detections("boxes", score_threshold=0, multi_label=True)
    (actual,) = build_constant_detector(outputs, postprocessor).predict([IMAGE])
    np.testing.assert_allclose(
        convert_to_table(actual)[:, 1], np.arange(59_999, 59_699, -1) / 60_000, rtol=1e-6
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "preprocessor",
    [
        bq.ImagePreprocessing((120, 150)),
        bq.ImagePreprocessing(140, (120, 130), reduce_jpeg=True),
        bq.ImagePreprocessing((128, 160), letterbox=True, reduce_jpeg=True),
    ],
)
def test_boxes_are_in_pixels_of_the_oriented_image(preprocessor, orientation):
    def find_red_box(pixels):
        rows, columns = np.nonzero(pixels[..., 0] > pixels[..., 1].astype(int) + 127)
        return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    pixels = np.zeros((403, 601, 3), np.uint8)
    pixels[90:200, 170:390, 0] = 255
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    file = encode_image(pixels, "JPEG", exif=image.getexif(), subsampling=0)
    output = [[*find_red_box(preprocessor.decode_image(file)), 0.9, 0]]
    ((actual,),) = build_constant_detector({"y": output}, bq.Detections("yolov10"), preprocessor).predict(
        [file]
    )
    expected = find_red_box(np.asarray(ImageOps.exif_transpose(image)))
    np.testing.assert_allclose([actual[key] for key in CORNERS], expected, atol=3)  # half an input pixel


def test_letterbox_centers_the_resized_image_on_gray(rng):
    pixels = rng.integers(0, 256, (31, 90, 3), np.uint8)
    expected = np.full((40, 60, 3), 114)
    expected[9:30] = Image.fromarray(pixels).resize((60, 21), Image.Resampling.BILINEAR)
    actual = bq.ImagePreprocessing((40, 60), letterbox=True).decode_image(encode_image(pixels))
    np.testing.assert_array_equal(actual, expected)


def test_settings_survive_saving_and_can_be_replaced(rng, tmp_path):
    output = np.hstack(sample_head(rng)[1:]).T
    model = build_constant_detector({"y": output}, bq.Detections("yolov8", iou_threshold=0.2), labels="abc")
    model = model.with_options(letterbox=True)
    (expected,) = model.predict([IMAGE])
    assert {detection["label"] for detection in expected} == set("abc")
    model.save(tmp_path / "model.bq")
    for copy in bq.load(tmp_path / "model.bq"), pickle.loads(pickle.dumps(model)):
        assert copy.preprocessor.letterbox
        assert copy.predict([IMAGE]) == [expected]
    confident = [detection for detection in expected if detection["score"] > 0.8]
    assert model.with_options(score_threshold=0.8).predict([IMAGE]) == [confident]
    assert model.with_options(postprocessor=bq.Detections(score_threshold=0.8)).predict([IMAGE]) == [
        confident
    ]
    assert model.score_arrow([pa.array([None, IMAGE])], top_k=2).result.to_pylist() == [
        {"prediction": None, "prediction_error": "null input"},
        {"prediction": expected[:2], "prediction_error": None},
    ]


@pytest.mark.parametrize(
    ("shapes", "layout", "labels", "message"),
    [
        ({"y": (100, 6)}, None, None, "needs a layout.*'yolov5' or 'yolov10'"),
        ({"y": (84, 300)}, "yolov5", None, r"\[anchors, 5 \+ classes\].*layout='yolov8'"),
        ({"y": (10,)}, "ssd", None, "No layout matches"),
        ({"a": (50, 4), "b": (50, 4)}, "ssd", None, "could be the boxes"),
        (
            {"a": (50, 2), "b": (50, 4)},
            "ssd",
            ["face"],
            "1 labels.*2 classes, of which the first is the background",
        ),
    ],
)
def test_layout_that_does_not_match_the_shapes_is_rejected(shapes, layout, labels, message):
    outputs = {name: np.zeros(shape) for name, shape in shapes.items()}
    with pytest.raises(InputError, match=message):
        build_constant_detector(outputs, bq.Detections(layout), labels=labels)


def test_layout_that_does_not_match_the_values_is_rejected(rng):
    corners, centers, scores = sample_head(rng, 2)
    cases = [
        ({"y": np.hstack([centers, scores])}, "yolov10", "class indices"),
        ({"y": np.hstack([centers / INPUT_SIZE, scores]).T}, "yolov8", "normalized=True"),
        ({"boxes": corners, "scores": scores}, "ssd", "normalized=False"),
        ({"boxes": corners / INPUT_SIZE, "scores": scores * 9 - 5}, "ssd", "not from 0 to 1"),
        ({"boxes": rng.normal(size=corners.shape), "scores": scores}, "ssd", "must decode"),
    ]
    for outputs, layout, message in cases:
        with pytest.raises(InputError, match=message):
            build_constant_detector(outputs, bq.Detections(layout)).predict([IMAGE])


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "yolo"},
        {"score_threshold": 25},
        {"iou_threshold": np.nan},
        {"max_detections": 0},
        {"normalized": 1},
    ],
)
def test_invalid_setting_is_rejected(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be"):
        bq.Detections(**settings)


def test_agreement_counts_confident_boxes_that_have_their_own_match():
    model = build_constant_detector({"y": np.zeros((1, 6))}, bq.Detections("yolov10"))

    def build_row(*detections):
        keys = "index", "score", *CORNERS
        row = [
            dict(zip(keys, (index, score, x, 0, x + 10, 10), strict=True)) for index, score, x in detections
        ]
        return pa.array([[], row], model.result_type().field("prediction").type)

    expected = build_row((0, 0.875, 0), (0, 0.8, 1), (1, 0.8, 50), (0, 0.8, 100), (0, 0.6, 150))
    actual = build_row((0, 0.625, 0), (0, 0.8, 50), (0, 0.8, 105))
    assert model.postprocessor.count_agreement(expected, actual) == (4, 1, 0.25)
