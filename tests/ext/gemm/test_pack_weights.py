"""Packing of the GEMM's weights."""

import numpy as np
import pytest

from bigquant_spark.native import NativeMemory, kernel_set

pytestmark = pytest.mark.usefixtures("kernel_set_name")


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 64, 1, 64), (3, 17, 3, 7), (2, 65, 9, 10)], ids=str)
def test_unpack_weights_inverts_pack_weights(rng, shape, dtype):
    module = kernel_set().module
    weight = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    group_count, group_channels, run_count, run_length = shape
    run_bytes = run_length * weight.itemsize
    depth_words = run_count * module.get_run_words(run_bytes)
    packed = NativeMemory(module.get_packed_bytes(group_count, group_channels, depth_words)).get_view()
    layout = (group_count, group_channels, run_count, run_bytes)
    actual = np.zeros_like(weight)
    module.pack_weights(weight.ctypes.data, packed.ctypes.data, *layout, dtype == np.int8)
    module.unpack_weights(packed.ctypes.data, actual.ctypes.data, *layout)
    np.testing.assert_array_equal(actual, weight)
