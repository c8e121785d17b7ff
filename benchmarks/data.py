"""The rows that are scored, and the task metrics for those that have labels."""

import functools
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cache import get_or_create_path

# An array, a dict of arrays by input name, a list of texts, or a list of encoded images.
Rows = Any


@dataclass(frozen=True)
class Dataset:
    """Rows and, if they have labels, a function from a model's outputs to its task score."""

    rows: Rows
    metric: str = ""
    score: Callable[[np.ndarray], float] | None = None
    higher_is_better: bool = True


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def slice_rows(rows: Rows, selection: slice) -> Rows:
    return (
        {name: column[selection] for name, column in rows.items()}
        if isinstance(rows, dict)
        else rows[selection]
    )


def cycle_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """The rows at `indices`, modulo the row count."""
    if isinstance(rows, dict):
        return {name: cycle_rows(column, indices) for name, column in rows.items()}
    indices = indices % len(rows)
    return rows[indices] if isinstance(rows, np.ndarray) else [rows[index] for index in indices]


def get_data_path(name: str) -> Path:
    path = Path(os.environ.get("BIGQUANT_TEST_DATA", ""), name)
    if not path.exists():
        raise SystemExit(f"{name} is missing. Set BIGQUANT_TEST_DATA as docs/benchmarks.md describes.")
    return path


def read_table(name: str) -> pd.DataFrame:
    return pd.read_csv(get_data_path(name), keep_default_na=False)


def make_classification_dataset(rows: Rows, labels: np.ndarray) -> Dataset:
    return Dataset(rows, "top-1", lambda scores: float(np.mean(scores.argmax(axis=1) == labels)))


def load_images(selection: slice) -> Dataset:
    labels = read_table("imagenet/labels.csv").sample(frac=1, random_state=0)[selection]
    encoded = [get_data_path(f"imagenet/{name}").read_bytes() for name in labels["file"]]
    return make_classification_dataset(encoded, labels["label"].to_numpy())


def load_large_images(image_count: int = 2) -> list[bytes]:
    """Distinct JPEG files of 4000 x 3000. Each is a mosaic, since an upscaled image decodes unrealistically fast."""
    from PIL import Image, ImageOps

    def write_mosaic(path: Path, first_index: int) -> None:
        mosaic = Image.new("RGB", (4000, 3000))
        for index, encoded in enumerate(load_images(slice(first_index, first_index + 64)).rows):
            tile = ImageOps.fit(Image.open(io.BytesIO(encoded)).convert("RGB"), (500, 375))
            mosaic.paste(tile, (index % 8 * 500, index // 8 * 375))
        mosaic.save(path, quality=90)

    files = (
        get_or_create_path(f"mosaics/{index}.jpg", functools.partial(write_mosaic, first_index=11 * index))
        for index in range(image_count)
    )
    return [file.read_bytes() for file in files]


@functools.cache
def load_news() -> list[str]:
    stories = read_table("text/ag-news.csv")
    return list(dict.fromkeys(stories["title"] + " " + stories["description"]))


def load_file_excerpts(selection: slice) -> np.ndarray:
    """Magika's input, the first and last 1,024 bytes of a file, for JPEG files and news texts in alternation."""
    news = load_news()
    images = load_images(slice(64)).rows
    texts = ["\n".join(news[start : start + 20]).encode() for start in range(0, 20 * len(images), 20)]
    files = [file for pair in zip(images, texts, strict=True) for file in pair][selection]
    return np.array([list(file[:1024] + file[-1024:]) for file in files], np.int32)


def load_digit_images(selection: slice) -> np.ndarray:
    """scikit-learn's handwritten digits, scaled to MNIST's [1, 28, 28] and its range of 0 to 255."""
    from sklearn.datasets import load_digits

    enlarged = np.kron(load_digits().images[selection] * (255 / 16), np.ones((3, 3)))
    return np.pad(enlarged, ((0, 0), (2, 2), (2, 2)))[:, None].astype(np.float32)


def load_sst2(row_count: int | None) -> Dataset:
    reviews = read_table("text/sst2-dev.csv")[:row_count]
    return make_classification_dataset(list(reviews["sentence"]), reviews["label"].to_numpy())


def load_stsb(row_count: int | None) -> Dataset:
    """Every first sentence, then every second one; scored by Spearman correlation with the reference ratings."""
    pairs = read_table("text/stsb-dev.csv")[:row_count]

    def compute_spearman(embeddings: np.ndarray) -> float:
        return float(pairs["score"].rank().corr(pd.Series(compute_cosines(*np.split(embeddings, 2))).rank()))

    return Dataset([*pairs["sentence1"], *pairs["sentence2"]], "Spearman", compute_spearman)


def compute_cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.sum(a * b, axis=1) / np.maximum(norms, 1e-30)


def generate_noise(row_count: int, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((row_count, *shape), np.float32)


@dataclass(frozen=True)
class Split:
    """A table's features and targets, split into training and test rows."""

    train: Rows
    train_targets: np.ndarray
    test: Dataset


def _split_train_test(
    features: Rows, targets: np.ndarray, make_dataset: Callable[[Rows, np.ndarray], Dataset]
) -> Split:
    train = slice(len(targets) * 3 // 4)
    test = slice(len(targets) * 3 // 4, None)
    return Split(
        slice_rows(features, train), targets[train], make_dataset(slice_rows(features, test), targets[test])
    )


def _split_classification_table(features: pd.DataFrame, labels: pd.Series) -> Split:
    encoded = np.ascontiguousarray(pd.get_dummies(features), np.float32)
    return _split_train_test(encoded, pd.factorize(labels, sort=True)[0], make_classification_dataset)


@functools.cache
def load_adult(numeric_only: bool = False) -> Split:
    frame = read_table("tabular/adult-train.csv")
    income = frame.pop("income")
    return _split_classification_table(frame.select_dtypes("number") if numeric_only else frame, income)


@functools.cache
def load_letter() -> Split:
    frame = read_table("tabular/letter.csv")
    return _split_classification_table(frame.drop(columns="letter"), frame["letter"])


@functools.cache
def load_movielens() -> Split:
    frame = read_table("tabular/movielens-small-ratings.csv").sample(frac=1, random_state=0)
    ids = {"user": pd.factorize(frame["userId"])[0], "movie": pd.factorize(frame["movieId"])[0]}

    def make_rmse_dataset(rows: Rows, targets: np.ndarray) -> Dataset:
        return Dataset(
            rows, "RMSE", lambda predictions: float(np.mean((predictions[:, 0] - targets) ** 2) ** 0.5), False
        )

    return _split_train_test(ids, frame["rating"].to_numpy(np.float32), make_rmse_dataset)
