# Flags the rows in which a float32 value is NaN or infinite. Static quantization would hide those elements.

cdef enum:
    FINITE_CHECK_GROUP_FLOATS = 512


cdef struct FiniteCheckArgs:
    size_t source
    Py_ssize_t item_size
    RowStatusParams status


cdef void run_finite_check(const FiniteCheckArgs* args, const Task* task) noexcept nogil:
    """Non-finite elements are rare, so short items are tested in groups first."""
    cdef Py_ssize_t item_size = args.item_size, first = task.begin, count, item
    cdef Py_ssize_t group_size = divide_up(FINITE_CHECK_GROUP_FLOATS, item_size)
    cdef const float* source = <const float*>args.source
    while first < task.end:
        count = min(group_size, task.end - first)
        if has_non_finite(source + first * item_size, count * item_size):
            for item in range(first, first + count):
                if has_non_finite(source + item * item_size, item_size):
                    flag_item(&args.status, task, item)
        first += count


def bind_finite_check(fields):
    cdef FiniteCheckArgs args = fields
    return bind_kernel(<KernelFunction>run_finite_check, &args, sizeof(args), 0)
