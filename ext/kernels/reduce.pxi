# Reductions along the last axis, in float32.

cdef enum:
    REDUCE_SUM, REDUCE_MEAN, REDUCE_PRODUCT, REDUCE_MAX, REDUCE_MIN

REDUCE_KINDS = {"sum": REDUCE_SUM, "mean": REDUCE_MEAN, "prod": REDUCE_PRODUCT, "max": REDUCE_MAX, "min": REDUCE_MIN}


cdef struct ReduceArgs:
    int kind
    size_t source
    size_t target
    Py_ssize_t width  # of the last axis, which is reduced


cdef inline double compute_sum(const float* x, Py_ssize_t count) noexcept nogil:
    """In float64, so that the error does not grow with `count`. Whole groups of 16 first, then the remainder."""
    cdef double[REDUCTION_LANES] lanes
    cdef double total = 0
    cdef Py_ssize_t group_count = count // REDUCTION_LANES, group, i
    if group_count:
        for i in range(REDUCTION_LANES):
            lanes[i] = 0
        for group in range(group_count):
            for i in range(REDUCTION_LANES):
                lanes[i] += x[group * REDUCTION_LANES + i]
        for i in range(4):
            total += (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12])
    for i in range(group_count * REDUCTION_LANES, count):
        total += x[i]
    return total


cdef inline double compute_product(const float* x, Py_ssize_t count) noexcept nogil:
    """In float64 and in order, so that no partial product overflows unless one of NumPy's would."""
    cdef double product = 1
    cdef Py_ssize_t i
    for i in range(count):
        product *= x[i]
    return product


cdef inline float compute_extremum(const float* x, Py_ssize_t count, bint is_max) noexcept nogil:
    cdef Statistics statistics = compute_statistics(x, count)
    cdef Py_ssize_t i
    if statistics.total != statistics.total:  # from a NaN, or from infinities of both signs
        for i in range(count):
            if x[i] != x[i]:
                return NAN
    return statistics.maximum if is_max else statistics.minimum


cdef void run_reduce(const ReduceArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t width = args.width, index
    cdef float* target = <float*>args.target
    cdef const float* x
    cdef int kind = args.kind
    for index in range(task.begin, task.end):
        x = <const float*>args.source + index * width
        if kind == REDUCE_MAX:
            target[index] = compute_extremum(x, width, True)
        elif kind == REDUCE_MIN:
            target[index] = compute_extremum(x, width, False)
        elif kind == REDUCE_PRODUCT:
            target[index] = compute_product(x, width)
        else:
            target[index] = compute_sum(x, width) / (width if kind == REDUCE_MEAN else 1)


def bind_reduce(fields):
    cdef ReduceArgs args = fields
    return bind_kernel(<KernelFunction>run_reduce, &args, sizeof(args), 0)
