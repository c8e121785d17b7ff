"""The workloads: each is a model and the rows on which it is timed."""

import fnmatch
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import data, models
from benchmarks.baseline_preprocessing import TextPreprocessor
from benchmarks.data import Rows
from benchmarks.models import Model


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    load_rows: Callable[[], Rows]  # the default rows: few, but enough to reach peak throughput
    batch_sizes: tuple[int, ...]  # those that the baselines try; each divides the number of rows
    is_predecoded: bool = False  # images are preprocessed before the clock starts
    load_pool: Callable[[], Rows] | None = None  # those that other sizes cycle through, if not `load_rows`

    def get_pool(self) -> Rows:
        return _load_cached(self.load_pool or self.load_rows)

    def get_rows(self, row_count: int | None) -> Rows:
        rows = _load_cached(self.load_rows)
        if row_count:
            rows = data.cycle_rows(self.get_pool(), np.arange(row_count))
        if isinstance(rows, list) and len(set(rows)) < len(rows):
            raise ValueError(
                f"{len(rows)} rows of {self.name} contain repeats, which would be scored only once."
            )
        return rows


@functools.lru_cache(maxsize=4)
def _load_cached(load_rows: Callable[[], Rows]) -> Rows:
    return load_rows()


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def select_names(patterns: Sequence[str], names: Collection[str]) -> list[str]:
    """The names that match, in the patterns' order; all of them if there is no pattern."""
    selected = []
    for pattern in patterns or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            raise SystemExit(f"No name matches {pattern!r}. Choose from: {', '.join(names)}.")
        selected += matches
    return list(dict.fromkeys(selected))


def _define_predecoded_workload(model: Model, row_count: int) -> Workload:
    return replace(_define_jpeg_workload(model, row_count), name=model.name, is_predecoded=True)


def _define_jpeg_workload(model: Model, row_count: int) -> Workload:
    max_batch_size = 1 if model.has_fixed_batch_size else row_count
    sizes = tuple(size for size in (1, 2, 4, 8) if size <= max_batch_size)
    return Workload(
        f"{model.name}-jpeg",
        model,
        lambda: data.load_images(slice(row_count)).rows,
        sizes,
        load_pool=_load_all_images,
    )


def _define_large_image_workload(name: str, model: Model) -> Workload:
    return Workload(name, model, data.load_large_images, (2,), load_pool=lambda: data.load_large_images(48))


def _define_long_text_workload(model: Model, token_count: int) -> Workload:
    load_rows = functools.partial(_generate_texts_of_length, model, token_count, 4)
    return Workload(f"{model.name}-{token_count}", model, load_rows, (1, 2, 4))


def _load_all_images() -> Rows:
    return data.load_images(slice(None)).rows


def _sample_news_groups(model: Model, group_count: int, group_size: int) -> list[str]:
    """Groups of texts of nearly one length, evenly sampled from the lengths of all the news.

    A short round then needs as little padding as a large sorted input would.
    """
    assert isinstance(model.preprocessor, TextPreprocessor)
    texts = data.load_news()
    ordered = [
        text
        for _, text in sorted(zip(map(len, model.preprocessor.tokenize_texts(texts)), texts, strict=True))
    ]
    starts = ((2 * group + 1) * len(texts) // (2 * group_count) for group in range(group_count))
    return [text for start in starts for text in ordered[start : start + group_size]]


@functools.cache
def _generate_texts_of_length(model: Model, token_count: int, row_count: int) -> list[str]:
    """Consecutive excerpts of the news that have exactly this many tokens, the two special ones included."""
    assert isinstance(model.preprocessor, TextPreprocessor)
    counter = TextPreprocessor(model.preprocessor.hub_id, 2 * token_count + 64)
    texts: list[str] = []
    text = ""
    for word in " ".join(data.load_news()).split():
        text = f"{text} {word}".lstrip()
        length = len(counter.tokenize_texts([text])[0])
        if length >= token_count:
            if length == token_count and text not in texts:
                texts.append(text)
            text = ""
        if len(texts) == row_count:
            break
    return texts


def _define_table_workload(model: Model, row_count: int) -> Workload:
    return Workload(
        model.name,
        model,
        lambda: data.slice_rows(model.load_validation_set().rows, slice(row_count)),
        (250, 1000, 4000),
    )


def _define_noise_workload(
    model: Model, row_count: int, shape: tuple[int, ...], batch_sizes: tuple[int, ...], pool_size: int
) -> Workload:
    return Workload(
        model.name,
        model,
        lambda: data.generate_noise(row_count, *shape),
        batch_sizes,
        load_pool=lambda: data.generate_noise(pool_size, *shape),
    )


_MINILM = Workload(
    "minilm",
    models.MINILM,
    lambda: _sample_news_groups(models.MINILM, 3, 16),
    (2, 4, 8, 16),
    load_pool=data.load_news,
)
_ALL = [
    _define_predecoded_workload(models.RESNET50, 4),
    _define_jpeg_workload(models.RESNET50, 4),
    _define_predecoded_workload(models.RESNET18, 8),
    _define_jpeg_workload(models.RESNET18, 8),
    _define_large_image_workload("resnet18-12mp", models.RESNET18),
    _define_large_image_workload("resnet18-12mp-reduced", models.RESNET18_REDUCED),
    _define_predecoded_workload(models.MOBILENETV2, 16),
    _define_predecoded_workload(models.MOBILENETV3, 16),
    _define_predecoded_workload(models.EFFICIENTNET, 8),
    _define_predecoded_workload(models.DENSENET, 4),
    _define_predecoded_workload(models.ULTRAFACE, 16),
    _define_predecoded_workload(models.FASTESTDET, 16),
    _define_predecoded_workload(models.MOBILENETV2_035, 32),
    _define_predecoded_workload(models.TINYCNN, 32),
    Workload("magika", models.MAGIKA, lambda: data.load_file_excerpts(slice(16)), (1, 4, 16)),
    Workload("mnist", models.MNIST, lambda: data.load_digit_images(slice(256)), (1,)),
    _define_predecoded_workload(models.VIT, 2),
    _define_jpeg_workload(models.VIT_TINY, 4),
    _MINILM,
    Workload(
        "minilm-10", models.MINILM, lambda: _generate_texts_of_length(models.MINILM, 10, 128), (8, 16, 32, 64)
    ),
    _define_long_text_workload(models.MINILM, 256),
    _define_long_text_workload(models.E5, 512),
    _define_long_text_workload(models.MODERNBERT, 256),
    Workload(
        "minilm-l12", models.MINILM_L12, lambda: _sample_news_groups(models.MINILM_L12, 2, 8), (2, 4, 8)
    ),
    Workload("mpnet", models.MPNET, lambda: _sample_news_groups(models.MPNET, 1, 8), (2, 8)),
    replace(_MINILM, name="minilm-onnx", model=models.MINILM_ONNX),
    Workload("bert", models.BERT, lambda: _sample_news_groups(models.BERT, 1, 8), (2, 8)),
    Workload("distilbert", models.DISTILBERT, lambda: _sample_news_groups(models.DISTILBERT, 1, 8), (2, 8)),
    _define_noise_workload(models.MLP, 8000, (256,), (50, 125, 250, 500, 1000), 100_000),
    _define_noise_workload(models.MLP_ODD, 8000, (77,), (250, 1000, 4000), 8000),
    _define_noise_workload(models.LSTM, 256, (32, 64), (16, 64, 256), 2048),
    _define_noise_workload(models.GRU, 1024, (20, 24), (16, 64, 256), 1024),
    _define_table_workload(models.ADULT, 8000),
    _define_table_workload(models.LETTER, 4000),
    _define_table_workload(models.MOVIELENS, 20_000),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
