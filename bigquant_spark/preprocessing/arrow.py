"""Zero-copy conversions between Arrow buffers and NumPy arrays.

`pa.array` and `to_numpy` import pandas (0.4 s and 55 MB), and most other Arrow methods import `pyarrow.compute`
(0.05 s and 8 MB), in a worker that otherwise starts in 0.2 s and 50 MB. So batches with no invalid row are read
and written through their buffers alone.
"""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from bigquant_spark.preprocessing.lazy_arrow import pa

# Indices into `Array.buffers()`.
_VALIDITY_BUFFER = 0
_DATA_BUFFER = 1


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding or extension types."""
    if pa.types.is_dictionary(data_type):
        return get_value_type(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return get_value_type(data_type.storage_type)
    return data_type


def decode_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One contiguous array of type `get_value_type(array.type)`."""
    if isinstance(array, pa.ChunkedArray):
        chunks = [decode_array(chunk) for chunk in array.chunks if len(chunk)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if isinstance(array, pa.DictionaryArray):
        return decode_array(array.dictionary_decode())
    return decode_array(array.storage) if isinstance(array, pa.ExtensionArray) else array


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(
        data_type,
        pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType,
    )


def is_number(data_type: pa.DataType) -> bool:
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
    return any(predicate(data_type) for predicate in predicates)


def has_fields(data_type: pa.DataType, names: tuple[str, ...]) -> bool:
    return pa.types.is_struct(data_type) and set(names) <= {field.name for field in data_type}


def view_numbers(array: pa.Array) -> np.ndarray:
    """A view of integers or floats, or a copy of booleans. The value of a null element is undefined."""
    if isinstance(array, pa.BooleanArray):
        return _unpack_bitmap(array, _DATA_BUFFER)
    return _view_data(array, _get_dtypes_by_type_id()[array.type.id], len(array))


def get_null_mask(array: pa.Array) -> np.ndarray:
    if array.null_count in (0, len(array)):  # it may have no validity buffer
        return np.full(len(array), array.null_count > 0)
    return ~_unpack_bitmap(array, _VALIDITY_BUFFER)


def get_list_lengths(array: pa.Array) -> np.ndarray:
    """The length of each list; 0 for a null list."""
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        lengths = np.diff(_view_offsets(array))
    elif isinstance(array, pa.FixedSizeListArray):
        lengths = np.full(len(array), array.type.list_size)
    else:
        lengths = view_numbers(array.sizes)
    return np.where(get_null_mask(array), 0, lengths) if array.null_count else lengths


def get_list_elements(array: pa.Array) -> pa.Array:
    """The concatenated elements of the non-null lists."""
    if array.null_count or not len(array) or not isinstance(array, pa.ListArray | pa.LargeListArray):
        return decode_array(array.flatten())
    offsets = _view_offsets(array)
    return decode_array(array.values.slice(offsets[0], offsets[-1] - offsets[0]))


def map_list_elements(function: Callable[[pa.Array], pa.Array], array: pa.Array) -> pa.Array:
    """Applies `function` to the innermost elements of nested lists, or to `array` if it has no lists."""
    array = decode_array(array)
    if not is_list(array.type):
        return function(array)
    elements = map_list_elements(function, get_list_elements(array))
    if not array.null_count:
        return build_list_array(get_list_lengths(array), elements)
    is_valid = ~get_null_mask(array)
    return scatter_values(build_list_array(get_list_lengths(array)[is_valid], elements), is_valid)


def build_number_array(values: np.ndarray) -> pa.Array:
    """A flat Arrow array over the elements of `values`, which must have the native byte order."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = _pack_bitmap(flat) if flat.dtype == bool else pa.py_buffer(flat)
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, data])


def build_nested_array(values: np.ndarray) -> pa.Array:
    """An array with an element for each index of the first axis, and a level of lists for each other axis."""
    array = build_number_array(values)
    for axis in reversed(range(1, values.ndim)):
        array = build_list_array(np.full(math.prod(values.shape[:axis]), values.shape[axis]), array)
    return array


def build_list_array(lengths: np.ndarray, elements: pa.Array) -> pa.Array:
    buffers = [None, _build_offsets(lengths)]
    return pa.Array.from_buffers(pa.list_(elements.type), len(lengths), buffers, children=[elements])


def build_string_array(texts: Mapping[int, str], row_count: int) -> pa.Array:
    """Strings at the indices that are keys of `texts`, and nulls elsewhere."""
    indices = sorted(texts)
    encoded = [texts[index].encode(errors="replace") for index in indices]
    lengths = np.zeros(row_count, np.int64)
    lengths[indices] = [len(text) for text in encoded]
    is_valid = np.zeros(row_count, bool)
    is_valid[indices] = True
    buffers = [_pack_bitmap(is_valid), _build_offsets(lengths), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), row_count, buffers)


def build_struct_array(fields: Mapping[str, pa.Array]) -> pa.StructArray:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def scatter_values(values: pa.Array, is_valid: np.ndarray) -> pa.Array:
    """An array with `values`, in order, where `is_valid` is true, and nulls elsewhere."""
    indices = pa.py_buffer(np.cumsum(is_valid, dtype=np.int64) - 1)
    return values.take(pa.Array.from_buffers(pa.int64(), len(is_valid), [_pack_bitmap(is_valid), indices]))


@functools.cache
def _get_dtypes_by_type_id() -> dict[int, np.dtype]:
    return {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "bhiqBHIQefd")}


def _view_offsets(array: pa.Array) -> np.ndarray:
    dtype = np.dtype(np.int64 if isinstance(array, pa.LargeListArray) else np.int32)
    return _view_data(array, dtype, len(array) + 1)


def _view_data(array: pa.Array, dtype: np.dtype, count: int) -> np.ndarray:
    if not len(array):  # it may have no buffer
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[_DATA_BUFFER], dtype, count, array.offset * dtype.itemsize)


def _unpack_bitmap(array: pa.Array, buffer_index: int) -> np.ndarray:
    byte_offset, bit_offset = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer_index] or b"", np.uint8)[byte_offset:]
    return np.unpackbits(packed, count=bit_offset + len(array), bitorder="little")[bit_offset:].view(bool)


def _pack_bitmap(mask: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _build_offsets(lengths: np.ndarray) -> pa.Buffer:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.py_buffer(offsets)
