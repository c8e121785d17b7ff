# Kernels report a problem with a row by setting a flag in the plan's status array, which has one byte per row.

cdef extern from * nogil:
    int RELAXED "__ATOMIC_RELAXED"
    uint8_t fetch_or_u8 "__atomic_fetch_or"(uint8_t* target, uint8_t mask, int order)


cdef struct RowStatusParams:
    size_t row_flags  # uint8 [rows]
    uint8_t flag  # the bit mask to set


cdef inline void flag_row(const RowStatusParams* status, Py_ssize_t row) noexcept nogil:
    """Atomic, because one row's items can be in the partitions of several threads."""
    fetch_or_u8(<uint8_t*>status.row_flags + row, status.flag, RELAXED)


cdef Py_ssize_t find_item_row(const Task* task, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t index = item // task.items_per_row
    cdef Py_ssize_t low = 0, high = task.row_count - 1, middle
    if not task.per_token:
        return index
    while low < high:  # binary search for the first row that ends after the token
        middle = (low + high) // 2
        if task.token_offsets[middle + 1] <= index:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline void flag_item(const RowStatusParams* status, const Task* task, Py_ssize_t item) noexcept nogil:
    flag_row(status, find_item_row(task, item))
