"""Helpers for fuzzing model files."""

import contextlib
import itertools
import resource
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
from support import small_models

from bigquant_spark.ops import infer_types
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_MAX_SCORED_ROW_SIZE = 1 << 20


def generate_seeds(config, count):
    """The same `count` seeds every time, and then more for as long as --fuzz-seconds says."""
    deadline = time.monotonic() + config.getoption("--fuzz-seconds")
    return itertools.takewhile(lambda seed: seed < count or time.monotonic() < deadline, itertools.count())


@contextlib.contextmanager
def limit_memory(nbytes):
    """On Linux, allocating more than `nbytes` of additional memory raises MemoryError."""
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, previous_limits[1])
        )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


def generate_tensor_column(tensor_type, max_tokens):
    rng = np.random.default_rng(0)
    if tensor_type.is_ragged:
        shapes = [(length, *tensor_type.item_shape) for length in (1, min(max_tokens, 40), 1)]
    else:
        shapes = [tensor_type.shape] * 3
    return pa.array([rng.integers(3, size=shape).tolist() for shape in shapes])


def score_sample_rows(model):
    """Scores three rows of the type that the model declares, unless they would be large."""
    graph = model.graph
    row_sizes = [
        tensor_type.item_size * (graph.max_tokens if tensor_type.is_ragged else 1)
        for tensor_type in infer_types(graph).values()
    ]
    if max(row_sizes) > _MAX_SCORED_ROW_SIZE:
        return
    if isinstance(model.frontend, ImagePreprocessing):
        columns = [pa.array(small_models.make_image_rows(3))]
    elif isinstance(model.frontend, Tokenization):
        columns = [pa.array(small_models.make_text_rows(3))] * (2 if model.frontend.pair else 1)
    else:
        columns = [
            generate_tensor_column(tensor_type, graph.max_tokens) for tensor_type in graph.inputs.values()
        ]
    assert len(model.score_arrow(columns, threads=1).result) == 3
