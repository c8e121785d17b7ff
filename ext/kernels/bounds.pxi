# Checks of a model's input and output arrays. They read nothing past an array's end, at any alignment.

cdef inline bint is_element_out_of_bounds(
    const char* row, Py_ssize_t column, const float* lower, const float* upper
) noexcept nogil:
    cdef float x
    memcpy(&x, row + column * sizeof(float), sizeof(float))
    return not ((x >= lower[column]) & (x <= upper[column]))


cdef inline vi find_lanes_out_of_bounds(
    const char* row, Py_ssize_t column, const float* lower, const float* upper
) noexcept nogil:
    """Nonzero in the lanes that are NaN or out of bounds."""
    cdef vf x = vf_load(row + column * sizeof(float)), one = vf_splat(1)
    cdef vf exceeds_upper = select_le(x, vf_load(upper + column), vf_splat(0), one)
    return to_bits(select_le(vf_load(lower + column), x, exceeds_upper, one))


cdef bint has_element_out_of_bounds(
    const char* values, const float* lower, const float* upper, Py_ssize_t row_count, Py_ssize_t width
) noexcept nogil:
    cdef vi lane_flags = vi_splat(0)
    cdef Py_ssize_t _row, i
    cdef int flags = 0
    for _row in range(row_count):
        if width < LANES:
            for i in range(width):
                flags |= is_element_out_of_bounds(values, i, lower, upper)
        else:
            for i in range(divide_up(width, LANES)):  # the last vector may overlap the previous one
                lane_flags = lane_flags | find_lanes_out_of_bounds(values, min(i * LANES, width - LANES), lower, upper)
        values += width * sizeof(float)
    for i in range(LANES):
        flags |= (<int*>&lane_flags)[i]
    return flags != 0


def is_any_out_of_bounds(values, size_t lower, size_t upper, Py_ssize_t width):
    """Whether any of the float32 [rows, width] `values` is NaN or outside its column's bounds."""
    cdef Py_buffer view
    cdef bint result
    PyObject_GetBuffer(values, &view, PyBUF_SIMPLE)
    cdef Py_ssize_t row_count = view.len // 4 // max(width, 1)
    with nogil:
        result = has_element_out_of_bounds(<char*>view.buf, <float*>lower, <float*>upper, row_count, width)
    PyBuffer_Release(&view)
    return result


def mark_rows_out_of_bounds(values, size_t lower, size_t upper, Py_ssize_t width, size_t mask):
    """Writes the result of `is_any_out_of_bounds` for each row to the uint8 [rows] at `mask`."""
    cdef Py_buffer view
    cdef Py_ssize_t row
    PyObject_GetBuffer(values, &view, PyBUF_SIMPLE)
    with nogil:
        for row in range(view.len // 4 // max(width, 1)):
            (<uint8_t*>mask)[row] = has_element_out_of_bounds(
                <char*>view.buf + 4 * row * width, <float*>lower, <float*>upper, 1, width
            )
    PyBuffer_Release(&view)


def is_all_finite(values):
    """For a contiguous float32 buffer."""
    cdef Py_buffer view
    cdef bint result
    PyObject_GetBuffer(values, &view, PyBUF_SIMPLE)
    with nogil:
        result = not has_non_finite(view.buf, view.len // 4)
    PyBuffer_Release(&view)
    return result
