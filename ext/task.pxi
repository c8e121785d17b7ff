# A task is one thread's partition of one step. Its items are what the step's extent counts: rows, tokens, image rows
# or elements.

cdef struct Task:
    Py_ssize_t item_count  # of the whole step
    Py_ssize_t begin  # this task has the items [begin, end)
    Py_ssize_t end
    Py_ssize_t partition_index  # for a kernel that partitions along another axis
    Py_ssize_t partition_count
    Py_ssize_t row_count
    Py_ssize_t items_per_row  # or per token
    bint per_token
    const int32_t* token_offsets  # [row_count + 1]
    uint8_t* scratch
    uint32_t* paths  # receives PATH_ flags


cdef struct Span:
    Py_ssize_t first
    Py_ssize_t length


# Paths that a kernel chooses at run time. They change the speed and never the result, so tests observe them here.
cdef enum:
    PATH_DIRECT_GEMM = 1 << 0
    PATH_WINOGRAD = 1 << 1
    PATH_MIN_MAX_SCAN = 1 << 2
    PATH_FUSED_MIN_MAX = 1 << 3
    PATH_ACC16_UNSIGNED = 1 << 4
    PATH_ACC16_CENTERED = 1 << 5
    PATH_ACC16_WIDENED = 1 << 6
    PATH_ACC16_OUTLIERS = 1 << 7
    PATH_ACC16_IN_PLACE = 1 << 8
    PATH_DEPTHWISE_COLUMNS = 1 << 9

PATHS = {
    "direct_gemm": PATH_DIRECT_GEMM,
    "winograd": PATH_WINOGRAD,
    "min_max_scan": PATH_MIN_MAX_SCAN,
    "fused_min_max": PATH_FUSED_MIN_MAX,
    "acc16_unsigned": PATH_ACC16_UNSIGNED,
    "acc16_centered": PATH_ACC16_CENTERED,
    "acc16_widened": PATH_ACC16_WIDENED,
    "acc16_outliers": PATH_ACC16_OUTLIERS,
    "acc16_in_place": PATH_ACC16_IN_PLACE,
    "depthwise_columns": PATH_DEPTHWISE_COLUMNS,
}


cdef inline void record_paths(const Task* task, uint32_t paths) noexcept nogil:
    task.paths[0] |= paths


cdef inline Span get_partition(Py_ssize_t count, Py_ssize_t index, Py_ssize_t partition_count) noexcept nogil:
    cdef Span span
    span.first = count * index // partition_count
    span.length = count * (index + 1) // partition_count - span.first
    return span


cdef inline Span get_token_span(const Task* task, Py_ssize_t row, Py_ssize_t sequence_length) noexcept nogil:
    """A `sequence_length` of 0 means that the value is ragged."""
    cdef Span span
    span.first = row * sequence_length if sequence_length else task.token_offsets[row]
    span.length = sequence_length if sequence_length else task.token_offsets[row + 1] - span.first
    return span


cdef inline Py_ssize_t divide_up(Py_ssize_t n, Py_ssize_t divisor) noexcept nogil:
    return (n + divisor - 1) // divisor


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t multiple) noexcept nogil:
    return divide_up(n, multiple) * multiple
