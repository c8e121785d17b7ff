# Float reductions. On every CPU they accumulate in 16 lanes and then reduce those pairwise, so the order of the
# additions does not depend on the vector width.

cdef struct Statistics:
    float minimum
    float maximum
    float total


cdef struct LaneStatistics:  # before the reduction across lanes
    vf[REDUCTION_VECTORS] minimum
    vf[REDUCTION_VECTORS] maximum
    vf[REDUCTION_VECTORS] total


cdef inline LaneStatistics compute_lane_statistics(const float* x, Py_ssize_t count) noexcept nogil:
    cdef LaneStatistics lanes
    cdef vf values
    cdef Py_ssize_t offset = 0, i
    for i in range(REDUCTION_VECTORS):
        lanes.minimum[i] = lanes.maximum[i] = vf_splat(x[0])
        lanes.total[i] = vf_splat(0)
    while offset + REDUCTION_LANES <= count:
        for i in range(REDUCTION_VECTORS):
            values = vf_load(x + offset + i * LANES)
            lanes.minimum[i] = vf_min(lanes.minimum[i], values)
            lanes.maximum[i] = vf_max(lanes.maximum[i], values)
            lanes.total[i] = lanes.total[i] + values
        prefetch(x + offset + PREFETCH_DISTANCE_FLOATS)
        offset += REDUCTION_LANES
    for i in range(REDUCTION_VECTORS):
        if offset < count:
            values = vf_mask_tail(vf_load(x + offset), count - offset, vf_splat(x[0]))
            lanes.minimum[i] = vf_min(lanes.minimum[i], values)
            lanes.maximum[i] = vf_max(lanes.maximum[i], values)
            lanes.total[i] = lanes.total[i] + vf_mask_tail(values, count - offset, vf_splat(0))
            offset += LANES
    return lanes


cdef inline Statistics compute_statistics(const float* x, Py_ssize_t count) noexcept nogil:
    """Only `total` propagates NaN. The compiler removes the fields that the caller does not read."""
    cdef LaneStatistics lanes = compute_lane_statistics(x, count)
    cdef Py_ssize_t i
    for i in range(REDUCTION_VECTORS):
        lanes.minimum[i] = -lanes.minimum[i]
    return Statistics(-vf_reduce_max(lanes.minimum), vf_reduce_max(lanes.maximum), vf_reduce_add(lanes.total))


ctypedef vf (*ReduceFunction)(vf a, vf b) noexcept nogil


cdef inline vf combine_min(vf a, vf b) noexcept nogil:
    return vf_min(a, b)


cdef inline vf combine_max(vf a, vf b) noexcept nogil:
    return vf_max(a, b)


cdef inline vf combine_sum(vf a, vf b) noexcept nogil:
    return a + b


cdef inline vf reduce_to_vector(const vf* x, ReduceFunction combine) noexcept nogil:
    """Reduces REDUCTION_LANES lanes to LANES, in the order of vf_reduce_add."""
    if REDUCTION_VECTORS == 4:
        return combine(combine(x[0], x[2]), combine(x[1], x[3]))
    return combine(x[0], x[1]) if REDUCTION_VECTORS == 2 else x[0]


cdef inline vf reduce_rows(vf* rows, ReduceFunction combine) noexcept nogil:
    """Lane i of the result is the reduction of rows[i]. The LANES rows share their shuffles, and are overwritten."""
    cdef int stage, count, i
    for stage in range(4):
        count = LANES >> (stage + 1)
        for i in range(count):
            rows[i] = combine(vf_interleave(rows[i], rows[i + count], 0), vf_interleave(rows[i], rows[i + count], 1))
    return rows[0]


cdef inline float sum_squared_deviations(const float* x, Py_ssize_t count, float mean) noexcept nogil:
    cdef vf[REDUCTION_VECTORS] total
    cdef vf deviation
    cdef Py_ssize_t offset = 0, i
    for i in range(REDUCTION_VECTORS):
        total[i] = vf_splat(0)
    while offset < count:
        for i in range(REDUCTION_VECTORS):
            deviation = vf_load(x + offset) - vf_splat(mean)
            if offset + LANES > count:
                deviation = vf_mask_tail(deviation, count - offset, vf_splat(0))
            total[i] = vf_fma(deviation, deviation, total[i])
            offset += LANES
    return vf_reduce_add(total)


cdef bint has_non_finite(const void* values, Py_ssize_t count) noexcept nogil:
    """Whether any of `count` floats is NaN or infinite. Reads nothing past them, at any alignment."""
    cdef uint32_t bits, max_magnitude = 0
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&bits, <const char*>values + i * sizeof(float), sizeof(float))
        max_magnitude = max(max_magnitude, bits & 0x7FFFFFFFU)
    return max_magnitude >= 0x7F800000  # the bits of infinity; those of a NaN are greater
