"""Reads the labels and text files that the user passes as import options."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bigquant_spark.errors import InputError


def read_text_file(path: str | os.PathLike[str], description: str) -> str:
    """Reads a UTF-8 file, with or without a byte order mark. `description` names it in the InputError."""
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {description} from {path}: {error}.") from error


def parse_labels(labels: Any) -> list[str]:
    """Returns the class names in index order.

    Args:
        labels: A sequence, a dict keyed by class index, or the path of a text file with one label per line.

    Raises:
        InputError: The file cannot be read, the indices have gaps, or `labels` is unordered.
    """
    if isinstance(labels, str | os.PathLike):
        return read_text_file(labels, "the labels").strip().splitlines()
    if isinstance(labels, Mapping):
        labels_by_key = {str(key): label for key, label in labels.items()}
        first_index = 0 if "0" in labels_by_key else 1  # BigDL's class indices start at 1
        expected_keys = [str(first_index + offset) for offset in range(len(labels))]
        if labels_by_key.keys() != set(expected_keys):
            raise InputError(
                f"The keys of labels must be class indices without gaps, not {list(labels)[:8]}."
            )
        return [labels_by_key[key] for key in expected_keys]
    if isinstance(labels, set | frozenset) or not isinstance(labels, Iterable):
        raise InputError(
            f"labels must be in the order of the classes, which a {type(labels).__name__} is not."
        )
    return list(labels)
