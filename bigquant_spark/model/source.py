"""A model's lineage: what it was imported from."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple


class ModelSource(NamedTuple):
    """What a model was imported from. It holds no directory and no credentials, and is not part of `content_hash`.

    Attributes:
        name: A Hugging Face id, the last component of a path, or the class name of an in-memory model.
        revision: The resolved commit of a Hugging Face id, or `sha256:` and the hash of the files. None for an
            in-memory model.
    """

    name: str
    revision: str | None = None


def describe_source(source: Any) -> ModelSource:
    """The source of a model that was imported from a local file or from an in-memory object."""
    if not isinstance(source, str | os.PathLike):
        return ModelSource(type(source).__name__)
    return ModelSource(
        _get_base_name(source), f"sha256:{_hash_file(source)}" if os.path.isfile(source) else None
    )


def describe_directory(
    directory: str | os.PathLike[str], files: Mapping[str, os.PathLike[str]]
) -> ModelSource:
    """The source of a model that was imported from `files`, whose keys are paths relative to `directory`.

    The revision is the hash of what `sha256sum` prints for these files, in the order of their names.
    """
    listing = "".join(f"{_hash_file(path)}  {name}\n" for name, path in sorted(files.items()))
    return ModelSource(
        _get_base_name(directory), f"sha256:{hashlib.sha256(os.fsencode(listing)).hexdigest()}"
    )


def _get_base_name(path: str | os.PathLike[str]) -> str:
    return os.fsencode(os.path.basename(os.path.abspath(path))).decode(errors="replace")


def _hash_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
