"""Memory between inaccessible guard pages, so that an out-of-bounds access by a kernel crashes the process."""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np
import pytest

from bigquant_spark.native.memory import EXTRA_BYTES, NativeMemory

_CANARY_BYTE = 0xFF  # as a float it is NaN, which would show in any result that depended on it
_ALIGNMENT = 64
_PROT_NONE = 0
_libc = ctypes.CDLL(None, use_errno=True)


def _allocate_between_guard_pages(min_bytes):
    pages = np.frombuffer(mmap.mmap(-1, (min_bytes // mmap.PAGESIZE + 3) * mmap.PAGESIZE), np.uint8)
    for guard_page in pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]:
        if _libc.mprotect(
            ctypes.c_void_p(guard_page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE
        ):
            raise OSError(ctypes.get_errno(), "mprotect")
    return pages[mmap.PAGESIZE : -mmap.PAGESIZE]


def copy_to_page_end(array):
    """Returns a copy that ends immediately before a guard page."""
    copy = _allocate_between_guard_pages(array.nbytes)[-array.nbytes :].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def use_guard_pages():
    """Checks that kernels load only from a buffer and its EXTRA_BYTES, and store only to the buffer."""
    canaries = []
    original_init = NativeMemory.__init__

    def init_with_guard_pages(memory, nbytes, block=None):
        if block is None:
            pages = _allocate_between_guard_pages(nbytes + EXTRA_BYTES + _ALIGNMENT)
            start = (len(pages) - nbytes - EXTRA_BYTES) // _ALIGNMENT * _ALIGNMENT
            block = pages[start:]
            for canary in pages[:start], block[nbytes:]:
                canary[:] = _CANARY_BYTE
                canaries.append(canary)
        original_init(memory, nbytes, block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativeMemory, "__init__", init_with_guard_pages)
        yield
    assert all((canary == _CANARY_BYTE).all() for canary in canaries), "a kernel stored outside its buffer"
