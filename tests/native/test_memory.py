import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bigquant_spark.errors import ReleasedError
from bigquant_spark.native import MemoryOwner, NativeMemory, StorageManager


def measure_usage():
    """Returns the count and the bytes of the live allocations."""
    gc.collect()
    return np.array([StorageManager.live_count(), StorageManager.live_bytes()])


def test_owner_releases_all_its_resources():
    initial_usage = measure_usage()
    with MemoryOwner() as owner:
        zeros = owner.allocate(100)
        nested_copy = owner.own(MemoryOwner()).copy_array(np.arange(3, dtype=np.int32))
        assert (measure_usage() - initial_usage).tolist() == [2, 112]
        assert nested_copy.get_view(np.int32).tolist() == [0, 1, 2]
        assert zeros.get_view().ctypes.data % 64 == 0
    np.testing.assert_array_equal(measure_usage(), initial_usage)
    owner.release()
    for operation in (zeros.get_view, nested_copy.get_view, lambda: owner.allocate(1)):
        with pytest.raises(ReleasedError):
            operation()
    np.testing.assert_array_equal(measure_usage(), initial_usage)


def test_view_stays_valid_after_a_release():
    memory = NativeMemory(1 << 24)
    view = memory.get_view()
    memory.release()
    view[:] = 7
    assert view.min() == 7


def test_concurrent_threads_free_each_allocation_exactly_once():
    initial_usage = measure_usage()
    with ThreadPoolExecutor(8) as pool:
        allocation_ids = list(pool.map(StorageManager.register, [10] * 2000))
        assert (measure_usage() - initial_usage).tolist() == [2000, 20_000]
        assert sum(pool.map(StorageManager.free, np.repeat(allocation_ids, 4).tolist())) == 2000
    np.testing.assert_array_equal(measure_usage(), initial_usage)
