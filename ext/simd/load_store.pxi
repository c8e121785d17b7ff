# Loads of either storage type, stores of partial vectors, and a transpose in registers.

cpdef enum:
    WORD_BYTES = 4

cdef enum:
    CACHE_LINE_BYTES = 64
    PREFETCH_DISTANCE_FLOATS = 1024  # a hardware prefetcher stops at a page boundary


cdef inline Py_ssize_t get_element_bytes(bint is_u8) noexcept nogil:
    return 1 if is_u8 else 4


cdef inline vf load_u8_or_f32(size_t source, Py_ssize_t index, bint is_u8) noexcept nogil:
    return vf_load_u8(<const uint8_t*>source + index) if is_u8 else vf_load(<const float*>source + index)


cdef inline void store_f32_partial(float* target, vf x, Py_ssize_t remaining) noexcept nogil:
    """Stores min(remaining, LANES) lanes."""
    if remaining >= LANES:
        vf_store(target, x)
    else:
        store_first_bytes(target, x, remaining * sizeof(float))


cdef inline void copy_in_two_chunks(
    uint8_t* target, const uint8_t* source, Py_ssize_t count, Py_ssize_t chunk_bytes
) noexcept nogil:
    """The chunks may overlap. A constant `chunk_bytes` makes each one load and one store."""
    memcpy(target, source, chunk_bytes)
    memcpy(target + count - chunk_bytes, source + count - chunk_bytes, chunk_bytes)


cdef inline void store_u8_partial(uint8_t* target, vf x, Py_ssize_t remaining) noexcept nogil:
    """Rounds and stores min(remaining, LANES) lanes.

    A masked store of a whole vector would be slower: it spans two cache lines, and stalls loads of the next bytes.
    """
    cdef uint8_t[LANES] packed
    if remaining >= LANES:
        vf_store_u8(target, x)
        return
    vf_store_u8(packed, x)
    if LANES > 8 and remaining >= 8:
        copy_in_two_chunks(target, packed, remaining, 8)
    elif LANES > 4 and remaining >= 4:
        copy_in_two_chunks(target, packed, remaining, 4)
    elif remaining > 0:
        target[0] = packed[0]
        target[remaining // 2] = packed[remaining // 2]
        target[remaining - 1] = packed[remaining - 1]


cdef inline void transpose_vectors(vf* rows) noexcept nogil:
    """Transposes a LANES x LANES matrix in place, in log2(LANES) rounds of interleaving."""
    cdef vf[LANES] interleaved
    cdef int stage, i
    for stage in range(4):
        if 1 << stage < LANES:
            for i in range(LANES):
                interleaved[i] = vf_interleave(rows[i // 2], rows[i // 2 + LANES // 2], i % 2)
            for i in range(LANES):
                rows[i] = interleaved[i]
