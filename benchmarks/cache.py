"""A disk cache for results that are slow to compute."""

import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np


def get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BIGQUANT_BENCH_CACHE") or user_cache / "bigquant-benchmarks")


def get_or_create_path(name: str, write: Callable[[Path], object]) -> Path:
    """The file or directory `name`, written first if it is missing. An interrupted write leaves nothing."""
    path = get_cache_directory() / name
    if not path.exists():
        print(f"Preparing {name}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            write(Path(temporary_directory, path.name))
            Path(temporary_directory, path.name).replace(path)
    return path


def get_or_compute_array(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    return np.load(get_or_create_path(f"{name}.npy", lambda path: np.save(path, compute())))


def compute_digest(*parts: object) -> str:
    """A short hash of arrays, lists, dicts and anything with a stable repr."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, list | dict):
            part = compute_digest(*(part.values() if isinstance(part, dict) else part))
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        hasher.update(part if isinstance(part, bytes) else repr(part).encode())
    return hasher.hexdigest()[:12]


@functools.cache
def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
