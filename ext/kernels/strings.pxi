# Encodes Python strings as category codes.
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject


def encode_strings(size_t values, Py_ssize_t count, dict codes_by_string, int32_t unknown_code, size_t codes):
    """Writes the code of each of the `count` object pointers at `values` to the int32 array at `codes`.

    Returns False if one of them is not a string.
    """
    cdef PyObject* code
    cdef Py_ssize_t i
    for i in range(count):
        value = <object>(<PyObject**>values)[i]
        if not isinstance(value, str):
            return False
        code = PyDict_GetItem(codes_by_string, value)
        (<int32_t*>codes)[i] = <int32_t><object>code if code else unknown_code
    return True
