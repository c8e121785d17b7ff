# The cumulative sum along the first axis of each row, in float32.

cdef struct CumulativeSumArgs:
    size_t source
    size_t target
    Py_ssize_t sequence_length  # of the summed axis, or 0 if that is the token axis
    Py_ssize_t width  # elements at each index of that axis


cdef inline void accumulate_columns(
    const float* source, float* target, Py_ssize_t length, Py_ssize_t width
) noexcept nogil:
    """For a [length, width] matrix. It adds sequentially in float32, as NumPy does."""
    cdef Py_ssize_t column = 0, index
    cdef float scalar_total = -0.0  # adding to -0 changes no value
    cdef vf total
    if width == 1:
        for index in range(length):
            scalar_total += source[index]
            target[index] = scalar_total
        return
    while column < width:
        total = -vf_splat(0)
        for index in range(length):
            total = total + vf_load(source + index * width + column)
            store_f32_partial(target + index * width + column, total, width - column)
        column += LANES


cdef void run_cumulative_sum(const CumulativeSumArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t row, offset
    cdef Span span
    for row in range(task.begin, task.end):
        span = get_token_span(task, row, args.sequence_length)
        offset = span.first * args.width
        accumulate_columns(<const float*>args.source + offset, <float*>args.target + offset, span.length, args.width)


def bind_cumulative_sum(fields):
    cdef CumulativeSumArgs args = fields
    return bind_kernel(<KernelFunction>run_cumulative_sum, &args, sizeof(args), 0)
