# The range of an image, including 0, for dynamic quantization. It is computed from the bits of the floats: integer
# maxima use execution ports that a float epilogue leaves idle, and NaN and infinity exceed every finite value.

cdef struct MinMax:  # all zeros is the initial state
    vi max_bits  # the signed maximum: the largest float
    vi min_bits  # the unsigned maximum: the smallest float, if any is negative

MIN_MAX_BYTES = sizeof(MinMax)


cdef inline MinMax make_empty_min_max() noexcept nogil:
    cdef MinMax min_max
    min_max.max_bits = min_max.min_bits = vi_splat(0)
    return min_max


cdef inline void update_min_max(MinMax* min_max, vf x) noexcept nogil:
    min_max.max_bits = vi_max(min_max.max_bits, to_bits(x))
    min_max.min_bits = vi_max_unsigned(min_max.min_bits, to_bits(x))


cdef inline void scan_min_max(MinMax* min_max, const float* x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t offset = 0, v
    while offset + REDUCTION_LANES <= count:
        for v in range(REDUCTION_VECTORS):
            update_min_max(min_max, vf_load(x + offset + v * LANES))
        prefetch(x + offset + PREFETCH_DISTANCE_FLOATS)
        offset += REDUCTION_LANES
    while offset < count:
        update_min_max(min_max, vf_mask_tail(vf_load(x + offset), count - offset, vf_splat(0)))
        offset += LANES


cdef inline Statistics reduce_min_max(MinMax min_max) noexcept nogil:
    """`total` is not a sum: it only shows whether every float was finite."""
    cdef uint32_t[2][LANES] lanes
    cdef uint32_t max_bits = 0, min_bits = 0x80000000U
    cdef Py_ssize_t i
    cdef Statistics result
    memcpy(lanes, &min_max, sizeof(lanes))
    for i in range(LANES):
        max_bits = max(max_bits, lanes[0][i])
        min_bits = max(min_bits, lanes[1][i])
    memcpy(&result.maximum, &max_bits, sizeof(float))
    memcpy(&result.minimum, &min_bits, sizeof(float))
    result.total = result.minimum + result.maximum
    return result


cdef inline MinMax* get_fused_min_max(size_t address, const Task* task) noexcept nogil:
    """NULL if threads share the step: they would contend for an image's MinMax, so the consumer scans it instead.

    The producer and the consumer agree, because all steps of a micro-batch have the same partition count.
    """
    return <MinMax*>address if task.partition_count == 1 else NULL
