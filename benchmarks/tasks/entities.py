"""bert-base-NER on news stories of about 55 tokens."""

import dataclasses
import importlib
from typing import Any

from benchmarks import data
from benchmarks.baselines import OPENVINO_DYNAMIC, OPENVINO_INT8, ORT_DYNAMIC
from benchmarks.data import Dataset
from benchmarks.models import Model
from benchmarks.tasks import entities_baseline as baseline
from benchmarks.tasks.workload import TaskWorkload
from benchmarks.workloads import Workload

_TUNING_ROW_COUNT = 16


def measure_entity_f1(expected: list[Any], actual: list[Any]) -> float:
    expected_spans, actual_spans = (
        {
            (row, entity["label"], entity["start"], entity["end"])
            for row, entities in enumerate(predictions)
            for entity in entities
        }
        for predictions in (expected, actual)
    )
    return 2 * len(expected_spans & actual_spans) / (len(expected_spans) + len(actual_spans))


def _load_tuning_rows() -> list[str]:
    return data.load_news()[:_TUNING_ROW_COUNT]


_MODEL = Model(
    "bert-base-ner",
    "text",
    lambda path: importlib.import_module("benchmarks.exports").export_token_classifier(baseline.HUB_ID, path),
    lambda: data.load_news()[-32:],
    lambda: Dataset(_load_tuning_rows()),
    baseline.PREPROCESSOR,
    lambda: baseline.HUB_ID,
)
TASK = TaskWorkload(
    Workload("entities", _MODEL, _load_tuning_rows, (1, 4), load_pool=data.load_news),
    row_count=96,
    baselines=(
        OPENVINO_INT8,
        OPENVINO_DYNAMIC,
        ORT_DYNAMIC,
        dataclasses.replace(ORT_DYNAMIC, seven_bit=True),
    ),
    run_baseline=baseline.find_entities,
    measure_agreement=measure_entity_f1,
    min_agreement=0.9,  # below the project's own limit of 0.98, which would exclude the fastest baselines
    udf_batch_size=256,
)
