# The forward and backward pass of a standalone `nn.Threshold` layer. Inside a model, Threshold is an activation.
from libc.math cimport nextafterf

ctypedef fused real:
    float
    double

cdef enum:
    THRESHOLD_BLOCK_SIZE = 256  # too long for complete unrolling, which would leave a branch for each element


cpdef float round_down_to_float32(double threshold) noexcept nogil:
    """For every float32 x, x > threshold is equivalent to x > the result."""
    cdef float nearest = <float>threshold
    return nextafterf(nearest, -INFINITY) if nearest > threshold else nearest


cdef inline void apply_threshold_to_block(
    const real* x, const real* source, real* target, Py_ssize_t count, real threshold, real fill, bint is_nan_above
) noexcept nogil:
    # The results go through a local buffer, so that the loops vectorize even if the target aliases an input.
    cdef real[THRESHOLD_BLOCK_SIZE] block
    cdef real element
    cdef Py_ssize_t i
    if is_nan_above:
        for i in range(count):
            element = source[i]
            block[i] = fill if x[i] <= threshold else element
    else:
        for i in range(count):
            element = source[i]
            block[i] = element if x[i] > threshold else fill
    for i in range(count):
        target[i] = block[i]


cdef void apply_threshold_to_array(
    const real* x, const real* source, real* target, Py_ssize_t count, real threshold, real fill, bint is_nan_above
) noexcept nogil:
    cdef Py_ssize_t offset = 0, block_size
    while offset < count:
        block_size = min(<Py_ssize_t>THRESHOLD_BLOCK_SIZE, count - offset)
        apply_threshold_to_block(
            x + offset, source + offset, target + offset, block_size, threshold, fill, is_nan_above
        )
        offset += THRESHOLD_BLOCK_SIZE


def apply_threshold(x, source, target, bint is_float64, double threshold, double fill, bint is_nan_above):
    """target = source where x > threshold, and `fill` elsewhere, for three contiguous buffers of equal size."""
    cdef Py_buffer[3] views
    cdef int view_count = 0
    try:
        for array in x, source, target:
            PyObject_GetBuffer(array, &views[view_count], PyBUF_WRITABLE if view_count == 2 else PyBUF_SIMPLE)
            view_count += 1
        if not views[0].len == views[1].len == views[2].len:
            raise ValueError(
                f"x, source and target differ in size: {views[0].len}, {views[1].len} and {views[2].len} bytes."
            )
        with nogil:
            if is_float64:
                apply_threshold_to_array[double](
                    <double*>views[0].buf, <double*>views[1].buf, <double*>views[2].buf, views[0].len // 8,
                    threshold, fill, is_nan_above,
                )
            else:
                apply_threshold_to_array[float](
                    <float*>views[0].buf, <float*>views[1].buf, <float*>views[2].buf, views[0].len // 4,
                    round_down_to_float32(threshold), <float>fill, is_nan_above,
                )
    finally:
        while view_count:
            view_count -= 1
            PyBuffer_Release(&views[view_count])
