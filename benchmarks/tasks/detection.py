"""UltraFace on JPEG photographs, to the boxes of their faces."""

import dataclasses
from pathlib import Path
from typing import Any

import pyarrow as pa

import bigquant_spark as bq
from benchmarks import data, models
from benchmarks.baselines import OPENVINO_INT8, ORT_STATIC
from benchmarks.tasks import detection_baseline as baseline
from benchmarks.tasks.workload import TaskWorkload
from benchmarks.workloads import Workload

_DETECTIONS = bq.Detections("ssd", baseline.SCORE_THRESHOLD, baseline.IOU_THRESHOLD)
_COPY_COUNT = 2


def export_model(path: Path) -> None:
    """Concatenates the scores and the boxes, as a baseline returns one output."""
    import onnx

    models.ULTRAFACE.export(path)
    model = onnx.load(path)
    model.graph.node.append(onnx.helper.make_node("Concat", ["scores", "boxes"], ["output"], axis=2))
    model.graph.ClearField("output")
    model.graph.output.append(
        onnx.helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, (1, 4420, 6))
    )
    onnx.save(model, path)


def load_pool() -> list[bytes]:
    """Decoders ignore bytes after a JPEG's end, which keep bigquant_spark from scoring the copies only once."""
    images = data.load_images(slice(None)).rows
    return [image + bytes(count) for count in range(_COPY_COUNT) for image in images]


def measure_detections_kept(expected: list[Any], actual: list[Any]) -> float:
    return _DETECTIONS.count_agreement(pa.array(expected), pa.array(actual)).agreement or 0


def _get_import_options() -> dict[str, Any]:
    return models.ULTRAFACE.get_import_options() | {
        "postprocessor": _DETECTIONS,
        "labels": ["background", "face"],
    }


_MODEL = dataclasses.replace(
    models.ULTRAFACE, name="ultraface-detections", export=export_model, get_import_options=_get_import_options
)
TASK = TaskWorkload(
    Workload("detection", _MODEL, lambda: data.load_images(slice(64)).rows, (1,), load_pool=load_pool),
    row_count=1200,
    baselines=(OPENVINO_INT8, ORT_STATIC),
    run_baseline=baseline.detect_faces,
    measure_agreement=measure_detections_kept,
    min_agreement=0.9,
    udf_batch_size=256,
    has_fixed_shapes=True,
)
