"""Replaces a local file atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a hidden temporary file beside `path`, and syncs and renames it when the block succeeds.

    Readers see the old content or the new, never a part. On an error, `path` is unchanged and the
    temporary file is removed. If `path` is a symbolic link, its target is replaced.
    """
    target = os.path.realpath(path)  # not pathlib, whose import would add 2% to a model's start-up time
    temporary = os.path.join(os.path.dirname(target), f".{os.urandom(16).hex()}.part")
    file = open(temporary, "xb")  # noqa: SIM115
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
