"""Native memory: allocation, ownership and accounting."""

import itertools
import weakref
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from bigquant_spark.errors import ReleasedError
from bigquant_spark.native.params import StaticQuantParams

_CACHE_LINE_BYTES = 64
# Padding after each buffer. Kernels load whole vectors and panels, so they read past the last element.
EXTRA_BYTES = 256


class StorageManager:
    """The registry of this process's live native allocations."""

    # Single dict operations are atomic. A lock could deadlock, as the garbage collector frees from anywhere.
    _live_allocations: ClassVar[dict[int, int]] = {}
    _allocation_ids = itertools.count()

    @classmethod
    def register(cls, nbytes: int) -> int:
        """Records an allocation of `nbytes` bytes, and returns its id."""
        allocation_id = next(cls._allocation_ids)
        cls._live_allocations[allocation_id] = nbytes
        return allocation_id

    @classmethod
    def free(cls, allocation_id: int) -> bool:
        """Removes the record `allocation_id`. Returns False if another call has already removed it."""
        return cls._live_allocations.pop(allocation_id, None) is not None

    @classmethod
    def live_count(cls) -> int:
        """Returns the number of live allocations."""
        return len(cls._live_allocations)

    @classmethod
    def live_bytes(cls) -> int:
        """Returns the total size of the live allocations."""
        return sum(cls._live_allocations.copy().values())


class NativeMemory:
    """A buffer for kernels: aligned to a cache line, and followed by `EXTRA_BYTES` readable bytes.

    A running call references views of the buffer, so a release during the call frees it only when the call ends.

    Args:
        nbytes: The buffer's size.
        block: The uint8 array that backs the buffer, with its alignment and padding. By default, new zeroed memory.
    """

    def __init__(self, nbytes: int, block: np.ndarray | None = None) -> None:
        self.nbytes = nbytes
        if block is None:
            block = np.zeros(nbytes + _CACHE_LINE_BYTES + EXTRA_BYTES, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE_BYTES
        self._bytes: np.ndarray | None = block[start : start + nbytes]
        self._unregister = weakref.finalize(self, StorageManager.free, StorageManager.register(nbytes))

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Returns a new buffer with the elements of `array` in C order."""
        memory = cls(array.nbytes)
        memory.get_view(array.dtype)[:] = array.ravel()
        return memory

    def get_view(self, dtype: np.dtype | type | str = np.uint8) -> np.ndarray:
        """Returns the buffer as a flat array of `dtype`.

        Raises:
            ReleasedError: The buffer has been released.
        """
        data = self._bytes
        if data is None:
            raise ReleasedError("This native memory has been released.")
        return data[: self.nbytes - self.nbytes % np.dtype(dtype).itemsize].view(dtype)

    def release(self) -> None:
        self._bytes = None
        self._unregister()


class TensorBuffer(NamedTuple):
    """The storage of a graph value: u8 if it has `qparams`, and otherwise the value's own dtype."""

    memory: NativeMemory
    qparams: StaticQuantParams | None = None


class Releasable(Protocol):
    def release(self) -> None: ...


class MemoryOwner:
    """Owns descriptors and buffers, and releases them together. It is also a context manager."""

    def __init__(self) -> None:
        self._resources: list[Releasable] = []
        self.is_released = False

    def own[R: Releasable](self, resource: R) -> R:
        """Takes ownership of `resource`, and returns it.

        Raises:
            ReleasedError: This owner has been released. `resource` is then released too.
        """
        self._resources.append(resource)
        if self.is_released:  # checked last, so that a release from another thread cannot miss the resource
            self.release()
            raise ReleasedError("This memory owner has been released.")
        return resource

    def allocate(self, nbytes: int) -> NativeMemory:
        """Returns an owned buffer of `nbytes` zero bytes."""
        return self.own(NativeMemory(nbytes))

    def copy_array(self, array: np.ndarray) -> NativeMemory:
        """Returns an owned copy of `array` that kernels may read."""
        return self.own(NativeMemory.from_array(array))

    def release(self) -> None:
        """Releases every resource, the most recent first. Any thread may call it, any number of times."""
        self.is_released = True
        while True:
            try:
                resource = self._resources.pop()
            except IndexError:
                return
            resource.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
