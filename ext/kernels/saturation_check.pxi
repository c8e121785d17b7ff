# Flags the rows in which a statically quantized value may have been clipped. The session scores those rows again with
# dynamic quantization.

cdef enum:
    SATURATION_CHECK_GROUP_BYTES = 2048


cdef struct SaturationCheckArgs:
    size_t source  # u8 [rows, row_size]
    Py_ssize_t row_size
    int min_valid  # clipping cannot produce a quantized value in [min_valid, max_valid]
    int max_valid
    RowStatusParams status


cdef inline bint is_saturated(
    const SaturationCheckArgs* args, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil:
    cdef const uint8_t* values = <const uint8_t*>args.source + first_row * args.row_size
    cdef uint8_t min_valid = args.min_valid, max_distance = 0
    cdef Py_ssize_t i
    for i in range(row_count * args.row_size):
        max_distance = max(max_distance, <uint8_t>(values[i] - min_valid))  # a value below min_valid wraps around
    return max_distance > args.max_valid - args.min_valid


cdef void run_saturation_check(const SaturationCheckArgs* args, const Task* task) noexcept nogil:
    """Saturation is rare, so short rows are tested in groups first."""
    cdef Py_ssize_t group_size = divide_up(SATURATION_CHECK_GROUP_BYTES, args.row_size), first = task.begin, count, row
    while first < task.end:
        count = min(group_size, task.end - first)
        if is_saturated(args, first, count):
            for row in range(first, first + count):
                if is_saturated(args, row, 1):
                    flag_row(&args.status, row)
        first += count


def bind_saturation_check(fields):
    cdef SaturationCheckArgs args = fields
    return bind_kernel(<KernelFunction>run_saturation_check, &args, sizeof(args), 0)
