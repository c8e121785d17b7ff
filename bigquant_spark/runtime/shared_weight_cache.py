"""The shared weight cache: one memory-mapped copy of a model's weights for all of a user's processes on a host.

A cache entry is a directory, with the serialized model and a file of packed weights for each large layer. It lies in
scratch space that its owner removes, such as an executor's. Other processes find it through a symbolic link in the
user's private directory under the temporary directory. Files appear by rename, under a lock that is released when
its process dies, so none is ever read half-written.
"""

import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bigquant_spark import __version__
from bigquant_spark.native import NativeMemory, kernel_set
from bigquant_spark.native.memory import EXTRA_BYTES

MIN_SHARED_BYTES = 1 << 14  # a file for fewer bytes would cost more than it saves
# In one scratch directory. Removing an entry does not affect the processes that have it mapped.
_MAX_ENTRIES = 8


class SharedWeightCache:
    """One model's entry in the cache, which the first process to ask for it creates.

    Args:
        content_hash: Identifies the model.
        fetch_model: Returns the serialized model. It is called only if the entry lacks it.
        scratch_directory: Where a new entry is created.

    Attributes:
        serialized_model: The mapped result of `fetch_model`. It stays mapped while any array views it.

    Raises:
        OSError: The disk cannot be written, or a private directory is accessible to another user.
    """

    def __init__(self, content_hash: str, fetch_model: Callable[[], bytes], scratch_directory: Path) -> None:
        self._directory = _find_or_create_entry(content_hash, scratch_directory)
        with _open_or_create_file(self._directory, "model", fetch_model) as file_descriptor:
            self._mapping = mmap.mmap(file_descriptor, 0, access=mmap.ACCESS_COPY)
        self.serialized_model = memoryview(self._mapping)[:-EXTRA_BYTES]

    def get_packed_weights(self, key: str, nbytes: int, pack: Callable[[], NativeMemory]) -> NativeMemory:
        """Returns packed weights in read-only pages that all processes share.

        Small weights get a private copy, as do any when the entry cannot be written.

        Args:
            key: Identifies the weights within the model.
            nbytes: Their packed size.
            pack: Packs them into private memory. It is called only if the entry lacks them.
        """
        if nbytes < MIN_SHARED_BYTES:
            return pack()
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:16]}-{nbytes}"
        try:
            with _open_or_create_file(
                self._directory, name, lambda: pack().get_view().data
            ) as file_descriptor:
                return _map_file(file_descriptor, nbytes)
        except OSError:  # the disk is full, or the entry was removed with the executor that created it
            return pack()
        finally:
            self._mapping.madvise(mmap.MADV_DONTNEED)  # packing was the last use of the pages that it read


def _map_file(file_descriptor: int, nbytes: int) -> NativeMemory:
    import pyarrow as pa  # unlike Python's, its mappings do not each keep a file descriptor open

    with pa.memory_map(f"/dev/fd/{file_descriptor}") as mapping:
        if mapping.size() != nbytes + EXTRA_BYTES:
            raise OSError(f"A file of packed weights has {mapping.size()} bytes, not {nbytes + EXTRA_BYTES}.")
        return NativeMemory(nbytes, np.frombuffer(mapping.read_buffer(), np.uint8))


def _find_or_create_entry(content_hash: str, scratch_directory: Path) -> Path:
    link_directory = _create_private_directory(Path(tempfile.gettempdir()) / f"bigquant-{os.getuid()}")
    link = link_directory / f"{content_hash}-{_compute_build_id()}"
    with _lock_directory(link_directory):
        if not link.exists():
            entry_directory = _create_private_directory(scratch_directory.absolute() / "bigquant")
            _evict_entries(link_directory, entry_directory)
            link.symlink_to(tempfile.mkdtemp(dir=entry_directory))
        return link.readlink()


@functools.cache
def _compute_build_id() -> str:
    """Differs between releases and between kernel binaries, either of which may pack differently."""
    kernels = kernel_set()
    digest = hashlib.sha256(Path(str(kernels.module.__file__)).read_bytes())
    digest.update(__version__.encode())
    with contextlib.suppress(OSError):  # files are not synced, so none from before a reboot is trusted
        digest.update(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    return f"{kernels.name}-{digest.hexdigest()[:12]}"


def _evict_entries(link_directory: Path, entry_directory: Path) -> None:
    """Removes the oldest entries until one more can be added, and then the dangling links."""
    for entry in sorted(entry_directory.iterdir(), key=os.path.getmtime, reverse=True)[_MAX_ENTRIES - 1 :]:
        shutil.rmtree(entry)
    for link in link_directory.iterdir():
        if not link.exists():
            link.unlink()


def _create_private_directory(path: Path) -> Path:
    path.mkdir(mode=0o700, exist_ok=True)
    _require_private_directory(path, path.lstat())
    return path


def _require_private_directory(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(
            f"{path} must be a directory that only user {os.getuid()} can access, "
            f"but has mode {stat.filemode(status.st_mode)} and owner {status.st_uid}."
        )


@contextlib.contextmanager
def _lock_directory(path: Path) -> Iterator[int]:
    """Yields the directory's descriptor. Files are opened through it, so it cannot be replaced after the check."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _require_private_directory(path, os.fstat(descriptor))
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would otherwise keep the lock
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _open_or_create_file(
    directory: Path, name: str, create_content: Callable[[], bytes | memoryview]
) -> Iterator[int]:
    """Yields the file's descriptor. `write_atomically` takes a path, which would bypass the checked directory."""
    with _lock_directory(directory) as dir_fd:
        opener = functools.partial(os.open, mode=0o600, dir_fd=dir_fd)
        if not os.access(name, os.F_OK, dir_fd=dir_fd):
            try:
                with open("partial", "wb", opener=opener) as partial_file:
                    partial_file.write(create_content())
                    partial_file.write(bytes(EXTRA_BYTES))
                os.rename("partial", name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink("partial", dir_fd=dir_fd)
        with open(name, "rb", opener=opener) as file:
            yield file.fileno()
