"""MiniLM-L6 on documents of about 1,100 tokens, in chunks of 256 tokens that overlap by 32."""

import dataclasses
from typing import Any

import numpy as np

import bigquant_spark as bq
from benchmarks import data, models
from benchmarks.baselines import CTRANSLATE2, OPENVINO_DYNAMIC, OPENVINO_INT8, ORT_DYNAMIC
from benchmarks.tasks import chunked_embedding_baseline as baseline
from benchmarks.tasks.workload import TaskWorkload
from benchmarks.workloads import Workload

_STORIES_PER_DOCUMENT = 20


def load_documents() -> list[str]:
    """No story is in two documents."""
    news = data.load_news()
    starts = range(0, len(news) - _STORIES_PER_DOCUMENT, _STORIES_PER_DOCUMENT)
    return ["\n\n".join(news[start : start + _STORIES_PER_DOCUMENT]) for start in starts]


def measure_mean_cosine(expected: list[Any], actual: list[Any]) -> float:
    expected_vectors, actual_vectors = (
        np.array([chunk["prediction"] for chunks in documents for chunk in chunks])
        for documents in (expected, actual)
    )
    return float(data.compute_cosines(expected_vectors, actual_vectors).mean())


_MODEL = dataclasses.replace(
    models.MINILM, get_import_options=lambda: {"chunking": bq.Chunking(overlap=baseline.OVERLAP)}
)
TASK = TaskWorkload(
    Workload("chunked-embedding", _MODEL, lambda: load_documents()[:3], (1, 2, 4), load_pool=load_documents),
    row_count=48,
    baselines=(OPENVINO_INT8, OPENVINO_DYNAMIC, ORT_DYNAMIC, CTRANSLATE2),
    run_baseline=baseline.embed_documents,
    measure_agreement=measure_mean_cosine,
    min_agreement=0.98,  # so that static int8 in OpenVINO, at 0.9895, counts
    udf_batch_size=256,
)
