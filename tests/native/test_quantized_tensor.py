import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support.graphs import sample_normal

from bigquant_spark.errors import ModelError, ReleasedError
from bigquant_spark.native import (
    ConvDataParams,
    ConvWeightParams,
    DataDescriptor,
    LinearDataParams,
    LinearWeightParams,
    QuantizedTensor,
    QuantParams,
    StorageManager,
    WeightDescriptor,
    descriptors,
)

PARAMS = LinearWeightParams(5, 7)


@pytest.fixture
def tensor(rng):
    return QuantizedTensor.from_floats(sample_normal(rng, 5, 7), PARAMS)


@pytest.fixture(autouse=True)
def initial_live_count():
    gc.collect()
    return StorageManager.live_count()


def copy_by_pickling(tensor):
    return pickle.loads(pickle.dumps(tensor))


def test_from_floats_stores_the_same_bytes_as_bigdl():
    weights = np.float32([[2.5, -2.5, 127, 0.49], [0, 0, 0, 0], [-3, -1, -1.5, -2]])
    tensor = QuantizedTensor.from_floats(weights)
    assert tensor.data.tolist() == [[3, -2, 127, 0], [0, 0, 0, 0], [-127, -42, -63, -85]]  # ties round up
    assert tensor.max_of_row.tolist() == [127, 0, -1]
    assert tensor.min_of_row.tolist() == [-2.5, 0, -3]
    np.testing.assert_allclose(tensor.sum_of_row, [127.49, 0, -7.5])
    np.testing.assert_allclose(tensor.dequantize()[2], weights[2], atol=3 / 254 + 1e-6)


@pytest.mark.parametrize("copy_tensor", [copy.deepcopy, copy_by_pickling])
def test_unpickling_recreates_the_descriptor(tensor, copy_tensor):
    expected = tensor.descriptor.pack_weights().panels.get_view().copy()
    assert b"Descriptor" not in pickle.dumps(tensor)
    duplicate = copy_tensor(tensor)
    tensor.release()
    assert duplicate == tensor
    np.testing.assert_array_equal(duplicate.descriptor.pack_weights().panels.get_view(), expected)


def test_quantizing_and_pickling_do_not_pack(initial_live_count, tensor):
    duplicate = copy_by_pickling(tensor)
    assert duplicate == tensor
    assert not tensor.descriptor.is_packed
    assert not duplicate.descriptor.is_packed
    assert StorageManager.live_count() == initial_live_count


def test_packing_frees_the_unpacked_values(tensor):
    values = weakref.ref(tensor.data)
    assert values() is not None
    assert tensor.descriptor.pack_weights() is tensor.descriptor.pack_weights()
    assert values() is None


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(
    "params",
    [
        LinearWeightParams(37, 21),
        LinearWeightParams(64, 1024),
        LinearWeightParams(5, 8, QuantParams.bigquant()),
        ConvWeightParams(19, 3, (3, 5)),
        ConvWeightParams(34, 6, (3, 2), groups=2),
        ConvWeightParams(8, 5, (2, 3), dilation=(2, 2)),
        ConvWeightParams(8, 5, (2, 3), layout="NCHW"),
    ],
)
def test_values_survive_packing_and_a_release(kernel_set_name, rng, params, precision):
    expected = QuantizedTensor.from_floats(rng.normal(size=params.shape), params, precision=precision)
    tensor = QuantizedTensor().copy(expected)
    tensor.descriptor.pack_weights()
    assert tensor == copy_by_pickling(tensor) == QuantizedTensor().set(tensor) == expected
    tensor.release()
    np.testing.assert_equal(tensor.stored, expected.stored)
    assert QuantizedTensor().set(tensor) == expected


def test_reading_row_statistics_does_not_unpack_the_values(tensor, monkeypatch):
    expected = tensor.stored[1:]
    monkeypatch.setattr(descriptors, "_unpack_weights", lambda *args: pytest.fail("the values were unpacked"))
    tensor.descriptor.pack_weights()
    np.testing.assert_equal((tensor.max_of_row, tensor.min_of_row, tensor.sum_of_row), expected)
    assert tensor.precision == "int8"


def test_from_bytes_equals_from_floats(tensor):
    assert QuantizedTensor.from_bytes(*tensor.stored, PARAMS) == tensor


def test_equality_and_hash_cover_every_byte_and_statistic(tensor):
    assert len({tensor, QuantizedTensor().copy(tensor)}) == 1
    for field, original in enumerate(tensor.stored):
        for index in np.ndindex(original.shape):
            stored = [array.copy() for array in tensor.stored]
            stored[field][index] += 1 if original[index] < 0 else -1
            modified = QuantizedTensor.from_bytes(*stored, PARAMS)
            assert modified != tensor
            assert hash(modified) != hash(tensor)
    other_params = LinearWeightParams(5, 7, QuantParams.bigquant())
    assert QuantizedTensor.from_bytes(*tensor.stored, other_params) != tensor


def test_set_shares_the_descriptor_until_the_last_release(tensor):
    alias = QuantizedTensor().set(tensor)
    descriptor = tensor.descriptor
    assert alias.descriptor is descriptor
    assert alias.data is tensor.data
    tensor.release()
    tensor.release()
    assert not descriptor.is_released
    assert alias.set(alias).descriptor is descriptor
    alias.release()
    assert descriptor.is_released
    with pytest.raises(ReleasedError):
        _ = alias.descriptor
    with pytest.raises(ReleasedError):
        descriptor.pack_weights()


def test_copy_shares_nothing_and_releases_what_it_replaces(tensor, rng):
    other = QuantizedTensor.from_floats(sample_normal(rng, 2, 3), LinearWeightParams(2, 3))
    replaced_descriptor = other.descriptor
    other.copy(tensor)
    assert replaced_descriptor.is_released
    assert other == tensor
    assert other.descriptor is not tensor.descriptor
    assert not np.shares_memory(other.data, tensor.data)


def test_set_without_an_argument_empties_the_tensor(initial_live_count, tensor):
    tensor.descriptor.pack_weights()
    assert StorageManager.live_count() > initial_live_count
    assert tensor.set().is_empty
    assert tensor == QuantizedTensor()
    assert StorageManager.live_count() == initial_live_count


def test_dropped_tensor_frees_its_packed_weights(initial_live_count, rng):
    tensor = QuantizedTensor.from_floats(sample_normal(rng, 5, 7), PARAMS)
    tensor.descriptor.pack_weights()
    del tensor
    assert StorageManager.live_count() == initial_live_count


@pytest.mark.parametrize(
    ("params", "descriptor_type"),
    [
        (PARAMS, WeightDescriptor),
        (ConvWeightParams(4, 6, (3, 2), groups=2), WeightDescriptor),
        (LinearDataParams(3, 7), DataDescriptor),
        (ConvDataParams(3, 6, (5, 5), (3, 2), padding=(0, 1, 2, 3)), DataDescriptor),
    ],
)
def test_empty_tensor_has_the_descriptor_of_its_params(initial_live_count, params, descriptor_type):
    tensor = QuantizedTensor((4, 4), params)
    duplicate = copy_by_pickling(tensor)
    assert duplicate.is_empty
    assert isinstance(duplicate.descriptor, descriptor_type)
    assert duplicate.descriptor.params == params
    tensor.release()
    duplicate.release()
    assert StorageManager.live_count() == initial_live_count


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: QuantizedTensor.from_floats(np.float32([[1, 2], [1, np.nan]])), "Row 1 .* NaN"),
        (lambda: QuantizedTensor.from_floats(np.ones((7, 5)), PARAMS), r"shape \(7, 5\), but .* \(5, 7\)"),
        (lambda: QuantizedTensor.from_bytes(np.ones((2, 2), "i1"), *np.ones((3, 1))), "max_of_row has shape"),
        (lambda: QuantizedTensor.from_bytes(np.ones((2, 2)), *np.ones((3, 2))), "not float64"),
        (lambda: QuantizedTensor().data, "empty"),
    ],
)
def test_invalid_arguments_raise_with_their_cause(operation, message):
    with pytest.raises(ModelError, match=message):
        operation()
